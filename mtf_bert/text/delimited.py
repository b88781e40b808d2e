"""Reads CSV and its relatives, and TSV, a line at a time. A workbook's sheet shares the rules for headers and rows."""

import copy
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mtf_bert.messages import UserError, note, quote, warn
from mtf_bert.storage import decoding
from mtf_bert.text.cells import is_id, is_prose
from mtf_bert.text.rows import TableRow, Wanted, column_key, looks_like_data, no_column, no_header, require_distinct

SEPARATORS = "\t,;|"
LINES_TO_FIND_A_HEADER = 30
QUOTED_FIELD = re.compile(r'"(?:[^"]++|"")*+"')

csv.field_size_limit(2**31 - 1)

Reread = Callable[[], Iterable[str]]
Records = Iterable[tuple[int, list[str]]]
"""Each row's line and its fields. A blank line has none."""
SplitLine = tuple[int, str, Mapping[str, list[str]]]
"""A line's number, its text, and its fields by each possible separator."""


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_made_up: bool = False
    """Whether the file has none, and the reader has named its columns. The rows then start below `line`."""
    is_assumed: bool = False
    """Whether the line has no known name, and is the header only because it does not look like data."""


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))


def find_header(lines: Iterable[str], path: str, wanted: Wanted) -> Header:
    # A table of one column shows no separator, so there the file's name decides whether quotes are special.
    separators = ",\t;|" if re.search(r"\.csv(\.\w+)?$", path, re.I) else SEPARATORS
    filled = ((n, line, {x: split(line, x) for x in separators}) for n, line in enumerate(lines, 1) if line.strip())
    return choose_header(filled, path, wanted)


def choose_header(lines: Iterable[SplitLine], path: str, wanted: Wanted) -> Header:
    """Tells the header from a title, and from the first row of a file that has none."""
    seen: list[SplitLine] = []
    widths: dict[str, int] = {}
    partial: Header | None = None
    begun: set[str] = set()  # separators by which two lines were as wide: a table, or else a title of several lines
    for number, line, names in itertools.islice(lines, LINES_TO_FIND_A_HEADER):
        seen.append((number, line, names))
        found = {each: list(map(column_key, fields)) for each, fields in names.items()}
        # A list in a row's prose, such as "head, body, tail", can name a column too.
        untabbed = [x for x in found if not (x and any("\t" in name.strip() for name in names[x]))]
        possible = [each for each in untabbed if not any(map(is_prose, names[each]))]
        if known := [each for each in possible if wanted.is_header and wanted.is_header(found[each])]:
            separator = max(known, key=lambda each: len(found[each]))
            return Header(number, separator, names[separator])
        if matching := [each for each in untabbed if column_key(wanted.column) in found[each]]:
            separator = max(matching, key=lambda each: len(found[each]))
            is_data = begun and (not wanted.others or (separator not in begun and begun.intersection(line)))
            if not is_data and set(map(column_key, wanted.others)) <= set(found[separator]):
                return Header(number, separator, names[separator])
            if not (partial or begun):
                partial = Header(number, separator, names[separator])
        above, widths = widths, {each: sum(map(bool, fields)) for each, fields in found.items()}
        begun |= {each for each, width in widths.items() if above.get(each) == width > 1}
    return partial or _header_by_content(seen, path, wanted)


def _is_title(fields: Sequence[str]) -> bool:
    """Says whether a line has just one cell, unless that is the id of a document with no text."""
    return sum(bool(each.strip()) for each in fields) < 2 and not (len(fields) > 1 and is_id(fields[0]))


def _rows_below_title(lines: Sequence[SplitLine]) -> tuple[str, list[tuple[int, list[str]]]]:
    """Returns the separator that makes the most lines equally wide, and the rows by it."""
    best: tuple[str, list[tuple[int, list[str]]]] = ("", [])
    most = 0
    for separator in sorted(lines[0][2], key="\t;|,".find):  # of equals, the one that is rarer in prose
        rows = [(number, names[separator]) for number, _, names in lines]
        rows = list(itertools.dropwhile(lambda row: _is_title(row[1]), rows))
        count = max(Counter(len(fields) for _, fields in rows if len(fields) > 1).values(), default=0)
        if count > max(most, len(rows) / 2):
            best, most = (separator, rows), count
    return best


