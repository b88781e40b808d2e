"""Reads tables of queries and passages, in the layouts of sentence-transformers, FlagEmbedding, DPR and MS MARCO."""

import itertools
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mtf_bert.config.finetuning import TableSettings
from mtf_bert.messages import UserError, note, quote, warn
from mtf_bert.text import headerless
from mtf_bert.text.cells import (
    MAYBE_MISSING,
    MISSING,
    Holds,
    are_words,
    column_holds,
    container_in,
    is_id,
    is_missing,
    items_in,
    list_in,
    mostly,
    text_in,
    with_title,
)
from mtf_bert.text.columns import LABEL, PAIR, PASSAGES, TEXT, TITLE, is_about_rows
from mtf_bert.text.inputs import InputColumns
from mtf_bert.text.labelled import LabelledText, check_last_row
from mtf_bert.text.retrieval import DOCUMENT_TEXTS, MOST_NEGATIVES, Triplet, score_in
from mtf_bert.text.rows import Table, Wanted, column_key, is_unnamed
from mtf_bert.text.tables import USUAL_LABEL, read_table

QUERIES = ("anchor", "query", "question")
POSITIVES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs", "positive_1")
ANSWERS = ("passage", "document", "doc", "context", "answer", "response", "passages", "documents", "docs", "text")
_FIRSTS = ("sentence1", "sentence_1", "sentence_a", "text1", "text_1", "text_a", "question1", "sent0", "text")
_SECONDS = ("text_pair", "sentence2", "sentence_2", "sentence_b", "text2", "text_2", "text_b", "question2", "sent1")
_PASSAGES = (*POSITIVES, *_SECONDS, *ANSWERS)
_SCORES = (
    USUAL_LABEL,
    "score",
    "labels",
    "scores",
    "relevance",
    "similarity",
    "similarity_score",
    "is_duplicate",
    "is_selected",
    "relevant",
)
_POSITIVE = re.compile(r"pos(itive)?_?\d+")
_NEGATIVE = re.compile(r"negative.*|(.*_)?(hard)?neg(ative)?s?(_.*|\d+)?")
_ONLY_NEGATIVE = re.compile(r"(hard_?)?neg(ative)?s?_?\d*")
_ABOUT_A_PASSAGE = re.compile(
    r".*(ids?|idx|index|indices|scores?|ranks?|titles?|urls?|sources?|types?|labels?|reasons?|notes?)[_\d]*"
)
_SAMPLE_ROWS = 1000
QUERY_AND_PASSAGE = InputColumns(
    tuple(dict.fromkeys(("text", *QUERIES, *_FIRSTS))), (*_SECONDS, *POSITIVES, *ANSWERS), True, joins_title=True
)


def is_pairs_header(keys: Collection[str]) -> bool:
    first = next((each for each in (*QUERIES, *_FIRSTS) if each in keys), None)
    return bool(first) and any(each in keys and each != first for each in _PASSAGES)


def says_it_is_for_search(keys: Collection[str]) -> bool:
    """Says whether the columns name positives or negatives. Other pairs may as well be texts to classify."""
    has_roles = any(each in POSITIVES or _ONLY_NEGATIVE.fullmatch(each) for each in keys)
    return has_roles and is_pairs_header(keys)


class _Column(NamedTuple):
    """A column of texts, in which a cell may hold several."""

    key: str
    has_lists: bool
    title: str | None
    missing: frozenset[str]

    def texts(self, cells: Mapping[str, Any], place: str) -> list[str]:
        """Returns a row's texts. A missing one is empty, so that the others stay in step with a list of scores."""
        cell = cells.get(self.key)
        if not (isinstance(cell, list) or self.has_lists):
            return [self._text(cell, cells.get(self.title) if self.title else None, place)]
        if (listed := list_in(cell, self.key, place)) is None:
            if isinstance(cell, str) and cell.lstrip().startswith(("['", '["')):  # a spreadsheet cuts a long cell short
                raise UserError(f"{place} has a broken list in {quote(self.key)}: {quote(cell, 40)}. Correct it.")
            return [self._text(container_in(cell) or cell, None, place)]
        if numbers := [each for each in listed if isinstance(each, int | float)]:
            raise UserError(f"{place} has {numbers[0]} among the texts of {quote(self.key)}. Put a text in its place.")
        return [self._text(each, None, place) for each in listed]

    def _text(self, item: Any, title: Any, place: str) -> str:
        if isinstance(item, dict) and "text" in item:
            title, item = item.get(TITLE), item["text"]
        if isinstance(item, bool):
            raise UserError(f"{place} has {item} in {quote(self.key)}, where a text belongs. Correct it.")
        return with_title(title, "" if is_missing(item, self.missing) else text_in(item, self.key, place), place)


