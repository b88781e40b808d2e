"""What a set of labels asks a model to predict, and each label as a number."""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.text.cells import NUMBER
from mtf_bert.text.labelled import LabelledText, warn_of_stray_labels, without_zero_fraction
from mtf_bert.text.rows import source_of

_MOST_WHOLE_NUMBERS_AS_CLASSES = 1000
_MARKS = frozenset(("0", "1", "true", "false"))


class MultiHot(Sequence[int]):
    """Stores a multi-label target sparsely. As a sequence it holds the label numbers, from 1, so that 0 can pad it."""

    __slots__ = ("_count", "_numbers")

    def __init__(self, present: Iterable[int], count: int) -> None:
        self._numbers, self._count = tuple(number + 1 for number in sorted(present)), count

    def __getitem__(self, place: Any) -> Any:
        return self._numbers[place]

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"{self._numbers} of {self._count}"

    def tolist(self) -> list[float]:
        """Returns a 0 or a 1 for every label."""
        present = set(self._numbers)
        return [float(number in present) for number in range(1, self._count + 1)]


def _find_kind(labels: set[Any]) -> str:
    if any(isinstance(label, tuple) for label in labels):
        return "multilabel"
    are_numbers = [bool(NUMBER.fullmatch(label)) for label in labels]
    has_fractions = any(NUMBER.fullmatch(label) and not label.lstrip("+-").isdigit() for label in labels)
    # 2,5 beside 2 and 5 is a number as soon as some fraction can't be a list of labels.
    is_surely_number = all(are_numbers) and any(set(each.split(",")) - labels for each in labels)
    for label in sorted(labels):
        parts = [part.strip() for part in re.split("[|;,]", label)]
        if len(parts) > 1 and set(parts) <= labels and not is_surely_number:
            raise UserError(
                f"the label {quote(label)} may be several. If so, pass --label_separator "
                f"'{re.findall('[|;,]', label)[0]}'; if not, --label_type classification or regression."
            )
    if has_fractions and sum(are_numbers) > len(labels) / 2:
        return "regression"
    if all(are_numbers) and len(labels) > _MOST_WHOLE_NUMBERS_AS_CLASSES:
        raise UserError(f"there are {len(labels):,} different numbers as labels. Say what they are with --label_type.")
    return "classification"


def _in_order(label: str) -> tuple[float, str]:
    return int(label) if re.fullmatch(r"-?\d{1,18}", label, re.ASCII) else float("inf"), label.casefold()


def _marks_a_row(examples: Sequence[LabelledText]) -> int:
    """Returns n if every label is a list of n marks, as in [0, 1, 0], and otherwise 0."""
    listed = [each for each in examples if each.label is not None]
    if not all(isinstance(each.label, tuple) and _MARKS.issuperset(each.label) for each in listed):
        return 0
    count = len(listed[0].label) if listed else 0
    odd = next((each for each in listed if len(each.label) != count), None)
    if odd and any(len(set(each.label)) < len(each.label) for each in listed):
        raise UserError(f"{odd.place} has {len(odd.label)} marks of 0 or 1, and the first row has {count}. Correct it.")
    return count if count > 1 and not odd else 0


def _with_marks_as_names(examples: Sequence[LabelledText], head: Head) -> Sequence[LabelledText]:
    count = _marks_a_row(examples) if head.kind == "multilabel" else 0
    if count and _MARKS.issuperset(head.labels):  # its labels are named 0 and 1
        if count > 2:
            warn(f"the model has only the labels {' and '.join(head.labels)}, so lists name those. Train a new head.")
        return examples
    if count and count != len(head.labels):
        if count == 2 and {"0", "1"} <= set(head.labels):
            return examples
        raise UserError(f"{examples[0].place} has {count} marks of 0 or 1, for {len(head.labels)} labels. Correct it.")

    def named(marks: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name, mark in zip(head.labels, marks, strict=True) if mark in ("1", "true"))

    return [replace(each, label=named(each.label)) for each in examples] if count else examples


def _stands_for_none(name: str, names: Sequence[str]) -> bool:
    is_lone_negative = name in ("-1", "-100") and "0" in names and "-2" not in names
    return (
        is_lone_negative
        or name.lower() in ("na", "n/a", "#n/a", "nan", "null", "?")
        or (name == "-" and "+" not in names)
    )


