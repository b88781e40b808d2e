"""Reads texts, each with one label, several labels or a number, from a table."""

import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert.config.finetuning import TableSettings
from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.storage.decoding import SURROGATES
from mtf_bert.text.cells import NUMBER, Holds, column_holds, list_in, text_in
from mtf_bert.text.rows import Examples, Table, TableRow, Wanted
from mtf_bert.text.tables import read_table

_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d", re.ASCII)  # as spreadsheets and NumPy write
_ROWS_OF_A_USUAL_LABEL = 10
_SUMMARY = re.compile(r"((grand |sub-?)?totals?|sum|count|average|mean)\b[\W\d]*", re.IGNORECASE)


@dataclass(frozen=True)
class LabelledText:
    text: str
    pair: str | None = None
    label: Any = None
    """A name or a tuple of names as read; after `numbered`, a class, a `MultiHot` or a list of one number."""
    place: str = ""


def label_name(value: Any, place: str) -> str:
    """Normalizes a label, so that `1`, `1.0`, `1E+00` and ` 1` are the same."""
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{place} has {quote(value)} for a label. Use text, a number, or a list of those.")
    text = "" if value is None else unicodedata.normalize("NFKC", SURROGATES.sub("\ufffd", str(value))).strip()
    if text[:1] == "\N{MINUS SIGN}" and NUMBER.fullmatch(f"-{text[1:]}"):
        text = f"-{text[1:]}"
    if _SCIENTIFIC.fullmatch(text) and (number := float(text)).is_integer() and abs(number) < 1e15:
        return str(int(number))
    return text.lower() if text.lower() in ("true", "false") else without_zero_fraction(text)


def without_zero_fraction(label: str) -> str:
    whole = re.fullmatch(r"\+?(-?\d+)(\.0*|,0{1,2}|,0{4,})", label)  # a comma and three may mark thousands
    return whole[1] if whole else label


def _unsplit(value: Any, place: str) -> str:
    return value if isinstance(value, str) else label_name(value, place)


def _mark(value: Any, names: Sequence[str], place: str) -> str:
    """Returns a cell's 0 or 1, which its column may have given names."""
    return str(names.index(value)) if value in names else label_name(value, place)


def _label(table: Table, row: TableRow, columns: list[str], separator: str | None) -> str | tuple[str, ...]:
    cells, place = row.cells, table.place(row.line)
    if len(columns) > 1:
        marks = {column: _mark(cells.get(column), table.label_names.get(column, ()), place) for column in columns}
        if wrong := [mark for mark in marks.values() if mark not in ("0", "1", "true", "false", "")]:
            raise UserError(f"{place} has {quote(wrong[0])}, but each of several label columns holds 0 or 1.")
        return tuple(column for column, mark in marks.items() if mark in ("1", "true"))
    value = cells.get(columns[0])
    listed = list_in(value, columns[0], place)
    if listed is not None or separator:
        parts = _unsplit(value, place).split(separator) if listed is None else listed
        return tuple(filter(None, (label_name(part, place) for part in parts)))
    if not label_name(value, place):
        raise UserError(f"{place} has no label. Give it one, or remove the row.")
    return label_name(value, place)


def example_in(cells: dict[str, Any], text: str, pair: str | None, place: str, label: Any = None) -> LabelledText:
    if text not in cells:
        raise UserError(f"{place} has no text in {quote(text)}.")
    second = text_in(cells.get(pair), pair, place) if pair else None
    return LabelledText(text_in(cells[text], text, place), second, label, place)


def warn_unless_texts(path: str, column: str, cells: Sequence[Any]) -> None:
    """Warns of a column that was taken for texts, and holds something else. One row is too few to tell."""
    if len(cells) < 2:
        return
    holds = column_holds(cells)
    if not any(str(cell).strip() for cell in cells if cell is not None):
        warn(f"{path} has no text in any row of {quote(column)}. Check that it is the right column.")
    elif holds in (Holds.NUMBER, Holds.LIST):
        warn(
            f"{path} has {holds.name.lower()}s in {quote(column)}, and each is read as a text. "
            "Check that it is the right column."
        )


