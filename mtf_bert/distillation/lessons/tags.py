"""A tagger's distribution for each word. The student may have any tokenizer, since the two meet at the words."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.distillation.lessons.lesson import Lesson
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.tagging import table_reader
from mtf_bert.tasks.tagging.kind import named_columns
from mtf_bert.tasks.tagging.reader import Sentence, looks_like_tagged_csv, looks_tagged
from mtf_bert.text.cells import is_empty, mostly
from mtf_bert.text.tables import peek, read_table
from mtf_bert.text.unsupported import is_conllu
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.tokenization.words import learn_whole_words, word_spans


class TagLesson(Lesson):
    def is_labelled(self, example: Sentence) -> bool:
        return bool(example.tags)

    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[Sentence]:
        named = named_columns(settings)
        files.require_rereadable([path], "a tagger's --train_file is")
        start, row = peek(path, encoding, named.wanted) or ("", {})
        if table_reader.words_column(row, named.words):
            return self._listed(path, named, encoding)
        last_words = [line.split()[-1] for line in start.split("\n") if line.strip()]
        has_known_tags = mostly(word in self.teacher_head.labels or word.isdecimal() for word in last_words)
        is_tagged = is_conllu(start) or looks_tagged(start) or looks_like_tagged_csv(start)
        if named.tags or is_tagged or (last_words and has_known_tags) or self.files.recognises_row(row, settings):
            return self.kind.read(path, settings, encoding, True)
        inputs = self.files.read_inputs(path, bool(self.kind.likeness(path, start)), self.launch_settings) or ()
        if not (sentences := [x for each in inputs if (x := self._as_words(each.example)).words]):
            raise UserError(f"{path} is empty.")
        return sentences

    def _listed(self, path: str, named: table_reader.Named, encoding: str | None) -> list[Sentence]:
        """Reads a sentence from each row. A row may lack its tags."""
        table, sentences = read_table(path, encoding, named.wanted), list[Sentence]()
        column = table.take(named.tags, "label_column") if named.tags else named.tags_in(table.columns)
        for has_tags in (True, False):
            if rows := [row for row in table.rows if is_empty(row.cells.get(column or "")) != has_tags]:
                sentences += table_reader.sentences_in(replace(table, rows=rows), named, has_tags)
        return [each for each in sentences if each.words]

    def _as_words(self, example: Sentence | str) -> Sentence:
        if isinstance(example, Sentence):
            return example
        return Sentence(tuple(example[a:b] for a, b in word_spans(example, self.teacher_head.whole_words or ())))

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        problem = super().prepare(problem, head, paths, is_resumed)
        if is_resumed or not (problem.train and problem.head):
            return problem
        whole_words = learn_whole_words([each.words for each in problem.train])
        return replace(problem, head=replace(problem.head, whole_words=whole_words))

    def targets(
        self, example: Sentence, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        """A word's logits come from the teacher's window in which it has the most context, as in a prediction."""
        best: dict[int, tuple[int, np.ndarray]] = {}
        for row, logits in zip(teacher_rows, outputs, strict=True):
            for place, word in row["_words"].items():
                if (context := min(place, len(logits) - 1 - place)) > best.get(word, (-1,))[0]:
                    best[word] = context, logits[place]
        targets = [np.zeros((len(row["input_ids"]), outputs[0].shape[1]), np.float32) for row in rows]
        for row, target in zip(rows, targets, strict=True):
            row["tag_weights"] = [float(place in row["_words"]) for place in range(len(target))]
            for place, word in row["_words"].items():
                target[place] = best[word][1]
        return targets

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import TagImitation

        return TagImitation(task, temperature, label_weight)

    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        """Counts whole sentences, since most words are outside any entity."""
        return {
            "same_as_teacher": statistics.fmean(a["tags"] == b["tags"] for a, b in zip(teacher, student, strict=True))
        }
