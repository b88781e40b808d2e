"""The one reader of tables: CSV and its relatives, TSV, JSON Lines and JSON lists."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.storage.decoding import read_text
from mtf_bert.storage.structured import parse_json
from mtf_bert.text.unsupported import naming_json_format, refuse_lookalikes

MAX_CHARACTERS = 2 << 30
MAX_LINE_CHARACTERS = 16 << 20
USUAL_LABEL = "label"
_SEPARATORS = "\t,;|"
_LINES_TO_FIND_A_HEADER = 30
QUOTED_FIELD = re.compile(r'"(?:[^"]++|"")*+"')

csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]
    """The keys are those of `column_key`."""


@dataclass(frozen=True)
class Table:
    path: str
    columns: list[str]
    rows: list[Row]
    ambiguous: frozenset[str] = frozenset()
    """Two keys of one JSON record spell each of these columns."""

    def has(self, column: str) -> bool:
        return column_key(column) in self.columns

    def require(self, column: str, flag: str) -> str:
        if not self.has(column):
            raise _no_column(self.path, column, flag, self.columns)
        if column_key(column) in self.ambiguous:
            raise UserError(f"{self.path} has two columns named {quote(column)}. Rename one.")
        return column_key(column)


class MissingColumn(UserError):
    pass


def is_json_table(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _no_column(path: str, column: str, flag: str, columns: Sequence[str]) -> MissingColumn:
    return MissingColumn(
        f"{path} has no column {quote(column)}.{suggest(column, columns)} "
        f"Name one with --{flag}, from: {', '.join(quote(each, 30) for each in columns[:12])}."
    )


def read_table_text(path: str, encoding: str | None, *, has_encoding_flag: bool = True) -> str:
    text = read_text(
        path, MAX_CHARACTERS, encoding, has_encoding_flag=has_encoding_flag, line_limit=MAX_LINE_CHARACTERS
    )
    refuse_lookalikes(text, path)
    return text.replace("\n\ufeff", "\n")  # where files were joined


def looks_like_table(text: str, path: str, key_column: str) -> bool:
    """Says whether the text is a table or plain lines. If prose could pass for the header, it reports its choice."""
    if is_json_table(text):
        return True
    lines = text.split("\n", 1000)[:1000]
    try:
        number, separator, header = _find_header(lines, path, key_column, "", [USUAL_LABEL])
    except MissingColumn:
        return False
    if not "".join(lines[: number - 1]).strip() and re.fullmatch(rf'[\w"{_SEPARATORS}]+', lines[number - 1].strip()):
        return True
    fits = [len(_split(line, separator)) == len(header) for line in lines[number:] if line.strip()]
    is_among_its_like = any(len(_split(line, separator)) == len(header) for line in lines[: number - 1])
    if len(header) < 2 or sum(fits) <= len(fits) / 2 or (is_among_its_like and USUAL_LABEL not in header):
        return False
    warn(f"{path} is read as a table, with its header in line {number}. For plain lines, give JSON Lines instead.")
    return True


def parse_table(text: str, path: str, key_column: str, flag: str, others: Sequence[str] = ()) -> Table:
    """Parses a table, which must have `key_column`.

    That column and the `others` tell the header from a title, and its separator from prose.
    """
    if not text or text.isspace():
        raise UserError(f"{path} is empty.")
    if is_json_table(text) or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", path, re.I):
        return _json_table(text, path, key_column, flag)
    lines = text.split("\n")
    number, separator, header = _find_header(lines, path, key_column, flag, others)
    while header and not header[-1]:
        header.pop()
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise UserError(f"{path} has two columns named {quote(repeated[0])}. Rename one.")
    return _table(lines, number, separator, header, path, key_column)


def parse_without_header(text: str, path: str, header: list[str]) -> Table:
    """Parses a table with no header. The first separator found decides, so the first column must contain none."""
    separator = re.search(f"[{_SEPARATORS}]", text)
    return _table(text.split("\n"), 0, separator[0] if separator else "\t", header, path, header[-1])


def _table(lines: list[str], number: int, separator: str, header: list[str], path: str, key_column: str) -> Table:
    """Returns the table of the lines after line `number`."""
    rows, without_key = [], []
    for line, fields in _records(lines[number:], number, separator, len(header), path):
        is_filled = any(field.strip() for field in fields) and list(map(column_key, fields[: len(header)])) != header
        if is_filled or (len(header) == len(fields) == 1 and lines[line - 1].strip()):  # alone, "" is an empty text
            if any(field.strip() for field in fields[len(header) :]) or len(fields) < len(header) - 1:
                raise UserError(
                    f"{path}, line {line}, has {len(fields)} fields, and the table has {len(header)} columns. "
                    f"Put double quotes around text that holds {separator!r} or a line break."
                )
            rows.append(Row(line, dict(itertools.zip_longest(header, fields[: len(header)], fillvalue=""))))
            if len(fields) < len(header) and header[-1] == column_key(key_column):
                without_key.append(line)
    if without_key:
        warn(
            f"{path}, line {without_key[0]}, ends before its {quote(key_column)}, which counts as empty. "
            "If it continues the line above, put double quotes around that text."
        )
    return Table(path, header, rows)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))


def _find_header(
    lines: list[str], path: str, key_column: str, flag: str, others: Sequence[str] = ()
) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its separator and its column names."""
    filled = itertools.islice(((n, line) for n, line in enumerate(lines, 1) if line.strip()), _LINES_TO_FIND_A_HEADER)
    # A table of one column shows no separator, so there the file's name decides whether quotes are special.
    separators = ",\t;|" if re.search(r"\.csv(\.\w+)?$", path, re.I) else _SEPARATORS
    first: list[str] = []
    widths: dict[str, int] = {}
    partial: tuple[int, str, list[str]] | None = None
    begun: set[str] = set()  # separators by which two lines were as wide: a table, or else a title of several lines
    for number, line in filled:
        found = {each: list(map(column_key, _split(line, each))) for each in separators}
        first = first or max(found.values(), key=len)
        if matching := [each for each in separators if column_key(key_column) in found[each]]:
            separator = max(matching, key=lambda each: len(found[each]))
            is_data = begun and (not others or (separator not in begun and begun.intersection(line)))
            if not is_data and set(map(column_key, others)) <= set(found[separator]):
                return number, separator, found[separator]
            partial = partial or (None if begun else (number, separator, found[separator]))
        above, widths = widths, {each: sum(map(bool, fields)) for each, fields in found.items()}
        begun |= {each for each, width in widths.items() if above.get(each) == width > 1}
    if partial:
        return partial
    raise _no_column(path, key_column, flag, first)


