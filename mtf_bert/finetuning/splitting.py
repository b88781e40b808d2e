"""Puts every text of a run's training files on one side: trained on, or held out.

An example is used only on the side that all its texts are on. A run stores the sides, so a text never changes sides.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mtf_bert.data.seen import HELD_OUT, TRAIN, digest_of, keep_digests, plain_forms, text_digest
from mtf_bert.finetuning.held_out import held_out
from mtf_bert.messages import UserError, quote, say, warn
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.kind import TaskKind

_MOST_CATEGORIES, _ROWS_OF_A_CATEGORY = 3, 10
_EXAMPLES_AT_ONCE = 1024


class Texts(NamedTuple):
    """Digests of an example's texts."""

    own: tuple[int, ...]
    negatives: tuple[int, ...]


def _category_places(texts: Sequence[Sequence[str]]) -> set[int]:
    """Returns the place, in pairs, that holds only a prompt or one of a few categories, which no split could part."""
    if any(len(each) != 2 for each in texts):
        return set()
    counts = [len({each[place] for each in texts}) for place in range(2)]
    is_few = min(counts) <= _MOST_CATEGORIES and max(counts) >= _ROWS_OF_A_CATEGORY * min(counts)
    return {counts.index(min(counts))} if is_few else set()


def _digests(kind: TaskKind, examples: Sequence[Any], ignored: Collection[int] = ()) -> list[Texts]:
    def own_texts(example: Any) -> list[str]:
        texts = [text for place, text in enumerate(kind.splitting.texts_of(example)) if place not in ignored]
        return [text for text in texts if text.strip()] or texts[:1]

    rows, remaining = [], iter(examples)
    while texts := [
        (own_texts(x), kind.splitting.negatives_of(x)) for x in itertools.islice(remaining, _EXAMPLES_AT_ONCE)
    ]:
        digests = map(digest_of, plain_forms([text for own, negatives in texts for text in (*own, *negatives)]))
        for own, negatives in texts:
            own_digests = tuple(itertools.islice(digests, len(own)))
            rows.append(Texts(own_digests, tuple(itertools.islice(digests, len(negatives)))))
    return rows


def _connected(rows: Sequence[Texts]) -> list[int]:
    """Returns, for each example, the lowest digest that it is linked to by shared texts other than negatives."""
    parents: dict[int, int] = {}

    def root(text: int) -> int:
        while (parent := parents.get(text, text)) != text:
            parents[text] = text = parents.get(parent, parent)  # assigns from left to right
        return text

    for row in rows:
        roots = set(map(root, row.own))
        parents.update(dict.fromkeys(roots, min(roots)))
    return [root(row.own[0]) for row in rows]


def _known_sides(groups: Sequence[int], rows: Sequence[Texts], sides: Mapping[int, bool]) -> dict[int, set[bool]]:
    known: dict[int, set[bool]] = {group: set() for group in groups}
    for group, row in zip(groups, rows, strict=True):
        known[group].update(sides[text] for text in row.own if text in sides)
    return known


def _groups(rows: Sequence[Texts], sides: Mapping[int, bool], fraction: float) -> list[int]:
    """Returns each example's group: all that it is connected to, or, where that is too much, its first text's."""
    groups = _connected(rows)
    sizes, known = Counter(groups), _known_sides(groups, rows, sides)
    to_cut = {group for group in sizes if len(known[group]) > 1}
    large = {group for group, size in sizes.items() if size > max(2 * fraction, 1 / 3) * len(rows)}
    if sum(sizes[group] for group in large) > len(rows) / 2:
        to_cut |= large
    return [row.own[0] if group in to_cut else group for group, row in zip(groups, rows, strict=True)]


