"""Turns the cells of Parquet files, data frames and the like into what JSON Lines would hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_bert.messages import UserError, quote
from mtf_bert.storage.structured import MAX_JSON_DEPTH
from mtf_bert.text.rows import TableRow

_MISSING = ("NAType", "NaTType")  # by name, since pandas may be absent


def plain(value: Any, place: str, depth: int = 0) -> Any:
    """Returns text, a number, None, or a list or dict of those. Only bytes that are not UTF-8 stay as they are."""
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_JSON_DEPTH:
        raise UserError(f"{place} is nested past the limit of {MAX_JSON_DEPTH} levels. Leave out that column.")
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, Mapping):
        return {str(key): plain(each, place, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return [plain(each, place, depth + 1) for each in items]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), place, depth + 1)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return None if type(value).__name__ in _MISSING else str(value)


def class_names(features: Any) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column, or column of lists of them, in Hugging Face's features."""
    if not isinstance(features, dict):
        return {}
    found = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = list(map(str, feature["names"]))
    return found


def _named(value: Any, names: Sequence[str], column: str, place: str) -> Any:
    if isinstance(value, list):
        return [_named(each, names, column, place) for each in value]
    if type(value) is not int:
        return value
    if value >= len(names):
        raise UserError(f"{place} has class {value} in {quote(column)}, which names only {len(names)}. Correct it.")
    return names[value] if value >= 0 else None  # -1 marks a row without a label


def typed_rows(
    records: Iterable[Mapping[Any, Any]], label_names: Mapping[str, Sequence[str]], path: str
) -> Iterator[TableRow]:
    for number, record in enumerate(records, 1):
        cells = plain(record, place := f"{path}, row {number},")
        for column, names in label_names.items():
            if column in cells:
                cells[column] = _named(cells[column], names, column, place)
        yield TableRow(number, cells)
