"""Extractive question answering, over sliding windows of the passage."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks.head_task import HeadTask, probabilities
from mtf_bert.tasks.squad.reader import Question
from mtf_bert.tasks.squad.scores import best_thresholds, score_answers
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.tokenization.tokenizer import Row, Tokenizer, windows

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs

_STRIDE = 128
_FEWEST_CANDIDATES = 20  # starts and ends tried in a window, so that a short n-best list changes no answer


class Squad(HeadTask):
    reads_tokens = True

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"span": ("ends",)}

    def feature_examples(self) -> Row:
        return {"span": [0, 0]}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf, tf

        model, ends = context.encoder(inputs), inputs["span"].shape.dims[1]
        logits = context.head(model, model.get_sequence_output(), ends, self.name, dropout=False)
        logits += (1.0 - mtf.cast(inputs["input_mask"], tf.float32)) * ops.MASKED
        losses = mtf.reduce_mean(ops.cross_entropy(logits, inputs["span"], model.seq_dim), reduced_dim=ends)
        return TaskOutput({f"{self.name}_loss": Loss.of(losses, inputs["is_real"])}, {"logits": logits, "loss": losses})

    def exported(self, logits: Any, input_mask: Any) -> dict[str, Any]:
        from mtf_bert import ops
        from mtf_bert.compat import tf

        logits += (1.0 - tf.cast(input_mask, tf.float32))[..., None] * ops.MASKED
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}

    def encode(self, example: Question, tokenizer: Tokenizer) -> list[Row]:
        """Returns a row for each window. One that does not hold the whole answer is labelled with the first token."""
        asked = tokenizer.tokenize(example.question).ids
        room = tokenizer.room(2)
        question = asked[: min(self.settings.max_query_length, room - max(room // 4, 1))]
        passage = tokenizer.tokenize(example.context)
        answer = range(0)
        if span := example.answer_span():
            first = bisect.bisect_right(passage.offsets, span[0], key=lambda offsets: offsets[1])
            answer = range(first, bisect.bisect_left(passage.offsets, span[1], key=lambda offsets: offsets[0]))
        rows, template = [], tokenizer.vocabulary.template
        for window in windows(len(passage.ids), room - len(question), self.settings.doc_stride or _STRIDE):
            shift = len(template.before) + len(question) + len(template.between) - window.start
            has_answer = answer and answer[0] in window and answer[-1] in window
            rows.append(
                tokenizer.join(question, passage.ids[window.start : window.stop])
                | {"span": [answer[0] + shift, answer[-1] + shift] if has_answer else [0, 0]}
                | {"_window": window, "_shift": shift, "_offsets": passage.offsets, "_is_cut": question != asked}
            )
        return rows

    def _spans(self, row: Row, logits: np.ndarray) -> list[tuple[float, int, int, float, float]]:
        """Returns a window's likeliest spans as (score, first character, end character, start logit, end logit)."""
        window, offsets = row["_window"], row["_offsets"]
        inside = logits[window.start + row["_shift"] : window.stop + row["_shift"]]
        starts, ends = np.argsort(-inside, 0, "stable")[: max(self.settings.n_best_size, _FEWEST_CANDIDATES)].T.tolist()
        values: Any = inside.tolist()

        def is_space(place: int) -> bool:
            return offsets[window[place]][0] == offsets[window[place]][1]

        return [
            (values[a][0] + values[b][1], offsets[window[a]][0], offsets[window[b]][1], values[a][0], values[b][1])
            for a in starts
            for b in ends
            if 0 <= b - a < self.settings.max_answer_length and not is_space(a) and not is_space(b)
        ]

    def decode(self, example: Question, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        spans = [span for row, logits in zip(rows, outputs["logits"], strict=True) for span in self._spans(row, logits)]
        by_text: dict[str, tuple[float, int, int, float, float]] = {}
        for span in sorted(spans, key=lambda span: -span[0]):
            if len(by_text) < self.settings.n_best_size:
                by_text.setdefault(example.context[span[1] : span[2]], span)
        # No answer is only as likely as in the window that is surest of having one.
        null_start, null_end = min(outputs["logits"][:, 0].tolist(), key=sum)
        null = (null_start + null_end, 0, 0, null_start, null_end)
        best_text, best = next(iter(by_text.items()), ("", null))
        null_odds, threshold = null[0] - best[0], self.head.null_threshold
        if threshold is not None or not by_text:
            by_text[""] = null
        listed = sorted(by_text.items(), key=lambda item: -item[1][0])
        chances = dict(
            zip(dict(listed), probabilities(np.array([span[0] for _, span in listed])).tolist(), strict=True)
        )
        answer = "" if threshold is not None and null_odds > threshold else best_text
        return {
            "id": example.id,
            "answer": answer,
            "start": by_text[answer][1],
            "end": by_text[answer][2],
            "score": chances[answer],
            "null_odds": null_odds,
            "n_best": [
                {"text": text, "start": span[1], "end": span[2], "probability": chances[text]}
                | {"start_logit": span[3], "end_logit": span[4]}
                for text, span in listed
            ],
        }

    def score(self, examples: Sequence[Question], predictions: Sequence[Any]) -> Mapping[str, float]:
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[Question], verdicts: Sequence[Any]) -> UnitScores:
        scores = score_answers(examples, {each["id"]: each["answer"] for each in verdicts}, "eval_")
        if not examples[0].may_be_impossible:
            return scores
        spans = {each["id"]: next((n["text"] for n in each["n_best"] if n["text"]), "") for each in verdicts}
        best = best_thresholds(examples, spans, {each["id"]: each["null_odds"] for each in verdicts})
        return replace(scores, fixed={f"eval_{name}": value for name, value in best.items()})