def _wanted_sides(
    rows: Sequence[Texts], labels: Sequence[Collection[str]], sides: Mapping[int, bool], fraction: float, seed: int
) -> list[bool]:
    groups = _groups(rows, sides, fraction)
    sizes, known = Counter(groups), _known_sides(groups, rows, sides)
    free = [place for place, group in enumerate(groups) if not known[group]]
    chosen = {group for group in sizes if known[group] == {True}}
    share = fraction * len(rows) - sum(sizes[group] for group in chosen)
    share = min(max(share, fraction * len(free)), len(free) / 2)
    if small := [place for place in free if sizes[groups[place]] <= 2 * share]:
        keys = ((str(groups[place]), labels[place]) for place in small)
        chosen.update(groups[small[number]] for number in held_out(keys, min(share / len(small), 0.5), seed))
    if not chosen or (not small and len(free) == len(rows)):
        fitting = {groups[place] for place in free if 1 < sizes[groups[place]] <= len(rows) / 3}
        chosen.update(sorted(fitting, key=lambda group: (sizes[group], text_digest(f"{seed} {group}")))[:1])
    return [group in chosen for group in groups]


def _settle(texts: Iterable[Iterable[int]], wanted: Sequence[bool], sides: dict[int, bool]) -> None:
    """Gives each new text to the side that has it in the greater share of its examples."""
    held, lead = sum(wanted), Counter[int]()
    for own, is_held in zip(texts, wanted, strict=True):
        for text in set(own):
            lead[text] += len(wanted) - held if is_held else -held
    for text, votes in lead.items():
        sides.setdefault(text, votes > 0 or held == len(wanted))


def _as_split_up_to_0_4(
    kind: TaskKind, examples: Sequence[Any], settings: Any, fraction: float, seed: int
) -> tuple[list[Any], list[Any]]:
    chosen = held_out(kind.splitting.split_keys(examples, settings), fraction, seed) if fraction else set()
    return [each for n, each in enumerate(examples) if n not in chosen], [examples[n] for n in sorted(chosen)]


def keep_sides(folder: RunFolder, sides: Mapping[int, bool]) -> None:
    keep_digests(folder, TRAIN, [digest for digest, is_held in sides.items() if not is_held])
    keep_digests(folder, HELD_OUT, [digest for digest, is_held in sides.items() if is_held])


