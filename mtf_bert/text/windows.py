"""Turns text into a model's rows, cutting what is too long into windows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mtf_bert.messages import warn
from mtf_bert.storage.decoding import SURROGATES
from mtf_bert.text.tokenizer import model_tokenizer
from mtf_bert.text.vocabulary import CLS, SEP, Vocabulary

Row = dict[str, Any]
"""One row's features, unpadded. Keys that start with an underscore stay on the host."""
TOKEN_INPUTS = ("input_ids", "input_mask", "segment_ids")


class Tokens(NamedTuple):
    """Of one text, without special tokens."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    word_ids: Sequence[int | None]


def windows(length: int, room: int, stride: int | None) -> list[range]:
    """Ranges of at most `room` that start `stride` apart and leave nothing out. The default stride is half the room."""
    step = min(stride or max(room // 2, 1), room)
    return [range(start, min(start + room, length)) for start in range(0, max(length - room, 0) + step, step)]


def warn_of_cuts(rows: Sequence[Sequence[Row]], length: int, where: str, fix: str = "Raise max_seq_length") -> None:
    """`rows` has each example's."""
    if count := sum(bool(own and own[0].get("_is_cut")) for own in rows):
        warn(
            f"{count:,} of {len(rows):,} texts {where} were cut short to fit {length} tokens. {fix} to read them whole."
        )


class Tokenizer:
    """Text to rows of at most `max_seq_length` tokens."""

    def __init__(self, vocabulary: Vocabulary, max_seq_length: int) -> None:
        self.vocabulary, self.max_seq_length = vocabulary, max_seq_length
        self._tokenizer = model_tokenizer(vocabulary)
        self.tokenize = functools.lru_cache(maxsize=64)(self._tokenize)  # a passage comes with each of its questions

    def _tokenize(self, text: str) -> Tokens:
        found = self._tokenizer.encode(SURROGATES.sub("\ufffd", text), add_special_tokens=False)
        return Tokens(found.ids, found.offsets, found.word_ids)

    def room(self, segments: int) -> int:
        return self.max_seq_length - 1 - segments

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Row:
        ids = self.vocabulary.ids
        first, second = [ids[CLS], *first, ids[SEP]], [] if second is None else [*second, ids[SEP]]
        return {"input_ids": first + second, "segment_ids": [0] * len(first) + [1] * len(second)}

    def row(self, text: str, pair: str | None = None) -> Row:
        """One row. The longer text is cut first, as in `transformers`."""
        first = self.tokenize(text).ids
        if pair is None:
            return self.join(first[: self.room(1)]) | {"_is_cut": len(first) > self.room(1)}
        second, room = self.tokenize(pair).ids, self.room(2)
        half = (room + (len(first) > len(second))) // 2
        kept = first[: max(room - len(second), half)]
        return self.join(kept, second[: room - len(kept)]) | {"_is_cut": len(first) + len(second) > room}

    def windowed_rows(self, text: str, pair: str | None, stride: int | None) -> list[Row]:
        """Windows over the longer text, each beside the shorter, which gets at most half a row."""
        first = self.tokenize(text).ids
        if pair is None:
            return [self.join(first[each.start : each.stop]) for each in windows(len(first), self.room(1), stride)]
        second, room = self.tokenize(pair).ids, self.room(2)
        is_swapped = len(first) > len(second)
        short, long = (second, first) if is_swapped else (first, second)
        kept = short[: room // 2]
        parts = (long[each.start : each.stop] for each in windows(len(long), room - len(kept), stride))
        return [
            self.join(*((part, kept) if is_swapped else (kept, part))) | {"_is_cut": kept != short} for part in parts
        ]
