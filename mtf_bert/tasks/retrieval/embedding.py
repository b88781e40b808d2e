"""A text to a vector, trained so that a query's lies near those of its answers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.config.embedder import Embedder
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks.head_task import HeadTask, correlations
from mtf_bert.tasks.inspection import EMBED, UNSCALED
from mtf_bert.tasks.retrieval.examples import Group, several_texts
from mtf_bert.tasks.retrieval.scores import DEPTH, ranking_scores
from mtf_bert.tasks.vectors import best_first, prompted_rows, similarities, unit_vectors
from mtf_bert.text.retrieval import SearchText
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs


class Embedding(HeadTask):
    """A row to train on holds all of an example's texts. Any other holds one text."""

    @property
    def _embedder(self) -> Embedder:
        assert self.head.embedder
        return self.head.embedder

    @property
    def _widths(self) -> list[int]:
        return sorted({int(each) for each in self.settings.matryoshka_dimensions}, reverse=True)

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"ranks": ("seq",), "lengths": ("texts",), "numbers": ("texts",), "score": ()}

    def feature_examples(self) -> Row:
        return {"lengths": [0], "numbers": [0], "score": 0.0}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert.compat import mtf
        from mtf_bert.model.pooling import text_vectors
        from mtf_bert.tasks.retrieval import graphs

        texts = graphs.cut_into_texts(inputs, self.max_seq_length) if context.is_training else inputs
        vectors = text_vectors(context.encoder(texts), self._embedder, texts["ranks"])
        if not context.is_training:
            return TaskOutput({}, {"vector": vectors})
        width, is_real = vectors.shape.dims[-1], inputs["is_real"]
        vectors = mtf.reshape(vectors, inputs["lengths"].shape + width)
        how: dict[str, Any] = {
            "scale": self.settings.similarity_scale,
            "widths": [x for x in self._widths if x < width.size],
        }
        if self.head.is_pair:
            loss = context.whole_batch_loss(functools.partial(graphs.cosent, **how), vectors, inputs["score"], is_real)
        else:
            numbers = inputs["numbers"] * mtf.to_int32(is_real)
            loss = context.whole_batch_loss(functools.partial(graphs.in_batch_negatives, **how), vectors, numbers)
        return TaskOutput({f"{self.name}_loss": loss})

    @property
    def export_name(self) -> str:
        return EMBED

    def from_export(self, outputs: Outputs) -> Outputs:
        return {"vector": outputs[UNSCALED]}

    def encode(self, example: Group | SearchText, tokenizer: Tokenizer) -> list[Row]:
        def row(text: str | None, role: str | None) -> Any:
            prompt = self._embedder.prompt(name=role)
            return None if text is None else prompted_rows([text], prompt, self._embedder, tokenizer, role)[0]

        if isinstance(example, SearchText):
            return [row(example.text, example.role)]
        role = "document" if example.score is None else "query"
        rows = [row(example.query, "query"), *(row(text, role) for text in example.passages)]
        return [several_texts(rows, {"numbers": list(example.numbers), "score": example.score or 0.0})]

    def decode(self, example: SearchText, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        vector = outputs["vector"][0, : self._embedder.dimensions]
        return {"embedding": (unit_vectors(vector) if self._embedder.normalizes else vector).tolist()}

    def verdict(self, example: SearchText, prediction: Any) -> Any:
        return np.array(prediction["embedding"], np.float32)

    def score(self, examples: Sequence[SearchText], predictions: Sequence[Any]) -> Mapping[str, float]:
        vectors, measure = np.array(predictions), self._search if examples[0].score is None else self._likeness
        results = measure(examples, vectors)
        for width in (each for each in self._widths if each < vectors.shape[1]):
            results |= {f"{name}_width_{width}": x for name, x in measure(examples, vectors[:, :width]).items()}
        return results

    def _search(self, examples: Sequence[SearchText], vectors: np.ndarray) -> dict[str, float]:
        """The loss takes all the documents as negatives, so that it does not depend on the size of a batch."""
        queries = [each for each in examples if each.relevant]
        places = {each.id: place for place, each in enumerate(examples[len(queries) :])}
        ids, found, losses = list(places), [], []
        all_scores = similarities(vectors[: len(queries)], vectors[len(queries) :], self._embedder.similarity)
        for query, scores in zip(queries, all_scores, strict=True):
            gains = query.relevant or {}
            if query.id in places and query.id not in gains:  # as in BEIR, a query does not find itself
                scores[places[query.id]] = -np.inf
            found.append(([gains.get(ids[n] or "", 0.0) for n in best_first(scores, DEPTH)], list(gains.values())))
            logits = scores * self.settings.similarity_scale
            odds = np.exp(logits - logits.max(), dtype=np.float64)
            if own := [places[each] for each in gains if each in places]:
                losses.append(np.log(odds.sum() / max(odds[own].sum(), 1e-300)))
        return ranking_scores(found) | ({"eval_loss": float(np.mean(losses))} if losses else {})

    def _likeness(self, examples: Sequence[SearchText], vectors: np.ndarray) -> dict[str, float]:
        """The loss is CoSENT's, over the whole set."""
        truth, units = np.array([each.score for each in examples[::2]]), unit_vectors(vectors)
        cosines = (units[::2] * units[1::2]).sum(1, np.float64)
        order = np.argsort(truth)
        logits = cosines[order] * self.settings.similarity_scale
        below = np.append(-np.inf, np.logaddexp.accumulate(logits))[np.searchsorted(truth[order], truth[order])]
        return correlations(truth, cosines) | {"eval_loss": np.logaddexp.reduce(below - logits, initial=0.0)}
