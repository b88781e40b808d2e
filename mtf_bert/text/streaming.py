"""Reads a table, or a file of lines, of any size in bounded memory. A pipe's rows come as they arrive."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator

from mtf_bert.messages import UserError
from mtf_bert.storage.decoding import TextFile, whole_text
from mtf_bert.text import tables
from mtf_bert.text.arrow import ArrowFile
from mtf_bert.text.delimited import column_names, delimited_rows, find_header
from mtf_bert.text.rows import MAX_CHARACTERS, MissingColumn, RowStream, Wanted
from mtf_bert.text.unsupported import naming_json_format, refuse_lookalikes

TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
_SAMPLE_CHARACTERS, _FORMAT_CHARACTERS = 4 << 20, 1 << 17
Rows = RowStream | Iterator[str]


@contextlib.contextmanager
def open_rows(
    path: str, encoding: str | None, wanted: Wanted, is_table: bool, is_whole: Callable[[str], bool] | None = None
) -> Iterator[Rows | str]:
    """Gives a table's rows, or else the file's lines. Unless it `is_table`, its name and its start decide.

    If `is_whole` recognises the start of the text, it gives all the text instead.
    """
    with tables.open_table(path, encoding, wanted) as file:
        if not isinstance(file, TextFile):
            yield file.stream() if isinstance(file, ArrowFile) else file
            return
        try:
            yield _text_rows(file, wanted, is_table or bool(TABLE_NAME.search(path)), is_whole)
        except UserError as error:
            if isinstance(error, MissingColumn) or tables.is_one_object(file.arrived):
                with naming_json_format(file.arrived, path):
                    raise
            raise
        file.warn_of_stray_returns()


def _sample(lines: Iterator[str], count: int, characters: int = _SAMPLE_CHARACTERS) -> list[str]:
    taken, length = [], 0
    for line in itertools.islice(lines, count):
        taken.append(line)
        if (length := length + len(line)) > characters:
            break
    return taken


def _format_start(file: TextFile, lines: Iterator[str], is_whole: Callable[[str], bool]) -> list[str]:
    """Returns the lines for `is_whole` to judge. It waits on a pipe only while they may start such a format."""
    arrived = _FORMAT_CHARACTERS if file.can_rewind else max(file.arrived.count("\n"), 1)
    start = more = _sample(lines, arrived, _FORMAT_CHARACTERS)
    while more and len(text := "\n".join(start)) < _FORMAT_CHARACTERS:
        uncommented = re.sub(r"(?m)^#.*", "", text)
        if uncommented.strip() and not (is_whole(text) or is_whole(uncommented)):
            break
        start = start + (more := _sample(lines, len(start), _FORMAT_CHARACTERS))
    return start


def _start(file: TextFile, lines: Iterator[str], wanted: Wanted, is_table: bool) -> list[str]:
    """Returns the lines that decide the format. It waits on a pipe only if those that have arrived leave it open."""
    arrived = tables.SAMPLE_LINES if file.can_rewind else max(file.arrived.count("\n"), 1)
    start = _sample(lines, min(arrived, tables.SAMPLE_LINES))
    if tables.is_json_table("\n".join(start)):
        return start
    try:
        header = find_header(start, file.path, wanted)
        is_open = not (is_table or start[header.line :] or tables.is_surely_header(start, header.line))
    except MissingColumn:
        is_open = is_table
    return start + _sample(lines, tables.SAMPLE_LINES - len(start)) if is_open else start


def _text_rows(file: TextFile, wanted: Wanted, is_table: bool, is_whole: Callable[[str], bool] | None) -> Rows | str:
    path = file.path
    list_start = r"\s*\[" if tables.has_json_name(path) else r'\s*\[\s*\{\s*"'
    if re.match(list_start, file.arrived):
        return RowStream(path, (), tables.json_rows([whole_text(file, MAX_CHARACTERS)], path, is_list=True))
    rest = file.lines(tables.MAX_LINE_CHARACTERS)
    if is_whole:
        start = _format_start(file, rest, is_whole)
        if is_whole(text := "".join(line + "\n" for line in start)):
            if file.can_rewind:
                text = ""
                file.stream.seek(0)
            return (text + whole_text(file, MAX_CHARACTERS, tables.MAX_LINE_CHARACTERS)).replace("\n\ufeff", "\n")
        rest = itertools.chain(start, rest)
    start = _start(file, rest, wanted, is_table)
    text, lines = "\n".join(start), itertools.chain(start, rest)
    refuse_lookalikes(text, path)
    if not (is_table or tables.looks_like_table(text, path, wanted)):
        return lines
    if not text.strip():
        raise UserError(f"{path} is empty.")
    if tables.is_json(text, path):
        return RowStream(path, (), tables.json_rows(lines, path))
    reread = functools.partial(file.lines_again, tables.MAX_LINE_CHARACTERS) if file.can_rewind else None
    header = find_header(start, path, wanted)
    rows = delimited_rows(lines, header, path, wanted, reread)
    return RowStream(path, column_names(header, path), rows)
