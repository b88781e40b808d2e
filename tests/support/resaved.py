"""Saves a table again as spreadsheets, Windows and pandas do."""

import csv
import io

import pandas

from tests.support.formats import as_sheets


def _delimited(rows, separator=",", **options):
    csv.writer(held := io.StringIO(), delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return held.getvalue()


def resaved(rows, has_header=True):
    """Yields a file's name and content for each way of saving. Lists are written as Python prints them."""
    rows = [[str(cell) if isinstance(cell, list) else cell for cell in row] for row in rows]
    width = len(rows[0])
    yield "plain.csv", _delimited(rows)
    yield "plain.tsv", _delimited(rows, "\t")
    yield "windows.CSV", _delimited(rows, lineterminator="\r\n").encode("utf-8-sig")
    yield "unicode.txt", _delimited(rows, "\t", lineterminator="\r\n").encode("utf-16")
    yield "semicolons.csv", "sep=;\n" + _delimited(rows, ";")
    yield "quoted.csv", _delimited(rows, quoting=csv.QUOTE_ALL)
    yield "padded.csv", _delimited([[*row, ""] for row in (*rows, [""] * width)])
    yield "titled.csv", _delimited([["Our data of May", *[""] * (width - 1)], [""] * width, *rows])
    yield "sheet.xlsx", as_sheets(table=[["Our data of May"], [], *rows])
    frame = pandas.DataFrame(rows[1:], columns=rows[0]) if has_header else pandas.DataFrame(rows)
    yield "pandas.csv", frame.to_csv()
    if has_header:
        yield "capitals.csv", _delimited([[f" {name.upper()} " for name in rows[0]], *rows[1:]])
        yield "reversed.csv", _delimited([row[::-1] for row in rows])
        yield "pandas.jsonl", frame.to_json(orient="records", lines=True)
