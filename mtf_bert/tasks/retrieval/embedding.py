"""A text to a vector, trained so that a query's lies near those of its answers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.config.embedder import Embedder
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.tasks.head_task import HeadTask, correlations
from mtf_bert.tasks.inspection import EMBED, UNSCALED
from mtf_bert.tasks.retrieval.examples import Group, several_texts
from mtf_bert.tasks.retrieval.scores import DEPTH, ranking_scores
from mtf_bert.tasks.unit_scores import OfSample, ScorePairs, UnitScores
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
        return TaskOutput({f"{self.name}_loss": loss}, {"vector": vectors})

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
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[SearchText], verdicts: Sequence[Any]) -> UnitScores:
        vectors, measure = np.array(verdicts), self._search if examples[0].score is None else self._likeness
        scores = measure(examples, vectors)
        for width in (each for each in self._widths if each < vectors.shape[1]):
            scores = scores.with_more(_at_width(measure(examples, vectors[:, :width]), width))
        return scores

    def _search(self, examples: Sequence[SearchText], vectors: np.ndarray) -> UnitScores:
        """The loss takes all the documents as negatives, so that it does not depend on the size of a batch."""
        queries = [each for each in examples if each.relevant]
        documents = examples[len(queries) :]
        places, found, losses = {each.id: place for place, each in enumerate(documents)}, [], []
        all_scores = similarities(vectors[: len(queries)], vectors[len(queries) :], self._embedder.similarity)
        for query, scores in zip(queries, all_scores, strict=True):
            gains = query.relevant or {}
            if query.id in places and query.id not in gains:  # as in BEIR, a query does not find itself
                scores[places[query.id]] = -np.inf
            found.append([documents[n] for n in best_first(scores, DEPTH) if scores[n] != -np.inf])
            logits = scores * self.settings.similarity_scale
            odds = np.exp(logits - logits.max(), dtype=np.float64)
            own = [places[each] for each in gains if each in places]
            losses.append(np.log(odds.sum() / max(odds[own].sum(), 1e-300)) if own else np.nan)
        judged = ranking_scores(map(_gains, queries, found), losses)
        return replace(judged, reranked=functools.partial(_reranked, queries, found))

    def _likeness(self, examples: Sequence[SearchText], vectors: np.ndarray) -> UnitScores:
        """The loss is CoSENT's, over the whole set."""
        given, units = np.array([each.score for each in examples[::2]]), unit_vectors(vectors)
        all_cosines = (units[::2] * units[1::2]).sum(1, np.float64)

        def of(drawn: np.ndarray) -> dict[str, float]:
            drawn = drawn[np.argsort(given[drawn])]
            truth, logits = given[drawn], all_cosines[drawn] * self.settings.similarity_scale
            below = np.append(-np.inf, np.logaddexp.accumulate(logits))[np.searchsorted(truth, truth)]
            loss = np.logaddexp.reduce(below - logits, initial=0.0)
            return correlations(truth, all_cosines[drawn]) | {"eval_loss": loss}

        return UnitScores(len(given), "pairs", of)


def _at_width(scores: UnitScores, width: int) -> OfSample:
    return lambda drawn: {f"{name}_width_{width}": value for name, value in scores.of(drawn).items()}


def _gains(query: SearchText, found: Sequence[SearchText]) -> tuple[list[float], list[float]]:
    relevant = query.relevant or {}
    return [relevant.get(each.id or "", 0.0) for each in found], list(relevant.values())


def _reranked(
    queries: Sequence[SearchText], found: Sequence[Sequence[SearchText]], score_pairs: ScorePairs, top: int
) -> UnitScores:
    """The results below the `top` stay where they were, and so do those to which the reranker gives equal scores."""
    pairs = [(query.text, each.text) for query, own in zip(queries, found, strict=True) for each in own[:top]]
    all_scores = np.split(score_pairs(pairs), np.cumsum([len(own[:top]) for own in found[:-1]], dtype=int))
    ordered = (
        [*(own[n] for n in best_first(scores, top)), *own[top:]] for own, scores in zip(found, all_scores, strict=True)
    )
    return ranking_scores(map(_gains, queries, ordered))
