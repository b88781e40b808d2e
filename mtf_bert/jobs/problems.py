"""Reads and checks the data of each fine-tuning task, and settles its head. No TensorFlow."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import TEXT_KINDS, Head
from mtf_bert.config.shapes import head_scope
from mtf_bert.messages import UserError, quote, say, suggest, warn
from mtf_bert.storage import files
from mtf_bert.storage.decoding import open_text
from mtf_bert.text import conll, glue, labelled, squad
from mtf_bert.weights.source import Source, Stored

_GENERAL_TASKS = ("classification", "tagging", "squad")


class Stages(NamedTuple):
    train: bool
    evaluate: bool
    predict: bool


@dataclass
class Problem:
    name: str
    settings: TaskSettings
    head: Head | None = None
    train: Sequence[Any] = ()
    evaluations: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Each set, by the prefix of its results."""
    tests: dict[str, Sequence[Any]] = field(default_factory=dict)
    head_in_source: str | None = None
    own_task: Any = None


def kind_of_file(path: str, encoding: str | None) -> str:
    with open_text(path, encoding, has_encoding_flag=True) as file:
        start = file.stream.read(1 << 16)
    if re.match(r"\s*\{", start) and '"paragraphs"' in start:
        return "squad"
    name = os.path.basename(path)
    is_tagged = re.search(r"conll|\.(iob|bio)", name, re.I) or (
        conll.looks_tagged(start) and ".csv" not in name.lower()
    )
    return "tagging" if is_tagged else "classification"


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


def _reader(kind: str, settings: TaskSettings, encoding: str | None) -> Callable[[str, bool], Sequence[Any]]:
    if kind == "squad":
        return lambda path, _: squad.read_squad(path)
    if kind == "tagging":
        return lambda path, has_labels: conll.read_conll(path, encoding, has_labels)
    if kind == "classification":
        return lambda path, has_labels: labelled.read_texts(path, settings, encoding, has_labels)
    return lambda path, has_labels: glue.read_benchmark(kind, path, settings.language, encoding, has_labels)


def _head_of_data(kind: str, problem: Problem) -> Head | None:
    if kind in glue.BENCHMARKS:
        return glue.BENCHMARKS[kind].head
    if kind == "squad":
        sets = [problem.train] if problem.train else [*problem.evaluations.values(), *problem.tests.values()]
        return Head.squad(0.0 if any(each[0].may_be_impossible for each in sets) else None)
    if not problem.train:
        return None
    return (
        conll.find_tags(problem.train)
        if kind == "tagging"
        else labelled.find_head(problem.train, problem.settings.label_type)
    )


def _with_real_names(head: Head, wanted: Head | None, settings: TaskSettings) -> Head:
    """Some formats only number a head's outputs."""
    count = len(head.labels)
    if settings.labels:
        return replace(head, labels=settings.labels) if len(settings.labels) == count else head
    is_numbered = [label.removeprefix("LABEL_") for label in head.labels] == list(map(str, range(count)))
    if not (is_numbered and wanted and len(wanted.labels) == count > 1 and wanted.labels != head.labels):
        return head
    if wanted.labels[0] != "0":
        if count > 2 and head.labels[0] != "0":  # only Google's scripts, which use bare numbers, share our order
            raise UserError(f"the source does not name its {count} labels. Give them in its order, with --labels.")
        warn(f"the source does not name its labels. Taking them as {', '.join(wanted.labels)}; --labels changes that.")
    return replace(head, labels=wanted.labels)


def _settle_head(kind: str, problem: Problem, source: Source | None, is_resumed: bool) -> None:
    """Keep the source's head, with its order of labels, where it predicts the same thing."""
    wanted = _head_of_data(kind, problem)
    kinds = (wanted.kind,) if wanted else ("tagging",) if kind == "tagging" else TEXT_KINDS
    stored = {name: head for name, head in (source.heads if source else {}).items() if head.kind in kinds}
    name = problem.name if problem.name in stored or len(stored) != 1 else next(iter(stored))
    head = stored.get(name)
    if is_resumed and (head is None or (name != problem.name and problem.train)):
        raise UserError(
            f"the run has no {kinds[0]} head named '{problem.name}'. Choose another --output_dir, and pass this one "
            "as --init_checkpoint."
        )
    if head is None and not problem.train:
        raise UserError(f"there is no trained {kinds[0]} head to use. Train one, or give one with --init_checkpoint.")
    if head and not is_resumed:
        head = _with_real_names(head, wanted, problem.settings)
    if wanted and problem.settings.labels and not head:
        wanted = replace(wanted, labels=problem.settings.labels)
    if head and wanted and problem.train and not is_resumed:
        theirs, ours = ({label.casefold() for label in each.labels} for each in (head, wanted))
        if not (theirs == ours or (head.kind == "tagging" and set(wanted.labels) <= set(head.labels))):
            head = None
    if head and wanted and head.kind == "squad" and (problem.train or head.null_threshold is None):
        head = wanted
    problem.name = name if is_resumed else problem.name
    problem.head_in_source = name if head else None
    chosen, settings = head or wanted, problem.settings
    assert chosen
    problem.head = chosen.as_asked(
        settings.long_texts, settings.version_2_with_negative, settings.null_score_diff_threshold
    )


