"""Reads and writes the modules that sentence-transformers puts after an encoder."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.embedder import NORMALIZE, POOLINGS, Embedder, VectorLayer
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, quote
from mtf_bert.storage import files
from mtf_bert.storage.decoding import read_text
from mtf_bert.storage.structured import parse_json, read_json, typed, write_json
from mtf_bert.tokenization.pretrained import Finder
from mtf_bert.weights.hugging_face.tensor_files import read_weights, write_weights
from mtf_bert.weights.source import Source

MODULES, ENCODER, OPTIONS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_MOST_CHARACTERS = 1 << 20
_OLDER_POOLINGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_POOLING_KEYS = {mode: f"pooling_mode_{key}" for mode, key in zip(POOLINGS, _OLDER_POOLINGS, strict=True)}
_CLASSES = {"dense": "Dense", "layer_norm": "LayerNorm", "normalize": "Normalize"}
_ACTIVATIONS = {
    "tanh": "activation.Tanh",
    "linear": "linear.Identity",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
}
_TENSORS = {
    "kernel": "linear.weight",
    "bias": "linear.bias",
    "layer_norm/scale": "norm.weight",
    "layer_norm/bias": "norm.bias",
}
_VECTOR = "sentence_embedding"


def _refusal(name: str, what: str) -> UserError:
    return UserError(
        f"{name} embeds with {what}, which mtf-bert does not have.\n"
        f"Use sentence-transformers for it, or remove its {MODULES} to pool its encoder's states by their mean."
    )


def _listed(path: str, name: str) -> list[tuple[str, str]]:
    """Returns the class and the folder of each module after the encoder. Dropout does nothing to a trained model."""
    modules, found = parse_json(read_text(path, _MOST_CHARACTERS), path, 1), []
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise UserError(f"{path} must be a list of modules, each with a type and a path. Fetch it again.")
    for module in modules:
        kind, folder = (typed(module, key, str, path) or "" for key in ("type", "path"))
        if not re.fullmatch(r"(\w[\w.-]*)?", folder):
            raise UserError(f"{path} places a module at {quote(folder)}, which is no folder beside it. Correct that.")
        found.append((kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder))
    found = [each for each in found if each[0] != "Dropout"]
    for place, (kind, _) in enumerate(found):
        if kind not in (("Transformer",), ("Pooling",), _CLASSES.values())[min(place, 2)]:
            raise _refusal(name, f"the module {quote(kind)} in place {place + 1}")
    if not found[1:]:
        raise UserError(f"{path} lists no Pooling module. Add one, or remove the file to pool by the mean.")
    return found[1:]


def _keys(find: Finder, file: str, name: str | None = None) -> dict[str, Any]:
    """Returns a file's content. It may be absent unless the `name` of its model is given."""
    if not (path := find(file)) and name:
        raise UserError(f"{name} lacks {file}, which its {MODULES} calls for. Copy it again.")
    return read_json(path) if path else {}


def _pooling(keys: Mapping[str, Any], file: str, name: str) -> tuple[str, ...]:
    modes = typed(keys, "pooling_mode", str | list, file)
    modes = [modes] if isinstance(modes, str) else modes
    modes = modes or [mode for mode, key in _POOLING_KEYS.items() if typed(keys, key, int, file)] or ["mean"]
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise _refusal(name, f"the pooling {quote(unknown[0])}")
    return tuple(modes)


def _layer(kind: str, folder: str, find: Finder, name: str) -> VectorLayer:
    file = f"{folder}/config.json"
    keys = _keys(find, file, name) if kind == "Dense" else {}
    if keys.get("use_residual"):
        raise _refusal(name, "a Dense module with use_residual")
    if {keys.get("module_input_name") or _VECTOR, keys.get("module_output_name") or _VECTOR} != {_VECTOR}:
        raise _refusal(name, f"a Dense module that is not for the {_VECTOR}")
    if kind != "Dense":
        return NORMALIZE if kind == "Normalize" else VectorLayer("layer_norm")
    theirs = (typed(keys, "activation_function", str, file) or "Tanh").rpartition(".")[2]
    activation = next((ours for ours, each in _ACTIVATIONS.items() if each.endswith(f".{theirs}")), None)
    if activation is None:
        raise _refusal(name, f"the activation {quote(theirs)}")
    return VectorLayer("dense", typed(keys, "out_features", int, file) or 0, activation, bool(keys.get("bias", True)))


def _options(find: Finder) -> dict[str, Any]:
    encoder, options = _keys(find, ENCODER), _keys(find, OPTIONS)
    prompts, default = (
        typed(options, "prompts", dict, OPTIONS) or {},
        typed(options, "default_prompt_name", str, OPTIONS),
    )
    if not all(isinstance(each, str | None) for each in prompts.values()) or default not in (None, *prompts):
        raise UserError(f"the prompts in {OPTIONS} must be texts, and have its default_prompt_name. Correct them.")
    sizes = typed(encoder, "max_seq_length", int, ENCODER), typed(options, "truncate_dim", int, OPTIONS)
    if any(size is not None and size < least for size, least in zip(sizes, (5, 1), strict=True)):
        raise UserError(f"max_seq_length in {ENCODER} must be at least 5, and truncate_dim at least 1. Correct them.")
    return {
        "prompts": {key: text or "" for key, text in prompts.items()},
        "default_prompt_name": default,
        "lower_case": bool(typed(encoder, "do_lower_case", int, ENCODER)),
        "max_seq_length": sizes[0],
        "dimensions": sizes[1],
        "similarity": typed(options, "similarity_fn_name", str, OPTIONS) or "cosine",
    }


