"""Reads and writes the modules that sentence-transformers puts after an encoder."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.config.embedder import NORMALIZE, POOLINGS, Embedder, VectorLayer
from mtf_bert.config.foreign_keys import refuse_other_keys, require_values, warn_of_unknown_keys
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, quote
from mtf_bert.plain.weights import embedder_weights
from mtf_bert.storage import files
from mtf_bert.storage.decoding import read_text
from mtf_bert.storage.structured import parse_json, read_json, typed, write_json
from mtf_bert.tokenization.pretrained import Finder
from mtf_bert.weights.hugging_face.finder import below
from mtf_bert.weights.hugging_face.sentence_settings import activation_named, torch_class
from mtf_bert.weights.hugging_face.tensor_files import read_weights, write_weights

MODULES = "modules.json"
VECTOR, SCORES = "sentence_embedding", "scores"
_MOST_CHARACTERS = 1 << 20
_OLDER_POOLINGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_POOLING_KEYS = {mode: f"pooling_mode_{key}" for mode, key in zip(POOLINGS, _OLDER_POOLINGS, strict=True)}
_CLASSES = {"dense": "Dense", "layer_norm": "LayerNorm", "normalize": "Normalize"}
_WIRING = ("module_input_name", "module_output_name")
_KEYS = {
    "Pooling": (
        *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
        *_POOLING_KEYS.values(),
    ),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_WIRING),
    "LayerNorm": ("dimension",),
    "Normalize": _WIRING,
}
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


class Module(NamedTuple):
    kind: str
    """The name of its class; in full, if sentence-transformers does not define it."""
    folder: str


def list_modules(path: str) -> list[Module]:
    """Returns the modules, the encoder first. Dropout does nothing to a trained model, and is left out."""
    listed, modules = parse_json(read_text(path, _MOST_CHARACTERS), path, 1), list[Module]()
    if not (listed and isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise UserError(f"{path} must be a list of modules, each with a type and a path. Fetch it again.")
    for keys in listed:
        warn_of_unknown_keys(keys, ("idx", "name", "path", "type", "kwargs"), path)
        kind, folder = (typed(keys, key, str, path) or "" for key in ("type", "path"))
        if not re.fullmatch(r"(\w[\w.-]*)?", folder):
            raise UserError(f"{path} places a module at {quote(folder)}, which is no folder beside it. Correct that.")
        kind = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        if kind != "Dropout" or not modules:
            modules.append(Module(kind, folder))
    return modules


def check_order(modules: Sequence[Module], name: str) -> None:
    for place, module in enumerate(modules):
        if module.kind not in (("Transformer",), ("Pooling",), _CLASSES.values())[min(place, 2)]:
            raise UserError(
                f"{name} has the module {quote(module.kind)} in place {place + 1}, which mtf-bert does not."
            )


def _config(module: Module, find: Finder, name: str) -> tuple[dict[str, Any], str]:
    """Returns a module's keys, and the name of their file."""
    file = f"{module.folder}/config.json"
    if module.kind in ("Pooling", "Dense"):
        if not (path := find(file)):
            raise UserError(f"{name} lacks {file}, which its {MODULES} calls for. Copy it again.")
        return read_json(path), path
    path = None
    with contextlib.suppress(UserError):  # few models have this file, and a cache may not know that it is absent
        path = find(file)
    return read_json(path) if path else {}, path or file


def _pooling(keys: Mapping[str, Any], file: str) -> tuple[str, ...]:
    refuse_other_keys(keys, _KEYS["Pooling"], file)
    modes = typed(keys, "pooling_mode", str | list, file)
    modes = [modes] if isinstance(modes, str) else modes
    modes = modes or [mode for mode, key in _POOLING_KEYS.items() if typed(keys, key, int, file)] or ["mean"]
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise UserError(f"{file} names the pooling {quote(unknown[0])}, which mtf-bert does not have.")
    return tuple(modes)


def _layer(kind: str, keys: Mapping[str, Any], file: str) -> VectorLayer:
    warn_of_unknown_keys(keys, _KEYS[kind], file)
    if kind != "Dense":
        return NORMALIZE if kind == "Normalize" else VectorLayer("layer_norm")
    require_values(keys, {"use_residual": False}, file)
    activation = activation_named(typed(keys, "activation_function", str, file) or "Tanh", file, _ACTIVATIONS)
    return VectorLayer("dense", typed(keys, "out_features", int, file) or 0, activation, bool(keys.get("bias", True)))


