"""Question answering, as the commands see it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert import world
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.parts import FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.reading import examples_in
from mtf_bert.tasks.squad import reader, scores
from mtf_bert.tasks.squad.settings import AnswerSettings
from mtf_bert.text.columns import accounting
from mtf_bert.text.inputs import InferenceInput, InputColumns, as_texts, inputs_in, open_inputs, wanted_inputs
from mtf_bert.text.rows import column_key

_FILES = {"predictions.json": "answer", "nbest_predictions.json": "n_best", "null_odds.json": "null_odds"}


class _Files(FileRules):
    input_columns = InputColumns(("question",), ("context",), needs_pair=True)
    exclusive_format = "SQuAD"

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        return reader.is_flat_row(row)

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[InferenceInput]:
        if has_format:
            yield from map(InferenceInput, examples_in(SquadKind(), path, settings, settings.encoding, False))
            return
        wanted = wanted_inputs(settings, True, self.input_columns)
        with open_inputs(path, settings, settings.encoding, wanted=wanted) as rows:
            for texts, cells in inputs_in(rows, path, settings, True, self.input_columns, also_taken=["id"]):
                named = {key: cell for name, cell in cells.items() if (key := column_key(name)) == "id"}
                yield InferenceInput(named | {"question": texts.text, "context": texts.pair}, cells)


class _Splitting(SplitRules):
    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        return ((each.context, ["answered" if each.answers else "unanswered"]) for each in examples)

    def texts_of(self, example: reader.Question) -> Sequence[str]:
        return (example.context,)


class _Heads(HeadRules):
    usage = "predict {} --predict_file my_questions_and_contexts.csv"
    serving_length = 384

    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head:
        return wanted if trains or stored.null_threshold is None else stored

    def as_asked(self, head: Head, options: Any) -> Head:
        asked, may_decline = options.null_score_diff_threshold, options.version_2_with_negative
        threshold = head.null_threshold if asked is None else asked
        if may_decline is not None:
            threshold = (threshold or 0.0) if may_decline else None
        return replace(head, null_threshold=threshold)

    def summary(self, head: Head) -> str:
        return head.kind

    @world.on_first
    def keep_settings(self, run: Any, problem: Problem) -> None:
        """Stores a new --null_score_diff_threshold, so that the model that is served answers as it was scored."""
        changed, flag = {each.setting.name for each in run.changes}, "null_score_diff_threshold"
        if flag not in changed or "version_2_with_negative" in changed:
            return
        with run.folder.editing() as description:
            if problem.head and problem.head.null_threshold is not None:
                description["heads"][problem.name]["null_threshold"] = problem.head.null_threshold
            if flag in run.chosen:
                description["settings"][flag] = run.chosen[flag]


class _Training(TrainingRules):
    training_length = 384
    fix_for_cuts = "Raise --max_seq_length or --max_query_length"

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        may_decline = head.null_threshold is not None
        train = reader.usable_for_training(list(problem.train), paths.train[""], may_decline) if problem.train else ()
        for prefix, questions in problem.evaluations.items():
            reader.require_answers(questions, paths.evaluations[prefix])
        has_answers = all(each.answers is not None for each in problem.tests.get("", ()))
        return replace(problem, train=train, evaluations=problem.evaluations or (problem.tests if has_answers else {}))


class SquadKind(TaskKind):
    name = "squad"
    score_name = "squad"
    settings = AnswerSettings
    options = AnswerSettings
    files = _Files()
    splitting = _Splitting()
    heads = _Heads()
    training = _Training()

    def likeness(self, path: str, start: str) -> int:
        is_squad = re.match(r"\s*\{", start) and ('"paragraphs"' in start or reader.is_wrapped_table(start))
        return 5 if is_squad else 0

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[reader.Question]:
        return reader.read_squad(path, encoding, has_encoding_flag=True)

    def head_for(self, problem: Problem) -> Head:
        sets = [problem.train] if problem.train else [*problem.evaluations.values(), *problem.tests.values()]
        return Head(self.name, ("start", "end"), 0.0 if any(each[0].may_be_impossible for each in sets) else None)

    def task_class(self) -> Any:
        from mtf_bert.tasks.squad.task import Squad

        return Squad

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        return {name: json.dumps({x["id"]: x[key] for x in predictions}, indent=1) for name, key in _FILES.items()}

    def prediction_keys(self, head: Head) -> Collection[str]:
        return "id", "answer", "start", "end", "score", "null_odds", "n_best"

    def as_example(self, value: Any, number: int) -> reader.Question:
        if isinstance(value, reader.Question):
            return value
        question, context = as_texts(value, ("question", "context"))
        if context is None:
            raise UserError(f"input {number + 1} has no context. Give a question and a context.")
        return reader.Question(
            str(value.get("id", number) if isinstance(value, Mapping) else number), question, context
        )

    def score_files(self, gold: str, predictions: str) -> Mapping[str, Any]:
        with accounting((), has_labels=False, takes_pairs=True):
            return scores.score_files(gold, predictions)
