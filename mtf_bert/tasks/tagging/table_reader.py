"""Tagged sentences in tables: a row holds a sentence, as in Hugging Face's data sets, or one word."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.text.cells import (
    Holds,
    are_words,
    column_holds,
    container_in,
    is_empty,
    is_id,
    is_missing,
    is_number,
    list_in,
    mostly,
    text_in,
)
from mtf_bert.text.columns import LABEL, TEXT, is_about_rows
from mtf_bert.text.delimited import LINES_TO_FIND_A_HEADER, find_header
from mtf_bert.text.headerless import Sample
from mtf_bert.text.labelled import label_name
from mtf_bert.text.rows import Examples, MissingColumn, Table, TableRow, Wanted, column_key, is_unnamed
from mtf_bert.text.tables import delimited_table, is_json, json_table
from mtf_bert.text.unsupported import is_conllu

_OF_WORDS = ("tokens", "words", "token", "word", "form")
_WORDS = (*_OF_WORDS, "text", "sentence")
_TAGS = ("ner_tags", "tags", "labels", "label", "ner", "tag", "ner_tag", "bio", "iob", "entity")
_PARTS_OF_SPEECH = ("upos", "pos")
_SENTENCE = re.compile(
    r"(sentence|sent|sequence|seq|utterance|tweet|doc|document|example|paragraph)_?(#|ids?|no\.?|num|number|idx|index)?|sid"
)
_MARKED = re.compile(r"O|[BIESLUM]-\S+")


class Named(NamedTuple):
    """The columns that the user has named."""

    words: str | None = None
    tags: str | None = None

    def words_in(self, columns: Collection[str]) -> str | None:
        return next((x for x in ([column_key(self.words)] if self.words else _WORDS) if x in columns), None)

    def tags_in(self, columns: Collection[str]) -> str | None:
        if self.tags:
            return column_key(self.tags) if column_key(self.tags) in columns else None
        others = [each for each in columns if each.endswith(("_tags", "_tag"))]
        return next((x for x in (*_TAGS, *(() if others[1:] else others), *_PARTS_OF_SPEECH) if x in columns), None)

    def is_header(self, keys: Sequence[str]) -> bool:
        """It takes two columns, since a line of CoNLL may well start with the word `text`."""
        words = self.words_in(keys)
        others = [key for key in keys if key and key != words]
        is_known = Named().tags_in(others) or self.tags_in(others) or any(map(_SENTENCE.fullmatch, others))
        return bool(words and (is_known or (words in _OF_WORDS and "id" in others)))

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.words or _WORDS[0], TEXT, [self.tags or _TAGS[0]], self.is_header, _columns_without_header)


def _has_sentence_ids(rows: Sample) -> bool:
    ids = [row[0].removeprefix("Sentence: ") for row in rows]
    repeats = (after in ("", before) for before, after in itertools.pairwise(ids))
    return all(map(is_id, filter(None, ids))) and mostly(repeats) and not mostly(is_number(row[1]) for row in rows)


def _columns_without_header(rows: Sample) -> list[str] | None:
    """Those of a CoNLL file that a spreadsheet saved, perhaps after a column of the sentences' ids."""
    width = len(rows[0])
    names = ["sentence_id", "word"] if width > 2 and _has_sentence_ids(rows) else ["word"]
    if not (are_words([row[len(names) - 1] for row in rows]) and are_words([row[-1] for row in rows])):
        return None
    return [*names, *(str(number) for number in range(len(names) + 1, width)), "tag"]


def table_in(text: str, path: str, named: Named) -> Table | None:
    """Returns the table in a file's text, or None if it is CoNLL."""
    if is_json(text, path):
        return json_table(text, path)
    if is_conllu(text):
        return None
    lines = text.split("\n")
    start = list(itertools.islice(filter(str.strip, lines), LINES_TO_FIND_A_HEADER))
    if "\t" not in "".join(start) and mostly(not re.search(r"[,;|].*\w", line) for line in start):
        lines = [re.sub(" +", "\t", line.strip()) for line in lines]
    try:
        header = find_header(lines, path, named.wanted)
    except MissingColumn:
        if re.search(r"\.csv(\.\w+)?$", path, re.IGNORECASE) and mostly("," in line for line in start):
            raise
        return None
    if header.is_made_up:
        is_table = header.separator != "\t" or "sentence_id" in header.names
    else:
        keys = list(map(column_key, header.names))
        is_table = named.is_header(keys) or (header.line == 1 and not any(map(_MARKED.fullmatch, header.names)))
    return delimited_table(lines, header, path, named.wanted) if is_table else None