def _items(table: Table, key: str) -> list[Any]:
    """Returns a sample of a column's cells, or of their items if they are lists."""
    cells = list(itertools.islice((x for x in table.cells_of(key) if not is_missing(x, MAYBE_MISSING)), _SAMPLE_ROWS))
    if column_holds(cells) is not Holds.LIST:
        return cells
    return [item for item in items_in(cells) if not is_missing(item, MAYBE_MISSING)]


def _holds_ids(table: Table, key: str, beside: str | None = None) -> bool:
    """Says whether a column holds numbers or ids. Words such as D17 count only `beside` a column of sentences."""
    items = _items(table, key)
    if column_holds(items) is Holds.NUMBER:
        return True
    return bool(items and beside) and all(map(is_id, items)) and not are_words(_items(table, beside or key))


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _take(table: Table, column: str, flag: str, role: str, missing: frozenset[str] = MISSING) -> _Column:
    key = table.take(column, flag, role)
    has_lists = column_holds(table.cells_of(key)) is Holds.LIST
    if _NEGATIVE.fullmatch(key):  # one row may have several negatives where the others have one
        has_lists |= any(map(_is_list_of_texts, map(container_in, table.cells_of(key))))
    titles = [f"{key}_{TITLE}"]
    if key in DOCUMENT_TEXTS and role == PASSAGES:
        titles.append(TITLE)
    title = None if has_lists else table.first_of(titles)
    if title:
        title = table.take(title, role=TITLE)
    return _Column(key, has_lists, title, missing)


def _two_columns(table: Table, settings: TableSettings) -> tuple[_Column, _Column]:
    """Takes the columns of queries and of passages: as named, by their usual names, or else the only two of texts."""
    named = settings.text_column if settings.text_column != "text" else None, settings.text_pair_column
    taken = [column_key(each) for each in named if each]
    free = [key for key in table.columns if key not in taken]
    has_second = named[1] or table.has("text_pair") or table.has(POSITIVES[0])
    usual = ("text",) if has_second and not table.has(QUERIES[0]) else ()
    first = named[0] or next((key for key in (*usual, *QUERIES, *_FIRSTS) if key in free), None)
    second = named[1] or next((key for key in _PASSAGES if key in free and key != first), None)
    if not (first and second):
        others = [key for key in free if key not in (first, second) and _may_be_texts(table, key)]
        # Beside two texts of other names, a label is often a class, such as NLI's.
        if len(others) == [first, second].count(None) and (taken or not table.has(USUAL_LABEL)):
            first, second = first or others.pop(0), second or others.pop(0)
            names = [quote(table.name_of(key)) for key in (first, second)]
            note(f"{table.path}: {names[0]} is read as the anchor, and {names[1]} as its passage.")
    columns = _take(table, first or QUERIES[0], TEXT, TEXT), _take(table, second or POSITIVES[0], PAIR, PASSAGES)
    for column, other, flag, is_named in zip(columns, columns[::-1], (TEXT, PAIR), named, strict=True):
        if _holds_ids(table, column.key, other.key):
            what = "numbers" if _holds_ids(table, column.key) else "single words"
            cause = f"{table.path} has {what} in {quote(table.name_of(column.key))}, which look like ids or scores"
            if not is_named:
                raise UserError(
                    f"{cause}, and not texts. Put the texts in their place, or give a file of qrels beside its "
                    f"corpus.\nIf they are the texts, say so with --{flag} {shlex.quote(column.key)}"
                )
            warn(f"{cause}. They are read as texts, since --{flag} names them.")
    if all(is_id(item) for column in columns for item in _items(table, column.key)):
        names = [quote(table.name_of(column.key)) for column in columns]
        warn(f"{table.path} has words like ids in {names[0]} and {names[1]}. They are read as texts.")
    return columns


def _may_be_texts(table: Table, key: str) -> bool:
    if is_unnamed(key) or is_about_rows(key) or _NEGATIVE.fullmatch(key) or key in _SCORES:
        return False
    return column_holds(_items(table, key)) is Holds.TEXT


