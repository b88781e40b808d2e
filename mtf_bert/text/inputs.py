"""The texts that users give a trained model, in a file or from Python."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

from mtf_bert.messages import UserError, note, quote, warn
from mtf_bert.text import headerless
from mtf_bert.text.cells import text_in, with_title
from mtf_bert.text.columns import PAIR, TEXT, TITLE, name_absent, report_unused
from mtf_bert.text.labelled import LabelledText, example_in, summary_word, warn_of_total, warn_unless_texts
from mtf_bert.text.memory import is_frame, memory_rows
from mtf_bert.text.retrieval import DOCUMENT_TEXTS
from mtf_bert.text.rows import RowStream, Table, TableRow, Wanted, column_key, two_columns
from mtf_bert.text.streaming import Rows, open_rows
from mtf_bert.text.tables import USUAL_LABEL
from mtf_bert.text.typed_cells import plain

_SAMPLE_ROWS = 100


class InferenceInput(NamedTuple):
    """An example to predict or embed, with the row that it came from."""

    example: Any
    cells: Mapping[str, Any] = {}
    """The row's columns, under the file's own names. A plain line has only its text."""


class InputColumns(NamedTuple):
    """The names under which a table of inputs is read, where no flag gives one. The first that it has is taken."""

    texts: Sequence[str] = ("text",)
    pairs: Sequence[str] = ("text_pair",)
    needs_pair: bool = False
    joins_title: bool = False
    """Whether a `title` goes before a document's text, as in BEIR's corpora."""
    flag: str = TEXT
    """The setting that names the column of texts, if there is one."""


USUAL, DOCUMENTS = InputColumns(), InputColumns(DOCUMENT_TEXTS, joins_title=True)


def as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, tuple) and len(inputs) == 2 and all(isinstance(each, str) for each in inputs):
        warn("a tuple of two texts is taken as two inputs. For one pair, put it in a list: [(first, second)].")
    if is_frame(inputs):  # iterating gives its columns
        return [row.cells for row in memory_rows(inputs, "inputs", "text").rows]
    return [inputs] if isinstance(inputs, str | Mapping) or is_dataclass(inputs) else list(inputs)


def as_texts(value: Any, keys: tuple[str, str] = ("text", "text_pair")) -> tuple[str, str | None]:
    """Returns an input's text, and its second or None. As in a table, NaN is an empty text."""
    if isinstance(value, Mapping) and keys[0] in value:
        first, second = (plain(value.get(key), "an input") for key in keys)
        return text_in(first, keys[0], "an input"), None if second is None else text_in(second, keys[1], "an input")
    if isinstance(value, float) and math.isnan(value):
        return "", None
    parts = [value, None] if isinstance(value, str) else value
    is_two = isinstance(parts, Sequence) and len(parts) == 2
    if not (is_two and isinstance(parts[0], str) and isinstance(parts[1], str | None)):
        raise UserError(f"each input must be a text, a pair of texts, or a dict with '{keys[0]}'; not {quote(value)}.")
    return parts[0], parts[1]


def texts_of_row(row: Mapping[Any, Any], usual: InputColumns) -> tuple[str, str | None]:
    """Returns the texts of a dict from Python, read as a row of a file is."""
    cells = {column_key(str(name)): plain(cell, "an input") for name, cell in row.items()}
    table = Table("an input", list(cells), [TableRow(1, cells)])
    _take_texts(table, None, None, usual.needs_pair or table.has("text_pair"), usual._replace(flag=""))
    example = _example(cells, {role: key for key, role in table.taken.items()}, "an input")
    return example.text, example.pair


def as_documents(inputs: Any) -> list[str]:
    """Returns the texts to embed or rerank."""
    texts = []
    for value in as_list(list(inputs) if isinstance(inputs, tuple) else inputs):
        text, pair = texts_of_row(value, DOCUMENTS) if isinstance(value, Mapping) else (value, None)
        if isinstance(text, float) and math.isnan(text):
            text = ""
        if not isinstance(text, str) or pair is not None:
            raise UserError(f"each input must be one text, and not {quote(value)}.")
        texts.append(text)
    return texts


def _line_input(line: str, number: int, path: str, takes_pairs: bool) -> LabelledText:
    if takes_pairs and "\t" in line:
        first, _, second = line.partition("\t")
        return LabelledText(first, second, place=f"{path}, line {number}, split at its tab,")
    return LabelledText(line, place=f"{path}, line {number},")


def wanted_inputs(settings: Any, takes_pairs: bool, usual: InputColumns = USUAL) -> Wanted:
    if settings.text_column != "text":
        return Wanted(settings.text_column, others=[USUAL_LABEL], keeps_empty_rows=True)

    def is_header(keys: Sequence[str]) -> bool:
        if usual.needs_pair:
            return any(first in keys and second in keys for first in usual.texts for second in {*usual.pairs} - {first})
        return len(keys) > 1 and "text" not in keys and not set(keys).isdisjoint(usual.texts)

    def names_for(rows: headerless.Sample) -> list[str] | None:
        own = {"text": usual.texts[0], "text_pair": usual.pairs[0]}
        return [own.get(name, name) for name in headerless.input_columns(rows, takes_pairs) or ()]

    return Wanted(usual.texts[0], usual.flag, [USUAL_LABEL], is_header, names_for, keeps_empty_rows=True)


def open_inputs(
    path: str,
    settings: Any,
    encoding: str | None,
    is_whole: Callable[[str], bool] | None = None,
    wanted: Wanted | None = None,
) -> AbstractContextManager[Rows | str]:
    """Gives a table's rows or a file's lines; or all its text, if `is_whole` recognises its start."""
    return open_rows(path, encoding, wanted or wanted_inputs(settings, False), settings.text_column != "text", is_whole)


