"""Reads Hugging Face models, from a folder or the hub. Only safetensors: a pickle can run code."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.declare import spellings
from mtf_bert.config.foreign_keys import changes_the_model
from mtf_bert.config.heads import Head
from mtf_bert.config.shapes import weight_shapes
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.structured import read_json
from mtf_bert.text.vocabulary import SPECIAL_TOKENS, Vocabulary, read_tokens
from mtf_bert.weights.source import Source, Stored
from mtf_bert.weights.tables import MODEL_TYPES, encoder_prefix, hugging_face_naming

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
# What a model_type implies, in our config's terms.
IMPLIED: dict[str, dict[str, Any]] = {
    "bert": {},
    "electra": {"pooler_activation": "gelu"},
    "distilbert": {"pooler_activation": "relu", "type_vocab_size": 0},
    "megatron-bert": {"residual_structure": "direct", "normalize_embeddings": False},
}
_TIED_OR_DERIVED = re.compile(r"position_ids$|(decoder|vocab_projector|generator_lm_head)\.weight$|decoder\.bias$")

Finder = Callable[[str], str | None]
"""Gives the local path of one of a model's files, if it has that file."""


def in_folder(folder: str) -> Finder:
    return lambda name: os.path.join(folder, name) if os.path.isfile(os.path.join(folder, name)) else None


def on_hub(repository: str) -> Finder:
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    def find(name: str) -> str | None:
        try:
            return huggingface_hub.hf_hub_download(repository, name)
        except huggingface_hub.errors.EntryNotFoundError:
            return None
        except Exception as error:  # its HTTP library, and so the errors that it raises, change between versions
            raise UserError(
                f"{repository} is not a local path, and the Hugging Face hub did not give its {name}: "
                f"{str(error).splitlines()[0]}\nCheck the name and the network; a private model needs $HF_TOKEN."
            ) from None

    return find


def _config(keys: Mapping[str, Any], name: str) -> tuple[str, BertConfig]:
    model_type = keys.get("model_type", "bert")
    if model_type not in MODEL_TYPES:
        raise UserError(f"{name} is a {quote(model_type)} model. mtf-bert reads {', '.join(MODEL_TYPES)}.")
    if keys.get("auto_map") or keys.get("quantization_config"):
        raise UserError(f"{name} has model code of its own or is quantized, which mtf-bert can't represent.")
    if model_type == "distilbert":
        keys = {
            DISTILBERT_KEYS.get(key, key): value for key, value in keys.items() if key not in DISTILBERT_KEYS.values()
        }
    # Trainers leave all sorts of keys in these files, and the weights' shapes will confirm the rest.
    known = {
        k: v for k, v in keys.items() if k != "model_type" and (k in spellings(BertConfig) or changes_the_model(k))
    }
    if model_type != "electra":
        known.pop("embedding_size", None)
    return model_type, BertConfig.from_dict({"type_vocab_size": 2} | known | IMPLIED[model_type], name)


def _heads(keys: Mapping[str, Any]) -> dict[str, Head]:
    architecture = " ".join(keys.get("architectures") or [])
    named = keys.get("id2label") or {
        n: f"LABEL_{n}" for n in range(keys.get("num_labels") or keys.get("_num_labels") or 2)
    }
    if not isinstance(named, dict) or not all(str(number).isdecimal() for number in named):
        raise UserError("id2label in config.json must map each output's number to its name.")
    labels = tuple(str(named[number]) for number in sorted(named, key=int))
    if "ForQuestionAnswering" in architecture:
        return {"squad": Head.squad(keys.get("null_score_diff_threshold"))}
    if "ForTokenClassification" in architecture:
        return {"tagging": Head("tagging", labels)}
    if "ForSequenceClassification" not in architecture:
        return {}
    kind = {"multi_label_classification": "multilabel", "regression": "regression"}.get(keys.get("problem_type") or "")
    kind = kind or ("regression" if len(labels) == 1 else "classification")
    return {kind: Head(kind, labels, None, bool(keys.get("mtf_bert_windowed")), keys.get("mtf_bert_is_pair"))}