def texts_in(table: Table, settings: TableSettings, has_labels: bool) -> list[LabelledText]:
    text = table.take(settings.text_column, "text_column")
    pair_column = settings.text_pair_column or table.first_of(["text_pair"])
    pair = table.take(pair_column, "text_pair_column") if pair_column else None
    labels = [table.take(column, "label_column") for column in settings.label_column] if has_labels else []
    examples = []
    for row in table.rows:
        label = _label(table, row, labels, settings.label_separator) if labels and text in row.cells else None
        examples.append(example_in(row.cells, text, pair, table.place(row.line), label))
    if not examples:
        raise UserError(f"{table.path} has a header and no rows.")
    for column in filter(None, (text, pair)):
        warn_unless_texts(table.path, column, table.cells_of(column))
    check_last_row(table, examples)
    declared = table.label_names.get(labels[0], ()) if len(labels) == 1 else ()
    return Examples(examples, (label_name(each, table.path) for each in declared))


def summary_word(row: TableRow) -> str | None:
    return next(
        (cell for cell in row.cells.values() if isinstance(cell, str) and _SUMMARY.fullmatch(cell.strip())), None
    )


def warn_of_total(place: str, word: str) -> None:
    warn(f"{place} has {quote(word)}, like a row of totals. It gets a prediction; if it is no text, remove it.")


def check_last_row(table: Table, examples: Sequence[LabelledText]) -> None:
    """Checks for a spreadsheet's row of totals, which reads like an example. A label that is the sum gives it away."""
    word, last, others = summary_word(table.rows[-1]), examples[-1], [each.label for each in examples[:-1]]
    if word is None or not others:
        return
    if last.label is None and not any(map(summary_word, table.rows[:-1])):
        warn_of_total(last.place, word)
    if last.label in others:
        return
    message = f"{last.place} has {quote(word)} and the label {quote(last.label)}, like a row of totals."
    if len(others) > 2 and all(isinstance(each, str) and NUMBER.fullmatch(each) for each in (last.label, *others)):
        total, *numbers = (float(each.replace(",", ".")) for each in (last.label, *others))
        if math.isclose(total, sum(numbers)):
            raise UserError(f"{message} Remove it.")
    warn(f"{message} It counts as an example; if it is none, remove it.")


def read_texts(path: str, settings: TableSettings, encoding: str | None, has_labels: bool) -> list[LabelledText]:
    wanted = Wanted(settings.text_column, others=settings.label_column, keeps_empty_rows=not has_labels)
    return texts_in(read_table(path, encoding, wanted), settings, has_labels)


def warn_of_stray_labels(uses: Iterable[tuple[str, str]]) -> None:
    """Warns of labels that may be typos, since only the user can tell those from rare classes.

    `uses` has each occurrence of a label, with its place.
    """
    counts, places = Counter[str](), dict[str, str]()
    for name, place in uses:
        counts[name] += 1
        places.setdefault(name, place)
    usual: dict[str, str] = {}
    for name, _ in counts.most_common():
        # Signs stay: A+ and A-, or 1 and -1, are different labels.
        bare = re.sub(r"(?<=\w)[\s_-]+(?=\w)|[\u200b-\u200f\ufeff]", "", name.casefold()).strip(".,;:!?*'\"‘’“” ")
        if bare and usual.setdefault(bare, name) != name:
            warn(
                f"{places[name]} has the label {quote(name)}, which counts as another than {quote(usual[bare])}. "
                "If they are one, spell them alike."
            )
            return
    single = [name for name, count in counts.items() if count == 1]
    if len(single) > max(counts.total() / 2, _ROWS_OF_A_USUAL_LABEL):
        warn(
            f"{places[single[0]]} has the label {quote(single[0])}, one of {len(single):,} that occur only once. Each "
            "counts as a class. Check the column; write numbers without units or marks between thousands."
        )
    elif single and statistics.median_high(counts.values()) >= _ROWS_OF_A_USUAL_LABEL:
        warn(
            f"{places[single[0]]} has the label {quote(single[0])}, which occurs nowhere else and counts as a class."
            f"{suggest(single[0], counts.keys() - single)} If it is a slip, correct it."
        )
