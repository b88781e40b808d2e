"""Reads a table from an Excel workbook, as if its sheet had been saved as CSV."""

import contextlib
import functools
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from mtf_bert.messages import UserError, note, quote, warn
from mtf_bert.storage.decoding import reporting_damage
from mtf_bert.text.delimited import Header, choose_header, column_names, named_rows
from mtf_bert.text.rows import MAX_CHARACTERS, MissingColumn, RowStream, Wanted

MAX_UNPACKED_BYTES = 1 << 30
MAX_RATIO, _ANY_RATIO_BYTES = 200, 16 << 20
MAX_ROWS = 1 << 20  # Excel's own


@contextlib.contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    """openpyxl lets through whatever its parts raise, and warns of styles and extensions, which we don't read."""
    with reporting_damage(path, Exception), warnings.catch_warnings(action="ignore"):
        yield


def _check_archive(content: IO[bytes], path: str) -> None:
    """Trusts the stated sizes, since `zipfile` never unpacks more than those."""
    packed = content.seek(0, 2)
    with zipfile.ZipFile(content) as archive:
        parts = archive.infolist()
    if not any(each.filename.startswith("xl/") and each.filename.endswith(".xml") for each in parts):
        raise UserError(f"{path} is an Office file, but not an Excel workbook. Save it as .xlsx, or as text.")
    if (size := sum(x.file_size for x in parts)) > min(MAX_UNPACKED_BYTES, max(MAX_RATIO * packed, _ANY_RATIO_BYTES)):
        raise UserError(
            f"{path} unpacks to {size:,} bytes, over the limit for a workbook of {MAX_UNPACKED_BYTES:,} bytes or "
            f"{MAX_RATIO} times its size. Save the sheet as CSV."
        )


def _cells(sheet: Any, path: str) -> Iterator[tuple[int, Sequence[Any]]]:
    sheet.reset_dimensions()  # some writers state too few
    rows = sheet.iter_rows()
    for number in range(1, MAX_ROWS + 2):
        with _naming_damage(path):
            if (cells := next(rows, None)) is None:
                return
        yield number, cells
    raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows for a sheet. Save it as CSV.")


def _texts(cells: Sequence[Any]) -> list[str]:
    texts = ("" if each.value is None else str(each.value) for each in cells)
    return [text.replace("_x000D_", "\r").replace("\r\n", "\n") for text in texts]  # Excel's escape of a return


def _header(sheet: Any, path: str, wanted: Wanted) -> Header:
    rows = ((number, _texts(cells)) for number, cells in _cells(sheet, path))
    filled = ((number, "", {"": texts}) for number, texts in rows if "".join(texts).strip())
    return choose_header(filled, path, wanted)


def _records(
    sheet: Any, with_formulas: Callable[[], Any], below: int, width: int, path: str
) -> Iterator[tuple[int, list[str]]]:
    formulas = functools.cache(lambda: _cells(with_formulas()[sheet.title], path))
    has_warned, has_noted, length = False, False, 0
    for number, row in _cells(sheet, path):
        cells = row[:width]
        if number > below and not has_noted and (beyond := [x for x in row[width:] if x.value is not None]):
            has_noted = True
            note(f"{path}: cells under no column's name are not used, such as {beyond[0].coordinate}.")
        # A cell that is stored without a value is blank, or a formula that no spreadsheet has computed.
        bare = [n for n, x in enumerate(cells) if x.value is None and x.data_type == "n" and hasattr(x, "row")]
        if bare and not has_warned:
            written = next(each for place, each in formulas() if place == number)
            if formula := next((written[n] for n in bare if written[n].data_type == "f"), None):
                has_warned = True
                warn(
                    f"{path}, cell {formula.coordinate}, has a formula with no stored value, and counts as empty. "
                    "Open the workbook in a spreadsheet and save it; or, if that is text, store it as text."
                )
        texts = _texts(cells)
        if (length := length + sum(map(len, texts))) > MAX_CHARACTERS:  # many cells can share one stored text
            raise UserError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters for a table. Keep fewer rows.")
        if number > below:
            yield number, [*texts, *[""] * (width - len(texts))] if "".join(texts).strip() else []


def workbook_rows(content: IO[bytes], path: str, wanted: Wanted) -> RowStream:
    """Reads the first visible sheet that has the `wanted` header."""
    import openpyxl

    def load(data_only: bool = False) -> Any:
        with _naming_damage(path):
            return openpyxl.load_workbook(content, read_only=True, data_only=data_only, keep_links=False)

    with _naming_damage(path):
        _check_archive(content, path)
    found, errors = [], []
    for sheet in load(data_only=True).worksheets:
        try:
            if sheet.sheet_state == "visible":
                found.append((sheet, _header(sheet, path, wanted)))
        except MissingColumn as error:
            errors.append(error)
    if not found:
        raise errors[0] if errors else UserError(f"{path} has no visible sheet. Unhide the one with the table.")
    found.sort(key=lambda each: not wanted.is_in(each[1].names) or each[1].is_made_up)
    sheet, header = found[0]
    if len(found) > 1:
        warn(
            f"{path}: only the sheet {quote(sheet.title)} is read, though {quote(found[1][0].title)} also has such a "
            "table. To read another, move it to the front."
        )
    names = column_names(header, path)
    records = _records(sheet, load, header.line, len(names), path)
    return RowStream(path, names, named_rows(records, header, path, wanted), "row")