class Splitter:
    """Serves all the tasks of a run, so that none trains on what another holds out."""

    def __init__(self, lineage: Lineage) -> None:
        self.sides: dict[int, bool] = {}
        """For each text's digest, whether it is held out."""
        self._lineage, self._seen = lineage, lineage.seen()
        self._keeps_its_split = lineage.is_resumed and lineage.is_by_position
        self._evaluations: list[tuple[str, list[Texts]]] = []

    def _recall(self, rows: Sequence[Texts]) -> None:
        new = {text for row in rows for text in (*row.own, *row.negatives)} - self.sides.keys()
        self.sides.update(dict.fromkeys(self._seen.held_out_among(new), True))
        self.sides.update(dict.fromkeys(self._seen.trained_among(new), False))

    def _recall_unrecorded(self, kind: TaskKind, examples: Sequence[Any], settings: Any, path: str) -> None:
        """Works out what a source with no record of its texts was trained on, if that was the same file."""
        before = self._lineage.settings
        if self._lineage.is_by_position and before.get("train_file") == path:
            fraction = 0 if "eval_file" in before else before.get("held_out_fraction", 0)
            kept, held = _as_split_up_to_0_4(kind, examples, settings, fraction, before.get("held_out_seed", 0))
            for part, is_held in ((held, True), (kept, False)):
                self.sides.update((x, is_held) for row in _digests(kind, part) for x in (*row.own, *row.negatives))

    def split(self, kind: TaskKind, examples: Sequence[Any], settings: Any, path: str) -> tuple[list[Any], list[Any]]:
        """Returns the examples to train on, and those to evaluate."""
        fraction, seed = settings.held_out_fraction, settings.held_out_seed
        if self._keeps_its_split:
            kept, held = _as_split_up_to_0_4(kind, examples, settings, fraction, seed)
            self.for_training(kind, kept, path)
            self.note_evaluation(kind, held, f"the held-out share of {path}")
            return kept, held
        self._recall_unrecorded(kind, examples, settings, path)
        ignored = _category_places(list(map(kind.splitting.texts_of, examples)))
        for place in ignored:
            shared = quote(kind.splitting.texts_of(examples[0])[place], 40)
            say(f"The pairs of {path} share a few texts, such as {shared}, so only their other texts are held out.")
        rows = _digests(kind, examples, ignored)
        self._recall(rows)
        is_known = self._lineage.folder and any(row.own[0] in self.sides for row in rows)
        if is_known and not self._lineage.is_resumed:
            say(f"The texts of {path} that the source's run had stay on the side that they were on.")
        was_all_trained_on = all(self.sides.get(row.own[0]) is False for row in rows)
        wanted = _wanted_sides(
            rows, [labels for _, labels in kind.splitting.split_keys(examples, settings)], self.sides, fraction, seed
        )
        _settle((row.own for row in rows), wanted, self.sides)
        _settle((row.negatives for row in rows), wanted, self.sides)
        kept, held = self._parted(kind, examples, rows, path)
        if was_all_trained_on:
            raise UserError(
                f"these weights were trained on every example of {path}, so none can be held out. Give an --eval_file."
            )
        if not (kept and held):
            raise UserError(
                f"{path} has too few different examples to hold out {fraction:g} of them. "
                "Change --held_out_fraction, or give an --eval_file."
            )
        return kept, held

    def for_training(self, kind: TaskKind, examples: Sequence[Any], path: str) -> Sequence[Any]:
        """Returns the examples of a task that holds none out, without what the run holds out all the same."""
        rows = _digests(kind, examples)
        texts = {text for row in rows for text in (*row.own, *row.negatives)} - self.sides.keys()
        self.sides.update(dict.fromkeys(texts, False))
        if self._lineage.is_resumed:
            self.sides.update(dict.fromkeys(self._seen.held_out_among(texts), True))
        if self._keeps_its_split or not any(self.sides.values()):
            return examples
        kept, held = self._parted(kind, examples, rows, path)
        if not kept:
            raise UserError(f"another task holds out every text of {path}. Give that task an eval_file of its own.")
        if held:
            say(f"{len(held):,} examples of {path} are not trained on, since another task holds out their texts.")
        return kept

    def _parted(
        self, kind: TaskKind, examples: Sequence[Any], rows: Sequence[Texts], path: str
    ) -> tuple[list[Any], list[Any]]:
        parts: dict[bool, list[Any]] = {False: [], True: []}
        lost_negatives = 0
        for example, row in zip(examples, rows, strict=True):
            side = self.sides[row.own[0]]
            if any(self.sides[text] != side for text in row.own):
                continue
            negatives = zip(kind.splitting.negatives_of(example), row.negatives, strict=True)
            left = [text for text, digest in negatives if self.sides[digest] == side]
            lost_negatives += len(row.negatives) - len(left)
            parts[side].append(
                example if len(left) == len(row.negatives) else kind.splitting.with_negatives(example, left)
            )
        losses = []
        if lost := len(examples) - len(parts[False]) - len(parts[True]):
            losses.append(f"{lost:,} of its {len(examples):,} examples")
        if lost_negatives:
            losses.append(f"{lost_negatives:,} of its {sum(len(row.negatives) for row in rows):,} negatives")
        if losses:
            say(f"{path}: {' and '.join(losses)} are left out, so that no text is both trained on and held out.")
        return parts[False], parts[True]

    def note_evaluation(self, kind: TaskKind, examples: Sequence[Any], path: str) -> None:
        ignored = _category_places(list(map(kind.splitting.texts_of, examples)))
        self._evaluations.append((path, [row for row in _digests(kind, examples, ignored) if row.own]))

    def warn_of_overlap(self) -> None:
        """Counts, for each set of evaluation, its examples that this run trains on, or that the weights have seen."""
        for path, rows in self._evaluations:
            texts = {text for row in rows for text in row.own}
            trained = self._seen.trained_among(texts) | {text for text in texts if self.sides.get(text) is False}
            whole = sum(trained.issuperset(row.own) for row in rows)
            partly = sum(not trained.isdisjoint(row.own) for row in rows) - whole
            of_all = f"of the {len(rows):,} examples of {path}"
            if whole:
                more = f", and {partly:,} more share a text with it" if partly else ""
                warn(f"{whole:,} {of_all} are also in the training data{more}, so its scores may be too high.")
            elif partly:
                say(f"{partly:,} {of_all} share one of their texts with the training data.")
