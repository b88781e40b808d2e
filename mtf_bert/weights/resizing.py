"""Carries weights over to another vocabulary, or to more positions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from mtf_bert.config.variable_names import DECODER, MAIN_ENCODER, POSITIONS, WORD_BIAS, WORDS
from mtf_bert.families.stored import Stored
from mtf_bert.messages import say
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.weights.source import Source

_STATE_BY_ROW = ("", "/adam_m", "/adam_v", "/adafactor_v", "/adafactor_rows")


def _with_rows(source: Source, names: set[str], count: int, change: Callable[[np.ndarray], np.ndarray]) -> Source:
    def tensors() -> Mapping[str, Stored]:
        stored = source.tensors()
        endings = tuple(name.removeprefix(MAIN_ENCODER) + slot for name in names for slot in _STATE_BY_ROW)
        with_state = [name for name in stored if name.endswith(endings)]  # those of the extra encoders too
        return {
            **stored,
            **{name: stored[name].changed((count, *stored[name].shape[1:]), change) for name in with_state},
        }

    return replace(source, tensors=tensors)


def with_new_vocabulary(source: Source, new: Vocabulary) -> Source:
    """A token keeps its row. A new one starts as the mean of the pieces that the old vocabulary spells it with."""
    old = source.required_vocabulary()

    def change(table: np.ndarray) -> np.ndarray:
        return np.stack([table[old.spell(new, number)].mean(0) for number in range(len(new))])

    kept = sum(token in old.ids for token in new.tokens)
    say(f"Of the new vocabulary's {len(new):,} tokens, {kept:,} keep their weights; the rest start from their pieces'.")
    resized = _with_rows(source, {WORDS, WORD_BIAS, DECODER}, len(new), change)
    return replace(resized, vocabulary=new, config=source.config.replace(vocab_size=len(new)))


def with_more_positions(source: Source, count: int) -> Source:
    """The learned positions repeat, which keeps neighbours looking like neighbours (Beltagy et al., 2020)."""
    offset, learned = source.config.position_offset, source.config.max_position_embeddings
    if count <= learned:
        return source
    if source.config.has_position_table:
        say(f"Repeating the {learned} learned positions to fill {count}.")
    rows = np.r_[np.arange(offset), offset + np.arange(count) % learned]
    resized = _with_rows(source, {POSITIONS}, len(rows), lambda table: table[rows])
    return replace(resized, config=source.config.replace(max_position_embeddings=count))
