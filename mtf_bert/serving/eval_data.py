"""Reads data to evaluate on, as fine-tuning does, and finds each source's head for it. No TensorFlow."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert.config.declare import Setting, declared, make_settings
from mtf_bert.config.effects import Facts, Need
from mtf_bert.config.finetuning import ColumnSettings, TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.using import EvalDataSettings
from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError, note, printable, quote
from mtf_bert.run_setup.idle_settings import unmet_needs
from mtf_bert.serving.bootstrap import Scored
from mtf_bert.serving.label_order import LabelOrder
from mtf_bert.tasks import own_task
from mtf_bert.tasks.head_choice import with_head
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.reading import examples_in
from mtf_bert.tasks.registry import (
    KINDS,
    head_kinds,
    kind_named,
    kind_of_file,
    kind_of_head,
    with_evaluation_settings,
    with_task_settings,
)
from mtf_bert.text.inputs import as_list
from mtf_bert.text.labelled import without_zero_fraction
from mtf_bert.text.memory import InMemory
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.source import Source

_EMBEDDING, _RERANKING = kind_named("embedding")[1], kind_named("reranking")[1]
_OF_ANY_TABLE = {*declared(ColumnSettings), "eval_file", "encoding"} - {"doc_stride", "long_texts"}


class Prepared(NamedTuple):
    problem: Problem
    label_order: LabelOrder | None = None
    """For labels that the data and the source name differently."""


def is_reranker(head: Head) -> bool:
    """Says whether it gives a pair of texts one score."""
    return len(head.labels) == 1 and head.is_pair is not False and not kind_of_head(head).task_class().reads_tokens


def _only_reranks(source: Source) -> bool:
    heads = source.heads.values()
    return any(map(is_reranker, heads)) and not any(head.embedder for head in heads)


def _is_search(problem: Problem) -> bool:
    assert problem.head
    return any(map(kind_of_head(problem.head).evaluation.is_search, problem.evaluations.values()))


def _keys(labels: Sequence[str], prefix: str = "") -> set[str]:
    return {without_zero_fraction(label.removeprefix(prefix).casefold()) for label in labels}


def _needs_of(setting: Setting) -> Sequence[Need]:
    kinds = [x.name for x in KINDS if setting.name in (*declared(x.options), *declared(x.evaluation.settings))]
    if setting.name in declared(EvalDataSettings):
        return setting.needs
    return [Need(f"a model for {' or '.join(kinds)}", lambda facts: facts.kind in kinds), *setting.needs]


class EvalData:
    """The data of one evaluation, for any number of sources. It reads a file once for each kind of task."""

    def __init__(self, asked: Any, rows: Any = None) -> None:
        """`asked` has the `EvalDataSettings`, and those of the kinds of task. `rows` may stand for its `eval_file`."""
        self.asked, self._rows, known = asked, rows, declared(with_evaluation_settings(EvalDataSettings))
        self._chosen = {name: x for name, each in known.items() if (x := getattr(asked, name)) != each.default}
        if rows is None and not (asked.eval_file or (asked.data_dir and asked.task_name)):
            raise UserError("give labelled data: --eval_file, or --task_name with --data_dir.")
        if asked.task_name[1:]:
            raise UserError("--task_name takes one task here. Evaluate each by itself.")
        self._read = functools.cache(self._read_file)

    @classmethod
    def of(cls, data: Any, options: Mapping[str, Any]) -> "EvalData":
        """Takes what `Encoder.evaluate` was given."""
        if data is not None and options.get("eval_file") is not None:
            raise UserError("give data or eval_file, not both.")
        if isinstance(data, str | os.PathLike):
            data, options = None, {**options, "eval_file": data}
        return cls(make_settings(with_evaluation_settings(EvalDataSettings), options), data)

    @functools.cached_property
    def _settings(self) -> Any:
        """Those that a run with these flags would give its readers and its task."""
        cls = with_task_settings(TaskSettings)
        settings = cls(**{name: value for name, value in self._chosen.items() if name in declared(cls)})
        if self._rows is not None:
            settings = replace(settings, eval_file=InMemory.of(self._rows, "data", settings.text_column))
            if not settings.eval_file.rows:
                raise UserError("data has no rows. Give it some.")
        name = settings.task_name[:1] or [kind_of_file(settings.eval_file, self.asked.encoding, settings).name]
        return replace(settings, task_name=(kind_named(name[0])[0],))

    def _read_file(self, kind: TaskKind, path: str) -> Sequence[Any]:
        return examples_in(kind, path, self._settings, self.asked.encoding, True)

    def for_own_task(self, task: Task) -> Prepared:
        path = self.asked.eval_file
        if idle := sorted(self._chosen.keys() - (_OF_ANY_TABLE if path else set())):
            raise UserError(f"--{idle[0]} has no effect here, with a task of your own. Leave it out.")
        if path:
            examples = [each.example for each in own_task.read_inputs(task, path, self.asked)]
        else:
            examples = [own_task.as_example(task, each) for each in as_list(self._rows)]
        if not examples:
            raise UserError(f"{path or 'data'} has no rows. Give it some.")
        names = Paths({}, {"": path or "data"}, {})
        return Prepared(Problem("own", self.asked, evaluations={"": examples}, own_task=task, data_names=names))

    def for_sources(self, sources: Sequence[Source], tokenizers: Sequence[Tokenizer]) -> list[Prepared | None]:
        """Returns each source's problem, all with the same examples. None is for one that reranks the last search."""
        found, problems = list[Prepared | None](), list[Problem]()
        for source in sources:
            if problems and _is_search(problems[0]) and _only_reranks(source):
                found.append(None)
                continue
            problem, label_order = self._prepare(source, problems[0].head if problems else None)
            assert problem.head
            for tokenizer in tokenizers:  # texts that any of the models reads alike count as one
                problem = kind_of_head(problem.head).training.with_tokenizer(problem, tokenizer)
            if problems and _is_search(problem) != _is_search(problems[0]):
                raise UserError(
                    f"{source.name} and {sources[0].name} can't be compared: only one of them searches all the "
                    "passages. Name an embedding model first. A reranker after it puts its first results in order."
                )
            problems.append(problem)
            Scored.of(problem).check_comparable(Scored.of(problems[0]))
            found.append(Prepared(problem, label_order))
        self._check_settings(sources, problems, None in found)
        return found

    def _check_settings(self, sources: Sequence[Source], problems: Sequence[Problem], reranks: bool) -> None:
        asked, all_facts = self.asked, []
        if "rerank_top" in self._chosen and not reranks:
            raise UserError("--rerank_top has no effect here: it needs an embedding model, then a reranker.")
        if asked.head and not any(asked.head in source.heads for source in sources):
            heads = dict.fromkeys(name for source in sources for name in source.heads)
            raise UserError(f"there is no head {quote(asked.head)}. Heads: {', '.join(heads) or 'none'}.")
        for source, problem in zip(sources, problems, strict=False):
            assert problem.head
            kind, name = kind_of_head(problem.head), problem.settings.task_name[0]
            if asked.label_type not in (None, problem.head.kind):
                raise UserError(f"--label_type is {asked.label_type}, but {source.name} is for {problem.head.kind}.")
            known: Any = {"kind": kind.name, "head": problem.head, "columns": kind.files.column_flags(problem.settings)}
            is_benchmark = name in kind_named(name)[1].files.benchmarks
            all_facts.append(Facts(replace(asked, task_name=(name,)), "", is_benchmark=is_benchmark, **known))
        for name, needs in unmet_needs(self._chosen, all_facts, _needs_of).items():
            raise UserError(f"--{name} has no effect here: it needs {needs[0].words}. Leave it out.")

    def _kind_for(self, source: Source) -> TaskKind:
        """A run goes by the file alone. Here the model says what a table that could be for several tasks is for."""
        name, of_data = kind_named(self._settings.task_name[0])
        own = {kind_of_head(head) for head in source.heads.values()}
        if not own and source.embedder:
            own = {_EMBEDDING}
        if self.asked.task_name and name == of_data.name:
            return of_data
        if of_data is _EMBEDDING:
            return _RERANKING if _only_reranks(source) else _EMBEDDING
        if self.asked.task_name:  # of the benchmarks, an embedding model can take one of scored pairs
            wanted = of_data.head_for(Problem(name, self._settings))
            return _EMBEDDING if own == {_EMBEDDING} and wanted and wanted.kind == "regression" else of_data
        if self.asked.head in source.heads:
            own = {kind_of_head(source.heads[self.asked.head])}
        return own.pop() if of_data is KINDS[0] and len(own) == 1 else of_data

    def _head_for(self, source: Source, kind: TaskKind, data: str) -> tuple[str, Head]:
        if kind is not _EMBEDDING and not source.heads:
            source.head()  # which says why there is none
        benchmark = kind.head_for(Problem("", self._settings)) if kind.files.benchmarks else None
        kinds = (benchmark.kind,) if benchmark else head_kinds(kind)
        heads = {name: head for name, head in kind.heads.heads_in(source).items() if head.kind in kinds}
        if not heads or (self.asked.head in source.heads and self.asked.head not in heads):
            own = ", ".join(f"{name} ({head.kind})" for name, head in source.heads.items())
            raise UserError(
                f"{data} is data for {kinds[0]}, and {source.name} has no such head"
                f"{f' named {self.asked.head}' if heads else ''}. Its heads: {own}. "
                "Give other data, or name the task with --task_name."
            )
        if kind is _EMBEDDING and not (source.embedder or any(head.embedder for head in source.heads.values())):
            pooled = "its last token's states" if source.config.causal_attention else "the means of its tokens' states"
            note(f"{source.name} is no embedding model. Its vectors here are {pooled}.")
        if len(heads) == 1:
            return heads.popitem()
        name = self.asked.head or self._settings.task_name[0]
        return replace(source, heads=heads).head(name if name in heads else None)

    def _prepare(self, source: Source, first: Head | None) -> Prepared:
        """A head with the `first` one's labels takes their order, so that a number or an F1 means the same for both."""
        settings, kind, of_data = self._settings, self._kind_for(source), kind_named(self._settings.task_name[0])[1]
        paths = Paths({}, (of_data if settings.data_dir else kind).files.paths(settings).evaluations, {})
        if not paths.evaluations:
            raise UserError(f"give the data of {kind.name}: --eval_file.")
        name, stored = self._head_for(source, kind, next(iter(paths.evaluations.values())))
        try:
            evaluations = {prefix: self._read(kind, path) for prefix, path in paths.evaluations.items()}
        except UserError as error:
            if kind is not of_data:
                error.add_note(f"It is read as data for {kind.name}, since that is what {source.name} is for.")
            raise
        if settings.labels and stored.labels[1:] and len(settings.labels) != len(stored.labels):
            raise UserError(f"--labels has {len(settings.labels)}, and {source.name} has {kind.heads.summary(stored)}.")
        if first and not settings.labels and stored.labels[1:] and _keys(first.labels) == _keys(stored.labels):
            settings = replace(settings, labels=first.labels)
        given = _keys([x for each in evaluations.values() for x in kind.evaluation.labels_in(each)])
        is_by_name = len(stored.labels) < 2 or given <= _keys(stored.labels)
        problem = Problem(name, settings, evaluations=evaluations, data_names=paths)
        try:
            only = replace(source, heads={name: stored} if name in source.heads else {})
            problem, head = with_head(kind, problem, only, is_resumed=False)
            problem = kind.training.prepare(problem, head, paths, False)
        except UserError as error:
            if not is_by_name:
                error.add_note(
                    f"The outputs of {source.name} are {printable(', '.join(stored.labels), 300)}. If the data has "
                    "other names for the same classes, give those in that order, with --labels."
                )
            raise
        if kind is _RERANKING and of_data is _EMBEDDING and first is None:
            note(
                "by itself, a reranker ranks only each query's own candidates. "
                "To rerank a search, name an embedding model first."
            )
        is_guess = not (self.asked.labels or given <= _keys(stored.labels, "LABEL_"))
        return Prepared(problem, None if is_by_name else LabelOrder(source.name, head, is_guess))
