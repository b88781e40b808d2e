"""Reads and checks the data of each fine-tuning task. No TensorFlow."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert.config.coreference import CoreferenceSettings
from mtf_bert.config.declare import declared
from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.jobs.finetuning import coreference
from mtf_bert.jobs.finetuning.heads import settle_head
from mtf_bert.jobs.finetuning.problem import Problem
from mtf_bert.messages import UserError, quote, say, suggest, warn
from mtf_bert.storage import files
from mtf_bert.storage.decoding import open_text
from mtf_bert.text import conll, glue, labelled, labels, squad
from mtf_bert.text.coref.folders import conll_files, read_documents
from mtf_bert.text.coref.reader import looks_like_coref
from mtf_bert.weights.source import Source

_GENERAL_TASKS = ("classification", "tagging", "squad", "coreference")


class Stages(NamedTuple):
    train: bool
    evaluate: bool
    predict: bool


def kind_of_file(path: str, encoding: str | None) -> str:
    if files.is_folder(path) and any(kind_of_file(each, encoding) == "coreference" for each in conll_files(path)[:1]):
        return "coreference"
    with open_text(path, encoding, has_encoding_flag=True) as file:
        if not file.can_rewind:
            raise UserError(
                f"{path} is a pipe, so a look at its kind would use it up. "
                f"Give the kind with --task_name: {', '.join(_GENERAL_TASKS)}."
            )
        start = file.stream.read(1 << 16)
    if looks_like_coref(start) and not conll.looks_tagged(start):
        return "coreference"
    if re.match(r"\s*\{", start) and '"paragraphs"' in start:
        return "squad"
    name = os.path.basename(path).lower()
    is_named = re.search(r"conll|\.(iob|bio)", name) and conll.could_be_conll(start)
    return "tagging" if is_named or (conll.looks_tagged(start) and ".csv" not in name) else "classification"


def task_kind(settings: TaskSettings, encoding: str | None) -> str:
    if settings.task_name:
        kind, known = glue.plain_name(settings.task_name[0]), (*glue.BENCHMARKS, *_GENERAL_TASKS)
        if kind not in known:
            raise UserError(
                f"unknown task {quote(settings.task_name[0])}.{suggest(kind, known)} Tasks: {', '.join(known)}."
            )
        return kind
    path = settings.train_file or settings.eval_file or settings.predict_file
    if path is None:
        raise UserError("give data: --task_name with --data_dir, or --train_file, --eval_file or --predict_file.")
    return kind_of_file(path, encoding)


def _paths(kind: str, settings: TaskSettings) -> list[dict[str, str]]:
    """Of the training, evaluation and test sets."""
    paths = [{"": path} if path else {} for path in (settings.train_file, settings.eval_file, settings.predict_file)]
    if kind in glue.BENCHMARKS and settings.data_dir:
        folder, benchmark = glue.benchmark_folder(kind, settings.data_dir), glue.BENCHMARKS[kind]
        standard = ({"": benchmark.train.format(settings.language)}, benchmark.evaluation, benchmark.test)
        paths = [
            own or {k: files.join(folder, name) for k, name in names.items()}
            for own, names in zip(paths, standard, strict=True)
        ]
    if not any(paths):
        raise UserError(f"give the data of {kind}: {'--data_dir' if kind in glue.BENCHMARKS else '--train_file'}.")
    return paths


def _tag_column(settings: TaskSettings) -> int | None:
    number = ",".join(settings.label_column)
    return int(number) if re.fullmatch(r"[1-9]\d{0,5}", number, re.ASCII) else None


def _reader(kind: str, settings: TaskSettings, encoding: str | None) -> Callable[[str, bool], Sequence[Any]]:
    if kind == "squad":
        return lambda path, _: squad.read_squad(path, encoding, has_encoding_flag=True)
    if kind == "coreference":
        return lambda path, _: read_documents(path, encoding)
    if kind == "tagging":
        return lambda path, has_labels: conll.read_conll(path, encoding, has_labels, _tag_column(settings))
    if kind == "classification":
        return lambda path, has_labels: labelled.read_texts(path, settings, encoding, has_labels)
    return lambda path, has_labels: glue.read_benchmark(kind, path, settings.language, encoding, has_labels)


def read_problem(
    settings: TaskSettings, stages: Stages, encoding: str | None, source: Source | None, is_resumed: bool
) -> Problem | None:
    """None if the task has no data for these stages."""
    kind = task_kind(settings, encoding)
    name = settings.name or kind
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f"a task's name is made of letters, digits and underscores, unlike {quote(name)}.")
    label_column = ("label",) if kind == "tagging" and _tag_column(settings) else settings.label_column
    columns = (settings.text_column, settings.text_pair_column, label_column, settings.label_type)
    if kind != "classification" and columns != ("text", None, ("label",), None):
        warn(f"{kind} has columns and labels of its own, so the flags that name them do nothing.")
    if kind != "coreference" and any(
        getattr(settings, k) != each.default for k, each in declared(CoreferenceSettings).items()
    ):
        warn(f"{kind} is not coreference, so the flags for coreference do nothing.")
    read = _reader(kind, settings, encoding)
    train, evaluations, tests = (
        paths if wanted else {} for paths, wanted in zip(_paths(kind, settings), stages, strict=True)
    )
    if not (train or evaluations or tests):
        return None
    problem = Problem(name, settings, train=read(train[""], True) if train else ())
    problem.evaluations = {prefix: read(path, True) for prefix, path in evaluations.items()}
    problem.tests = {prefix: read(path, False) for prefix, path in tests.items()}
    settle_head(kind, problem, source, is_resumed)
    head = problem.head
    assert head

    if kind == "squad":
        if train:
            problem.train = squad.usable_for_training(list(problem.train), train[""], head.null_threshold is not None)
        for prefix, questions in problem.evaluations.items():
            squad.require_answers(questions, evaluations[prefix])
        if tests and not evaluations and all(each.answers is not None for each in problem.tests[""]):
            problem.evaluations = problem.tests
    elif kind == "coreference":
        coreference.check_data(problem, train, evaluations, tests)
    elif kind == "tagging":
        for sentences in (problem.train, *problem.evaluations.values()):
            conll.check_tags(sentences, head)
    else:
        head = problem.head = (
            replace(head, is_pair=problem.train[0].pair is not None) if train and not is_resumed else head
        )
        for examples in (problem.train, *problem.evaluations.values(), *problem.tests.values()):
            labels.check_pairs(examples, head)
        problem.train = labels.numbered(problem.train, head)
        problem.evaluations = {prefix: labels.numbered(each, head) for prefix, each in problem.evaluations.items()}
    say(_summary(problem, head))
    return problem


def _summary(problem: Problem, head: Head) -> str:
    shown = ", ".join(head.labels[:8]) + (", ..." if head.labels[8:] else "")
    listed = "" if head.kind in ("squad", "regression", "coreference") else f" with {len(head.labels)} labels ({shown})"
    counts = [f"{len(problem.train):,} to train on"] if problem.train else []
    counts += [f"{len(each):,} to evaluate" for each in problem.evaluations.values()]
    counts += [f"{len(each):,} to predict" for each in problem.tests.values()]
    language = f" ({problem.settings.language})" if problem.name == "xnli" else ""
    return f"Task {problem.name}{language}: {head.kind}{listed}. Examples: {', '.join(counts)}."
