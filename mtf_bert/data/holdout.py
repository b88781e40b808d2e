"""Chooses, while streaming, which documents are kept for evaluation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mtf_bert.messages import warn
from mtf_bert.text.corpus import Passage, last_word_break

TRAIN, HELD_OUT = "train", "held_out"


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
        warn("the corpus has too few documents to hold out whole ones, so evaluation uses the end of the last.")
        cut = last_word_break(waiting.text, max(len(waiting.text) - int(fraction * seen - held), 0))
        yield TRAIN, replace(waiting, text=waiting.text[:cut])
        yield HELD_OUT, replace(waiting, text=waiting.text[cut:])
