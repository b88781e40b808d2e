"""Writes a model that `transformers` loads, with its tokenizer and its head."""

import os
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.heads import TEXT_KINDS, Head
from mtf_bert.config.shapes import POOLER, WORD_BIAS, weight_shapes
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.structured import write_json
from mtf_bert.tokenization.pretrained import write_pretrained
from mtf_bert.weights.hugging_face.reader import DISTILBERT_KEYS, IMPLIED, WEIGHTS, WEIGHTS_INDEX
from mtf_bert.weights.limits import refuse_unless
from mtf_bert.weights.source import Source, Stored, shards
from mtf_bert.weights.tables import encoder_prefix, hugging_face_naming

_DISCRIMINATOR = "discriminator/dense/kernel"
_CLASS_NAMES = {"bert": "Bert", "electra": "Electra", "distilbert": "DistilBert", "megatron-bert": "MegatronBert"}
_PROBLEM_TYPES = dict(
    zip(TEXT_KINDS, ("single_label_classification", "multi_label_classification", "regression"), strict=True)
)


def model_type_for(source: Source) -> str:
    """The type that holds this model. Raises, naming the variant, if none does."""
    config = source.config
    differences: dict[str, Any]
    if config.residual_structure == "direct":
        model_type, differences = "megatron-bert", {}
    elif not config.type_vocab_size:
        model_type, differences = "distilbert", {"layer_norm_eps": 1e-12}
    elif config.embedding_size or config.pooler_activation == "gelu":
        model_type, differences = "electra", {"embedding_size": config.embedding_size}
    elif not source.heads and _DISCRIMINATOR in source.tensors():  # whose pooler is untrained, and is left out
        model_type, differences = "electra", {"pooler_activation": config.pooler_activation}
    else:
        model_type, differences = "bert", {}
    refuse_unless(f"Hugging Face's {model_type}", config, **IMPLIED[model_type] | differences)
    return model_type


def _architecture(model_type: str, head: Head | None, names: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    """The ending of its class's name, and the scopes of weights that the class does not have."""
    pretraining = ("cls/", "discriminator/")
    if head and head.kind in TEXT_KINDS:
        return "ForSequenceClassification", pretraining
    if head:
        return "ForQuestionAnswering" if head.kind == "squad" else "ForTokenClassification", (*pretraining, POOLER)
    no_pooler = (POOLER,) if model_type in ("electra", "distilbert") else ()
    if model_type == "electra" and _DISCRIMINATOR in names:
        return "ForPreTraining", ("cls/", POOLER)
    if "cls/seq_relationship/kernel" in names and not no_pooler:
        return "ForPreTraining", ()
    return ("ForMaskedLM", no_pooler) if WORD_BIAS in names else ("Model", no_pooler)


def _config_keys(config: BertConfig, model_type: str, ending: str, head: Head | None) -> dict[str, Any]:
    keys: dict[str, Any] = config.in_googles_spelling() | {"layer_norm_eps": config.layer_norm_eps}
    keys["hidden_act"] = keys["hidden_act"].replace("gelu_tanh", "gelu_pytorch_tanh")
    if model_type == "distilbert":
        theirs = {ours: key for key, ours in DISTILBERT_KEYS.items()}
        keys = {
            theirs.get(key, key): value
            for key, value in keys.items()
            if key not in ("type_vocab_size", "layer_norm_eps")
        }
    if model_type == "electra":
        keys["embedding_size"] = config.embedding_size or config.d_model
    if head and head.kind != "squad":
        keys |= {
            "id2label": dict(enumerate(head.labels)),
            "label2id": {label: n for n, label in enumerate(head.labels)},
        }
    if head and head.kind in _PROBLEM_TYPES:
        keys["problem_type"] = _PROBLEM_TYPES[head.kind]
        keys |= {"mtf_bert_is_pair": head.is_pair, "mtf_bert_windowed": head.windowed}
    if head and head.null_threshold is not None:
        keys["null_score_diff_threshold"] = head.null_threshold
    return {"model_type": model_type, "architectures": [_CLASS_NAMES[model_type] + ending], **keys}


def _write_weights(tensors: Mapping[str, Stored], folder: str) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    groups = shards(tensors)
    names = (
        [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))] if groups[1:] else [WEIGHTS]
    )
    for name, group in zip(names, groups, strict=True):
        path = files.join(folder, name)
        files.write(path, b"")
        mode = os.stat(path).st_mode  # safetensors would leave a file that only its owner can read
        try:
            save_file({key: stored.read() for key, stored in group.items()}, path, {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"can't write {name} ({error}). Check that the disk has room.") from None
        os.chmod(path, mode)
    if groups[1:]:
        places = {key: name for name, group in zip(names, groups, strict=True) for key in group}
        write_json(files.join(folder, WEIGHTS_INDEX), {"metadata": {}, "weight_map": places})


def write_hugging_face(source: Source, folder: str) -> list[str]:
    """Of a source with at most one head. Returns the names of the weights that were left out."""
    config, tensors = source.config, source.tensors()
    model_type, head = model_type_for(source), next(iter(source.heads.values()), None)
    ending, unwanted = _architecture(model_type, head, tensors)
    naming = hugging_face_naming(model_type, source.heads, encoder_prefix(model_type))
    kept = {
        name: stored for name, stored in tensors.items() if not name.startswith(unwanted) and naming.their_name(name)
    }
    _write_weights(naming.to_theirs(kept, weight_shapes(config, source.heads)), folder)
    keys = _config_keys(config, model_type, ending, head) | {"mtf_bert_max_seq_length": source.max_seq_length}
    if source.vocabulary:
        length = source.max_seq_length or config.max_position_embeddings
        write_pretrained(source.vocabulary, folder, bool(config.type_vocab_size), length)
        keys["pad_token_id"] = source.vocabulary.pad_id
    write_json(files.join(folder, "config.json"), keys)
    return [name for name in tensors if name not in kept]
