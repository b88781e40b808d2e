"""Every column of a table is used or named.

A reader takes columns with `Table.take`. Inside `accounting`, the others are reported once it has finished.
"""

import contextlib
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtf_bert.messages import UserError, note, printable, quote, suggest, warn
from mtf_bert.text.cells import (
    Holds,
    column_holds,
    is_empty,
    is_id,
    is_missing,
    is_number,
    is_prose,
    items_in,
    mostly,
)
from mtf_bert.text.rows import RowStream, Table, TableRow, column_key, is_unnamed

TEXT, PAIR, LABEL, PASSAGES = "text_column", "text_pair_column", "label_column", "passages"
"""The roles of a taken column that tell what the reader may have missed."""
TITLE = "title"
_SAMPLE_ROWS, _MOST_NAMED = 1000, 40
_WEIGHT = re.compile(r"(\w+_)?weights?|wt")
_LABEL = re.compile(r"(\w+_)?(labels?|scores?|ratings?|grades?|sim|similarity|relevance|relatedness|rel|target|gold|y)")
_SCALES = ({"true", "false"}, {"yes", "no"}, {"y", "n"}, {"-1", "0", "1", "2", "3", "4", "5"})
_OF_ONE_PASSAGE = re.compile(r"(hard_?)?(pos|neg)")
_PASSAGES = re.compile(
    r"(.*_)?(pos|neg|positive|negative|passage|doc|document|candidate|distractor|ctx|context)s?[_\d]*"
)
_SECOND_TEXT = re.compile(r"text_pair|hypothesis|second_(text|sentence)|(text|sentence|sent|question)_?[2b]")
_PARTNERS = {
    "hypothesis": ("premise",),
    "anchor": ("positive",),
    "claim": ("evidence",),
    "question": ("sentence", "passage", "context", "paragraph"),
    "query": ("text", "passage", "document", "doc"),
    "text": ("query",),
}
_ABOUT_A_ROW = re.compile(
    r"(.*_)?(u?u?ids?|[qp]id|docid|idx|index|number|no|url|source|notes?|comments?|remarks?|metadata|meta|prompt"
    r"|category|topic|type|date|time|author|license|split|fold|lang|language|parse)\d*"
)


@dataclass
class _Ledger:
    ignored: Collection[str]
    tables: list[Table] = field(default_factory=list)


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextlib.contextmanager
def accounting(ignored: Iterable[str], *, has_labels: bool, takes_pairs: bool) -> Iterator[Sequence[Table]]:
    """Hides the `ignored` columns of each table that is read in the block, and then reports those that were left."""
    token = _ledger.set(ledger := _Ledger(set(map(column_key, ignored))))
    try:
        yield ledger.tables
    finally:
        _ledger.reset(token)
    if ledger.tables:
        name_absent(ledger.tables[0].path, ledger.ignored, {key for table in ledger.tables for key in table.spellings})
    for table in ledger.tables:
        report_unused(table, ledger.ignored, has_labels=has_labels, takes_pairs=takes_pairs)


def table_of(stream: RowStream, keeps_empty_rows: bool = False) -> Table:
    """Reads all of a stream into a table."""
    ledger = _ledger.get()
    ignored = ledger.ignored if ledger else ()
    rows, ambiguous = [], set[str]()
    spellings = {column_key(name): name for name in stream.columns}
    for line, record in stream.rows:
        cells = {column_key(key): value for key, value in record.items()}
        if len(cells) < len(record):
            ambiguous.update(column_key(key) for key, value in record.items() if cells[column_key(key)] != value)
        if not cells.keys() <= spellings.keys():
            spellings |= {column_key(name): name for name in record if column_key(name) not in spellings}
        if keeps_empty_rows or len(cells) < 2 or not all(is_empty(x) or is_unnamed(key) for key, x in cells.items()):
            rows.append(
                TableRow(line, {key: x for key, x in cells.items() if key not in ignored} if ignored else cells)
            )
    names = {column_key(column): each for column, each in stream.label_names.items()}
    columns = [key for key in spellings if key not in ignored]
    table = Table(stream.path, columns, rows, frozenset(ambiguous), stream.unit, names, spellings)
    if ledger:
        ledger.tables.append(table)
    return table


def is_about_rows(column: str) -> bool:
    """Says whether a column's name is that of an id, a source, a date or the like."""
    return bool(_ABOUT_A_ROW.fullmatch(column))


class _Doubt(NamedTuple):
    looks_like: str
    how_to_use: str
    stops: bool = True


def _stem(column: str) -> str | None:
    """Returns what `sentence1` and `sentence2`, or `text_a` and `text_b`, have in common."""
    return found[1] if (found := re.fullmatch(r"(.*?[^_\d])(_?\d+|_[a-d])", column)) else None


def _is_sibling(column: str, of: Iterable[str]) -> bool:
    return bool(_stem(column)) and any(_stem(column) in (each, _stem(each)) for each in of)