def _vocabulary(find: Finder, name: str) -> Vocabulary | None:
    options = read_json(path) if (path := find("tokenizer_config.json")) else {}
    casing = {"lower_case": options.get("do_lower_case"), "strip_accents": options.get("strip_accents")}
    if "Japanese" in str(options.get("tokenizer_class")) or options.get("tokenize_chinese_chars") is False:
        raise UserError(f"{name} splits words in its own way, and mtf-bert has only BERT's standard tokenizer.")
    if path := find("vocab.txt"):
        tokens = read_tokens(path)
    elif path := find("tokenizer.json"):
        described = read_json(path)
        model, normalizer = described.get("model") or {}, described.get("normalizer") or {}
        if model.get("type") != "WordPiece" or not set(SPECIAL_TOKENS[1:]) <= set(model["vocab"]):
            raise UserError(f"{name} has a {model.get('type')} tokenizer, and mtf-bert has only BERT's WordPiece.")
        by_id = {number: token for token, number in model["vocab"].items()}
        tokens = [by_id.get(number, f"[unused{number}]") for number in range(max(by_id) + 1)]
        if casing["lower_case"] is None:
            casing = {"lower_case": normalizer.get("lowercase"), "strip_accents": normalizer.get("strip_accents")}
    else:
        return None
    if casing["strip_accents"] is None:  # as `transformers` has it
        casing["strip_accents"] = casing["lower_case"]
    return Vocabulary.of(tokens, **casing)


def _weight_files(find: Finder, name: str) -> list[str]:
    if path := find(WEIGHTS):
        return [path]
    if not (index := find(WEIGHTS_INDEX)):
        raise UserError(
            f"{name} has no {WEIGHTS}. mtf-bert does not read pytorch_model.bin, since a pickle can run code: "
            "load a model that you trust in `transformers`, and save it again."
        )
    parts = {part: find(os.path.basename(part)) for part in set(read_json(index).get("weight_map", {}).values())}
    if missing := sorted(part for part, path in parts.items() if not path):
        raise UserError(f"{name} lacks {missing[0]}, which {WEIGHTS_INDEX} lists. Copy it again.")
    return [path for path in parts.values() if path]


def _read(path: str, key: str) -> np.ndarray:
    import safetensors

    with contextlib.suppress(ImportError):
        import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
    with safetensors.safe_open(path, "numpy") as file:  # for each tensor, so that the mapped pages are given back
        return file.get_tensor(key)


def _stored(paths: list[str]) -> dict[str, Stored]:
    import safetensors

    stored = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged, or is only a Git LFS pointer ({error}). Fetch it again.") from None
        for key, shape in shapes.items():
            modern = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))
            stored[modern] = Stored(shape, functools.partial(_read, path, key))
    if "cls.predictions.decoder.bias" in stored:
        stored.setdefault("cls.predictions.bias", stored["cls.predictions.decoder.bias"])
    return {key: each for key, each in stored.items() if not _TIED_OR_DERIVED.search(key)}


def hugging_face_source(name: str, find: Finder) -> Source:
    path = find("config.json")
    if path is None:
        raise UserError(
            f"{name} is neither a local path nor a model that the Hugging Face hub gave us. Check the name."
        )
    keys = read_json(path)
    model_type, config = _config(keys, name)
    heads, vocabulary = _heads(keys), _vocabulary(find, name)
    if (
        vocabulary
        and config.vocab_size - len(vocabulary) > 0
        and (path := find("added_tokens.json"))
        and read_json(path)
    ):
        warn(f"{name} has added tokens, which mtf-bert splits into word pieces like any other text.")
    stored = _stored(_weight_files(find, name))
    prefix = encoder_prefix(model_type)
    naming = hugging_face_naming(model_type, heads, prefix if any(key.startswith(prefix) for key in stored) else "")
    tensors = naming.to_ours(stored, weight_shapes(config, heads), name)
    return Source(name, config, vocabulary, lambda: tensors, heads)
