"""Names the columns of the tables that are published without a header, as MS MARCO's and TREC's are."""

from collections.abc import Sequence

from mtf_bert.text.cells import are_words, is_id, is_number, is_prose, mostly
from mtf_bert.text.rows import looks_like_data

Sample = Sequence[Sequence[str]]


def _has_ids(rows: Sample, place: int) -> bool:
    return is_id(rows[0][place]) and mostly(is_id(row[place]) for row in rows)


def _has_numbers(rows: Sample, place: int) -> bool:
    return all(is_number(row[place]) for row in rows)


def document_columns(rows: Sample) -> list[str] | None:
    """Recognises an id and a text; or an id, a URL, a title and a text."""
    width = len(rows[0])
    if not _has_ids(rows, 0) or _has_ids(rows, width - 1):
        return None
    if width == 4 and all(row[1].startswith("http") for row in rows):
        return ["id", "url", "title", "text"]
    return ["id", "text"] if width == 2 else None


def input_columns(rows: Sample, takes_pairs: bool) -> list[str] | None:
    """Recognises documents; a pair of texts; or a query's and a passage's ids and then their texts."""
    if not takes_pairs:
        return document_columns(rows)
    width = len(rows[0])
    if width == 4 and _has_ids(rows, 0) and _has_ids(rows, 1):
        return ["query_id", "passage_id", "text", "text_pair"]
    if len(rows) > 1 and all(row[0].isdigit() for row in rows):  # one such line may well be a pair
        return ["id", "text", "text_pair"] if width == 3 else document_columns(rows)
    is_data = any(map(is_prose, rows[0])) and not _has_numbers(rows, 1)
    return ["text", "text_pair"] if width == 2 and is_data else None


def pair_columns(rows: Sample) -> Sequence[str] | None:
    """Recognises a query, its positive and any negatives; or two texts and a score. Else it returns the first row."""
    width, first = len(rows[0]), rows[0]
    is_of_ids = all(map(is_id, first)) and all(_has_ids(rows, place) for place in range(width))
    if not (looks_like_data(first) or is_of_ids):
        return first
    if width == 3 and _has_numbers(rows, 2) and not _has_numbers(rows, 1):
        return ["query", "passage", "score"]
    if width > 2 and _has_ids(rows, 0) and not _has_ids(rows, 1):
        rest = pair_columns([row[1:] for row in rows])
        return ["id", *rest] if rest else None
    if width == 3 and are_words([row[2] for row in rows]) and mostly(is_prose(row[1]) for row in rows):
        return ["query", "passage", "label"]  # a word beside passages is no negative
    if is_of_ids or not any(mostly(is_number(row[place]) for row in rows) for place in range(width)):
        return ["anchor", "positive", *(f"negative_{number}" for number in range(1, width - 1))]
    return None


def judgement_columns(rows: Sample) -> list[str] | None:
    """Recognises a query's id, a document's and perhaps a gain. TREC has an unused field between the ids."""
    width = len(rows[0])
    if width == 2 and all(map(is_id, rows[0])):
        return ["query-id", "corpus-id"]
    if width in (3, 4) and is_number(rows[0][-1]):
        return ["query-id", "corpus-id", "score"] if width == 3 else ["query-id", "iteration", "corpus-id", "score"]
    return None
