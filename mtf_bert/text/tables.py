"""The one way in to tables: CSV and its relatives, TSV, JSON, Parquet, Arrow, workbooks, and rows in memory."""

import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.storage.decoding import STANDARD_INPUT, WORKBOOK, TextFile, decoded, open_binary, open_text, whole_text
from mtf_bert.storage.structured import parse_json
from mtf_bert.text.arrow import ArrowFile
from mtf_bert.text.columns import table_of
from mtf_bert.text.delimited import SEPARATORS, Header, column_names, delimited_rows, find_header, split
from mtf_bert.text.memory import InMemory
from mtf_bert.text.rows import MAX_CHARACTERS, MissingColumn, RowStream, Table, TableRow, Wanted, column_key, no_column
from mtf_bert.text.unsupported import naming_json_format, refuse_lookalikes
from mtf_bert.text.workbooks import workbook_rows

MAX_LINE_CHARACTERS = 16 << 20
USUAL_LABEL = "label"
SAMPLE_LINES = 1000


def is_json_table(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def has_json_name(path: str) -> bool:
    return bool(re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", path, re.I))


def is_json(start: str, path: str) -> bool:
    return is_json_table(start) or has_json_name(path)


def is_one_object(start: str) -> bool:
    """Says whether JSON starts with an object of several lines. That is some other format, not bad JSON Lines."""
    return bool(re.match(r"\s*\{.*[^}\s][ \t]*\n|\s*\{\s*\n", start))


def read_table(path: str, encoding: str | None, wanted: Wanted) -> Table:
    """Reads a table of any format."""
    return parse_table(read_content(path, encoding, wanted), path, wanted)


def read_content(
    path: str,
    encoding: str | None,
    wanted: Wanted,
    *,
    has_encoding_flag: bool = True,
    line_limit: int | None = MAX_LINE_CHARACTERS,
) -> Table | str:
    """Returns a file's text, or its table if it is not a text file."""
    with open_table(path, encoding, wanted, has_encoding_flag=has_encoding_flag) as file:
        if isinstance(file, TextFile):
            return whole_text(file, MAX_CHARACTERS, line_limit).replace("\n\ufeff", "\n")  # where files were joined
        return table_of(file.stream(is_held=True) if isinstance(file, ArrowFile) else file, wanted.keeps_empty_rows)


@contextlib.contextmanager
def open_table(
    path: str, encoding: str | None, wanted: Wanted, *, has_encoding_flag: bool = True
) -> Iterator[RowStream | ArrowFile | TextFile]:
    """Opens a file by its content: rows in memory or in a workbook, Parquet or Arrow, or else text."""
    if isinstance(path, InMemory):
        yield path.stream()
        return
    with open_binary(path) as binary:
        if binary.table_format == WORKBOOK:
            with binary.seekable() as content:
                yield workbook_rows(content, path, wanted)
        elif binary.table_format:
            with binary.seekable() as content:
                yield ArrowFile(binary, content)
        else:
            with decoded(binary, encoding, has_encoding_flag=has_encoding_flag) as file:
                yield file


def read_table_text(path: str, encoding: str | None, *, has_encoding_flag: bool = True) -> str:
    """Returns the text of a file whose format can only be text."""
    if isinstance(path, InMemory):
        raise UserError(f"this task reads only files of its own format, so it can't take {path}. Give it files.")
    with open_text(path, encoding, has_encoding_flag=has_encoding_flag) as file:
        text = whole_text(file, MAX_CHARACTERS, MAX_LINE_CHARACTERS)
    refuse_lookalikes(text, path)
    return text.replace("\n\ufeff", "\n")


def peek(path: str, encoding: str | None, wanted: Wanted) -> tuple[str, dict[str, Any]] | None:
    """Returns the start of a file's text, and its first row if it is such a table. A pipe gives None."""
    if path == STANDARD_INPUT or files.is_stream(path):
        return None
    start, record = "", {}
    quietly = contextlib.redirect_stderr(io.StringIO())  # the file's reader gives the same warnings
    with quietly, contextlib.suppress(MissingColumn), open_table(path, encoding, wanted) as file:
        if isinstance(file, TextFile):
            start = file.stream.read(1 << 20)
            with contextlib.suppress(ValueError, RecursionError):  # its reader will say what is wrong
                record = _first_record(start, path, wanted)
        else:
            stream = file.stream() if isinstance(file, ArrowFile) else file
            record = next(stream.rows, TableRow(0, {})).cells
    return start[: 1 << 16], {column_key(key): value for key, value in record.items()}


def _first_record(start: str, path: str, wanted: Wanted) -> dict[str, Any]:
    if is_json_table(start):
        return json.JSONDecoder(strict=False).raw_decode(start, start.index("{"))[0]
    lines = start.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    return next(delimited_rows(lines, find_header(lines, path, wanted), path, wanted), TableRow(0, {})).cells


def looks_like_table(text: str, path: str, wanted: Wanted) -> bool:
    """Says whether the text is a table or plain lines. If prose could pass for the header, it reports its choice."""
    if is_json_table(text):
        return True
    lines = text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    try:
        found = find_header(lines, path, wanted)
    except MissingColumn:
        return False
    number, separator, header = found.line, found.separator, found.names
    fits = [len(split(line, separator)) == len(header) for line in lines[number:] if line.strip()]
    if found.is_made_up:  # with tabs between two texts, plain lines are pairs already
        return separator == "\t" and number == 0 and all(fits) and header[0] != wanted.column
    if is_surely_header(lines, number):
        return True
    if column_key(wanted.column) not in map(column_key, header) and not all(fits):
        return False
    is_among_its_like = any(len(split(line, separator)) == len(header) for line in lines[: number - 1])
    has_labels = USUAL_LABEL in map(column_key, header)
    if len(header) < 2 or sum(fits) <= len(fits) / 2 or (is_among_its_like and not has_labels):
        return False
    warn(f"{path} is read as a table, with its header in line {number}. For plain lines, give JSON Lines instead.")
    return True


def is_surely_header(lines: Sequence[str], number: int) -> bool:
    """Says whether that line, which names the column of texts, comes first and could not be prose."""
    is_first = not "".join(lines[: number - 1]).strip()
    return is_first and bool(re.fullmatch(rf'[\w"{SEPARATORS}]+', lines[number - 1].strip()))


def parse_table(content: Table | str, path: str, wanted: Wanted) -> Table:
    """Returns the table in what `read_content` gave."""
    if isinstance(content, Table):
        return _with_wanted(content, wanted)
    refuse_lookalikes(content, path)
    if not content or content.isspace():
        raise UserError(f"{path} is empty.")
    if is_json(content, path):
        with naming_json_format(content, path) if is_one_object(content) else contextlib.nullcontext():
            table = json_table(content, path, wanted.keeps_empty_rows)
        with naming_json_format(content, path):
            return _with_wanted(table, wanted)
    lines = content.split("\n")
    return delimited_table(lines, find_header(lines, path, wanted), path, wanted)


def _with_wanted(table: Table, wanted: Wanted) -> Table:
    if not (wanted.is_header or table.has(wanted.column)):
        raise no_column(table.path, wanted.column, wanted.flag, table.columns)
    return table


def parse_without_header(text: str, path: str, names: list[str]) -> Table:
    """Parses a table with no header. The first separator found decides, so the first column must contain none."""
    separator = re.search(f"[{SEPARATORS}]", text)
    return delimited_table(
        text.split("\n"), Header(0, separator[0] if separator else "\t", names), path, Wanted(names[-1])
    )


def delimited_table(lines: list[str], header: Header, path: str, wanted: Wanted) -> Table:
    rows = delimited_rows(lines, header, path, wanted, lambda: lines)
    return table_of(RowStream(path, column_names(header, path), rows), wanted.keeps_empty_rows)


def json_table(text: str, path: str, keeps_empty_rows: bool = False) -> Table:
    is_list = text.lstrip().startswith("[")
    rows = json_rows([text] if is_list else text.split("\n"), path, is_list)
    table = table_of(RowStream(path, (), rows), keeps_empty_rows)
    if not table.rows:
        raise UserError(f"{path} is empty.")
    return table


def json_rows(lines: Iterable[str], path: str, is_list: bool = False) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        for place, record in enumerate(parse_json(line if is_list else f"[{line}]", path, number), number):
            if not isinstance(record, dict):
                fix = "" if is_list else " JSON Lines has one a line, with no list around them."
                raise UserError(f"{path}, {'record' if is_list else 'line'} {place}, is not a JSON object.{fix}")
            yield TableRow(place, record)