def _is_list(cell: Any) -> bool:
    """A text such as `[1]` is taken for a list only if it lists words."""
    held = container_in(cell)
    return isinstance(cell, list) or (isinstance(held, list) and any(isinstance(each, str) for each in held))


def words_column(row: Mapping[str, Any], asked: str | None) -> str | None:
    """Returns the column in which this row has a list of words."""
    return Named(asked).words_in([column for column, cell in row.items() if _is_list(cell)])


def is_one_word(row: Mapping[str, Any], named: Named) -> bool:
    """Says whether a first row holds one word of a sentence. Under a name such as `text`, only its tag can say so."""
    words, tags = named.words_in(row), named.tags_in(row)
    if not words or len(str(row[words]).split()) != 1:
        return False
    if words in _OF_WORDS and "text" not in row:
        return named.is_header(list(row))
    return bool(tags and _MARKED.fullmatch(str(row[tags])) and any(map(_SENTENCE.fullmatch, row)))


def has_tagged_words(row: Mapping[str, Any], named: Named) -> bool:
    if words_column(row, named.words):
        lists = [column for column, cell in row.items() if isinstance(container_in(cell), list)]
        return bool(named.tags_in(lists)) or (not named.tags and any("_tags" in each for each in lists))
    if not (named.words_in(row) and (tags := named.tags_in(row))):
        return False
    parts = str(row[tags]).split()
    return is_one_word(row, named) or (len(parts) > 1 and all(map(_MARKED.fullmatch, parts)))


def _list(cells: Mapping[str, Any], column: str, place: str, is_spaced: bool) -> list[Any]:
    cell = cells.get(column)
    if (listed := list_in(cell, column, place)) is not None:
        return listed
    if is_spaced and not isinstance(cell, dict):
        return text_in(cell, column, place).split()
    raise UserError(f"{place} has {quote(cell)} in {quote(column)}, where tagging needs a list. Correct it.")


def listed_sentences(table: Table, words: str, tags: str | None, spaced: Collection[str] = ()) -> list[Sentence]:
    """Reads a sentence from each row. In the `spaced` columns, spaces part the items."""
    sentences = []
    for line, cells in table.rows:
        place = table.place(line)
        own = [] if not tags and is_empty(cells.get(words, [])) else _list(cells, words, place, words in spaced)
        if wrong := [each for each in own if type(each) not in (str, int, float)]:
            raise UserError(f"{place} has {quote(wrong[0])} among its {quote(words)}, where a word is needed.")
        names = tuple(label_name(each, place) for each in _list(cells, tags, place, tags in spaced)) if tags else ()
        if tags and len(names) != len(own):
            raise UserError(f"{place} has {len(own)} words and {len(names)} tags. Give each word one tag.")
        if "" in names:
            raise UserError(f"{place} has no tag for word {names.index('') + 1}. Give it one, or remove the row.")
        if own or not tags:  # each row to predict gets a result
            sentences.append(Sentence(tuple(map(str, own)), names, table.path, line, (line,) * len(own), table.unit))
    return sentences


def _changes(cells: Sequence[Any]) -> set[int]:
    """Returns the rows at which an id changes. An empty cell continues the one above."""
    filled = [(number, label_name(str(cell), "")) for number, cell in enumerate(cells) if not is_missing(cell)]
    return {number for (_, before), (number, cell) in itertools.pairwise(filled) if cell != before}


def _restarts(cells: Sequence[Any]) -> set[int]:
    """Returns the rows at which a column that numbers each sentence's words starts again."""
    numbers = [int(text) for cell in cells if re.fullmatch(r"\d{1,9}", text := label_name(str(cell), ""), re.ASCII)]
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    if len(numbers) < len(cells) or not mostly(step == 1 for step in steps):
        return set()
    return {number for number, step in enumerate(steps, 1) if step <= 0}


