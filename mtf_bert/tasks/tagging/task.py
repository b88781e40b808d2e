"""A tag for each word, read at the word's first piece."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks import class_weights
from mtf_bert.tasks.head_task import HeadTask, labelled_outputs, probabilities
from mtf_bert.tasks.tagging.breakdown import EntityBreakdown
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.tasks.tagging.tags import entities, entity_scores
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.tokenization.tokenizer import Row, Tokenizer, windows

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs


class Tagging(HeadTask):
    """Tags a `Sentence`, or raw text, cut as its training data was. Long inputs are read in windows."""

    reads_tokens = True

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"tags": ("seq",), "tag_weights": ("seq",)}

    def feature_examples(self) -> Row:
        return {"tags": [0], "tag_weights": [0.0]}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf

        model, weights = context.encoder(inputs), inputs["tag_weights"]
        tags = mtf.Dimension(f"{self.name}_tags", len(self.head.labels))
        logits = context.head(model, model.get_sequence_output(), tags, self.name)
        losses = ops.cross_entropy(logits, inputs["tags"], tags)
        if context.is_training and self.settings.class_weights:
            of_tags = class_weights.weights_of(inputs["tags"], self.settings.class_weights, tags)
            losses = class_weights.weighted(losses, of_tags, weights * inputs["is_real"], context)
        best = ops.argmax(logits, tags)
        outputs = {
            "tags": best,
            "scores": mtf.exp(-ops.cross_entropy(logits, best, tags)),
            "loss": mtf.reduce_sum(losses * weights, reduced_dim=model.seq_dim),
            "weight": mtf.reduce_sum(weights, reduced_dim=model.seq_dim),
        }
        if context.is_training:  # for distillation; an evaluation would fetch them all
            outputs["logits"] = logits
        return TaskOutput({f"{self.name}_loss": Loss.of(losses, weights * inputs["is_real"])}, outputs)

    def exported(self, logits: Any, input_mask: Any) -> dict[str, Any]:
        return labelled_outputs(logits, self.head.labels)

    def from_export(self, outputs: Outputs) -> Outputs:
        return {"tags": outputs["logits"].argmax(-1), "scores": probabilities(outputs["logits"]).max(-1)}

    def reordered(self, outputs: Outputs, order: Sequence[int]) -> Outputs:
        return {"tags": np.argsort(order)[outputs["tags"]], "scores": outputs["scores"]}

    def encode(self, example: Sentence | str, tokenizer: Tokenizer) -> list[Row]:
        if isinstance(example, str):
            ids, firsts, spans = tokenizer.cut(example, self.head.whole_words)
        else:
            pieces, spans = list(map(tokenizer.word, example.words)), []
            ids = [piece for word in pieces for piece in word]
            firsts = list(itertools.accumulate(map(len, pieces), initial=0))[:-1]
        word_at = {first: word for word, first in enumerate(firsts)}
        tags = [] if isinstance(example, str) else list(map(self.head.labels.index, example.tags))

        rows, start = [], len(tokenizer.vocabulary.template.before)
        for window in windows(len(ids), tokenizer.room(1), self.settings.doc_stride):
            row = tokenizer.join(ids[window.start : window.stop])
            row["_words"] = {start + at - window.start: word_at[at] for at in window if at in word_at}
            row["_spans"] = spans
            if tags:
                row["tags"] = [0] * start + [tags[word_at[at]] if at in word_at else 0 for at in window]
                row["tag_weights"] = [0.0] * start + [float(at in word_at) for at in window]
            rows.append(row)
        return rows

    def decode(self, example: Sentence | str, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        """Gives each word its tag from the window in which it has the most context on its shorter side.

        A sentence that is being evaluated also gets each tag's probability, by which its mistakes are ranked.
        """
        best: dict[int, tuple[int, tuple[int, int]]] = {}
        for window, row in enumerate(rows):
            for place, word in row["_words"].items():
                context = min(place, len(row["input_ids"]) - 1 - place)
                if context > best.get(word, (-1,))[0]:
                    best[word] = (context, (window, place))
        read_at = [best[word][1] for word in range(len(best))]
        tags = [self.head.labels[outputs["tags"][at]] for at in read_at]
        scores = [float(outputs["scores"][at]) for at in read_at]
        if isinstance(example, str):
            text, spans = example, rows[0]["_spans"]
        else:
            ends = itertools.accumulate(len(word) + 1 for word in example.words)
            spans = [(end - 1 - len(word), end - 1) for word, end in zip(example.words, ends, strict=True)]
            text = " ".join(example.words)

        def entity(kind: str, first: int, after: int) -> dict[str, Any]:
            start, end = spans[first][0], spans[after - 1][1]
            places = {"start": start, "end": end, "word_start": first, "word_end": after}
            return {"type": kind, "text": text[start:end], "score": fmean(scores[first:after]), **places}

        found = [entity(*each) for each in entities(tags, self.head.labels)]
        prediction = {"words": [text[start:end] for start, end in spans], "tags": tags, "entities": found}
        return prediction | {"scores": scores} if isinstance(example, Sentence) and example.tags else prediction

    def breakdown(self, examples: Sequence[Sentence]) -> EntityBreakdown:
        return EntityBreakdown(self.head.labels, examples)

    def verdict(self, example: Sentence, prediction: Any) -> Any:
        return {"tags": prediction["tags"]}

    def score(self, examples: Sequence[Sentence], predictions: Sequence[Any]) -> Mapping[str, float]:
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[Sentence], verdicts: Sequence[Any]) -> UnitScores:
        return entity_scores([each.tags for each in examples], [each["tags"] for each in verdicts], self.head.labels)
