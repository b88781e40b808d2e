"""The two files in which sentence-transformers says how a model reads text, and what it makes of its outputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtf_bert.config.embedder import ROLE_NAMES
from mtf_bert.config.foreign_keys import refuse_other_keys, require_values, warn_of_unknown_keys
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.messages import UserError, quote
from mtf_bert.storage.structured import read_json, typed, write_json
from mtf_bert.tokenization.pretrained import Finder

ENCODER, OPTIONS = "sentence_bert_config.json", "config_sentence_transformers.json"
EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
STATES, LOGITS = "feature-extraction", "sequence-classification"
ROLES = ("text", "query", "document")
_OLDER_ENCODERS = [f"sentence_{family}_config.json" for family in ("roberta", "distilbert", "camembert", "xlm-roberta")]
# For each task: the encoder's output, and the name under which the next module gets it.
_OUTPUTS = {STATES: ("last_hidden_state", "token_embeddings"), LOGITS: ("logits", "scores")}
_ENCODER_KEYS = """
    max_seq_length query_length document_length do_lower_case transformer_task modality_config module_output_name
    processing_kwargs model_kwargs model_args processor_kwargs tokenizer_args config_kwargs config_args
    unpad_inputs backend
""".split()  # noqa: SIM905
_OPTION_KEYS = """
    model_type prompts default_prompt_name similarity_fn_name truncate_dim activation_fn
    __version__ requirements keep_in_fp32_modules
""".split()  # noqa: SIM905
_HOW_TO_LOAD = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "device_map")
_PROCESSING_KEYS = ("max_length", "truncation", "add_special_tokens", "padding", "padding_side", "pad_to_multiple_of")
_PROCESSING_DEFAULTS = {"return_tensors": "pt", "return_attention_mask": True, "stride": 0}
_OTHER_MEDIA = ("audio", "image", "video", "chat_template")
_TRUNCATIONS = ("longest_first", "only_first", "only_second")
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_ACTIVATIONS = {
    "linear": "linear.Identity",
    "sigmoid": "activation.Sigmoid",
    "tanh": "activation.Tanh",
    "softmax": "activation.Softmax",
}


class UnknownActivation(UserError):
    """It spoils only the head or the module that names it."""


@dataclass(frozen=True)
class SentenceSettings:
    model_type: str = EMBEDDER
    task: str = STATES
    lengths: Mapping[str, int] = field(default_factory=dict)
    """The most tokens for each of the `ROLES` that does not go by the tokenizer's limit."""
    truncation: str | None = "longest_first"
    special_tokens: bool = True
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"
    dimensions: int | None = None
    activation: str | None = None
    config_keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys that overrule those of config.json."""
    tokenizer_keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys that overrule those of tokenizer_config.json."""


def torch_class(activation: str, classes: Mapping[str, str] = _ACTIVATIONS) -> str:
    return f"torch.nn.modules.{classes[activation]}"


def activation_named(path: str, file: str, classes: Mapping[str, str] = _ACTIVATIONS) -> str:
    """Returns our name for one of PyTorch's `classes`."""
    name = path.rpartition(".")[2] if path.startswith("torch.") else path
    for ours, theirs in classes.items():
        if theirs.rpartition(".")[2] == name:
            return ours
    raise UnknownActivation(f"{file} names the activation {quote(name)}, which mtf-bert does not have.")


def _size(keys: Mapping[str, Any], key: str, least: int, file: str) -> int | None:
    size = typed(keys, key, int, file)
    if size is not None and size < least:
        raise UserError(f"{file} has {size} for {key}, which must be at least {least}. Correct it.")
    return size


def _arguments(keys: Mapping[str, Any], name: str, older_name: str, file: str) -> dict[str, Any]:
    given = typed(keys, older_name, dict, file) or typed(keys, name, dict, file) or {}
    return {key: value for key, value in given.items() if key not in _HOW_TO_LOAD}