def find_head(examples: Sequence[LabelledText], kind: str | None) -> Head:
    """Returns the head that the training labels call for."""
    labels = {example.label for example in examples}
    kind = kind or _find_kind(labels)
    if kind != "classification" and len(labels) == 1 < len(examples):
        warn(f"every row of {source_of(examples[0].place)} has the same label, so there is nothing to learn.")
    if kind == "multilabel" and (count := _marks_a_row(examples)):
        return Head(kind, tuple(f"LABEL_{number}" for number in range(count)))
    joined = sorted(label for label in labels if isinstance(label, str) and re.search("[|;,]", label))
    if kind == "multilabel" and joined:
        raise UserError(f"say how to split labels such as {quote(joined[0])}, with --label_separator.")
    if kind == "regression":
        return Head(kind, ("score",))
    spellings: dict[str, set[str]] = {}
    for label in labels:
        for name in label if isinstance(label, tuple) else [label]:
            spellings.setdefault(name.casefold(), set()).add(name)
    if mixed := [sorted(names) for names in spellings.values() if len(names) > 1]:
        warn(f"labels that differ only in case count as one: {' and '.join(map(quote, mixed[0]))}.")
    names = sorted((max(names) for names in spellings.values()), key=_in_order)
    if missing := [name for name in names if _stands_for_none(name, names)]:
        warn(f"{quote(missing[0])} counts as a label. If it marks a missing one, remove those rows.")
    words = [name for name in names if not NUMBER.fullmatch(name)]
    if len(words) == 1 and len(names) > 2 and not missing:
        warn(f"{quote(words[0])} counts as a label, and all the others are numbers. If it is a slip, correct it.")
    if len(names) < (2 if kind == "classification" else 1):
        raise UserError(f"{source_of(examples[0].place)} has too few different labels to learn from.")
    spelt = {name.casefold(): name for name in names}
    warn_of_stray_labels(
        (spelt[name.casefold()], each.place)
        for each in examples
        for name in (each.label if isinstance(each.label, tuple) else [each.label])
    )
    return Head(kind, tuple(names))


def strata(examples: Sequence[LabelledText], kind: str | None) -> list[Sequence[str]]:
    """Returns the labels to stratify each example by. For a number, that is the tenth of the data that it falls in."""
    given = [each.label for each in examples]
    if (kind or _find_kind(set(given))) == "regression":
        numbers = [float(x.replace(",", ".")) if isinstance(x, str) and NUMBER.fullmatch(x) else 0.0 for x in given]
        ordered, parts = sorted(numbers), min(10, len(numbers) // 2)
        return [[str(parts * bisect.bisect_left(ordered, each) // len(ordered))] for each in numbers]
    if _marks_a_row(examples):
        return [[str(place) for place, mark in enumerate(marks) if mark in ("1", "true")] for marks in given]
    return [[name.casefold() for name in (label if isinstance(label, tuple) else [label])] for label in given]


def check_pairs(examples: Sequence[LabelledText], head: Head) -> None:
    for example in examples:
        if head.is_pair is not None and head.is_pair != (example.pair is not None):
            found, fix = (
                ("one text", "Name the second's column with --text_pair_column")
                if head.is_pair
                else ("two texts", "Give one")
            )
            trained_on = "pairs" if head.is_pair else "single texts"
            raise UserError(
                f"{example.place or 'an input'} has {found}, but the model learns from {trained_on}. {fix}."
            )


def numbered(examples: Sequence[LabelledText], head: Head) -> list[LabelledText]:
    examples = _with_marks_as_names(examples, head)
    numbers = {without_zero_fraction(name.casefold()): number for number, name in enumerate(head.labels)}
    by_number = {str(number): number for number in range(len(head.labels))}
    given = {each.label for each in examples if isinstance(each.label, str)}
    if head.kind == "classification" and given and given <= by_number.keys() and not numbers.keys() & by_number:
        meanings = ", ".join(f"{number} = {name}" for number, name in enumerate(head.labels[:10]))
        warn(
            f"the data numbers its labels and the model names them. Reading them as {meanings}; --labels changes that."
        )
        numbers = by_number
    commas = [e.label for e in examples if head.kind == "regression" and isinstance(e.label, str) and "," in e.label]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) for label in commas):
        raise UserError(f"the label {commas[0]} may have a decimal comma or a thousands comma. Write it without one.")

    def number_of(name: str, place: str) -> int:
        if (key := without_zero_fraction(name.casefold())) not in numbers:
            raise UserError(
                f"{place} has the label {quote(name)}, which training never saw.{suggest(name, head.labels)} "
                f"Known labels: {', '.join(head.labels[:20])}."
            )
        return numbers[key]

    def value_of(label: Any, place: str) -> Any:
        if head.kind == "multilabel":
            present = {number_of(name, place) for name in (label if isinstance(label, tuple) else [label])}
            return MultiHot(present, len(head.labels))
        if isinstance(label, tuple):
            raise UserError(
                f"{place} has a list of labels, and this is {head.kind}. Give one, or --label_type multilabel."
            )
        if head.kind == "classification":
            return number_of(label, place)
        if not NUMBER.fullmatch(label) or abs(float(label.replace(",", "."))) > 1e15:
            raise UserError(f"{place} has {quote(label)} where a number is needed.")
        return [float(label.replace(",", "."))]

    return [each if each.label is None else replace(each, label=value_of(each.label, each.place)) for each in examples]
