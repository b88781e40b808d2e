"""Reads CoNLL-2012 files."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtf_bert.messages import UserError, quote
from mtf_bert.tasks.coreference.brackets import BRACKETS, NO_MENTION, read_clusters
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.text.tables import read_table_text
from mtf_bert.text.unsupported import naming_json_format

_BEGIN = re.compile(r"#\s*begin document\b(.*)", re.I)
_END = re.compile(r"#\s*end document\b[^#]*", re.I)
_TITLE = re.compile(r"\((.*)\)[ ;]*(?:part *(\d{1,9}))?", re.I)
_COLUMNS = "A line has the document, the part, the word's number, the word, any other columns, and last the clusters."


class _Row(NamedTuple):
    line: int
    text: str
    fields: list[str]
    """Trailing empty fields are left out."""


def looks_like_coref(text: str) -> bool:
    return bool(re.search(r"^[\ufeff \t]*#[ \t]*begin document\b", text[:100_000], re.I | re.M))


def read_coref(path: str, encoding: str | None = None, *, has_encoding_flag: bool = True) -> list[Document]:
    text = read_table_text(path, encoding, has_encoding_flag=has_encoding_flag)
    with naming_json_format(text, path):
        return parse_coref(text, path)


def parse_coref(text: str, path: str) -> list[Document]:
    """Parses CoNLL-2012 text. Clusters and their mentions are sorted, and a mention is in only one cluster."""
    documents: dict[tuple[str, int], Document] = {}
    for line, header, sentences in _blocks(text, path):
        words, columns, cells = [], [], []
        shared_width = _width_with_empty_cells(sentences)
        for rows in sentences:
            width = shared_width or Counter(len(row.fields) for row in rows).most_common(1)[0][0]
            _check_columns(rows, width, bool(shared_width), path)
            words.append(tuple(row.fields[0 if width == 2 else 3] for row in rows))
            columns += [_before_last_column(row, width) for row in rows]
            cells += [(row.line, row.fields[-1] if len(row.fields) == width else "-") for row in rows]
        document = Document(*name_and_part(header), tuple(words), read_clusters(cells, path), header, tuple(columns))
        if documents.setdefault((document.name, document.part), document) is not document:
            raise UserError(f"{path}, line {line}, repeats the document {document.title}. Rename or remove one.")
    if not any(each.sentences for each in documents.values()):
        raise UserError(f"{path} has no documents with words.")
    return list(documents.values())


def name_and_part(header: str) -> tuple[str, int]:
    title = _BEGIN.sub(r"\1", header).strip()
    found = _TITLE.fullmatch(title)
    return (found[1], int(found[2] or 0)) if found else (title, 0)


def _blocks(text: str, path: str) -> Iterator[tuple[int, str, list[list[_Row]]]]:
    """Yields each document's first line number, header and sentences."""
    begun, header = 0, ""
    sentences: list[list[_Row]] = []
    for number, line in enumerate(text.split("\n"), 1):
        line = line.lstrip("\ufeff ")  # files joined with `cat` keep their byte order marks
        if not line.strip():
            sentences.append([])
        elif _BEGIN.match(line.lstrip()):
            if begun:
                break
            begun, header, sentences = number, line.lstrip(), [[]]
        elif begun and _END.fullmatch(line.lstrip()):
            yield begun, header, [rows for rows in sentences if rows]
            begun = 0
        elif not _is_comment(row := _Row(number, line, _fields(line))):
            if not begun:
                raise UserError(
                    f"{path}, line {number}, is outside any document. In CoNLL-2012, the words lie between "
                    "'#begin document (NAME); part 000' and '#end document'."
                )
            sentences[-1].append(row)
        elif re.search("(begin|end) document", line, re.I):
            raise UserError(
                f"{path}, line {number}, has a stray {quote(line, 40)}. Give each document one "
                "'#begin document' and one '#end document', each on a line of its own."
            )
    if begun:
        raise UserError(f"{path}, line {begun}, begins a document that never ends. Add '#end document' after it.")


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if line.count("\t") < 3:
        return re.split("[ \t]+", line)
    return [each.strip(" ") for each in line.split("\t")]


def _is_comment(row: _Row) -> bool:
    """Says whether a line is a comment. A document's name may start with `#` too."""
    first, *rest = row.fields
    is_numbered = len(rest) > 2 and rest[0].isdecimal() and rest[1].isdecimal()
    is_bare = len(rest) == 1 and (rest[0] in NO_MENTION or _has_brackets(row))
    return first.startswith("#") and not is_numbered and not is_bare


def _has_brackets(row: _Row) -> bool:
    return bool(BRACKETS.fullmatch(row.fields[-1]))


def _width_with_empty_cells(sentences: Sequence[Sequence[_Row]]) -> int:
    """Returns the number of columns if "no mention" is an empty cell, as in LitBank, or else 0.

    Editors trim such cells.
    """
    rows = list(itertools.chain.from_iterable(sentences))
    widest = max((len(row.fields) for row in rows), default=0)
    tabbed_width = min((row.text.count("\t") + 1 for row in rows), default=0)
    if widest > 4 and all(_has_brackets(row) for row in rows if len(row.fields) == widest):
        is_ragged = any(len({len(row.fields) for row in each}) > 1 for each in sentences)
        is_trimmed = is_ragged and any(row.fields[-1] != "-" and not _has_brackets(row) for row in rows)
        return widest if is_trimmed or tabbed_width >= widest else 0
    is_unmarked = widest == 4 or all(row.fields[-1] == "_" for row in rows)
    return tabbed_width if tabbed_width > widest > 3 and is_unmarked else 0


def _lacks_only_empty_cells(row: _Row, width: int) -> bool:
    keeps_its_tabs = row.text.count("\t") >= width - 1
    if len(row.fields) <= 4:  # it ends in the word, which may look like anything
        return keeps_its_tabs and len(row.fields) == 4
    return (keeps_its_tabs or len(row.fields) == width - 1) and not BRACKETS.search(row.fields[-1])


def _check_columns(rows: Sequence[_Row], width: int, has_empty_cells: bool, path: str) -> None:
    previous = 0
    for row in rows:
        count, where = len(row.fields), f"{path}, line {row.line},"
        if count != width and not (has_empty_cells and _lacks_only_empty_cells(row, width)):
            raise UserError(f"{where} has {count} columns, and other lines have {width}. {_COLUMNS}")
        if width == 2:  # all that the reference scorer needs
            continue
        if width < 5 or not re.fullmatch(r"\d{1,9}", row.fields[2]) or not row.fields[3]:
            raise UserError(f"{where} is not CoNLL-2012: {quote(row.text, 40)}. {_COLUMNS}")
        if int(row.fields[2]) < previous:
            raise UserError(f"{where} has word {row.fields[2]} after word {previous}. End sentences with a blank line.")
        previous = int(row.fields[2])


def _before_last_column(row: _Row, width: int) -> str:
    text = row.text.rstrip(" \t")
    if len(row.fields) == width:
        return text.removesuffix(row.fields[-1])
    return text + ("\t" if text.count("\t") >= 3 else " ") * (width - len(row.fields))
