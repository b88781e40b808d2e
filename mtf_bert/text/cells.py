"""What a cell holds, in any format of table: text, a number, a list or nothing.

CSV has only text, so the column decides: `[1]` or `1984` among other texts is a text.
"""

import ast
import enum
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from mtf_bert.messages import UserError, quote

NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
MISSING = frozenset(("nan", "NaN", "<NA>", "#N/A", "\\N"))
"""What programs write for a missing value, and nobody for a passage."""
MAYBE_MISSING = MISSING | {"None", "null", "NULL", "NA", "N/A", "n/a"}
_CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("None", "null", "nan", "NaN", "<NA>")),
    **{"True": True, "true": True, "False": False, "false": False, "...": ...},
}
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<number>[-+]?(?:\d{1,40}(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?)(?![^\s,:\])}])
    |(?P<opener>[\[({]|(?:array|list|np\.\w++)\()
    |(?P<closer>[\])}])
    |(?P<dtype>dtype=['"<>|\w]++)
    |(?P<other>\w++|<NA>|\.\.\.|[^\s\xa0])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_STARTS_A_CONTAINER = re.compile(r"\s*+(?:[\[({]|array\()")
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_MOST_LEVELS = 20
_ID = re.compile(r"(?=\D*+\d)[\w#:./-]{1,100}", re.ASCII)


class Holds(enum.Enum):
    NOTHING = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()
    LIST = enum.auto()


def _unescaped(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return json.loads(literal)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.literal_eval(literal)


def _closed(opener: str, items: list[Any], marks: set[str]) -> Any:
    if ":" in marks or (opener == "{" and not items):
        if opener != "{":
            raise ValueError(opener)
        return dict(zip(map(str, items[::2]), items[1::2], strict=True))
    if len(opener) > 1:  # as in np.str_('a')
        (item,) = items
        return item
    is_aside = opener == "(" and not (items and marks and isinstance(items[0], str))  # such as (1, 5) or ('sic')
    if is_aside or items == [...]:
        raise ValueError(opener)
    return items


def _parsed(text: str) -> Any:
    """Parses what Python, NumPy or JSON wrote. `literal_eval` won't do: it joins NumPy's `['a' 'b']` into one text."""
    levels: list[tuple[str, list[Any], set[str]]] = [("", [], set())]
    for found in _TOKEN.finditer(text):
        token, (opener, items, marks) = found[0], levels[-1]
        if found["text"]:
            items.append(_unescaped(token))
        elif found["number"]:
            items.append(int(token) if token.lstrip("+-").isdigit() else float(token))
        elif found["opener"] and len(levels) <= _MOST_LEVELS:
            levels.append((token, [], set()))
        elif opener and token == _CLOSERS[opener[-1]]:
            levels.pop()
            levels[-1][1].append(_closed(opener, items, marks))
        elif opener and token in (",", ":"):
            marks.add(token)
        elif token in _CONSTANTS:
            items.append(_CONSTANTS[token])
        elif not found["dtype"]:
            raise ValueError(token)
    ((_, (value,), _),) = levels
    return value


def unpacked(cell: Any) -> Any:
    """Returns the list, mapping or number that a text spells, as pandas, NumPy or JSON write it; or else the cell."""
    try:
        return _parsed(cell) if isinstance(cell, str) else cell
    except (ValueError, SyntaxError):
        return cell


def container_in(cell: Any) -> list[Any] | dict[str, Any] | None:
    """Returns the list or the mapping that a cell holds or spells."""
    value = unpacked(cell) if isinstance(cell, str) and _STARTS_A_CONTAINER.match(cell) else cell
    return value if isinstance(value, list | dict) else None


def list_in(cell: Any, column: str, place: str) -> list[Any] | None:
    """Returns the list that a cell holds or spells."""
    if not isinstance(listed := container_in(cell), list):
        return None
    if ... in listed:
        raise UserError(
            f"{place} has a list in {quote(column)} that NumPy cut short with '...'. "
            "Save the table again from its source, as JSON Lines or Parquet."
        )
    return listed


def items_in(cells: Iterable[Any]) -> list[Any]:
    """Returns the cells, with each list's items in its place."""
    items = []
    for cell in cells:
        held = container_in(cell)
        items += held if isinstance(held, list) else [cell]
    return items


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: Any, marks: frozenset[str] = MISSING) -> bool:
    return is_empty(cell) or (isinstance(cell, str) and cell.strip() in marks)


def is_number(cell: Any) -> bool:
    """Says whether a cell holds or spells a number, true or false."""
    if isinstance(cell, str):
        return bool(NUMBER.fullmatch(cell := cell.strip())) or cell.lower() in ("true", "false")
    return isinstance(cell, int | float)


def is_id(cell: Any) -> bool:
    """Says whether it is one word with a digit, such as 7 or D1555982."""
    return isinstance(cell, int) or (isinstance(cell, str) and bool(_ID.fullmatch(cell.strip())))


def is_prose(cell: Any) -> bool:
    """Says whether it is a sentence or more, and so no column's name, id or category."""
    if not isinstance(cell, str):
        return False
    words, has_end = len(cell.split(maxsplit=5)), cell.rstrip().endswith(tuple(".?!"))
    return words > 4 or (words > 1 and has_end) or bool(re.search("[。？！]|[\u0e00-\u0e7f\u3040-\u9fff]{12}", cell))


def mostly(marks: Iterable[bool]) -> bool:
    counted = list(marks)
    return 2 * sum(counted) > len(counted)


def column_holds(cells: Iterable[Any]) -> Holds:
    """Returns what most of a column's cells hold. A mapping counts as a list."""
    filled = [cell for cell in cells if not is_missing(cell, MAYBE_MISSING)]
    if not filled:
        return Holds.NOTHING
    if mostly(map(is_number, filled)):
        return Holds.NUMBER
    containers = [each for each in map(container_in, filled) if each is not None]
    of_texts = sum(not each or not all(map(is_number, each)) for each in containers)
    return Holds.LIST if len(containers) == len(filled) or 2 * of_texts >= len(filled) else Holds.TEXT


def text_in(cell: Any, column: str, place: str) -> str:
    """Returns a cell of a column of texts. A spreadsheet or a data frame may have made a number of it."""
    if isinstance(cell, list | dict | bytes):
        raise UserError(
            f"{place} has no text in {quote(column)}, but {quote(cell, 30)}. Give it one text, or name another column."
        )
    return "" if cell is None else str(cell)


def id_in(cell: Any, column: str, place: str) -> str:
    """Returns an id as text. One empty cell makes pandas write all of a column's whole numbers as 7.0."""
    if is_missing(cell) or isinstance(cell, list | dict | bytes):
        raise UserError(f"{place} has no id in {quote(column)}. Give it one, or remove the row.")
    return re.sub(r"^(\d+)\.0$", r"\1", str(cell).strip())


def with_title(title: Any, text: str, place: str) -> str:
    """Joins a document's title and its text, as BEIR does."""
    return text if is_missing(title) else f"{text_in(title, 'title', place)} {text}".strip()


def are_words(cells: Sequence[Any]) -> bool:
    """Says whether a column holds single words, and not sentences."""
    return mostly(len(str(cell).split(maxsplit=1)) == 1 for cell in cells if not is_empty(cell))
