"""What every format of table is read into: rows of named cells."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.text.cells import is_number, is_prose

MAX_CHARACTERS = 2 << 30
T = TypeVar("T")


class TableRow(NamedTuple):
    line: int
    cells: dict[str, Any]


@dataclass(frozen=True)
class Wanted:
    """What a reader expects of a table, by which its header is told from a title and from data."""

    column: str
    flag: str = "text_column"
    """The setting that names that column, if there is one."""
    others: Sequence[str] = ()
    """Columns that are likely to stand beside it."""
    is_header: Callable[[Sequence[str]], bool] | None = None
    """A test that knows a header by its keys, even without `column`. The reader then checks the columns itself."""
    names_for: Callable[[Sequence[Sequence[str]]], Sequence[str] | None] | None = None
    """A function that names the first rows' columns, if no header was found. It may return the first row itself."""
    keeps_empty_rows: bool = False

    def is_in(self, names: Iterable[str]) -> bool:
        keys = list(map(column_key, names))
        return column_key(self.column) in keys or bool(self.is_header and self.is_header(keys))


class RowStream(NamedTuple):
    """A table whose rows are read on demand. Its columns are spelt as in the source."""

    path: str
    columns: Sequence[str]
    """The columns that are known before any row is read. In JSON, each row names its own."""
    rows: Iterator[TableRow]
    unit: str = "line"
    label_names: Mapping[str, Sequence[str]] = {}


@dataclass(frozen=True)
class Table:
    """A whole table. Its columns are spelt as `column_key` spells them."""

    path: str
    columns: list[str]
    rows: list[TableRow]
    ambiguous: frozenset[str] = frozenset()
    """Columns that two keys of one record spell."""
    unit: str = "line"
    """What the rows' numbers count."""
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The classes, in order, of each column that declares them. Its cells hold the names."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Each column's name in the file."""
    taken: dict[str, str] = field(default_factory=dict)
    """The columns that the reader has taken, each with its role."""
    harmless: set[str] = field(default_factory=set)
    """Columns that the reader knows to have no bearing on its result, whatever they look like."""
    copied: list[str] = field(default_factory=list)
    """Columns that go into the output as they are."""

    def has(self, column: str) -> bool:
        return column_key(column) in self.columns

    def first_of(self, columns: Iterable[str]) -> str | None:
        return next((each for each in columns if self.has(each) and column_key(each) not in self.taken), None)

    def take(self, column: str, flag: str = "", role: str = "") -> str:
        """Marks a column as used, and returns its key. Its role is by default the `flag` that names it."""
        if not self.has(column):
            raise no_column(self.path, column, flag, self.columns)
        if (key := column_key(column)) in self.ambiguous:
            raise two_columns(self.path, column)
        self.taken[key] = role or flag
        return key

    def cells_of(self, column: str, most: int | None = None) -> list[Any]:
        return [row.cells.get(column) for row in self.rows[:most]]

    def name_of(self, column: str) -> str:
        return self.spellings.get(column, column)

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line},"


class Examples(list[T]):
    """A table's examples, with the classes that its column of labels declares, in order."""

    def __init__(self, examples: Iterable[T], label_names: Iterable[str] = ()) -> None:
        super().__init__(examples)
        self.label_names = tuple(label_names)


class MissingColumn(UserError):
    pass


@functools.lru_cache(maxsize=1024)
def _short_key(name: str) -> str:
    return re.sub(r"[\s_,-]+", "_", name.strip().lower())


def column_key(name: str) -> str:
    return _short_key(name) if len(name) < 100 else _short_key.__wrapped__(name)


def is_unnamed(key: str) -> bool:
    """Says whether a column is pandas' index, or another with no name."""
    return not key or key.startswith(("unnamed:", "_index_level_"))


def looks_like_data(fields: Iterable[str]) -> bool:
    """Says whether a first line is a row, and so no header."""
    return any(is_prose(each) or is_number(each) for each in fields)


def no_header(path: str, line: int, columns: Sequence[str], flag: str) -> MissingColumn:
    other = f" If it is a header, name a column of it with --{flag}." if flag else ""
    return MissingColumn(
        f"{path} has no column {quote(columns[0])}, and its header seems to be missing: line {line} looks like "
        f"data. Add a first line that names the columns, such as {' and '.join(map(quote, columns))}.{other}"
    )


def no_column(path: str, column: str, flag: str, columns: Sequence[str]) -> MissingColumn:
    return MissingColumn(
        f"{path} has no column {quote(column)}.{suggest(column, columns)} "
        f"{f'Name one with --{flag}, from' if flag else 'It has'}: {', '.join(quote(x, 30) for x in columns[:12])}."
    )


def two_columns(path: str, column: str) -> UserError:
    return UserError(f"{path} has two columns named {quote(column)}. Rename one.")


def require_distinct(columns: Iterable[str], path: str) -> None:
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise two_columns(path, repeated[0])


def source_of(place: str) -> str:
    """Returns the path in a row's place."""
    return re.sub(r", (line|row) \d+,$", "", place)
