"""A text or a pair, to one label, several labels or a number."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks import class_weights
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.classification.breakdown import ClassBreakdown, MultiLabelBreakdown
from mtf_bert.tasks.classification.scores import label_scores, multilabel_scores
from mtf_bert.tasks.head_task import HeadTask, correlations, labelled_outputs, log_odds, probabilities
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.text.labelled import LabelledText
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs


class Classification(HeadTask):
    def features(self) -> Mapping[str, tuple[str, ...]]:
        dims = {"classification": (), "multilabel": (f"{self.name}_present",), "regression": (f"{self.name}_labels",)}
        return {"label": dims[self.head.kind]}

    def feature_examples(self) -> Row:
        values = {"classification": 0, "multilabel": [0], "regression": [0.0] * len(self.head.labels)}
        return {"label": values[self.head.kind]}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf

        truth, labels = inputs["label"], mtf.Dimension(f"{self.name}_labels", len(self.head.labels))
        logits = self.text_logits(inputs, context, labels)
        asked = context.is_training and self.settings.class_weights
        if self.head.kind == "classification":
            losses = ops.cross_entropy(logits, truth, labels)
            if asked:
                weights = class_weights.weights_of(truth, asked, labels)
                losses = class_weights.weighted(losses, weights, inputs["is_real"], context)
        elif self.head.kind == "multilabel":
            truth = mtf.reduce_sum(mtf.one_hot(truth - 1, labels), output_shape=logits.shape)
            losses = ops.binary_cross_entropy(logits, truth)
            if asked:
                weights = 1.0 - truth + truth * class_weights.as_tensor(asked, truth.mesh, labels)
                losses = class_weights.weighted(losses, weights, inputs["is_real"], context)
            losses = mtf.reduce_mean(losses, reduced_dim=labels)
        else:
            activations = {"sigmoid": mtf.sigmoid, "tanh": mtf.tanh, "softmax": lambda x: mtf.softmax(x, labels)}
            scores = logits if self.head.activation == "linear" else activations[self.head.activation](logits)
            losses = mtf.reduce_mean(mtf.square(scores - truth), reduced_dim=labels)
        return TaskOutput({f"{self.name}_loss": Loss.of(losses, inputs["is_real"])}, {"logits": logits, "loss": losses})

    def exported(self, logits: Any, input_mask: Any) -> dict[str, Any]:
        from mtf_bert.compat import tf2

        if self.head.kind == "classification":
            return labelled_outputs(logits, self.head.labels, self.head.threshold)
        if self.head.kind == "regression":
            return {"logits": logits}
        decided = {"present": logits > log_odds(self.head.threshold)} if self.head.threshold else {}
        return {"logits": logits, "probabilities": tf2.sigmoid(logits), **decided}

    def encode(self, example: LabelledText, tokenizer: Tokenizer) -> list[Row]:
        text = self.head.prompted(example.text)
        if self.head.windowed:
            rows = tokenizer.windowed_rows(text, example.pair, self.settings.doc_stride)
        else:
            rows = [tokenizer.row(text, example.pair)]
        return rows if example.label is None else [row | {"label": example.label} for row in rows]

    def decode(self, example: LabelledText, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        logits, names, threshold = outputs["logits"].mean(0), self.head.labels, self.head.threshold
        if self.head.kind == "regression":
            scores = self.head.scores(logits)
            return {"score": float(scores[0]) if len(names) == 1 else scores.tolist()}
        if self.head.kind == "classification":
            chances = dict(zip(names, probabilities(logits).tolist(), strict=True))
            best = names[int(chances[names[1]] > threshold if threshold else logits.argmax())]
            return {"label": best, "score": chances[best], "probabilities": chances}
        chances = dict(zip(names, np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist(), strict=True))
        return {"labels": [name for name in names if chances[name] > (threshold or 0.5)], "probabilities": chances}

    def breakdown(self, examples: Sequence[LabelledText]) -> Breakdown | None:
        cls = {"classification": ClassBreakdown, "multilabel": MultiLabelBreakdown}.get(self.head.kind)
        return cls(self.head, examples) if cls else None

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.head.labels)}

    def verdict(self, example: LabelledText, prediction: Any) -> Any:
        if self.head.kind == "multilabel":
            found = {self._numbers[name] + 1 for name in prediction["labels"]}
            return len(example.label), len(found), len(found.intersection(example.label))
        return prediction["score"] if self.head.kind == "regression" else self._numbers[prediction["label"]]

    def score(self, examples: Sequence[LabelledText], predictions: Sequence[Any]) -> Mapping[str, float]:
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[LabelledText], verdicts: Sequence[Any]) -> UnitScores:
        kind, found = self.head.kind, np.array(verdicts)
        if kind == "multilabel":
            return UnitScores(len(found), "examples", lambda drawn: multilabel_scores(*found[drawn].T))
        truth = np.array([example.label for example in examples])

        def of(drawn: np.ndarray) -> dict[str, float]:
            if kind == "regression":
                return correlations(truth[drawn, 0], found[drawn])
            return label_scores(truth[drawn], found[drawn], len(self.head.labels))

        return UnitScores(len(found), "examples", of)
