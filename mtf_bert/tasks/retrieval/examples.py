"""The examples that the two tasks take, and rows that hold several texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtf_bert.graph.task import TEXT_LENGTHS
from mtf_bert.tokenization.tokenizer import Row


@dataclass(frozen=True)
class Group:
    """A query and its passages, to train on. The first is its positive. None fills the place of a missing negative."""

    query: str
    passages: tuple[str | None, ...]
    numbers: tuple[int, ...] = ()
    """Each different text has a number, from 1. These are the query's and the passages'."""
    score: float | None = None


@dataclass(frozen=True)
class Ranking:
    """A query and the passages to rank for it. The first `positives` of them are relevant."""

    query: str
    passages: tuple[str, ...]
    positives: int = 0


def several_texts(rows: Sequence[Row | None], features: Mapping[str, object]) -> Row:
    """Returns one row with these side by side. `cut_into_texts` takes it apart again, on the device."""
    lengths = [len(row["input_ids"]) if row else 0 for row in rows]
    present = [row for row in rows if row]
    joined = {name: [x for row in present for x in row[name]] for name in present[0] if not name.startswith("_")}
    cuts = {name: any(row.get(name) for row in present) for name in ("_is_cut", "_is_cut_by_model")}
    return {**joined, **features, "lengths": lengths, TEXT_LENGTHS: lengths, **cuts}
