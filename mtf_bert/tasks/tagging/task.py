"""A tag for each word, read at the word's first piece."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks import class_weights
from mtf_bert.tasks.head_task import HeadTask, labelled_outputs
from mtf_bert.tasks.tagging.breakdown import EntityBreakdown
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.tasks.tagging.tags import entities, entity_scores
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
        return TaskOutput({f"{self.name}_loss": Loss.of(losses, weights * inputs["is_real"])}, outputs)

    def exported(self, logits: Any, input_mask: Any) -> dict[str, Any]:
        return labelled_outputs(logits, self.head.labels)

    def from_export(self, outputs: Outputs) -> Outputs:
        return {"tags": outputs["logits"].argmax(-1)}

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
        marked = entities(tags, self.head.labels)
        if not isinstance(example, str):
            found = [{"type": kind, "text": " ".join(example.words[a:b])} for kind, a, b in marked]
            is_scored = example.tags and "scores" in outputs
            scores = {"scores": [float(outputs["scores"][at]) for at in read_at]} if is_scored else {}
            return {"words": list(example.words), "tags": tags, "entities": found, **scores}
        spans = rows[0]["_spans"]
        places = [(kind, spans[first][0], spans[end - 1][1]) for kind, first, end in marked]
        return {
            "words": [example[start:end] for start, end in spans],
            "tags": tags,
            "entities": [{"type": kind, "text": example[a:b], "start": a, "end": b} for kind, a, b in places],
        }

    def breakdown(self, examples: Sequence[Sentence]) -> EntityBreakdown:
        return EntityBreakdown(self.head.labels, examples)

    def verdict(self, example: Sentence, prediction: Any) -> Any:
        return {"tags": prediction["tags"]}

    def score(self, examples: Sequence[Sentence], predictions: Sequence[Any]) -> Mapping[str, float]:
        return entity_scores(
            [example.tags for example in examples], [each["tags"] for each in predictions], self.head.labels
        )
