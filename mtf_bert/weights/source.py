"""What a source of weights holds."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head
from mtf_bert.config.lora import Lora
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.tokenization.vocabulary import Vocabulary

SHARD_BYTES = 1_500_000_000


def summarise(names: Iterable[str]) -> str:
    """Variables by the layer that they belong to, with all blocks as one."""
    layers = [*dict.fromkeys(re.sub(r"(?<=[_.])\d+(?=[/.])", "*", re.sub(r"[/.]\w+$", "", name)) for name in names)]
    return ", ".join(layers[:12]) + (", ..." if len(layers) > 12 else "") if layers else "none"


def shards(tensors: Mapping[str, Stored]) -> list[dict[str, Stored]]:
    """Groups that are small enough to hold in memory while writing."""
    groups: list[dict[str, Stored]] = []
    room = 0
    for name, stored in tensors.items():
        size = 4 * math.prod(stored.shape)
        if size > room:
            groups.append({})
            room = SHARD_BYTES
        groups[-1][name] = stored
        room -= size
    return groups


class OwnTask(NamedTuple):
    """What a run remembers of the user's `Task`."""

    name: str = "MyTask"
    feature_examples: Mapping[str, Any] = {}
    """Zeros, of the type and size that each feature had in training."""


class Adapter(NamedTuple):
    """The two parts of a model that was trained with LoRA."""

    lora: Lora
    base_name: str
    base: Callable[[], Mapping[str, Stored]]
    own: Callable[[], Mapping[str, Stored]]
    """The thin matrices, and whatever was trained whole."""


@dataclass(frozen=True)
class Source:
    name: str
    config: BertConfig
    vocabulary: Vocabulary | None
    tensors: Callable[[], Mapping[str, Stored]]
    """Weights under our names and shapes; those that we have no name for keep their own. It may load TensorFlow."""
    heads: Mapping[str, Head] = field(default_factory=dict)
    max_seq_length: int | None = None
    """The length that it was trained at, if it says. `length.max_length` decides what is used."""
    has_training_state: bool = False
    """Whether `tensors` also gives the optimizer's."""
    embedder: Embedder | None = None
    embedder_fault: str = ""
    """Why its own way of embedding can't be used. Its encoder still can be."""
    own_task: OwnTask | None = None
    head_fault: str = ""
    """Why the head that it was saved with is not among its `heads`."""
    carried_keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys of its config.json that a converted model keeps, whether or not they matter here."""
    commit: str | None = None
    """The commit on the hub that it was read from."""
    adapter: Adapter | None = None
    """Its `tensors` have the adapter merged in, unless a run is to go on training it."""

    @property
    def pinned_name(self) -> str:
        """Its name, with the commit if it came from the hub."""
        return f"{self.name.partition('@')[0]}@{self.commit}" if self.commit else self.name

    def required_embedder(self) -> Embedder:
        """Returns its own way of embedding, or else the mean. In a causal model only the last token sees all."""
        if self.embedder_fault:
            raise UserError(self.embedder_fault)
        return self.embedder or Embedder(pooling=("lasttoken" if self.config.causal_attention else "mean",))

    def required_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise UserError(f"{self.name} comes with no vocabulary. Give the one it was trained with: --vocab_file.")
        return self.vocabulary

    def head(self, name: str | None = None) -> tuple[str, Head]:
        """The head of that name, or the only one."""
        if self.own_task:
            raise UserError(
                f"{self.name} was trained with a task of your own, and its head needs that code.\n"
                f"Give `load` task={self.own_task.name}(), or give the command --task file.py:{self.own_task.name}."
            )
        if self.head_fault:
            raise UserError(self.head_fault)
        if not self.heads:
            raise UserError(f"{self.name} has no fine-tuned head. Fine-tune it first, with `mtf-bert finetune`.")
        if name is None and len(self.heads) == 1:
            (name,) = self.heads
        if name is None or name not in self.heads:
            raise UserError(f"choose one of the heads of {self.name} with --head: {', '.join(self.heads)}.")
        return name, self.heads[name]
