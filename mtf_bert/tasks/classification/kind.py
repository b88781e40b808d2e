"""Classification and regression, as the commands see them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.finetuning import THRESHOLD_SCORES, ThresholdSettings
from mtf_bert.config.heads import TEXT_KINDS, Head
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.class_weights import with_class_weights
from mtf_bert.tasks.classification import glue, labels, thresholds
from mtf_bert.tasks.kind import TaskKind, json_lines
from mtf_bert.tasks.parts import COLUMN_FLAGS, EvaluationRules, FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.reading import all_inputs
from mtf_bert.text.cells import container_in
from mtf_bert.text.inputs import as_texts
from mtf_bert.text.labelled import LabelledText, read_texts
from mtf_bert.text.rows import column_key


def _benchmark(settings: Any) -> glue.Benchmark | None:
    return glue.BENCHMARKS.get(settings.task_name[0])


class _Files(FileRules):
    benchmarks = glue.BENCHMARKS

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        text = row.get(column_key(settings.text_column))
        has_text = isinstance(text, str) and not container_in(text)
        return has_text and all(column_key(each) in row for each in settings.label_column)

    def paths(self, settings: Any) -> Paths:
        given, benchmark = super().paths(settings), _benchmark(settings)
        if benchmark and not (settings.data_dir or any(given)):
            raise UserError(f"give the data of {settings.task_name[0]}: --data_dir.")
        if not (benchmark and settings.data_dir):
            return given
        folder = glue.benchmark_folder(settings.task_name[0], settings.data_dir)
        names = ({"": benchmark.train.format(settings.language)}, benchmark.evaluation, benchmark.test)
        usual = ({prefix: files.join(folder, name) for prefix, name in each.items()} for each in names)
        return Paths(*(own or standard for own, standard in zip(given, usual, strict=True)))

    def column_flags(self, settings: Any) -> Collection[str]:
        return () if _benchmark(settings) else COLUMN_FLAGS


class _Splitting(SplitRules):
    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        groups = (f"{each.text}\t{each.pair or ''}" for each in examples)
        return zip(groups, labels.strata(examples, settings.label_type), strict=True)


class _Heads(HeadRules):
    kinds = TEXT_KINDS

    def as_asked(self, head: Head, options: Any) -> Head:
        head, asked = super().as_asked(head, options), options.decision_threshold
        if asked is None:
            return head
        if not head.can_have_threshold:
            raise UserError(
                f"--decision_threshold is for two classes or for several labels a text, "
                f"and this is {self.summary(head)}. Leave it out."
            )
        if asked in THRESHOLD_SCORES and asked != "f1" and head.kind == "multilabel":
            raise UserError(
                f"--decision_threshold {asked} is for two classes. For several labels, give f1 or a number."
            )
        return head if asked in THRESHOLD_SCORES else replace(head, threshold=float(asked))

    def keep_settings(self, run: Any, problem: Problem) -> None:
        thresholds.keep_fixed(run, problem)

    def at_step(self, run: Any, problem: Problem, step: int, evaluate: Callable[[], Breakdown | None]) -> Head | None:
        if not (problem.head and problem.head.can_have_threshold):
            return problem.head
        return replace(problem.head, threshold=thresholds.at_step(run, problem, step, evaluate))

    def check_inputs(self, examples: Sequence[Any], head: Head) -> None:
        labels.check_pairs(examples, head)


class _Training(TrainingRules):
    fix_for_cuts = "Raise --max_seq_length, or pass --long_texts windows,"

    def as_shown(self, example: LabelledText, head: Head) -> LabelledText:
        label = example.label
        if label is None:
            return example
        if head.kind == "classification":
            return replace(example, label=head.labels[label])
        if head.kind == "multilabel":
            return replace(example, label=[head.labels[number - 1] for number in label])
        return replace(example, label=label if label[1:] else label[0])

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        if problem.train and not is_resumed:
            head = replace(head, is_pair=problem.train[0].pair is not None, activation="linear")
        for examples in (problem.train, *problem.evaluations.values(), *problem.tests.values()):
            labels.check_pairs(examples, head)
        train = labels.numbered(problem.train, head)
        evaluations = {prefix: labels.numbered(each, head) for prefix, each in problem.evaluations.items()}
        return with_class_weights(replace(problem, head=head, train=train, evaluations=evaluations))

    def checked_settings(self, settings: Any) -> Any:
        return replace(settings, decision_threshold=thresholds.as_we_spell(settings.decision_threshold))

    def run_defaults(self, problem: Problem, run: Any) -> Mapping[str, Any]:
        thresholds.require_dev_set(run, problem)
        return {}


class _Evaluation(EvaluationRules):
    def labels_in(self, examples: Sequence[LabelledText]) -> Collection[str]:
        return {name for each in examples for name in (each.label if isinstance(each.label, tuple) else [each.label])}

    def label_pairs(self, example: LabelledText, prediction: Any, head: Head) -> Iterable[tuple[str, str]]:
        if head.kind == "multilabel":
            return itertools.product((head.labels[number - 1] for number in example.label), prediction["labels"])
        return [(head.labels[example.label], prediction["label"])] if head.kind == "classification" else ()


class ClassificationKind(TaskKind):
    name = "classification"
    options = ThresholdSettings
    files = _Files()
    splitting = _Splitting()
    heads = _Heads()
    training = _Training()
    evaluation = _Evaluation()

    def likeness(self, path: str, start: str) -> int:
        return 1

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[LabelledText]:
        if _benchmark(settings):
            return glue.read_benchmark(settings.task_name[0], path, settings.language, encoding, has_labels)
        return read_texts(path, settings, encoding, True) if has_labels else all_inputs(self, path, settings, encoding)

    def head_for(self, problem: Problem) -> Head | None:
        if benchmark := _benchmark(problem.settings):
            return benchmark.head
        return labels.find_head(problem.train, problem.settings.label_type) if problem.train else None

    def task_class(self) -> Any:
        from mtf_bert.tasks.classification.task import Classification

        return Classification

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        rows = ("\t".join(f"{number:.8g}" for number in _numbers(each)) + "\n" for each in predictions)
        return {"test_results.tsv": "".join(rows), "predictions.jsonl": json_lines(predictions)}

    def prediction_keys(self, head: Head) -> Collection[str]:
        others = {"multilabel": ("labels", "probabilities"), "regression": ("score",)}
        return others.get(head.kind, ("label", "score", "probabilities"))

    def as_example(self, value: Any, number: int) -> LabelledText:
        return value if isinstance(value, LabelledText) else LabelledText(*as_texts(value))


def _numbers(prediction: Any) -> list[float]:
    if "probabilities" in prediction:
        return list(prediction["probabilities"].values())
    return prediction["score"] if isinstance(prediction["score"], list) else [prediction["score"]]