def read_modules(modules: Sequence[Module], find: Finder, name: str, output: str) -> Embedder:
    """Returns the pooling and the layers of the modules after the encoder, whose last result must be named `output`."""
    if not modules:
        raise UserError(f"the {MODULES} of {name} lists no Pooling module.")
    pooling, pooling_file = _config(modules[0], find, name)
    layers, latest = [], VECTOR
    for module in modules[1:]:
        keys, file = _config(module, find, name)
        read = keys.get("module_input_name") or VECTOR
        if read != latest:
            raise UserError(f"{file} has the module_input_name {quote(read)}, and mtf-bert passes on only {latest}.")
        latest = keys.get("module_output_name") or read
        layers.append(_layer(module.kind, keys, file))
    if latest != output:
        raise UserError(f"the last module of {name} has the module_output_name {quote(latest)}, and not {output}.")
    return Embedder(
        _pooling(pooling, pooling_file), tuple(layers), include_prompt=bool(pooling.get("include_prompt", True))
    )


def _transposed(stored: Stored) -> Stored:
    return stored.changed(stored.shape[::-1], lambda x: np.ascontiguousarray(x.T, np.float32))


def _layer_tensors(embedder: Embedder, hidden_size: int, scope: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns our name and shape for each of their tensors in one layer."""
    shapes = {name: each.shape for name, each in embedder_weights(embedder, hidden_size).items()}
    return {theirs: (name, shapes[name]) for ours, theirs in _TENSORS.items() if (name := f"{scope}/{ours}") in shapes}


def read_tensors(
    embedder: Embedder, hidden_size: int, layers: Sequence[Module], find: Finder, name: str
) -> dict[str, Stored]:
    """Returns the weights of the modules that follow the pooling, under our names."""
    tensors = {}
    for scope, (_, folder) in zip(embedder.inner_layers, layers, strict=False):
        if wanted := _layer_tensors(embedder, hidden_size, scope):
            stored = read_weights(below(find, folder), f"{name}/{folder}")
            for theirs, (ours, shape) in wanted.items():
                if theirs not in stored or stored[theirs].shape != shape[::-1]:
                    raise UserError(f"{name}/{folder} has no {theirs} of shape {list(shape[::-1])}. Fetch it again.")
                tensors[ours] = _transposed(stored[theirs])
    return tensors


def _pooling_keys(embedder: Embedder, hidden_size: int) -> dict[str, Any]:
    """Every release reads the older form, but that fixes the order of several poolings."""
    is_in_order = embedder.pooling == tuple(mode for mode in POOLINGS if mode in embedder.pooling)
    older = {key: mode in embedder.pooling for mode, key in _POOLING_KEYS.items()}
    modes = older if is_in_order else {"pooling_mode": embedder.pooling}
    return {"word_embedding_dimension": hidden_size, **modes, "include_prompt": embedder.include_prompt}


def _layer_keys(layer: VectorLayer, inputs: int) -> dict[str, Any]:
    if layer.kind == "layer_norm":
        return {"dimension": inputs}
    return {
        "in_features": inputs,
        "out_features": layer.width,
        "bias": layer.has_bias,
        "activation_function": torch_class(layer.activation, _ACTIVATIONS),
    }


def write_list(classes: Sequence[str], folder: str) -> list[str]:
    """Writes modules.json for the encoder and these classes after it. Returns the folder of each of those."""
    paths = [f"{place}_{kind}" for place, kind in enumerate(classes, 1)]
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(zip(["Transformer", *classes], ["", *paths], strict=True))
    ]
    write_json(os.path.join(folder, MODULES), modules)
    folders = [os.path.join(folder, path) for path in paths]
    for each in folders:
        files.make_folder(each)
    return folders


def write_modules(
    embedder: Embedder, hidden_size: int, tensors: Mapping[str, Stored], folder: str, output: str
) -> None:
    pooling, *folders = write_list(["Pooling", *(_CLASSES[layer.kind] for layer in embedder.layers)], folder)
    write_json(os.path.join(pooling, "config.json"), _pooling_keys(embedder, hidden_size))
    for (scope, layer), path in zip(embedder.inner_layers.items(), folders, strict=False):
        if own := _layer_tensors(embedder, hidden_size, scope):
            keys = _layer_keys(layer, next(iter(own.values()))[1][0])
            if path == folders[-1] and output != VECTOR:
                keys["module_output_name"] = output
            write_json(os.path.join(path, "config.json"), keys)
            write_weights({key: _transposed(tensors[ours]) for key, (ours, _) in own.items()}, path)
