"""Where each example of a batch goes when several share a row.

Examples are sorted by length and cut into as many bands as a batch has places. Every batch takes one example of each
band, so a place's room is known beforehand, and one arrangement of rows serves every batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LENGTH_MULTIPLE = 8
_LEAST_SAVING = 0.15  # below this share of the work, packing and unpacking would cost what they save


def _in_bands(numbers: np.ndarray, lengths: np.ndarray, bands: int) -> np.ndarray:
    """Orders examples so that each band's are alike: it sorts by the text with most padding, and halves them."""
    own = lengths[numbers]
    numbers = numbers[np.argsort(own[:, np.argmax(own.max(0) - own.mean(0))], kind="stable")]
    if bands == 1 or own.shape[1] == 1:
        return numbers
    halves = zip(
        np.split(numbers, [len(numbers) // bands * (bands // 2)]), (bands // 2, bands - bands // 2), strict=True
    )
    return np.concatenate([_in_bands(half, lengths, count) for half, count in halves])


def deal(lengths: Sequence[int] | np.ndarray, batch_size: int, seed: int = 0) -> np.ndarray:
    """For each place in a batch, the numbers of the examples that take it in turn; -1 where they run out.

    An example of several texts has a row of lengths. Bands are spread over the places, so that each half or quarter of
    a batch gets its share of long examples.
    """
    shuffled = np.random.RandomState(seed).permutation(len(lengths))  # its stream is fixed across NumPy's versions
    table = np.pad(np.reshape(lengths, (len(lengths), -1)), [(0, 1), (0, 0)])  # so that -1 has a length of 0
    numbers = np.concatenate([np.full(-len(lengths) % batch_size, -1), shuffled])
    mirrored = [int(f"{place:032b}"[::-1], 2) for place in range(batch_size)]
    return _in_bands(numbers, table, batch_size).reshape(batch_size, -1)[np.argsort(np.argsort(mirrored))]


@dataclass(frozen=True)
class Packing:
    """Of one processor's share of a micro-batch."""

    slot_lengths: tuple[int, ...]
    rows: tuple[tuple[int, ...], ...]
    """The places that share each row. One that is always empty, as that of a missing negative, is in none."""
    length: int

    def tokens(self, unpacked_length: int) -> np.ndarray:
        """For each position of each row: `place * unpacked_length + position` of its token, or -1."""
        taken = np.full((len(self.rows), self.length), -1, np.int32)
        for row, places in zip(taken, self.rows, strict=True):
            own = np.concatenate([place * unpacked_length + np.arange(self.slot_lengths[place]) for place in places])
            row[: len(own)] = own
        return taken

    def positions(self, unpacked_length: int) -> np.ndarray:
        """The inverse: for each position of each place, `row * length + position` of its token, or -1."""
        tokens = self.tokens(unpacked_length).ravel()
        found = np.full(len(self.slot_lengths) * unpacked_length, -1, np.int32)
        found[tokens[tokens >= 0]] = np.flatnonzero(tokens >= 0)
        return found.reshape(len(self.slot_lengths), unpacked_length)


def _first_fit(slot_lengths: np.ndarray, length: int) -> Packing:
    rows: list[list[int]] = [[] for _ in slot_lengths]
    free = np.full(len(slot_lengths), length)
    for place in np.argsort(-slot_lengths, kind="stable")[: np.count_nonzero(slot_lengths)].tolist():
        row = int(np.argmax(free >= slot_lengths[place]))
        rows[row].append(place)
        free[row] -= slot_lengths[place]
    return Packing(tuple(slot_lengths.tolist()), tuple(tuple(row) for row in rows if row), length)


def pack(slot_lengths: Sequence[int], shares: int, unpacked_length: int, width: int) -> Packing | None:
    """The cheapest rows for each of a batch's `shares`, in a model of that `width`. None if they would save little."""
    needed = np.reshape(slot_lengths, (shares, -1)).max(0)

    def cost(rows: int, length: int) -> int:
        return rows * length * (3 * width + length)  # attention grows with the row, and is slower than a dense layer

    shortest = math.ceil(needed.max() / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    options = (_first_fit(needed, length) for length in range(shortest, shortest + 65, _LENGTH_MULTIPLE))
    best = min(options, key=lambda option: cost(len(option.rows), option.length))
    return (
        best if cost(len(best.rows), best.length) < (1 - _LEAST_SAVING) * cost(len(needed), unpacked_length) else None
    )