def _is_filled(table: Table, column: str) -> bool:
    return not all(map(is_missing, table.cells_of(column)))


def _sentence_starts(table: Table) -> set[int]:
    """Returns the rows that start a sentence: by its id, else after an empty row, else by the words' numbers."""
    free = [column for column in table.columns if column not in table.taken]
    ids = [table.take(column) for column in free if _SENTENCE.fullmatch(column) and _is_filled(table, column)]
    starts = {number for column in ids for number in _changes(table.cells_of(column))}
    if any(column.startswith("s") for column in ids):
        return starts
    rows = enumerate(itertools.pairwise(table.rows), 1)
    if gaps := {number for number, (above, row) in rows if row.line > above.line + 1}:
        return starts | gaps
    for column in (each for each in free if is_about_rows(each) or is_unnamed(each) or each == "position"):
        cells = table.cells_of(column)
        changes = _changes(cells) if re.fullmatch(r"(.*_)?id", column) else set()
        if own := changes if changes and 2 * len(changes) < len(cells) else _restarts(cells):
            table.take(column)
            return starts | own
    if not ids and table.rows[1:]:
        warn(
            f"{table.path} has a word a row, and nothing says where a sentence ends, so all are read as one. "
            "Add a column sentence_id, or an empty row after each sentence."
        )
    return starts


def _sentence_of(table: Table, rows: Sequence[TableRow], words: str, tags: str | None) -> Sentence:
    own, names = [], []
    for line, cells in rows:
        place = table.place(line)
        if not (word := text_in(cells.get(words), words, place).strip()):
            raise UserError(
                f"{place} has no word in {quote(words)}. Give it one, or remove the row. "
                "pandas empties words such as NA and null, unless it reads with keep_default_na=False."
            )
        if tags and is_missing(cells.get(tags)):
            raise UserError(f"{place} has no tag in {quote(tags)}. Give it one, such as O.")
        own.append(word)
        if tags:
            names.append(label_name(cells[tags], place))
    return Sentence(tuple(own), tuple(names), table.path, rows[0].line, tuple(row.line for row in rows), table.unit)


def _grouped_sentences(table: Table, words: str, tags: str | None) -> list[Sentence]:
    """Reads a word from each row."""

    def is_word(row: TableRow) -> bool:
        word = row.cells.get(words)
        return word != "-DOCSTART-" and not (is_empty(word) and is_empty(row.cells.get(tags or words)))

    bounds = itertools.pairwise([0, *sorted(_sentence_starts(table)), len(table.rows)])
    runs = (itertools.groupby(table.rows[start:end], is_word) for start, end in bounds)
    return [_sentence_of(table, list(rows), words, tags) for run in runs for has_words, rows in run if has_words]


def sentences_in(table: Table, named: Named, has_tags: bool) -> Examples[Sentence]:
    if not table.rows:
        raise UserError(f"{table.path} has no sentences.")
    lists = [column for column in table.columns if column_holds(table.cells_of(column, 100)) is Holds.LIST]
    words = table.take(named.words_in(lists) or named.words_in(table.columns) or named.words or _WORDS[0], TEXT)
    tags = None
    if has_tags:
        others = [column for column in table.columns if column != words]
        found = named.tags_in([column for column in lists if column != words]) or named.tags_in(others)
        tags = table.take(found or named.tags or _TAGS[0], LABEL)
    has_one_tag = tags not in lists and (
        are_words(table.cells_of(tags or words)) or not _is_filled(table, tags or words)
    )
    if words in lists or not has_one_tag:
        sentences = listed_sentences(table, words, tags, {words, tags or words}.difference(lists))
    elif are_words(table.cells_of(words)) or not _is_filled(table, words):
        sentences = _grouped_sentences(table, words, tags)
    else:
        raise UserError(
            f"{table.path} has whole texts in {quote(words)} and one label for each in {quote(tags)}, and tagging "
            "needs a tag for each word. To label texts, use --task_name classification."
        )
    if not sentences:
        raise UserError(f"{table.path} has no sentences.")
    return Examples(sentences, (label_name(each, table.path) for each in table.label_names.get(tags or "", ())))