def _numbers_columns(fields: Sequence[str]) -> bool:
    """Says whether it is the header that pandas gives columns with no names."""
    numbers = [each.strip() for each in fields if each.strip()]
    return numbers == list(map(str, range(len(numbers))))


def _header_by_content(lines: Sequence[SplitLine], path: str, wanted: Wanted) -> Header:
    if not lines:
        raise no_column(path, wanted.column, wanted.flag, [])
    separator, rows = _rows_below_title(lines)
    line, first = rows[0] if rows else (lines[0][0], max(lines[0][2].values(), key=len))
    if rows and wanted.names_for:
        has_index = False
        if len(rows) > 1 and _numbers_columns(first):
            has_index, rows = not first[0].strip(), rows[1:]
            line, first = rows[0]
        columns = list(itertools.zip_longest(*(fields for _, fields in rows), fillvalue=""))
        used = [place for place, cells in enumerate(columns) if "".join(cells).strip() and (place or not has_index)]
        sample = [row for row in zip(*(columns[place] for place in used), strict=True) if "".join(row).strip()]
        names = wanted.names_for(sample) if len(used) > 1 else None
        if names and names is sample[0]:
            return Header(line, separator, first, is_assumed=True)
        if names:
            placed = dict(zip(used, names, strict=True))
            return Header(line - 1, separator, [placed.get(n, "") for n in range(len(columns))], is_made_up=True)
    if looks_like_data(first):
        raise no_header(path, line, [wanted.column, *wanted.others[:1]], wanted.flag)
    raise no_column(path, wanted.column, wanted.flag, list(map(column_key, first)))


def column_names(header: Header, path: str) -> list[str]:
    names = [name.strip() for name in header.names]
    while names and not names[-1]:
        names.pop()
    require_distinct(map(column_key, names), path)
    return names


def delimited_rows(
    lines: Iterable[str], header: Header, path: str, wanted: Wanted, reread: Reread | None = None
) -> Iterator[TableRow]:
    """Yields the rows below the header. `reread` gives all the lines again, which spares holding any."""
    width = len(column_names(header, path))
    below, number = itertools.islice(lines, header.line, None), header.line
    if header.separator == "\t":
        records = _tab_records(below, number, width, path, reread)
    else:
        records = _quoted_records(below, number, header.separator, path)
    return named_rows(records, header, path, wanted)


def _repeats_header(fields: Sequence[str], keys: Sequence[str]) -> bool:
    return 1 < len(keys) <= len(fields) and all(column_key(x) == key for x, key in zip(fields, keys, strict=False))


def _filled_records(records: Records, keys: Sequence[str]) -> Records:
    for line, fields in records:
        is_empty_text = len(keys) == len(fields) == 1
        if is_empty_text or ("".join(fields).strip() and not _repeats_header(fields, keys)):
            yield line, fields


def _all_records(records: Records, keys: Sequence[str], is_sheet: bool, path: str) -> Records:
    """Keeps empty rows. A blank line is one where a row of empty cells is written so, but not at the file's end."""
    first_blank, has_warned = None, False
    for line, fields in records:
        if not fields:
            first_blank = first_blank or line
            continue
        skipped = line if _repeats_header(fields, keys) else None
        if first_blank and (is_sheet or len(keys) == 1):
            yield from ((blank, [""] * len(keys)) for blank in range(first_blank, line))
        elif (first_blank or skipped) and not has_warned:
            has_warned = True
            warn(
                f"{path}, line {first_blank or skipped}, {'is blank' if first_blank else 'repeats the header'}, so it "
                "is no row, and gets no result. To match results with rows, use --keep_columns."
            )
        first_blank = None
        if not skipped:
            yield line, fields if "".join(fields).strip() else [""] * len(keys)


