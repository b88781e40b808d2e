"""Reads SQuAD 1.1 and 2.0: its own JSON, or a table with a row for each question."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert.config.declare import BOOLEANS
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.structured import parse_json_object
from mtf_bert.text.cells import container_in, id_in, is_empty, is_missing, text_in
from mtf_bert.text.columns import LABEL, PAIR, TEXT, TITLE, table_of
from mtf_bert.text.rows import RowStream, Table, TableRow, Wanted
from mtf_bert.text.tables import is_json, is_json_table, json_table, parse_table, read_content
from mtf_bert.text.unsupported import naming_json_format, refuse_lookalikes

_NEARBY_CHARACTERS = 100
_WRAPPED_LIST = r'\s*\{[^{\[]*"data"\s*:\s*\['
_NESTED = re.compile(rf'\A{_WRAPPED_LIST}|(?<!\\)"paragraphs"\s*:\s*\[')
_ANSWERS = ("answers", "answer_text", "answer")
_WANTED = Wanted("question", "", ["context"])

_Record = tuple[Any, str, str]
"""A question as the file has it, its context and its place."""


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    answers: tuple[str, ...] | None = None
    """Empty if the question has no answer, and None if the file does not say."""
    start: int = 0
    """The file says that the first answer starts at this character."""
    may_be_impossible: bool = False
    """Whether it comes from a file of version 2.0."""

    def answer_span(self) -> tuple[int, int] | None:
        """Returns the first answer's character span: where the file says, or else the nearest match of its text."""
        text = self.answers[0].strip() if self.answers else ""
        first = max(self.start - _NEARBY_CHARACTERS, 0)
        nearby = self.context[first : max(self.start, 0) + _NEARBY_CHARACTERS + 2 * len(text)]
        pattern = "(?=(" + r"\s+".join(map(re.escape, text.split())) + "))"
        spans = (
            [(first + found.start(1), first + found.end(1)) for found in re.finditer(pattern, nearby)] if text else []
        )
        return min(spans, key=lambda span: abs(span[0] - self.start), default=None)