def _looks_like_scores(column: str, cells: Sequence[Any], holds: Holds) -> bool:
    if _OF_ONE_PASSAGE.match(column):  # as mining leaves them, beside passages whose roles are given
        return False
    if _LABEL.fullmatch(column):
        return True
    if is_about_rows(column):
        return False
    values = {re.sub(r"[.,]0*$", "", str(cell).strip().lower()) for cell in cells}
    if len(values) > 1 and any(values <= scale for scale in _SCALES):
        return True
    return holds is Holds.NUMBER and any(re.search("[.,]", each) for each in values)


def _looks_like_passages(column: str, cells: Sequence[Any]) -> bool:
    items = items_in(cells)
    if _PASSAGES.fullmatch(column):
        return not all(is_number(item) or is_id(item) for item in items)
    texts = (item.get("text") if isinstance(item, dict) else item for item in items)
    return not is_about_rows(column) and mostly(map(is_prose, texts))


def _doubt(table: Table, column: str, has_labels: bool, takes_pairs: bool) -> _Doubt | None:
    """Says why an unused column may bear on the result."""
    if not column:  # no flag can name it
        return None
    cells = [cell for cell in table.cells_of(column) if not is_missing(cell)][:_SAMPLE_ROWS]
    holds, roles, name = column_holds(cells), set(table.taken.values()), _as_flag([table.name_of(column)])
    if holds is Holds.NOTHING or column in table.harmless or _is_index(table, column):
        return None
    texts = [key for key, role in table.taken.items() if role in (TEXT, PAIR, PASSAGES)]
    labels = [key for key, role in table.taken.items() if role == LABEL]
    has_room = takes_pairs and not roles & {PAIR, PASSAGES}
    as_pair = f"pass --text_pair_column {name}" if has_room else "join it to the text"
    if has_labels and holds is Holds.NUMBER and _WEIGHT.fullmatch(column):
        return _Doubt("weights", "repeat each row in proportion, since rows have no weights")
    if has_labels and LABEL not in roles and _looks_like_scores(column, cells, holds):
        return _Doubt("scores or labels", f"pass --label_column {name}, in a table of pairs")
    if has_labels and PASSAGES not in roles and _is_sibling(column, (x for x in labels if _LABEL.fullmatch(x))):
        return _Doubt("more labels", "list all of a row's labels in one cell, and pass --label_separator")
    if holds is Holds.NUMBER:
        return None
    if column in (TITLE, "headline"):
        return _Doubt("a title", as_pair, stops=False)
    if PASSAGES in roles and column in ("prompt", "instruction"):
        return _Doubt("a prompt", "pass its text as --query_prompt", stops=False)
    if PASSAGES in roles and (_is_sibling(column, texts) or _looks_like_passages(column, cells)):
        return _Doubt("more passages", "give it a name such as negative_2 or positive_2, in a table with no scores")
    if _SECOND_TEXT.fullmatch(column) or _is_sibling(column, texts):  # a trained model knows how many texts it takes
        return _Doubt("a second text", as_pair, stops=has_labels)
    if has_room and (column == "context" or any(column in _PARTNERS.get(each, ()) for each in texts)):
        return _Doubt("a second text", as_pair, stops=False)
    return None


def _as_flag(names: Iterable[str]) -> str:
    """Spells names as a flag's value. That is split at commas, so a name's own become spaces, which match them."""
    return shlex.quote(printable(",".join(name.replace(",", " ") for name in names), 1000))


def report_unused(table: Table, ignored: Collection[str], *, has_labels: bool, takes_pairs: bool) -> None:
    """Names the columns that were not taken. It stops at one that looks as if it would change the result."""
    unused = [column for column in table.columns if column not in table.taken]
    doubts = {column: doubt for column in unused if (doubt := _doubt(table, column, has_labels, takes_pairs))}
    if stopping := [column for column, doubt in doubts.items() if doubt.stops]:
        doubt = doubts[stopping[0]]
        raise UserError(
            f"{table.path} has a column {quote(table.name_of(stopping[0]))} that looks like {doubt.looks_like}, and "
            f"would not be used.\nTo use it, {doubt.how_to_use}. "
            f"To go on without, pass --ignore_columns {_as_flag([*sorted(ignored), *map(table.name_of, stopping)])}"
        )
    for column, doubt in doubts.items():
        warn(
            f"{table.path}: the column {quote(table.name_of(column))} looks like {doubt.looks_like}, and is not used. "
            f"To use it, {doubt.how_to_use}."
        )
    others = (x for x in unused if x not in doubts and x not in table.copied and not _is_index(table, x))
    name_unused(table.path, list(map(table.name_of, others)))


def _is_index(table: Table, column: str) -> bool:
    return is_unnamed(column) and column_holds(table.cells_of(column)) in (Holds.NUMBER, Holds.NOTHING)


def name_absent(path: str, ignored: Collection[str], columns: Collection[str]) -> None:
    for column in sorted(set(ignored).difference(columns)):
        note(f"{path} has no column {quote(column)} to ignore.{suggest(column, columns)}")


def name_unused(path: str, names: Sequence[str]) -> None:
    if names:
        shown = ", ".join(quote(name, 60) if name else "one with no name" for name in names[:_MOST_NAMED])
        rest = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        note(f"{path} has {'columns that are' if len(names) > 1 else 'a column that is'} not used: {shown}{rest}.")
