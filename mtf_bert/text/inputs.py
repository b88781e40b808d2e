"""The texts that users give a trained model, in a file or from Python."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from mtf_bert.config.finetuning import ColumnSettings, TableSettings
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.text.labelled import LabelledText, texts_in
from mtf_bert.text.tables import USUAL_LABEL, Table, looks_like_table, parse_table

_TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)


def as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, tuple) and len(inputs) == 2 and all(isinstance(each, str) for each in inputs):
        warn("a tuple of two texts is taken as two inputs. For one pair, put it in a list: [(first, second)].")
    return [inputs] if isinstance(inputs, str | Mapping) or is_dataclass(inputs) else list(inputs)


def as_texts(value: Any, keys: tuple[str, str] = ("text", "text_pair")) -> tuple[str, str | None]:
    parts = (
        [value, None] if isinstance(value, str) else [*map(value.get, keys)] if isinstance(value, Mapping) else value
    )
    is_two = isinstance(parts, Sequence) and len(parts) == 2
    if not (is_two and isinstance(parts[0], str) and isinstance(parts[1], str | None)):
        raise UserError(f"each input must be a text, a pair of texts, or a dict with '{keys[0]}'; not {quote(value)}.")
    return parts[0], parts[1]


def table_in(text: str, path: str, column: str, is_named: bool) -> Table | None:
    """Returns None for one text a line. `is_named` says whether the user named the column."""
    is_table = _TABLE_NAME.search(path) or is_named or looks_like_table(text, path, column)
    return parse_table(text, path, column, "text_column", [USUAL_LABEL]) if is_table else None


def lines_in(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def read_inputs(text: str, path: str, settings: ColumnSettings, takes_pairs: bool) -> Sequence[LabelledText | str]:
    """Reads a table, or one text a line with a tab between the two of a pair."""
    if table := table_in(text, path, settings.text_column, settings.text_column != "text"):
        columns = TableSettings(text_column=settings.text_column, text_pair_column=settings.text_pair_column)
        return [each if takes_pairs else each.text for each in texts_in(table, columns, has_labels=False)]

    def split(number: int, line: str) -> LabelledText:
        first, tab, second = line.partition("\t")
        return LabelledText(
            first, second if tab else None, place=f"{path}, line {number}," + " split at its tab," * bool(tab)
        )

    return [split(number, line) if takes_pairs else line for number, line in enumerate(lines_in(text), 1)]
