"""The TensorFlow checkpoints of Google's BERT, and those of `mesh_tensorflow.bert`."""

from collections.abc import Mapping

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.heads import Head
from mtf_bert.config.variable_names import POOLER, POSITIONS, TRANSFORM, TYPES, WORD_BIAS, WORDS, head_scope
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD, Naming
from mtf_bert.plain.weights import weight_records

LAYERS = {
    "bert/embeddings/layer_norm": "bert/embeddings/LayerNorm",
    **{ATTENTION + name: f"bert/encoder/layer_{{}}/attention/self/{name}" for name in ("query", "key", "value")},
    ATTENTION + "output": "bert/encoder/layer_{}/attention/output/dense",
    ATTENTION + "layer_norm": "bert/encoder/layer_{}/attention/output/LayerNorm",
    FEEDFORWARD + "intermediate": "bert/encoder/layer_{}/intermediate/dense",
    FEEDFORWARD + "output": "bert/encoder/layer_{}/output/dense",
    FEEDFORWARD + "layer_norm": "bert/encoder/layer_{}/output/LayerNorm",
    POOLER: "bert/pooler/dense",
    TRANSFORM + "dense": TRANSFORM + "dense",
    TRANSFORM + "layer_norm": TRANSFORM + "LayerNorm",
}


def google_naming(heads: Mapping[str, Head]) -> Naming:
    outputs = {"cls/seq_relationship": "cls/seq_relationship/"}
    outputs |= {head_scope(name): ARCHITECTURES[head.kind].google_scope for name, head in heads.items()}
    names = {name: name for name in (WORDS, POSITIONS, TYPES, WORD_BIAS)}
    for ours, theirs in outputs.items():
        names |= {f"{ours}/kernel": f"{theirs}output_weights", f"{ours}/bias": f"{theirs}output_bias"}
    endings = {"scale": "/gamma", "layer_norm/bias": "/beta", "kernel": "/kernel", "bias": "/bias"}
    return Naming(LAYERS, endings, names, transposed="output_weights$")


def upstream_naming(config: BertConfig) -> Naming:
    """Where `mesh_tensorflow.bert` gave a dense layer no name, the bias got a scope of its own."""
    names = {name: name for name in weight_records(config, {})}
    for name in names:
        if "/feedforward" in name:
            names[name] = name.replace("/intermediate/", "/dense_1/").replace("/output/", "/dense_2/")
    names |= {
        f"{POOLER}/kernel": "bert/pooler/dense/kernel",
        f"{POOLER}/bias": "bert/pooler/dense_1/bias",
        TRANSFORM + "dense/bias": TRANSFORM + "dense_1/bias",
    }
    return Naming({}, {}, names, keeps_heads_apart=True)