def _records(
    lines: list[str], lines_before: int, separator: str, width: int, path: str
) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t":  # quotes there are often plain text, as in GLUE
        split = [line.split("\t") for line in lines]
        is_well_quoted = all(QUOTED_FIELD.fullmatch(field) for fields in split for field in fields if field[:1] == '"')
        if not is_well_quoted and not _is_quoted_tsv(lines, split, width):
            yield from enumerate(split, lines_before + 1)
            return
    reader = csv.reader(
        io.StringIO("\n".join(lines)), delimiter=separator, strict=True, skipinitialspace=separator != "\t"
    )
    start = 1
    try:
        for fields in reader:
            yield lines_before + start, fields
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{path}, line {lines_before + start}, has a double quote that is not closed where its field ends. "
            'Inside a quoted field, write each quote twice ("").'
        ) from None


def _is_quoted_tsv(lines: list[str], split: list[list[str]], width: int) -> bool:
    """Says whether quoting explains lines that would otherwise have the wrong number of fields."""
    if width > 1 and all(len(fields) == width or not "".join(fields).strip() for fields in split):
        return False
    try:
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter="\t", strict=True)
        return all(len(fields) == width or not "".join(fields).strip() for fields in reader)
    except csv.Error:
        return False


def _json_table(text: str, path: str, key_column: str, flag: str) -> Table:
    is_one_object = re.match(r"\s*\{.*[^}\s][ \t]*\n|\s*\{\s*\n", text)  # else bad JSON is only that
    with naming_json_format(text, path) if is_one_object else contextlib.nullcontext():
        table = _parse_json(text, path)
    if not table.rows:
        raise UserError(f"{path} is empty.")
    with naming_json_format(text, path):
        table.require(key_column, flag)
    return table


def _parse_json(text: str, path: str) -> Table:
    is_list = text.lstrip().startswith("[")
    rows, ambiguous = [], set[str]()
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        for place, record in enumerate(parse_json(line if is_list else f"[{line}]", path, number), number):
            if not isinstance(record, dict):
                raise UserError(f"{path}, record {place}, is not a JSON object.")
            cells = {column_key(key): value for key, value in record.items()}
            if len(cells) < len(record):
                ambiguous.update(column_key(key) for key, value in record.items() if cells[column_key(key)] != value)
            rows.append(Row(place, cells))
    return Table(path, list(dict.fromkeys(key for row in rows for key in row.cells)), rows, frozenset(ambiguous))