def _transposed(stored: Stored) -> Stored:
    return stored.changed(stored.shape[::-1], lambda x: np.ascontiguousarray(x.T, np.float32))


def _layer_tensors(embedder: Embedder, hidden_size: int, scope: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns our name and shape for each of their tensors in one layer."""
    shapes = embedder.weight_shapes(hidden_size)
    return {theirs: (name, shapes[name]) for ours, theirs in _TENSORS.items() if (name := f"{scope}/{ours}") in shapes}


def _read(source: Source, find: Finder, path: str) -> Source:
    name, ((_, folder), *modules) = source.name, _listed(path, source.name)
    pooling, options = _keys(find, f"{folder}/config.json", name), _options(find)
    length = options.pop("max_seq_length") or source.max_seq_length or source.config.max_position_embeddings
    embedder = Embedder(
        _pooling(pooling, f"{folder}/config.json", name),
        tuple(_layer(kind, folder, find, name) for kind, folder in modules),
        include_prompt=bool(pooling.get("include_prompt", True)),
        **options,
    )
    own = {}
    for scope, (_, folder) in zip(embedder.inner_layers, modules, strict=False):
        if wanted := _layer_tensors(embedder, source.config.d_model, scope):
            stored = read_weights(lambda file, folder=folder: find(f"{folder}/{file}"), f"{name}/{folder}")  # type: ignore[misc]
            for theirs, (ours, shape) in wanted.items():
                if theirs not in stored or stored[theirs].shape != shape[::-1]:
                    raise UserError(f"{name}/{folder} has no {theirs} of shape {list(shape[::-1])}. Fetch it again.")
                own[ours] = _transposed(stored[theirs])
    return replace(source, embedder=embedder, max_seq_length=length, tensors=lambda: {**source.tensors(), **own})


def with_modules(source: Source, find: Finder) -> Source:
    """Returns the source with its embedder, if it has one. A fault there waits until someone embeds."""
    try:
        return _read(source, find, path) if (path := find(MODULES)) else source
    except UserError as error:
        return replace(source, embedder_fault=str(error))


def _pooling_keys(embedder: Embedder, hidden_size: int) -> dict[str, Any]:
    """Every release reads the older form, but that fixes the order of several poolings."""
    is_in_order = embedder.pooling == tuple(mode for mode in POOLINGS if mode in embedder.pooling)
    older = {key: mode in embedder.pooling for mode, key in _POOLING_KEYS.items()}
    modes = older if is_in_order else {"pooling_mode": embedder.pooling}
    return {"word_embedding_dimension": hidden_size, **modes, "include_prompt": embedder.include_prompt}


def write_modules(source: Source, folder: str) -> list[str]:
    """Makes a folder that holds an encoder one that `SentenceTransformer` opens. Returns the weights that it wrote."""
    embedder, hidden_size, tensors = source.required_embedder(), source.config.d_model, source.tensors()
    classes = ["Transformer", "Pooling", *(_CLASSES[layer.kind] for layer in embedder.layers)]
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(classes) if n)]
    for path in paths:
        files.make_folder(os.path.join(folder, path))
    write_json(os.path.join(folder, paths[1], "config.json"), _pooling_keys(embedder, hidden_size))
    for (scope, layer), path in zip(embedder.inner_layers.items(), paths[2:], strict=False):
        if own := _layer_tensors(embedder, hidden_size, scope):
            width = next(iter(own.values()))[1][0]
            activation = f"torch.nn.modules.{_ACTIVATIONS[layer.activation]}"
            dense = {
                "in_features": width,
                "out_features": layer.width,
                "bias": layer.has_bias,
                "activation_function": activation,
            }
            write_json(os.path.join(folder, path, "config.json"), dense if layer.width else {"dimension": width})
            write_weights(
                {key: _transposed(tensors[ours]) for key, (ours, _) in own.items()}, os.path.join(folder, path)
            )
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(zip(classes, paths, strict=True))
    ]
    length = source.max_seq_length
    options = {"prompts": embedder.prompts, "default_prompt_name": embedder.default_prompt_name}
    options |= {"similarity_fn_name": embedder.similarity, "truncate_dim": embedder.dimensions}  # type: ignore[dict-item]
    write_json(os.path.join(folder, MODULES), modules)
    write_json(os.path.join(folder, ENCODER), {"max_seq_length": length, "do_lower_case": embedder.lower_case})
    write_json(os.path.join(folder, OPTIONS), options)
    return list(embedder.weight_shapes(hidden_size))
