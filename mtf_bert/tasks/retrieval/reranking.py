"""A cross-encoder: a query and a passage to one score, trained to put the positive above the negatives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.retrieval.examples import Group, Ranking, several_texts
from mtf_bert.tasks.retrieval.scores import ranking_scores
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs


class Reranking(HeadTask):
    """A row to train on holds a query with each of its passages. Any other holds one such pair."""

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"lengths": ("texts",)}

    def feature_examples(self) -> Row:
        return {"lengths": [0]}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf, tf
        from mtf_bert.tasks.retrieval.graphs import cut_into_texts

        pairs = cut_into_texts(inputs, self.max_seq_length) if context.is_training else inputs
        logits = self.text_logits(pairs, context, mtf.Dimension("score", 1))
        if not context.is_training:
            return TaskOutput({}, {"logits": logits})
        batch, texts = inputs["lengths"].shape.dims
        logits = mtf.reshape(logits, [batch, texts]) + mtf.to_float(mtf.equal(inputs["lengths"], 0)) * ops.MASKED
        losses = ops.cross_entropy(logits, mtf.zeros(logits.mesh, [batch], tf.int32), texts)
        return TaskOutput({f"{self.name}_loss": Loss.of(losses, inputs["is_real"])}, {"logits": logits})

    def encode(self, example: Group | Ranking, tokenizer: Tokenizer) -> list[Row]:
        query = self.head.prompted(example.query)
        rows = [None if text is None else tokenizer.row(query, text) for text in example.passages]
        return [several_texts(rows, {})] if isinstance(example, Group) else list(filter(None, rows))

    def decode(self, example: Ranking, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        logits = outputs["logits"][:, 0]
        return {"scores": logits.tolist()} if example.positives else {"score": float(self.head.scores(logits)[0])}

    def score(self, examples: Sequence[Ranking], predictions: Sequence[Any]) -> Mapping[str, float]:
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[Ranking], verdicts: Sequence[Any]) -> UnitScores:
        found, losses = [], []
        for example, prediction in zip(examples, verdicts, strict=True):
            scores = np.array(prediction["scores"])
            order = np.argsort(scores, kind="stable")[
                ::-1
            ]  # a tie goes to the negative, or a constant would be perfect
            found.append(((order < example.positives).astype(float).tolist(), [1.0] * example.positives))
            losses.append(np.logaddexp.reduce(scores) - np.logaddexp.reduce(scores[: example.positives]))
        return ranking_scores(found, losses)