def stream_inputs(
    path: str, settings: Any, encoding: str | None, takes_pairs: bool, usual: InputColumns = USUAL
) -> Iterator[InferenceInput]:
    """Yields the `LabelledText` of each row or line, in bounded memory, and from a pipe as it arrives."""
    with open_inputs(path, settings, encoding, wanted=wanted_inputs(settings, takes_pairs, usual)) as rows:
        yield from inputs_in(rows, path, settings, takes_pairs, usual)


def inputs_in(
    rows: Rows | str,
    path: str,
    settings: Any,
    takes_pairs: bool,
    usual: InputColumns = USUAL,
    also_taken: Collection[str] = (),
) -> Iterator[InferenceInput]:
    """Yields an input for each row or line. `also_taken` has the columns that the caller reads from its cells."""
    assert not isinstance(rows, str)
    if isinstance(rows, RowStream):
        text = settings.text_column if settings.text_column != "text" else None
        pair = settings.text_pair_column if takes_pairs else None
        choose = functools.partial(_take_texts, text=text, pair=pair, takes_pairs=takes_pairs, usual=usual)
        yield from _table_inputs(rows, taken_cells(rows, settings, choose, takes_pairs, also_taken))
        return
    for number, line in enumerate(rows, 1):
        example = _line_input(line, number, path, takes_pairs)
        yield InferenceInput(
            example, {"text": example.text} | ({} if example.pair is None else {"text_pair": example.pair})
        )


def single_texts(inputs: Iterator[InferenceInput]) -> Iterator[InferenceInput]:
    return (InferenceInput(example.text, cells) for example, cells in inputs)


def _take_texts(table: Table, text: str | None, pair: str | None, takes_pairs: bool, usual: InputColumns) -> None:
    """Takes the columns of texts. `text` and `pair` are those that the user has named."""
    if pair:
        table.take(pair, PAIR)
    if not text and not pair and takes_pairs and table.first_of(usual.pairs) == "text":
        text = table.first_of(usual.texts[1:])  # beside a query, and no other passage, `text` is the passage
    last = table.take(text or table.first_of(usual.texts) or usual.texts[0], usual.flag, TEXT)
    pair = pair or table.first_of(usual.pairs)
    if takes_pairs and (pair or usual.needs_pair):
        last = table.take(pair or usual.pairs[0], PAIR if usual.flag else "", PAIR)
    if usual.joins_title and last in DOCUMENT_TEXTS and table.first_of([TITLE]):
        table.take(TITLE, role=TITLE)


def _example(cells: dict[str, Any], roles: Mapping[str, str], place: str) -> LabelledText:
    example = example_in(cells, roles[TEXT], roles.get(PAIR), place)
    if TITLE not in roles:
        return example
    if example.pair is None:
        return replace(example, text=with_title(cells.get(TITLE), example.text, place))
    return replace(example, pair=with_title(cells.get(TITLE), example.pair, place))


def taken_cells(
    stream: RowStream, settings: Any, choose: Callable[[Table], Any], takes_pairs: bool, also_taken: Iterable[str] = ()
) -> Iterator[tuple[TableRow, dict[str, Any], dict[str, str]]]:
    """Yields each row, its cells by their keys, and the key that has each role. It reports the unused columns.

    `choose` takes columns from a table of the first row. In JSON a later row may bring more, and then it chooses again.
    """
    ignored = set(map(column_key, settings.ignore_columns))
    copied = [each.rpartition("=")[2] for each in getattr(settings, "keep_columns", ())]
    silent, spellings, roles = set(map(column_key, (*copied, *also_taken))), dict[str, str](), dict[str, str]()
    for row in stream.rows:
        cells = {column_key(name): value for name, value in row.cells.items()}
        if not (roles and cells.keys() <= spellings.keys()):
            spellings = {column_key(name): name for name in row.cells} | spellings
            columns = [key for key in spellings if key not in ignored]
            table = Table(stream.path, columns, [TableRow(row.line, cells)], unit=stream.unit, spellings=spellings)
            choose(table)
            if not roles:
                name_absent(stream.path, ignored, spellings)
            if TITLE not in roles and TITLE in table.taken.values():
                note(f"{stream.path}: each title goes before its text. --ignore_columns title leaves it out.")
            roles = {role: key for key, role in table.taken.items()}
            table.taken.update(dict.fromkeys(silent - table.taken.keys(), ""))
            report_unused(table, ignored, has_labels=False, takes_pairs=takes_pairs)
            silent.update(columns)
        if len(cells) < len(row.cells):
            for name, value in row.cells.items():
                if column_key(name) in roles.values() and cells[column_key(name)] != value:
                    raise two_columns(stream.path, name)
        yield row, cells, roles


def _table_inputs(
    stream: RowStream, rows: Iterable[tuple[TableRow, dict[str, Any], dict[str, str]]]
) -> Iterator[InferenceInput]:
    count = totals = 0
    samples, word = dict[str, list[Any]](), None
    for count, (row, cells, roles) in enumerate(rows, 1):
        place = f"{stream.path}, {stream.unit} {row.line},"
        example = _example(cells, roles, place)
        for role, text in ((TEXT, example.text), (PAIR, example.pair)):
            if text is not None and (count <= 2 or text.strip()):
                sample = samples.setdefault(roles[role], [])
                if len(sample) < _SAMPLE_ROWS:
                    sample.append(text[:1000])
        if word := summary_word(row):
            totals += 1
        yield InferenceInput(example, row.cells)
    if not count:
        raise UserError(f"{stream.path} has a header and no rows." if stream.columns else f"{stream.path} is empty.")
    for column, sample in samples.items():
        warn_unless_texts(stream.path, column, sample)
    if count > 1 and word and totals == 1:
        warn_of_total(place, word)