def _negative_keys(table: Table, positive: str) -> list[str]:
    """Returns the columns of negatives, and not those of their ids, scores or the like."""
    keys = []
    for key in table.columns:
        if key in table.taken or not _NEGATIVE.fullmatch(key) or _ABOUT_A_PASSAGE.fullmatch(key):
            continue
        if not _holds_ids(table, key, positive):
            keys.append(key)
        elif _ONLY_NEGATIVE.fullmatch(key) and not _holds_ids(table, positive):
            raise UserError(
                f"{table.path} has ids or numbers in {quote(table.name_of(key))}, where passages belong, such as "
                f"{quote(_items(table, key)[0])}.\nPut the texts in their place, or pass --ignore_columns {key}"
            )
        elif _ONLY_NEGATIVE.fullmatch(key):  # the positives are such numbers too, and the user has named them
            keys.append(key)
    return keys


def _filled(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(text for text in texts if text.strip())


def _required(column: _Column, cells: Mapping[str, Any], place: str) -> tuple[str, ...]:
    if not (texts := _filled(column.texts(cells, place))):
        raise UserError(f"{place} has no text in {quote(column.key)}. Give it one, or remove the row.")
    return texts


def _checked(negatives: tuple[str, ...], place: str) -> tuple[str, ...]:
    if len(negatives) > MOST_NEGATIVES:
        raise UserError(f"{place} has {len(negatives):,} negatives. Keep at most {MOST_NEGATIVES}.")
    return negatives


def _triplets(table: Table, anchor: _Column, positive: _Column, negative_keys: Sequence[str]) -> list[Triplet]:
    """Returns a triplet for each positive of each row."""
    more = [_take(table, x, "", PASSAGES) for x in table.columns if _POSITIVE.fullmatch(x) and x not in table.taken]
    negative = [_take(table, key, "", PASSAGES, MAYBE_MISSING) for key in negative_keys]
    found = []
    for line, cells in table.rows:
        place = table.place(line)
        anchors = _required(anchor, cells, place)
        positives = _required(positive, cells, place) + _filled(x for each in more for x in each.texts(cells, place))
        negatives = _checked(_filled(text for each in negative for text in each.texts(cells, place)), place)
        found += [Triplet(query, passage, negatives, place) for query in anchors for passage in positives]
    return found


def _scored_pairs(table: Table, first: _Column, second: _Column, label: str) -> list[LabelledText]:
    """Returns a pair for each passage. A row with a list of passages has a list of scores."""
    found, other_fix = [], f", or pass --ignore_columns {shlex.quote(label)} if every pair is a match"
    for line, cells in table.rows:
        place = table.place(line)
        texts, passages = first.texts(cells, place), second.texts(cells, place)
        listed = list_in(cells.get(label), label, place)
        scores = [cells.get(label)] if listed is None else listed
        if len(texts) != 1 or len(scores) != len(passages):
            raise UserError(
                f"{place} has {len(texts)} queries, {len(passages)} passages and {len(scores)} scores. "
                "Give it one query, and a score for each passage."
            )
        pairs = zip(passages, scores, strict=True)
        found += [LabelledText(texts[0], text, score_in(score, place, other_fix), place) for text, score in pairs]
    return found


def _judged_triplets(pairs: Sequence[LabelledText], path: str) -> list[Triplet]:
    """Gives each match the passages that do not match its query."""
    negatives: dict[str, dict[str, None]] = {}
    for each in pairs:
        if not (each.text.strip() and (each.pair or "").strip()):
            raise UserError(f"{each.place} has an empty text. Give it one, or remove the row.")
        if each.label <= 0:
            negatives.setdefault(each.text, {})[each.pair or ""] = None
    own = {text: _checked(tuple(x), f"{path}, for {quote(text, 40)},") for text, x in negatives.items()}
    found = [
        Triplet(each.text, each.pair or "", own.get(each.text, ()), each.place) for each in pairs if each.label > 0
    ]
    if not found:
        raise UserError(f"{path} labels no pair as a match. Give matches the label 1.")
    if lacking := negatives.keys() - {each.anchor for each in found}:
        warn(f"{path} has no match for {len(lacking):,} queries, such as {quote(min(lacking), 40)}. They are left out.")
    return found


def _spread_selected(table: Table) -> None:
    """Makes two columns of MS MARCO's `passages` on the hub, where a cell holds lists of texts and of marks."""
    for _, cells in table.rows:
        held = container_in(cells.get("passages"))
        if not (isinstance(held, dict) and {"passage_text", "is_selected"} <= held.keys()):
            return
        cells["passages"], cells["is_selected"] = held["passage_text"], held["is_selected"]
    table.columns.append("is_selected")
    table.harmless.update(("answers", "wellformedanswers"))


def _wanted(settings: TableSettings) -> Wanted:
    if settings.text_column != "text":
        return Wanted(settings.text_column, others=[settings.text_pair_column or POSITIVES[0]])
    if settings.text_pair_column:
        return Wanted(settings.text_pair_column, PAIR)
    return Wanted(QUERIES[0], others=POSITIVES[:1], is_header=is_pairs_header, names_for=headerless.pair_columns)


def read_pairs_table(path: str, settings: TableSettings, encoding: str | None) -> Table:
    table = read_table(path, encoding, _wanted(settings))
    if not table.rows:
        raise UserError(f"{table.path} has a header and no rows.")
    if len(settings.label_column) > 1:
        raise UserError("a pair has one score. Name one column with --label_column.")
    _spread_selected(table)
    return table


def passages_by_row(table: Table, settings: TableSettings) -> tuple[list[tuple[str, list[str]]], bool]:
    """Returns each row's query and its passages, positives first, and whether any column says which ones match."""
    first, second = _two_columns(table, settings)
    others = [key for key in table.columns if _POSITIVE.fullmatch(key) and key not in table.taken]
    others += _negative_keys(table, second.key)
    columns = [second, *(_take(table, key, "", PASSAGES, MAYBE_MISSING) for key in others)]
    rows = [
        (_required(first, cells, place)[0], [text for each in columns for text in _filled(each.texts(cells, place))])
        for line, cells in table.rows
        for place in [table.place(line)]
    ]
    return rows, bool(others or second.key in POSITIVES or table.first_of((*settings.label_column, *_SCORES)))


def read_pairs(
    path: str, settings: TableSettings, encoding: str | None, needs_triplets: bool = False
) -> list[Triplet] | list[LabelledText]:
    return pairs_in(read_pairs_table(path, settings, encoding), settings, needs_triplets)


def pairs_in(table: Table, settings: TableSettings, needs_triplets: bool) -> list[Triplet] | list[LabelledText]:
    """Returns a table's triplets, or its scored pairs. Labels of 0 and 1 make triplets of queries and passages."""
    path, (first, second) = table.path, _two_columns(table, settings)
    negative_keys = _negative_keys(table, second.key)
    if settings.label_column != (USUAL_LABEL,):
        label: str | None = settings.label_column[0]
    else:  # beside negatives, a score may be a teacher's, and so is left to be reported
        label = None if negative_keys else table.first_of(_SCORES)
    if label and negative_keys:
        raise UserError(
            f"{path} has negatives, so its rows are no pairs to score. Leave out --label_column, and pass "
            f"--ignore_columns {shlex.quote(label)}; or ignore the negatives."
        )
    if not label:
        return _triplets(table, first, second, negative_keys)
    pairs = _scored_pairs(table, first, second, table.take(label, LABEL))
    if len(pairs) == len(table.rows):
        check_last_row(table, [LabelledText(x.text, x.pair, f"{x.label:f}", x.place) for x in pairs])
    for column, texts in ((first, [each.text for each in pairs]), (second, [each.pair for each in pairs])):
        if not any(texts):
            raise UserError(f"{path} has no text in any row of {quote(column.key)}. Name another column.")
    scores = {each.label for each in pairs}
    if not (scores <= {0, 1} or scores <= {-1, 1}):
        if needs_triplets:
            flags = shlex.join([f"--{TEXT}", first.key, f"--{PAIR}", second.key, f"--{LABEL}", label])
            raise UserError(
                f"{path} has scored pairs, and this needs anchors, positives and negatives. Make each {quote(label)} 0 "
                f"or 1.\nTo learn the scores, fine-tune with --task_name classification --label_type regression {flags}"
            )
        return pairs
    matched = {each.text for each in pairs if each.label > 0}
    is_for_search = second.key in POSITIVES and mostly(text in matched for text in {each.text for each in pairs})
    if needs_triplets or scores == {1} or second.has_lists or is_for_search:
        return _judged_triplets(pairs, path)
    return pairs
