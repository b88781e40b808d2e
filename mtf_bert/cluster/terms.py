"""What the processes of a run must agree on: versions, settings and data."""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_bert import __version__, world
from mtf_bert.config.declare import declared
from mtf_bert.messages import UserError, quote
from mtf_bert.storage import files

_OWN_TO_A_PROCESS = ("process_index", "process_count", "coordinator", "retry_seconds", "verbose_logging")
_MAY_BE_FILES = ("bert_config_file", "init_checkpoint", "layout")
_SAMPLE_BYTES = 1 << 20


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))


def _content(patterns: Sequence[str], flag: str) -> str:
    """Describes files by their sizes, and by the first, middle and last megabyte of each, wherever they lie."""
    try:
        paths = [path for match in files.match(patterns, flag) for path in _files_under(match) if os.path.isfile(path)]
    except UserError:
        return "missing"
    digest, total = hashlib.sha256(), 0
    for path in paths:
        total += (size := os.path.getsize(path))
        with open(path, "rb") as file:
            for start in dict.fromkeys(max(size - _SAMPLE_BYTES, 0) * half // 2 for half in range(3)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"{len(paths):,} file{'s' * (len(paths) != 1)} of {total:,} bytes (digest {digest.hexdigest()[:8]})"


def require_same_files(paths: Sequence[str], flag: str) -> None:
    """Is for the files that a resume remembers, which were not compared when the processes joined."""
    if world.current().size > 1:
        content = _content([path for path in paths if not files.is_remote(path)], flag)
        world.require_same(f"the files of --{flag}", content, "Give all the same copy.")


def _plain(value: Any) -> Any:
    """Returns a form that processes can compare. An object's `repr` may hold its address, which differs among them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return vars(value) if dataclasses.is_dataclass(value) else type(value).__name__


def terms_of(cls: Any, chosen: Mapping[str, Any], task: str, examples: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    terms = {"the job": task, "mtf-bert": __version__, "JAX": importlib.metadata.version("jaxlib")}
    for name, value in chosen.items():
        setting, values = declared(cls)[name], value if isinstance(value, tuple) else (value,)
        is_input = (setting.is_path and name != "output_dir") or (name in _MAY_BE_FILES and os.path.exists(value))
        if is_input and not any(map(files.is_remote, values)):
            terms[f"--{name}"] = _content(values, name)
        elif name not in _OWN_TO_A_PROCESS and value != setting.default:
            terms[f"--{name}"] = quote(",".join(values) if isinstance(value, tuple) else value, 1000)
    for name, listed in examples.items():
        if listed:
            digest = hashlib.sha256(json.dumps(list(listed), default=_plain, skipkeys=True).encode())
            terms[name] = f"{len(listed):,} examples (digest {digest.hexdigest()[:8]})"
    return terms
