"""Carries columns of the input, such as an id, into the output."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mtf_bert.messages import UserError, quote
from mtf_bert.text.rows import column_key, no_column, two_columns


class KeptColumns:
    """Follows --keep_columns, where each is `column` or `key=column`. `taken` has the output's own keys, if known."""

    def __init__(self, asked: Sequence[str], path: str, taken: Collection[str]) -> None:
        self._path, self._columns = path, dict[str, str]()
        for each in asked:
            key, _, column = each.partition("=") if "=" in each.strip("=") else (each, "", each)
            if self._columns.setdefault(key, column) != column:
                raise UserError(f"--keep_columns gives two columns the name {quote(key)}. Rename one.")
        self._refuse_clash(taken)

    def _refuse_clash(self, taken: Collection[str]) -> None:
        if key := next((key for key in self._columns if key in taken), None):
            raise UserError(
                f"--keep_columns: the output has its own {quote(key)}. "
                f"Leave it out, or rename it: --keep_columns input_{key}={self._columns[key]}"
            )

    def of(self, cells: Mapping[str, Any], number: int) -> dict[str, Any]:
        """Returns the kept cells of an input, whose `number` counts from 0."""
        kept = {}
        for key, column in self._columns.items():
            if not cells:
                raise UserError(f"{self._path} is not a table, so it has no columns. Leave out --keep_columns.")
            names = [column] if column in cells else [x for x in cells if column_key(x) == column_key(column)]
            if not names:
                place = f"{self._path}, input {number + 1}," if number else self._path
                raise no_column(place, column, "keep_columns", [*cells])
            if names[1:]:
                raise two_columns(self._path, column)
            kept[key] = cells[names[0]]
        return kept

    def added(self, kept: Mapping[str, Any], result: Any) -> Any:
        """Returns a result with its input's kept cells before it."""
        if not kept:
            return result
        result = result if isinstance(result, Mapping) else {"prediction": result}
        self._refuse_clash(result)
        return {**kept, **result}
