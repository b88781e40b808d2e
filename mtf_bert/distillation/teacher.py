"""Opens the teacher, chooses the head that teaches, and makes sure that a resumed run has the same one."""

import json
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head, heads_to_json
from mtf_bert.messages import UserError
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import Model
from mtf_bert.serving.encoder import served_length
from mtf_bert.tasks.head_choice import with_head, with_heads_of
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import head_kinds, kind_named, kind_of_head
from mtf_bert.weights.finding import open_source
from mtf_bert.weights.source import Source


@dataclass(frozen=True)
class Teacher:
    source: Source
    """It has only the head that teaches."""

    @property
    def name(self) -> str:
        return self.source.head()[0]

    @property
    def head(self) -> Head:
        return self.source.head()[1]

    def with_labels(self, settings: Any) -> "Teacher":
        """Returns the teacher with the names and the order that --labels gives."""
        if not settings.labels or self.head.kind in ("squad", "embedding", "reranking"):
            return self
        kind = kind_of_head(self.head)
        problem = Problem(self.name, replace(settings, task_name=(kind.name,)))  # a benchmark has labels of its own
        problem, head = with_head(kind, problem, self.source, is_resumed=False)
        if head.labels != settings.labels:
            count = len(self.head.labels)
            raise UserError(f"--labels has {len(settings.labels)} names, and the teacher has {count}. Name each.")
        return Teacher(replace(with_heads_of(self.source, [problem]), heads={self.name: head}))

    def model(self, student_length: int) -> Model:
        """It reads no more of a text than the student does."""
        source = self.source
        return Model(source, source.config, source.vocabulary, min(student_length, served_length(source)))

    def digest(self) -> str:
        """Returns a checksum of what decides its outputs. It reads all the weights."""
        source, head = self.source, heads_to_json({"": self.head})[""]
        described = [source.required_vocabulary().digest(), head["labels"], head["prompts"], head["embedder"]]
        checksum = zlib.crc32(json.dumps(described, sort_keys=True).encode())
        for _, stored in sorted(source.tensors().items()):
            checksum = zlib.crc32(np.ascontiguousarray(stored.read(), np.float32).data, checksum)
        return f"{checksum:08x}"


def _teaching_head(source: Source, settings: Any) -> tuple[str, Head]:
    asked = kind_named(settings.task_name[0])[1] if settings.task_name else None
    if not source.heads and (source.embedder or source.embedder_fault or (asked and asked.name == "embedding")):
        ((name, head),) = kind_named("embedding")[1].heads.heads_in(source).items()
        return name, head
    if len(source.heads) < 2:
        return source.head()
    if settings.name in source.heads:
        return source.head(settings.name)
    fitting = [name for name, head in source.heads.items() if asked and head.kind in head_kinds(asked)]
    if len(fitting) != 1:
        raise UserError(f"the teacher has several heads. Choose one with --name: {', '.join(source.heads)}.")
    return source.head(fitting[0])


def open_teacher(run: Request[Any]) -> Teacher | None:
    settings = run.settings
    if not settings.teacher:
        if not settings.teacher_column:
            raise UserError("give the TEACHER, as in: mtf-bert distill my_run --train_file texts.txt")
        return None
    try:
        source = open_source(settings.teacher)
    except UserError as error:
        if run.saved_step:
            raise UserError(f"the run's teacher is gone: {error}\nIf it has moved, give its new place.") from None
        raise
    if source.vocabulary is None:
        raise UserError(f"the teacher {source.name} has no vocabulary. Put its vocab.txt beside its weights.")
    name, head = _teaching_head(source, settings)
    return Teacher(replace(source, heads={name: head}))


def lineage_of(run: Request[Any], student: Source | None, teacher: Teacher | None) -> Lineage:
    """What the teacher was trained on can't be held out either."""
    own = Lineage.of(run, student)
    if not teacher or own.is_resumed:
        return own
    theirs = Lineage.of(run, teacher.source)
    return replace(own, also_trained=theirs.seen().trained) if own.folder else theirs


def with_same_teacher(run: Request[Any], teacher: Teacher | None) -> Request[Any]:
    """Returns the run with its teacher's checksum to store. It refuses a teacher other than the one it began with."""
    digest = teacher.digest() if teacher else None
    if run.saved_step and run.description.get("teacher_digest") != digest:
        before, now = run.earlier.values.get("teacher", "a table's scores"), run.settings.teacher
        cause = f"{now} has changed since" if before == now else f"it was taught by {before}, and {now} differs"
        raise UserError(
            f"the run in {run.folder.path} began with another teacher: {cause}.\n"
            "Give the one that it began with; or choose another --output_dir, and pass this one as --init_checkpoint."
        )
    return replace(run, to_store={**run.to_store, "teacher_digest": digest})
