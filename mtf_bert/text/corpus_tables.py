"""Takes a corpus's documents from the rows of a table, a few at a time."""

import itertools
import re
from collections.abc import Collection, Iterator

from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.storage.decoding import TextFile
from mtf_bert.text import headerless
from mtf_bert.text.arrow import ArrowFile
from mtf_bert.text.cells import is_prose
from mtf_bert.text.columns import name_unused
from mtf_bert.text.delimited import LINES_TO_FIND_A_HEADER, column_names, delimited_rows, find_header, split
from mtf_bert.text.rows import MissingColumn, RowStream, Wanted, column_key
from mtf_bert.text.tables import is_surely_header, json_rows

MAX_LINE_CHARACTERS = 256 << 20
_START_CHARACTERS = 1 << 20


class RowTexts:
    """Takes one column of each table, and names each of the others once."""

    def __init__(self, column: str) -> None:
        self._column, self._seen = column, set[str]()

    def _choose(self, names: Collection[str], path: str, place: str) -> str:
        column = self._column
        keys = [column] if column in names else [name for name in names if column_key(name) == column_key(column)]
        if len(keys) != 1:
            raise UserError(
                f"{place} has no field {quote(column)}.{suggest(column, names)} "
                f"Name one with --text_field: {', '.join(map(quote, list(names)[:10]))}."
            )
        if not self._seen.issuperset(names):
            name_unused(path, [name for name in names if name and name != keys[0] and name not in self._seen])
            self._seen.update(names)
        return keys[0]

    def of(self, stream: RowStream) -> Iterator[str]:
        for line, cells in stream.rows:
            place = f"{stream.path}, {stream.unit} {line},"
            text = cells[self._choose(cells, stream.path, place)]
            if not isinstance(text, str | None):
                raise UserError(
                    f"{place} holds {quote(text)} in {quote(self._column)}, not text. Name another with --text_field."
                )
            yield text or ""

    def of_arrow(self, file: ArrowFile) -> Iterator[str]:
        return self.of(file.stream([self._choose(file.columns, file.path, file.path)]))


def wanted_texts(column: str) -> Wanted:
    return Wanted(column, "text_field", names_for=headerless.document_columns if column == "text" else None)


def json_stream(file: TextFile) -> RowStream:
    return RowStream(file.path, (), json_rows(file.lines(MAX_LINE_CHARACTERS), file.path))


def delimited_stream(file: TextFile, column: str) -> RowStream | None:
    """Returns the rows of a CSV or TSV file, or None if it is plain text. Under other names, a table must be clear."""
    path, wanted = file.path, wanted_texts(column)
    has_name = bool(re.search(r"\.[ct]sv(\.\w+)?$", path, re.IGNORECASE))
    start = file.stream.read(_START_CHARACTERS).split("\n")
    file.stream.seek(0)
    filled = list(itertools.islice(filter(str.strip, start[:-1] or start), LINES_TO_FIND_A_HEADER))
    try:
        header = find_header(start, path, wanted)
    except MissingColumn:
        separator = "\t" if "\t" in "".join(filled[:1]) else ","
        if has_name and filled and (separator == "\t" or not is_prose(filled[0])):
            raise
        return None
    if not has_name:
        if header.is_made_up:
            is_sure = header.separator == "\t" and all(len(split(x, "\t")) == len(header.names) for x in filled)
        else:
            is_sure = is_surely_header(start, header.line)
        if not (is_sure and len(header.names) > 1 and len(filled) > 1):
            return None
    lines = file.lines(MAX_LINE_CHARACTERS)
    rows = delimited_rows(lines, header, path, wanted, lambda: file.lines_again(MAX_LINE_CHARACTERS))
    return RowStream(path, column_names(header, path), rows)