def read_problem(
    settings: TaskSettings, stages: Stages, encoding: str | None, source: Source | None, is_resumed: bool
) -> Problem | None:
    """None if the task has no data for these stages."""
    kind = task_kind(settings, encoding)
    name = settings.name or kind
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f"a task's name is made of letters, digits and underscores, unlike {quote(name)}.")
    columns = (settings.text_column, settings.text_pair_column, settings.label_column, settings.label_type)
    if kind != "classification" and columns != ("text", None, ("label",), None):
        warn(f"{kind} has columns and labels of its own, so the flags that name them do nothing.")
    read = _reader(kind, settings, encoding)
    train, evaluations, tests = (
        paths if wanted else {} for paths, wanted in zip(_paths(kind, settings), stages, strict=True)
    )
    if not (train or evaluations or tests):
        return None
    problem = Problem(name, settings, train=read(train[""], True) if train else ())
    problem.evaluations = {prefix: read(path, True) for prefix, path in evaluations.items()}
    problem.tests = {prefix: read(path, False) for prefix, path in tests.items()}
    _settle_head(kind, problem, source, is_resumed)
    head = problem.head
    assert head

    if kind == "squad":
        if train:
            problem.train = squad.usable_for_training(list(problem.train), train[""], head.null_threshold is not None)
        for prefix, questions in problem.evaluations.items():
            squad.require_answers(questions, evaluations[prefix])
        if tests and not evaluations and all(each.answers is not None for each in problem.tests[""]):
            problem.evaluations = problem.tests
    elif kind == "tagging":
        for sentences in (problem.train, *problem.evaluations.values()):
            conll.check_tags(sentences, head)
    else:
        head = problem.head = (
            replace(head, is_pair=problem.train[0].pair is not None) if train and not is_resumed else head
        )
        for examples in (problem.train, *problem.evaluations.values(), *problem.tests.values()):
            labelled.check_pairs(examples, head)
        problem.train = labelled.numbered(problem.train, head)
        problem.evaluations = {prefix: labelled.numbered(each, head) for prefix, each in problem.evaluations.items()}
    say(_summary(problem, head))
    return problem


def _summary(problem: Problem, head: Head) -> str:
    shown = ", ".join(head.labels[:8]) + (", ..." if head.labels[8:] else "")
    labels = "" if head.kind in ("squad", "regression") else f" with {len(head.labels)} labels ({shown})"
    counts = [f"{len(problem.train):,} to train on"] if problem.train else []
    counts += [f"{len(each):,} to evaluate" for each in problem.evaluations.values()]
    counts += [f"{len(each):,} to predict" for each in problem.tests.values()]
    language = f" ({problem.settings.language})" if problem.name == "xnli" else ""
    return f"Task {problem.name}{language}: {head.kind}{labels}. Examples: {', '.join(counts)}."


def with_heads_of(source: Source, problems: Sequence[Problem]) -> Source:
    """The source's heads under the names of the tasks that keep them. The others go unused."""

    def tensors() -> Mapping[str, Stored]:
        stored = source.tensors()
        kept = {
            f"{head_scope(problem.name)}/{ending}": f"{head_scope(problem.head_in_source)}/{ending}"
            for problem in problems
            if problem.head_in_source
            for ending in ("kernel", "bias")
        }
        taken = tuple(f"{head_scope(problem.name)}/" for problem in problems if problem.head)
        others = {name: each for name, each in stored.items() if name not in kept.values()}
        return {
            **{f"earlier_{name}" if name.startswith(taken) else name: each for name, each in others.items()},
            **{new: stored[old] for new, old in kept.items() if old in stored},
        }

    return replace(source, tensors=tensors)
