"""CoNLL-2012's last column, where numbered brackets mark the mentions of each cluster."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.tasks.coreference.document import Document, Mention, without_repeats

BRACKETS = re.compile(r"(?:(?:\(\d++\)?+|\d++\))\|?)+", re.A)
_BRACKET = re.compile(r"(\(?)0*(\d+)(\)?)")
NO_MENTION = ("-", "_")


def read_clusters(cells: Sequence[tuple[int, str]], path: str) -> tuple[tuple[Mention, ...], ...]:
    found: dict[str, list[Mention]] = defaultdict(list)
    starts: dict[str, list[int]] = defaultdict(list)
    unclear = []
    for place, (line, cell) in enumerate(cells):
        if cell in NO_MENTION:
            continue
        if not BRACKETS.fullmatch(cell):
            raise UserError(
                f"{path}, line {line}, ends in {quote(cell, 40)}. The last column holds clusters by number, "
                "such as (7), (7, 7) or (7|(12), or - for none."
            )
        brackets = _BRACKET.findall(cell)
        closed = set()
        for opens, label, closes in brackets:
            if not opens:
                closed.add(label)
            elif not closes and label in closed:
                unclear.append(line)
        # The reference scorer's order: whole mentions, then those that open, then those that close.
        for opens, label, closes in sorted(brackets, key=lambda each: (not each[0], not each[2])):
            cluster = found[label]
            if opens:
                starts[label].append(place)
            if closes and not starts[label]:
                raise UserError(
                    f"{path}, line {line}, closes a mention of cluster {label[:20]} that is not open. "
                    f"Put '({label[:20]}' on its first word."
                )
            if closes:
                cluster.append((starts[label].pop(), place + 1))
    if unclosed := [(places[0], label[:20]) for label, places in starts.items() if places]:
        place, label = min(unclosed)
        raise UserError(
            f"{path}, line {cells[place][0]}, opens a mention of cluster {label} that never closes. "
            f"Put '{label})' on its last word."
        )
    if unclear:
        warn(
            f"{path}, line {unclear[0]}, closes and opens one cluster on one word. "
            "As in the reference scorer, that is a mention of one word."
        )
    counts = Counter(itertools.chain.from_iterable(found.values()))
    if repeated := [mention for mention, count in counts.items() if count > 1]:
        warn(
            f"{path}, line {cells[min(repeated)[0]][0]}, marks a mention more than once ({len(repeated):,} such in "
            "this document). Each stays only in the cluster that appears first."
        )
    return tuple(sorted(tuple(sorted(cluster)) for cluster in without_repeats(found.values())))


def cluster_cells(document: Document) -> list[str]:
    length = len(document.words)
    marks: dict[int, list[tuple[int, int, str]]] = defaultdict(list)
    for label, cluster in enumerate(without_repeats(document.clusters)):
        around: list[int] = []
        for start, end in sorted(cluster, key=lambda each: (each[0], -each[1])):
            if not 0 <= start < end <= length:
                raise UserError(f"the mention ({start}, {end}) is not within the {length} words of {document.title}.")
            while around and around[-1] <= start:
                around.pop()
            if around and around[-1] < end:
                raise UserError(
                    f"the mention ({start}, {end}) of {document.title}, crosses another of its cluster, "
                    "which CoNLL-2012's brackets cannot show. Drop one of them."
                )
            around.append(end)
            if end - start == 1:
                marks[start].append((1, 0, f"({label})"))
            else:
                marks[start].append((0, -end, f"({label}"))
                marks[end - 1].append((2, -start, f"{label})"))
    return ["|".join(mark for *_, mark in sorted(marks.get(place, ()))) or "-" for place in range(length)]
