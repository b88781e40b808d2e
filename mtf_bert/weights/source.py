"""What a source of weights holds. Finding out needs no TensorFlow; reading its tensors may."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtf_bert.config.bert import BertConfig
from mtf_bert.messages import UserError
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.text.vocabulary import Vocabulary, read_tokens


class Stored(NamedTuple):
    """A tensor that is read only when asked for, so that a model streams through memory."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Source:
    name: str
    config: BertConfig
    vocabulary: Vocabulary | None
    tensors: Callable[[], Mapping[str, Stored]]
    """Weights under our names and shapes; those that we have no name for keep their own."""


def run_source(folder: RunFolder, prefix: str) -> Source:
    def tensors() -> Mapping[str, Stored]:
        from mtf_bert.weights.checkpoint import checkpoint_weights

        return checkpoint_weights(prefix)

    description = folder.description() or {}
    casing = description["casing"]
    vocabulary = Vocabulary.of(read_tokens(folder.file(run_folder.VOCABULARY)), **casing) if casing else None
    return Source(prefix, BertConfig.from_dict(description["model"], folder.path), vocabulary, tensors)


def open_source(name: str) -> Source:
    path = files.absolute(name)
    parent, last = posixpath.split(path)
    if last == "latest" and not files.exists(path):
        path = parent
    is_folder = files.is_folder(path)
    folder = RunFolder(path if is_folder else parent)
    if not folder.description():
        raise UserError(f"{name} is not a run folder or a checkpoint in one. Check the path.")
    prefix = folder.latest_checkpoint() if is_folder else path.removesuffix(".index")
    if prefix is None or not files.exists(f"{prefix}.index"):
        raise UserError(f"there is no checkpoint at {name}. Name a run folder that has saved one.")
    return run_source(folder, prefix)
