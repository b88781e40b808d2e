"""An embedder's vectors. The student may have any tokenizer and width, and ends up in the teacher's space."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.embedder import NORMALIZE, Embedder, VectorLayer
from mtf_bert.config.heads import Head
from mtf_bert.distillation.lessons.lesson import Lesson
from mtf_bert.messages import UserError, say
from mtf_bert.run_setup.resolution import Model
from mtf_bert.storage import files
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.reading import table_inputs
from mtf_bert.tasks.retrieval.examples import Group
from mtf_bert.tasks.vectors import unit_vectors
from mtf_bert.text import qrels
from mtf_bert.text.cells import mostly
from mtf_bert.text.labelled import LabelledText
from mtf_bert.text.pairs import is_pairs_header
from mtf_bert.text.retrieval import SearchText
from mtf_bert.text.rows import Wanted
from mtf_bert.text.tables import peek
from mtf_bert.tokenization.tokenizer import Row, Tokenizer
from mtf_bert.weights.source import Source

_PAIRS = Wanted("text", is_header=is_pairs_header)


def search_texts(example: Group | SearchText) -> list[SearchText]:
    """Returns the texts of an example to train on, each with the role that chooses its prompt."""
    if isinstance(example, SearchText):
        return [example]
    role = "document" if example.score is None else "query"
    return [SearchText(example.query, "query"), *(SearchText(x, role) for x in example.passages if x is not None)]


class VectorLesson(Lesson):
    uses_temperature = False

    def is_labelled(self, example: Any) -> bool:
        is_one_text = isinstance(example, SearchText) or (isinstance(example, LabelledText) and example.pair is None)
        return not is_one_text

    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[Any]:
        if settings.text_pair_column or qrels.is_collection(path):
            return self.kind.read(path, settings, encoding, True)
        files.require_rereadable([path], "an embedder's --train_file is")
        start, row = peek(path, encoding, _PAIRS) or ("", {})
        lines = [line for line in start.split("\n") if line.strip()]
        has_no_header = not row and lines and mostly("\t" in line for line in lines)
        if settings.text_column == "text" and (is_pairs_header(row) or has_no_header):
            return self.kind.read(path, settings, encoding, True)
        texts = [each.example for each in table_inputs(self.kind, path, settings, encoding)]
        if not (examples := [LabelledText(text) for text in texts if text.strip()]):
            raise UserError(f"{path} is empty.")
        return examples

    def head_for(self, problem: Problem) -> Head | None:
        return self.kind.head_for(problem)

    def adapted(self, student: Source) -> Source:
        return student

    def prepared(self, unlabelled: Sequence[LabelledText]) -> Sequence[SearchText]:
        """A text is learned under each prompt that the flags give, since its role is unknown."""
        settings = self.launch_settings
        if not (settings.query_prompt or settings.document_prompt):
            return [SearchText(each.text) for each in unlabelled]
        return [SearchText(each.text, role) for each in unlabelled for role in ("query", "document")]

    def _in_teachers_space(self, own: Embedder, hidden_size: int) -> Embedder:
        assert self.teacher and self.teacher.head.embedder
        theirs, layers = self.teacher.head.embedder, [*own.inner_layers.values()]
        width = theirs.width(self.teacher.source.config.d_model)
        if own.width(hidden_size) != width:
            say(
                f"The student gets a dense layer from its {own.width(hidden_size)} dimensions to the teacher's {width}."
            )
            layers.append(VectorLayer("dense", width))
        if theirs.normalizes:
            layers.append(NORMALIZE)
        return replace(own, layers=tuple(layers), dimensions=theirs.dimensions, similarity=theirs.similarity)

    def with_student(self, problem: Problem, student: Model) -> Problem:
        assert problem.head and problem.head.embedder and student.vocabulary
        embedder = self._in_teachers_space(problem.head.embedder, student.config.d_model)
        problem = replace(problem, head=replace(problem.head, embedder=embedder))
        tokenizer = Tokenizer(student.vocabulary, student.max_seq_length)
        cleaned = self.kind.training.with_tokenizer(
            problem if self.has_labels else replace(problem, train=()), tokenizer
        )
        return super().with_student(cleaned if self.has_labels else replace(cleaned, train=problem.train), student)

    @property
    def teacher_head(self) -> Head:
        """The flags' prompts go to a teacher too, unless it has its own."""
        head, settings = super().teacher_head, self._problem.settings
        assert head.embedder
        asked = {"query": settings.query_prompt, "document": settings.document_prompt}
        lacking = {role: text for role, text in asked.items() if text and not head.embedder.prompt(name=role)}
        return replace(head, embedder=replace(head.embedder, prompts={**head.embedder.prompts, **lacking}))

    def output_task(self) -> HeadTask:
        return self.own_task

    def teacher_rows(self, example: Group | SearchText, rows: Sequence[Row]) -> Sequence[Row]:
        return [row for text in search_texts(example) for row in self.own_task.encode(text, self.teacher_tokenizer)]

    def targets(
        self, example: Any, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        if isinstance(example, SearchText):
            return outputs
        return [np.pad(np.stack(outputs), [(0, 1 + len(example.passages) - len(outputs)), (0, 0)])]

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import VectorImitation

        assert task.head.embedder and self.teacher_head.embedder
        own, projection = task.head.embedder.inner_layers, None
        for scope, layer in own.items():
            if layer == VectorLayer("dense", layer.width) and own != self.teacher_head.embedder.inner_layers:
                projection = scope
        return VectorImitation(task, temperature, label_weight, self.has_labels, projection)

    def to_compare(self, examples: Sequence[Any]) -> Sequence[SearchText]:
        return [text for example in examples for text in search_texts(example)]

    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        theirs, ours = (unit_vectors(np.array([x["embedding"] for x in each])) for each in (teacher, student))
        return {"cosine_with_teacher": float((theirs * ours).sum(1).mean())}
