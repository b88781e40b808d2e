"""Holds out a stratified share of the training examples, for evaluation."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable


def held_out(keys: Iterable[tuple[str, Collection[str]]], fraction: float, seed: int) -> set[int]:
    """Returns the places of the examples to hold out, given each one's group and labels.

    A group stays together, and counts under its rarest label. Training keeps an example of every label. The choice
    depends on the groups' names and the seed, and so not on the order of the rows.
    """
    places: dict[str, list[int]] = {}
    uses: dict[str, list[str]] = {}
    for place, (group, labels) in enumerate(keys):
        places.setdefault(group, []).append(place)
        uses.setdefault(group, []).extend(set(labels) or [""])
    left = Counter(label for labels in uses.values() for label in labels)

    def order(group: str) -> tuple[tuple[int, str], bytes]:
        drawn = hashlib.blake2b(f"{seed} {group}".encode(errors="surrogatepass"), digest_size=8).digest()
        return min((left[label], label) for label in uses[group]), drawn

    chosen, seen = set[int](), 0
    for group in sorted(places, key=order):
        size, own = len(places[group]), Counter(uses[group])
        seen += size
        if fraction * seen - len(chosen) >= size / 2 and all(left[label] > count for label, count in own.items()):
            chosen.update(places[group])
            left.subtract(own)
    return chosen