def _processing(keys: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Returns the arguments with which the tokenizer is called."""
    by_medium, place = typed(keys, "processing_kwargs", dict, file) or {}, f"processing_kwargs in {file}"
    warn_of_unknown_keys(by_medium, ("text", "common", *_OTHER_MEDIA), place)
    arguments = (typed(by_medium, "text", dict, place) or {}) | (typed(by_medium, "common", dict, place) or {})
    require_values(arguments, _PROCESSING_DEFAULTS, place)
    refuse_other_keys(arguments, (*_PROCESSING_KEYS, *_PROCESSING_DEFAULTS), place)
    return arguments


def _truncation(arguments: Mapping[str, Any], file: str) -> str | None:
    asked = typed(arguments, "truncation", bool | str, file)
    if asked in (False, "do_not_truncate"):
        return None
    if asked not in (None, True, *_TRUNCATIONS):
        raise UserError(f"{file} has {quote(asked)} for truncation. Use one of: {', '.join(_TRUNCATIONS)}.")
    return asked if isinstance(asked, str) else _TRUNCATIONS[0]


def _lengths(keys: Mapping[str, Any], arguments: Mapping[str, Any], file: str) -> dict[str, int]:
    if for_all := _size(arguments, "max_length", 3, file):
        return dict.fromkeys(ROLES, min(for_all, MAX_SEQ_LENGTH))
    usual = _size(keys, "max_seq_length", 3, file)
    if "model_max_length" in _arguments(keys, "processor_kwargs", "tokenizer_args", file):
        usual = None
    lengths = {"text": usual} | {role: _size(keys, f"{role}_length", 3, file) or usual for role in ROLE_NAMES}
    return {role: min(length, MAX_SEQ_LENGTH) for role, length in lengths.items() if length}


def _modalities(task: str) -> dict[str, Any]:
    output, passed_on_as = _OUTPUTS[task]
    return {
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": passed_on_as,
    }


def _encoder_settings(find: Finder) -> dict[str, Any]:
    path = next(filter(None, map(find, [ENCODER, *_OLDER_ENCODERS])), None)
    if path is None:
        return {}
    keys = read_json(path)
    task = typed(keys, "transformer_task", str, path) or STATES
    if task not in _OUTPUTS:
        raise UserError(f"{path} has the transformer_task {quote(task)}, and mtf-bert has only {', '.join(_OUTPUTS)}.")
    require_values(keys, _modalities(task), path)
    refuse_other_keys(keys, _ENCODER_KEYS, path)
    refuse_other_keys(_arguments(keys, "model_kwargs", "model_args", path), (), f"model_kwargs in {path}")
    arguments = _processing(keys, path)
    return {
        "task": task,
        "lengths": _lengths(keys, arguments, path),
        "truncation": _truncation(arguments, path),
        "special_tokens": typed(arguments, "add_special_tokens", bool, path) is not False,
        "lower_case": bool(typed(keys, "do_lower_case", int, path)),
        "config_keys": _arguments(keys, "config_kwargs", "config_args", path),
        "tokenizer_keys": _arguments(keys, "processor_kwargs", "tokenizer_args", path),
    }


def _model_settings(find: Finder) -> dict[str, Any]:
    if not (path := find(OPTIONS)):
        return {}
    keys = read_json(path)
    model_type = typed(keys, "model_type", str, path) or EMBEDDER
    if model_type not in (EMBEDDER, CROSS_ENCODER):
        raise UserError(f"{path} has the model_type {quote(model_type)}, which mtf-bert does not have.")
    warn_of_unknown_keys(keys, _OPTION_KEYS, path)
    prompts, default = typed(keys, "prompts", dict, path) or {}, typed(keys, "default_prompt_name", str, path)
    if not all(isinstance(each, str | None) for each in prompts.values()) or default not in (None, *prompts):
        raise UserError(f"the prompts in {path} must be texts, and have its default_prompt_name. Correct them.")
    similarity = typed(keys, "similarity_fn_name", str, path)
    activation = typed(keys, "activation_fn", str, path)
    return {
        "model_type": model_type,
        "prompts": {name: text or "" for name, text in prompts.items()},
        "default_prompt_name": default,
        "similarity": similarity if similarity in _SIMILARITIES else "cosine",  # as `SentenceTransformer` takes it
        "dimensions": _size(keys, "truncate_dim", 1, path),
        "activation": activation_named(activation, path) if activation else None,
    }


def is_cross_encoder(find: Finder) -> bool:
    path = find(OPTIONS)
    return path is not None and read_json(path).get("model_type") == CROSS_ENCODER


def read_settings(in_model: Finder, in_encoder: Finder) -> SentenceSettings:
    return SentenceSettings(**_model_settings(in_model), **_encoder_settings(in_encoder))


def write_settings(settings: SentenceSettings, folder: str) -> None:
    """Leaves out what is at its default, since an earlier sentence-transformers refuses a key that it lacks."""
    usual = settings.lengths["text"]
    encoder: dict[str, Any] = {"max_seq_length": usual, "do_lower_case": settings.lower_case}
    encoder |= {f"{role}_length": length for role, length in settings.lengths.items() if length != usual}
    arguments: dict[str, Any] = {}
    if settings.truncation != _TRUNCATIONS[0]:
        arguments["truncation"] = settings.truncation
    if not settings.special_tokens:
        arguments["add_special_tokens"] = False
    if arguments:
        encoder["processing_kwargs"] = {"text": arguments}
    prompts = dict(settings.prompts)
    options: dict[str, Any] = {
        "model_type": settings.model_type,
        "prompts": prompts,
        "default_prompt_name": settings.default_prompt_name,
    }
    if settings.model_type == CROSS_ENCODER:
        encoder |= {"transformer_task": settings.task, **_modalities(settings.task)}
        options["activation_fn"] = torch_class(settings.activation or "linear")
    else:
        options |= {"similarity_fn_name": settings.similarity, "truncate_dim": settings.dimensions}
        if known := [name for name in ROLE_NAMES["document"] if name in prompts]:
            prompts["document"] = prompts[known[0]]  # the only name that `encode_document` is sure to look up
    write_json(os.path.join(folder, ENCODER), encoder)
    write_json(os.path.join(folder, OPTIONS), options)