def _field(record: Any, key: str, kind: Any, place: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise UserError(
            f"{place} lacks a proper '{key}'. SQuAD has data > paragraphs > context and qas > id, question."
        )
    return record[key]


def _is_impossible(record: dict[str, Any], place: str) -> bool:
    """Reads a question's `is_impossible`. Converters write `"false"`, which Python takes for true."""
    mark = record.get("is_impossible") or False
    if (meaning := BOOLEANS.get(str(mark).strip().lower().removesuffix(".0"))) is None:
        raise UserError(f"{place} has {quote(mark)} for is_impossible, which must be true or false.")
    return meaning


def _question(record: Any, context: str, is_version_2: bool, place: str) -> Question:
    identifier = str(_field(record, "id", str | int, place))
    place = f"{place}, question {quote(identifier)},"
    answers: tuple[str, ...] | None = None
    start = 0
    if _is_impossible(record, place):
        answers = ()
    elif record.get("answers") is not None:
        listed = _field(record, "answers", list, place)
        answers = tuple(_field(answer, "text", str, place) for answer in listed)
        offset = str(listed[0].get("answer_start", max(context.find(answers[0].strip()), 0)) if listed else 0)
        if not re.fullmatch(r"-?\d{1,12}(\.0*)?", offset, re.ASCII):
            raise UserError(f"{place} has {quote(offset)} for answer_start, which must be a whole number.")
        start = int(float(offset))
    return Question(identifier, _field(record, "question", str, place), context, answers, start, is_version_2)


def is_flat_row(row: Mapping[str, Any]) -> bool:
    has_answers = container_in(row.get("answers")) is not None or "answer_start" in row
    return "question" in row and "context" in row and has_answers


def is_wrapped_table(start: str) -> bool:
    """Says whether JSON starts as a list of flat rows under `data`, which Hugging Face's example scripts read."""
    keys = ("question", "context", "answers")
    return bool(re.match(_WRAPPED_LIST, start)) and all(f'"{key}"' in start for key in keys)


def read_squad(path: str, encoding: str | None = None, *, has_encoding_flag: bool = False) -> list[Question]:
    content = read_content(path, encoding, _WANTED, has_encoding_flag=has_encoding_flag, line_limit=None)
    if isinstance(content, Table):
        return _questions(_flat_records(content), None, path)
    refuse_lookalikes(content, path)
    start = content[: 1 << 20]
    if start.strip() and not (is_json(start, path) or start.lstrip().startswith(("{", "["))):
        return _questions(_flat_records(parse_table(content, path, _WANTED)), None, path)
    if is_json_table(start) and '"question"' in start.lower() and not _NESTED.search(start):
        return _questions(_flat_records(json_table(content, path)), None, path)
    with contextlib.nullcontext() if '"question"' in start else naming_json_format(content, path):
        parsed = parse_json_object(content, path)
        data = _field(parsed, "data", list, path)
    if data and all(isinstance(each, dict) for each in data) and "context" in data[0] and "paragraphs" not in data[0]:
        table = table_of(RowStream(path, (), itertools.starmap(TableRow, enumerate(data, 1)), "row"))
        return _questions(_flat_records(table), parsed.get("version"), path)
    return _questions(_nested_records(data, path), parsed.get("version"), path)


def _nested_records(articles: list[Any], path: str) -> list[_Record]:
    return [
        (record, _field(paragraph, "context", str, place), place)
        for number, article in enumerate(articles, 1)
        for place in [f"{path}, article {number}"]
        for paragraph in _field(article, "paragraphs", list, place)
        for record in _field(paragraph, "qas", list, place)
    ]


def _listed_answers(answers: Any, place: str) -> list[Any] | None:
    """Returns answers as SQuAD lists them. A flat row holds a list of texts and a list of starts."""
    if is_empty(answers):
        return None
    if (held := container_in(answers)) is not None:
        answers = held
    if isinstance(answers, list):
        return [{"text": each} if isinstance(each, str) else each for each in answers]
    if isinstance(answers, dict) and {"text", "answer_start"} <= answers.keys():
        texts, starts = (x if isinstance(x, list) else [x] for x in (answers["text"], answers["answer_start"]))
        if len(texts) == len(starts):
            return [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    raise UserError(
        f"{place} has {quote(answers, 30)} for its answers, which must be two lists of one length, as in "
        '{"text": ["1820"], "answer_start": [50]}.'
    )


def _plain_answer(cell: Any, start: Any, column: str, place: str) -> list[Any] | None:
    """Returns the answer of a row that has its text in one column, and perhaps its start in another."""
    if isinstance(held := container_in(cell), list) and not is_missing(start):
        return _listed_answers({"text": held, "answer_start": container_in(start) or []}, place)
    if isinstance(cell, list | dict) or held:
        return _listed_answers(cell, place)
    if is_empty(cell):
        return []
    answer = {"text": text_in(cell, column, place)}
    return [answer if is_missing(start) else answer | {"answer_start": start}]


def _flat_records(table: Table) -> list[_Record]:
    columns, records = (table.take("question", role=TEXT), table.take("context", role=PAIR)), []
    answers, starts = table.first_of(_ANSWERS), table.first_of(["answer_start"])
    for column in filter(None, (answers, starts, table.first_of(["is_impossible"]))):
        table.take(column, role=LABEL)
    if table.has("id"):
        table.take("id")
    table.harmless.add(TITLE)
    for number, (line, cells) in enumerate(table.rows):
        place = table.place(line)
        if missing := [column for column in columns if not isinstance(cells.get(column), str)]:
            raise UserError(f"{place} has no text in {quote(missing[0])}. Give it one, or remove the row.")
        if answers and (starts or answers != _ANSWERS[0]):
            listed = _plain_answer(cells.get(answers), cells.get("answer_start"), answers, place)
        else:
            listed = _listed_answers(cells.get(_ANSWERS[0]), place)
        identifier = id_in(cells["id"], "id", place) if "id" in cells else number
        records.append(({**cells, "id": identifier, "answers": listed}, cells["context"], place.rstrip(",")))
    return records


def _questions(records: list[_Record], version: Any, path: str) -> list[Question]:
    if not records:
        raise UserError(f"{path} has no questions.")
    marked = [
        (record.get("answers"), _is_impossible(record, f"{place}, question {quote(record.get('id'))},"))
        for record, _, place in records
        if isinstance(record, dict)
    ]
    has_answers = any(answers or is_impossible for answers, is_impossible in marked)
    is_version_2 = str(version).lower().lstrip("v").startswith("2") or any(
        is_impossible or (has_answers and answers == []) for answers, is_impossible in marked
    )
    questions = [
        _question(
            record if has_answers or not isinstance(record, dict) else record | {"answers": None},
            context,
            is_version_2,
            place,
        )
        for record, context, place in records
    ]
    ((identifier, count),) = Counter(each.id for each in questions).most_common(1)
    if count > 1:
        raise UserError(f"{path} has {count} questions with the id {quote(identifier)}. Give each its own.")
    return questions


def require_answers(questions: Sequence[Question], path: str) -> None:
    if unanswered := next((each for each in questions if each.answers is None), None):
        raise UserError(f"{path} gives no answers for question {quote(unanswered.id)}, so it can't be scored.")


def usable_for_training(questions: list[Question], path: str, learns_no_answer: bool) -> list[Question]:
    kept, counts = [], Counter[str]()
    for each in questions:
        span = each.answer_span()
        if each.answers is None or (not each.answers and not learns_no_answer):
            counts["skipped {:,} questions without an answer"] += 1
        elif each.answers and span is None:
            counts["skipped {:,} answers whose text is not at or near answer_start"] += 1
        else:
            is_off = each.answers and not each.context.startswith(each.answers[0], max(each.start, 0))
            counts["repaired {:,} answer_start offsets"] += bool(is_off)
            kept.append(each)
    if +counts:
        warn(f"{path}: {'; '.join(what.format(count) for what, count in (+counts).items())}.")
    if not kept:
        raise UserError(f"{path} has no question with a usable answer to train on.")
    return kept
