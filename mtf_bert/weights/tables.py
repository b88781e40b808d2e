"""The names of each foreign format."""

from collections.abc import Mapping

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.heads import Head
from mtf_bert.config.shapes import POOLER, POSITIONS, WORD_BIAS, WORDS, head_scope, weight_shapes
from mtf_bert.weights.naming import Naming

_TYPES = "bert/embeddings/token_type_embeddings"
_ATTENTION, _FEEDFORWARD = "bert/encoder/block_{}/attention/", "bert/encoder/block_{}/feedforward/"
_TRANSFORM = "cls/predictions/transform/"

_GOOGLE_LAYERS = {
    "bert/embeddings/layer_norm": "bert/embeddings/LayerNorm",
    **{_ATTENTION + name: f"bert/encoder/layer_{{}}/attention/self/{name}" for name in ("query", "key", "value")},
    _ATTENTION + "output": "bert/encoder/layer_{}/attention/output/dense",
    _ATTENTION + "layer_norm": "bert/encoder/layer_{}/attention/output/LayerNorm",
    _FEEDFORWARD + "intermediate": "bert/encoder/layer_{}/intermediate/dense",
    _FEEDFORWARD + "output": "bert/encoder/layer_{}/output/dense",
    _FEEDFORWARD + "layer_norm": "bert/encoder/layer_{}/output/LayerNorm",
    POOLER: "bert/pooler/dense",
    _TRANSFORM + "dense": _TRANSFORM + "dense",
    _TRANSFORM + "layer_norm": _TRANSFORM + "LayerNorm",
}


def google_naming(heads: Mapping[str, Head]) -> Naming:
    outputs = {"cls/seq_relationship": "cls/seq_relationship/"}
    outputs |= {head_scope(name): "cls/squad/" if head.kind == "squad" else "" for name, head in heads.items()}
    names = {name: name for name in (WORDS, POSITIONS, _TYPES, WORD_BIAS)}
    for ours, theirs in outputs.items():
        names |= {f"{ours}/kernel": f"{theirs}output_weights", f"{ours}/bias": f"{theirs}output_bias"}
    endings = {"scale": "/gamma", "layer_norm/bias": "/beta", "kernel": "/kernel", "bias": "/bias"}
    return Naming(_GOOGLE_LAYERS, endings, names, transposed="output_weights$")


def upstream_naming(config: BertConfig) -> Naming:
    """`mesh_tensorflow.bert`. Where it gave a dense layer no name, the bias got a scope of its own."""
    names = {name: name for name in weight_shapes(config, {})}
    for name in names:
        if "/feedforward" in name:
            names[name] = name.replace("/intermediate/", "/dense_1/").replace("/output/", "/dense_2/")
    names |= {
        f"{POOLER}/kernel": "bert/pooler/dense/kernel",
        f"{POOLER}/bias": "bert/pooler/dense_1/bias",
        _TRANSFORM + "dense/bias": _TRANSFORM + "dense_1/bias",
    }
    return Naming({}, {}, names, keeps_heads_apart=True)


_DOTTED = {ours: theirs.replace("layer_{}", "layer.{}").replace("/", ".") for ours, theirs in _GOOGLE_LAYERS.items()}
_ENCODER = {ours: theirs.removeprefix("bert.") for ours, theirs in _DOTTED.items() if ours.startswith("bert/")}
_BERT_HEADS = {ours: theirs for ours, theirs in _DOTTED.items() if ours.startswith("cls/")}
_BERT_HEADS["cls/seq_relationship"] = "cls.seq_relationship"

# For each model_type: the encoder's layers, which take a prefix; the other layers; and the masked-LM bias.
_HUGGING_FACE = {
    "bert": (_ENCODER, _BERT_HEADS, "cls.predictions.bias"),
    "megatron-bert": (
        _ENCODER
        | {
            _ATTENTION + "layer_norm": "encoder.layer.{}.attention.ln",
            _FEEDFORWARD + "layer_norm": "encoder.layer.{}.ln",
            "bert/layer_norm": "encoder.ln",
        },
        _BERT_HEADS,
        "cls.predictions.bias",
    ),
    "electra": (
        {ours: theirs for ours, theirs in _ENCODER.items() if ours != POOLER}
        | {"bert/embeddings/projection": "embeddings_project"},
        {
            POOLER: "classifier.dense",
            _TRANSFORM + "dense": "generator_predictions.dense",
            _TRANSFORM + "layer_norm": "generator_predictions.LayerNorm",
            "discriminator/dense": "discriminator_predictions.dense",
            "discriminator/prediction": "discriminator_predictions.dense_prediction",
        },
        "generator_lm_head.bias",
    ),
    "distilbert": (
        {
            "bert/embeddings/layer_norm": "embeddings.LayerNorm",
            **{
                _ATTENTION + name: f"transformer.layer.{{}}.attention.{name[0]}_lin"
                for name in ("query", "key", "value")
            },
            _ATTENTION + "output": "transformer.layer.{}.attention.out_lin",
            _ATTENTION + "layer_norm": "transformer.layer.{}.sa_layer_norm",
            _FEEDFORWARD + "intermediate": "transformer.layer.{}.ffn.lin1",
            _FEEDFORWARD + "output": "transformer.layer.{}.ffn.lin2",
            _FEEDFORWARD + "layer_norm": "transformer.layer.{}.output_layer_norm",
        },
        {
            POOLER: "pre_classifier",
            _TRANSFORM + "dense": "vocab_transform",
            _TRANSFORM + "layer_norm": "vocab_layer_norm",
        },
        "vocab_projector.bias",
    ),
}
MODEL_TYPES = tuple(_HUGGING_FACE)


def encoder_prefix(model_type: str) -> str:
    return model_type.removeprefix("megatron-") + "."


def hugging_face_naming(model_type: str, heads: Mapping[str, Head], prefix: str) -> Naming:
    encoder, others, word_bias = _HUGGING_FACE[model_type]
    layers = {ours: prefix + theirs for ours, theirs in encoder.items()} | others
    tables = {name: f"{prefix}embeddings.{name.rpartition('/')[2]}.weight" for name in (WORDS, POSITIONS, _TYPES)}
    for name, head in heads.items():
        is_two_layered = model_type == "electra" and head.kind not in ("tagging", "squad")
        layers[head_scope(name)] = "qa_outputs" if head.kind == "squad" else "classifier" + ".out_proj" * is_two_layered
    return Naming(layers, {"bias": ".bias", "": ".weight"}, tables | {WORD_BIAS: word_bias}, transposed="")