def named_rows(records: Records, header: Header, path: str, wanted: Wanted) -> Iterator[TableRow]:
    names = column_names(header, path)
    keys, width, has_warned = list(map(column_key, names)), len(names), False
    may_end_in_text = column_key(wanted.column) not in keys[:-1] and wanted.keeps_empty_rows
    may_end_in_text |= keys[-1:] == [column_key(wanted.column)]
    if header.is_made_up:
        note(f"{path} has no header. From line {header.line + 1}, it is read as {', '.join(filter(None, names))}.")
    if header.is_assumed:
        warn(
            f"{path}, line {header.line}, is taken for the header. If it is data, add a first line that names the "
            f"columns, such as {' and '.join(map(quote, [wanted.column, *wanted.others[:1]]))}. "
            f"If it is the header, name a column of it with --{wanted.flag}."
        )
    if wanted.keeps_empty_rows:
        records = _all_records(records, keys, not header.separator, path)
    else:
        records = _filled_records(records, keys)
    for line, fields in records:
        if "".join(fields[width:]).strip() or len(fields) < width - 1:
            raise UserError(
                f"{path}, line {line}, has {len(fields)} fields, and the table has {width} columns. "
                f"Put double quotes around text that holds {header.separator!r} or a line break."
            )
        if len(fields) < width and may_end_in_text and not has_warned:
            has_warned = True
            warn(
                f"{path}, line {line}, ends before its {quote(names[-1])}, which counts as empty. "
                "If it continues the line above, put double quotes around that text."
            )
        cells = dict(itertools.zip_longest(names, fields[:width], fillvalue=""))
        if "" in cells:  # several columns may have no name
            cells[""] = " ".join(x for name, x in zip(names, fields, strict=False) if x and not name)
        yield TableRow(line, cells)


def _quoted_records(lines: Iterable[str], before: int, separator: str, path: str) -> Iterator[tuple[int, list[str]]]:
    latest = ""

    def ended() -> Iterator[str]:
        nonlocal latest
        for latest in lines:
            yield latest + "\n"

    reader, start = csv.reader(ended(), delimiter=separator, strict=True, skipinitialspace=separator != "\t"), 1
    try:
        for fields in reader:
            yield before + start, fields if latest.strip() or separator in latest else []
            start = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{path}, line {before + start}, has a double quote that is not closed where its field ends. "
            'Inside a quoted field, write each quote twice ("").'
        ) from None


def _fits(fields: list[str], width: int) -> bool:
    return len(fields) == width or not "".join(fields).strip()


def _at_tabs(line: str) -> list[str]:
    return line.split("\t") if line.strip() or "\t" in line else []


def _tab_records(
    lines: Iterator[str], before: int, width: int, path: str, reread: Reread | None
) -> Iterator[tuple[int, list[str]]]:
    """Splits at tabs. Quotes are often plain text, as in GLUE, so once one opens a field, the later lines decide."""
    all_fit = True
    for line in lines:
        if line.startswith('"') or '\t"' in line:
            lines = itertools.chain([line], lines)
            break
        before += 1
        all_fit &= _fits(fields := _at_tabs(line), width)
        yield before, fields
    if not reread:
        (lines,) = itertools.tee(lines, 1)

    def rest() -> Iterable[str]:
        return itertools.islice(reread(), before, None) if reread else _within_limit(copy.copy(lines), path)

    if _is_quoted(rest, width, all_fit):
        yield from _quoted_records(lines, before, "\t", path)
    else:
        yield from enumerate(map(_at_tabs, lines), before + 1)


def _within_limit(lines: Iterable[str], path: str) -> Iterator[str]:
    held = 0
    for line in lines:
        if (held := held + len(line) + 1) > decoding.MAX_PIPED:
            raise decoding.too_long_for_a_pipe(path)
        yield line


def _is_quoted(lines: Reread, width: int, earlier_fit: bool) -> bool:
    """Says whether all quoting is proper, or explains lines that would otherwise have the wrong number of fields."""
    if all(QUOTED_FIELD.fullmatch(x) for line in lines() if '"' in line for x in line.split("\t") if x[:1] == '"'):
        return True
    try:
        reader = csv.reader((line + "\n" for line in lines()), delimiter="\t", strict=True)
        if not (earlier_fit and all(_fits(fields, width) for fields in reader)):
            return False
    except csv.Error:
        return False
    return width == 1 or not all(_fits(line.split("\t"), width) for line in lines())
