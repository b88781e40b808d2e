"""Takes rows from Python: a list of dicts, a dict of columns, a data frame, an Arrow table or a `datasets.Dataset`.

It knows each by its methods, so that none of their libraries is needed.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from mtf_bert.messages import UserError, quote
from mtf_bert.text.arrow import label_names_of, records_of
from mtf_bert.text.rows import RowStream, TableRow, require_distinct
from mtf_bert.text.typed_cells import class_names, plain, typed_rows


class InMemory(str):
    """Rows in place of a table's path, so that every reader of tables takes them. As a string, it is their name."""

    rows: list[TableRow]
    label_names: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, rows: Any, name: str, text_column: str) -> "InMemory":
        held, stream = cls(name), memory_rows(rows, name, text_column)
        held.rows, held.label_names = list(stream.rows), stream.label_names
        return held

    def stream(self) -> RowStream:
        return RowStream(str(self), (), iter(self.rows), "row", self.label_names)


def is_frame(value: Any) -> bool:
    """Says whether it is a table of pandas, Polars or pyarrow."""
    return any(hasattr(value, method) for method in ("itertuples", "iter_rows", "to_batches"))


def _is_column(values: Any) -> bool:
    is_table = is_frame(values) or hasattr(values, "features")
    return isinstance(values, Collection) and not (is_table or isinstance(values, str | bytes | Mapping | Set))


def rows_of_columns(data: Any, name: str) -> Any:
    """Returns the rows of a dict of columns, and anything else as it is."""
    if not isinstance(data, Mapping):
        return data
    are_columns = data and all(map(_is_column, data.values()))
    if not are_columns or all(isinstance(next(iter(values), None), Mapping) for values in data.values()):
        keys = ", ".join(quote(key, 30) for key in list(data)[:5]) or "nothing"
        raise UserError(f"{name} is a mapping, of {keys}. Give one split of it, or a dict with a list for each column.")
    (first, count), *others = ((key, len(values)) for key, values in data.items())
    for key, length in others:
        if length != count:
            raise UserError(
                f"in {name}, the column {quote(first)} has {count:,} values and {quote(key)} has {length:,}. "
                "Give each a value for every row."
            )
    return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]


def memory_rows(rows: Any, name: str, text_column: str) -> RowStream:
    """Reads the rows one at a time. One that is only a text counts as `text_column`."""
    label_names = {}
    if hasattr(rows, "itertuples"):  # pandas
        if any(rows.index.names) and set(rows.index.names).isdisjoint(rows.columns):  # a named index is a column
            rows = rows.reset_index()
        columns = list(map(str, rows.columns))
        require_distinct(columns, name)
        rows = (dict(zip(columns, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    elif hasattr(rows, "iter_rows") and hasattr(rows, "schema"):  # Polars
        rows = rows.iter_rows(named=True)
    elif hasattr(rows, "to_batches"):  # pyarrow
        require_distinct(rows.schema.names, name)
        label_names, rows = label_names_of(rows.schema), (row for x in rows.to_batches() for row in records_of(x))
    elif hasattr(features := getattr(rows, "features", None), "to_dict"):
        label_names = class_names(features.to_dict())  # type: ignore[union-attr]
    elif isinstance(rows, Mapping):
        rows = rows_of_columns(rows, name)
    elif isinstance(rows, str | bytes | os.PathLike):
        raise UserError(f"{name} is one text or path, {quote(rows)}. Give a list; a file has a setting of its own.")
    elif not isinstance(rows, Iterable):
        raise UserError(f"{name} is {quote(rows)}. Give a list of dicts, a data frame or a Dataset.")
    return RowStream(name, (), typed_rows(_as_dicts(rows, name, text_column), label_names, name), "row", label_names)


def _as_dicts(rows: Iterable[Any], name: str, text_column: str) -> Iterator[Mapping[Any, Any]]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            yield row
        elif isinstance(row, str | bytes) or plain(row, f"{name}, row {number},") is None:
            yield {text_column: row}
        else:
            raise UserError(
                f"{name}, row {number}, has the type {type(row).__name__}. Give a text, or a dict such as "
                f"{{{text_column!r}: 'Fine.'}}."
            )
