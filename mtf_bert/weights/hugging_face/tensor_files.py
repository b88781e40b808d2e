"""Reads and writes safetensors files. A pickle is left to PyTorch's own loader, which runs no code."""

import contextlib
import functools
import importlib.metadata
import os
import re
import zipfile
from collections.abc import Mapping

import numpy as np

from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_json, typed, write_json
from mtf_bert.tokenization.pretrained import Finder
from mtf_bert.weights.hugging_face.finder import WEIGHTS, WEIGHTS_INDEX, Hub
from mtf_bert.weights.source import shards

TIED_OR_DERIVED = re.compile(r"position_ids$|(decoder|vocab_projector|generator_lm_head)\.weight$|decoder\.bias$")
_FLOATS = ("F16", "BF16", "F32", "F64")
_PICKLE = "pytorch_model.bin"


def _weight_files(find: Finder, name: str, whole: str) -> dict[str, set[str]]:
    """Returns the file `whole`, or else each of its parts with the tensors that the index places in it."""
    if path := find(whole):
        return {path: set()}
    if not (index := find(f"{whole}.index.json")):
        return {}
    places = typed(read_json(index), "weight_map", dict, index)
    if not places:
        raise UserError(f"{index} lists no weights in its weight_map. Fetch it again.")
    listed: dict[str, set[str]] = {}
    for key, part in places.items():
        listed.setdefault(os.path.basename(str(part)), set()).add(key)
    found = {}
    for part in sorted(listed):
        if not (path := find(part)):
            raise UserError(f"{name} lacks {part}, which {os.path.basename(index)} lists. Copy it again.")
        found[path] = listed[part]
    return found


def _read(path: str, key: str) -> np.ndarray:
    import safetensors

    with contextlib.suppress(ImportError):
        import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
    with safetensors.safe_open(path, "numpy") as file:  # for each tensor, so that the mapped pages are given back
        return file.get_tensor(key)


def _quantized(path: str, key: str, dtype: object) -> UserError:
    return UserError(f"{path} holds {key} as {dtype}, so it is quantized. Use the model's float weights.")


def in_safetensors(path: str) -> dict[str, Stored]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            headers = {key: (tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or is only a Git LFS pointer ({error}). Fetch it again.") from None
    for key, (_, dtype) in headers.items():
        if key.endswith(".weight") and dtype not in _FLOATS:
            raise _quantized(path, key, dtype)
    return {key: Stored(shape, functools.partial(_read, path, key)) for key, (shape, _) in headers.items()}


def _in_pickle(path: str) -> dict[str, Stored]:
    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        floats = {key: each.is_floating_point() for key, each in tensors.items()}
    except Exception:  # it raises many kinds, and its own message advises running the pickle's code
        raise UserError(f"{path} is damaged, or holds more than tensors. Fetch it again, or use safetensors.") from None
    for key, is_float in floats.items():
        if key.endswith(".weight") and not is_float:
            raise _quantized(path, key, tensors[key].dtype)

    def read(key: str) -> np.ndarray:
        return tensors[key].detach().float().numpy()

    return {key: Stored(tuple(each.shape), functools.partial(read, key)) for key, each in tensors.items()}


def _require_torch(name: str) -> None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        version = "0.0"
    if tuple(map(int, version.split(".")[:2])) < (2, 6):  # before that, a pickle could get past `weights_only`
        raise UserError(
            f"{name} has no {WEIGHTS}. Its {_PICKLE} needs PyTorch 2.6 or later: pip install '.[torch]' in the clone."
        )


def read_weights(find: Finder, name: str) -> dict[str, Stored]:
    paths, read_file = _weight_files(find, name, WEIGHTS), in_safetensors
    if not paths and isinstance(find, Hub) and (converted := find.converted()):
        paths = _weight_files(converted, name, WEIGHTS)
    if not paths and (paths := _weight_files(find, name, _PICKLE)):
        _require_torch(name)
        read_file = _in_pickle
    if not paths:
        raise UserError(f"{name} has no {WEIGHTS} and no {_PICKLE}. Name the folder that holds the weights.")
    stored, listed = {}, set[str]().union(*paths.values())
    for path, expected in paths.items():
        tensors = read_file(path)
        if missing := sorted(key for key in expected - tensors.keys() if not TIED_OR_DERIVED.search(key)):
            raise UserError(f"{path} lacks {missing[0]}, which the index places there. Fetch them both again.")
        for key, each in tensors.items():
            if key in expected or key not in listed:  # otherwise it is a stale copy of what another file holds
                stored[re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))] = each
    return stored


def write_weights(tensors: Mapping[str, Stored], folder: str, only_file: str | None = None) -> None:
    """Writes large models in shards, unless their format has an `only_file`."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    groups = [dict(tensors)] if only_file else shards(tensors)
    names = (
        [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
        if groups[1:]
        else [only_file or WEIGHTS]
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
