"""The kinds of task, by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from mtf_bert.config.declare import combined
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.storage import files
from mtf_bert.tasks.classification.glue import plain_name
from mtf_bert.tasks.classification.kind import ClassificationKind
from mtf_bert.tasks.coreference.kind import CoreferenceKind
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.retrieval.kinds import EmbeddingKind, RerankingKind
from mtf_bert.tasks.squad.kind import SquadKind
from mtf_bert.tasks.tagging.kind import TaggingKind
from mtf_bert.text.memory import InMemory
from mtf_bert.text.rows import Wanted, looks_like_data
from mtf_bert.text.tables import is_json_table, peek

# The first reads any file that no other recognises.
KINDS: list[TaskKind] = [
    ClassificationKind(),
    TaggingKind(),
    SquadKind(),
    CoreferenceKind(),
    EmbeddingKind(),
    RerankingKind(),
]


@runtime_checkable
class _Scored(Protocol):
    score_name: str

    def score_files(self, gold: str, predictions: str) -> Mapping[str, Any]:
        """Scores a file of predictions against a file of answers, in percent."""


def _is_any_header(keys: Sequence[str]) -> bool:
    return sum(map(bool, keys)) > 1 and not looks_like_data(keys) and not _USUAL_COLUMNS.isdisjoint(keys)


_USUAL_COLUMNS = frozenset(("text", "anchor", "query", "question", "tokens", "token", "words", "word"))
_ANY_TABLE = Wanted("text", is_header=_is_any_header, names_for=lambda rows: rows[0])


def with_task_settings(cls: type) -> Any:
    """Returns a class of settings that also has those of every kind of task."""
    return combined(*(each.settings for each in reversed(KINDS)), cls)


def with_task_options(cls: type) -> Any:
    """Returns a class of settings that also has every kind's options for predicting."""
    return combined(*(each.options for each in reversed(KINDS)), cls)


def with_evaluation_settings(cls: type) -> Any:
    """Returns a class of settings that also has every kind's options for evaluating."""
    return combined(*(each.evaluation.settings for each in reversed(KINDS)), with_task_options(cls))


def kind_named(asked: str) -> tuple[str, TaskKind]:
    """Returns a --task_name as we spell it, and its kind."""
    known = {name: kind for kind in KINDS for name in (*kind.files.benchmarks, kind.name)}
    for name, kind in known.items():
        if plain_name(name) == plain_name(asked):
            return name, kind
    raise UserError(f"unknown task {quote(asked)}.{suggest(plain_name(asked), known)} Tasks: {', '.join(known)}.")


def head_kinds(kind: TaskKind) -> Sequence[str]:
    return kind.heads.kinds or (kind.name,)


def kind_of_head(head: Head) -> TaskKind:
    for kind in KINDS:
        if head.kind in head_kinds(kind):
            return kind
    raise UserError(f"this model has a {quote(head.kind)} head, which no known task has. Upgrade mtf-bert.")


def kind_of_file(path: str, encoding: str | None, settings: Any = None) -> TaskKind:
    """Returns the kind that a file looks meant for. With a task's `settings`, a table's first row counts too."""
    for kind in KINDS if not isinstance(path, InMemory) and files.is_folder(path) else ():
        if any(kind_of_file(each, encoding) is kind for each in kind.files.files_in(path)[:1]):
            return kind
    if not (seen := peek(path, encoding, _ANY_TABLE)):
        raise UserError(
            f"{path} is a pipe, so a look at its kind would use it up. "
            f"Give the kind with --task_name: {', '.join(each.name for each in KINDS)}."
        )
    start, row = seen
    likeliest = max(KINDS, key=lambda kind: kind.likeness(path, start)) if start else KINDS[0]
    # A format of lines, such as CoNLL, has no header to give its first row a meaning.
    if settings and (likeliest is KINDS[0] or is_json_table(start)):
        return next((kind for kind in KINDS if kind.files.recognises_row(row, settings)), likeliest)
    return likeliest


def score(name: str, gold: str, predictions: str) -> Any:
    """Does what `mtf-bert score` does."""
    scorers = {kind.score_name: kind.score_files for kind in KINDS if isinstance(kind, _Scored)}
    if name not in scorers:
        raise UserError(f"there is no scorer for {quote(name)}. Choose from: {', '.join(scorers)}.")
    return scorers[name](gold, predictions)
