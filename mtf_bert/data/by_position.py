"""Keeps the split of a run that began with records of format version 3 or below, which were split by position.

Those have no digests of their text, so their held-out rows are found in a changed corpus by their tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.seen import HELD_OUT, TRAIN
from mtf_bert.data.tfrecord import read_examples
from mtf_bert.text.corpus import Passage, last_word_break

Run = tuple[int, ...]
_KEY_TOKENS, _FEWEST_TOKENS = 3, 8


def assign_parts(passages: Iterable[Passage], fraction: float) -> Iterator[tuple[str, Passage]]:
    """Yields each passage with its part, training or evaluation.

    A whole document is held out whenever that stays within `fraction` so far, which spreads them over the corpus.
    """
    seen = held = 0
    waiting: Passage | None = None  # one behind, since the last may have to stand in
    for passage in passages:
        size = len(passage.text)
        seen += size
        if passage.is_first and passage.is_last and held + size <= fraction * seen:
            held += size
            yield HELD_OUT, passage
            continue
        if waiting:
            yield TRAIN, waiting
        waiting = passage
    if waiting is None:
        return
    if held >= fraction * seen / 5:
        yield TRAIN, waiting
    elif waiting.is_first and waiting.is_last and len(waiting.text) <= 2.5 * fraction * seen:
        yield HELD_OUT, waiting
    else:
        cut = last_word_break(waiting.text, max(len(waiting.text) - int(fraction * seen - held), 0))
        yield TRAIN, replace(waiting, text=waiting.text[:cut])
        yield HELD_OUT, replace(waiting, text=waiting.text[cut:])


def held_out_rows(folder: RecordFolder) -> list[dict[str, list[int]]]:
    paths = folder.records(HELD_OUT).paths if HELD_OUT in folder.parts else ()
    return [row for path in paths for row in read_examples(path)]


def runs_in(row: Mapping[str, list[int]]) -> list[Run]:
    """Returns the tokens of a record's first example, and of each that is packed beside it."""
    ids, positions = row.get("guest_ids", []), row.get("guest_positions", [])
    starts = [place for place, position in enumerate(positions) if not position]
    packed = (ids[start + 1 : end - 1] for start, end in zip(starts, [*starts[1:], len(ids)], strict=False))
    return [tuple(row["token_ids"]), *map(tuple, packed)]


class TokenRuns:
    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs, self._lengths = set(runs), defaultdict[Run, set[int]](set)
        for run in self._runs:
            self._lengths[run[:_KEY_TOKENS]].add(len(run))

    def _longest_at(self, ids: Run, start: int) -> int:
        lengths = (*self._lengths.get(ids[start : start + _KEY_TOKENS], ()), *range(1, _KEY_TOKENS))
        return max((n for n in lengths if start + n <= len(ids) and ids[start : start + n] in self._runs), default=0)

    def _stretches(self, ids: Run) -> Iterator[list[tuple[int, int]]]:
        """Yields each stretch that is made of runs, as their spans. A few tokens amid others are chance."""
        start = 0
        while start < len(ids):
            spans, end = [], start
            if not start or ids[start : start + _KEY_TOKENS] in self._lengths:
                while length := self._longest_at(ids, end):
                    spans.append((end, end := end + length))
            if end - start >= min(_FEWEST_TOKENS, len(ids)):
                yield spans
                start = end
            else:
                start += 1

    def around(self, ids: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the spans of `ids` that are left without the runs."""
        edges = [edge for spans in self._stretches(tuple(ids)) for edge in (spans[0][0], spans[-1][1])]
        return list(zip([0, *edges[1::2]], [*edges[::2], len(ids)], strict=True))
