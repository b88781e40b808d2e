"""Reads TREC's topics and documents, whose markup is not XML: most tags of a topic never close."""

import html
import re
from collections.abc import Iterator

from mtf_bert.text.rows import RowStream, TableRow

_TAG = r"</?[A-Za-z][^<>]*+>"


def _topic(body: str) -> dict[str, str]:
    """Returns a topic's fields. Its title is the query."""
    fields = {name.lower(): " ".join(text.split()) for name, text in re.findall(r"<(\w++)>([^<]*+)", body)}
    fields = {name: re.sub(r"^(Number|Topic): ?", "", text) for name, text in fields.items()}
    return {{"num": "id", "title": "text"}.get(name, name): text for name, text in fields.items()}


def _document(body: str) -> dict[str, str]:
    number = re.search(r"<DOCNO>([^<]*+)", body, re.IGNORECASE)
    text = re.sub(_TAG, " ", re.sub(r"(?i)<(DOCNO|DOCID|FILEID)>[^<]*+", "", body))
    return {"id": number[1] if number else "", "text": " ".join(html.unescape(text).split())}


def _rows(text: str, tag: str) -> Iterator[TableRow]:
    before, *bodies = re.split(f"(?i)<{tag}>", text)
    line = 1 + before.count("\n")
    for body in bodies:
        yield TableRow(line, _topic(body) if tag == "top" else _document(body))
        line += body.count("\n")


def marked_up_rows(text: str, path: str) -> RowStream | None:
    """Returns a row with an `id` and a `text` for each topic or document, or None for any other format."""
    found = re.match(r"\s*<(top|doc)>", text, re.IGNORECASE)
    return RowStream(path, (), _rows(text, found[1].lower())) if found else None
