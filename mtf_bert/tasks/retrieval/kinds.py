"""Embedding and reranking, as the commands see them."""

import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import NORMALIZE, Embedder
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.plain.weights import embedder_weights
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.parts import EvaluationRules, FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.reading import all_inputs
from mtf_bert.tasks.retrieval.copies import without_copies
from mtf_bert.tasks.retrieval.examples import Group, Ranking
from mtf_bert.tasks.retrieval.settings import EmbeddingSettings, RerankingSettings, SimilaritySettings
from mtf_bert.text import qrels
from mtf_bert.text.inputs import DOCUMENTS, as_texts, texts_of_row
from mtf_bert.text.labelled import LabelledText
from mtf_bert.text.pairs import QUERY_AND_PASSAGE, read_pairs, says_it_is_for_search
from mtf_bert.text.retrieval import SearchText, Triplet, as_search, passages_in, relevant_passages
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.source import Source

_NEW = Embedder(layers=(NORMALIZE,))


def _groups(examples: Sequence[Any]) -> list[Group]:
    """Returns examples to train on, all with as many places for negatives."""
    if examples and isinstance(examples[0], LabelledText):
        return [Group(each.text, (each.pair,), (1, 1), each.label) for each in examples]
    most = max((len(each.negatives) for each in examples), default=0)
    numbers: dict[str | None, int] = {None: 0}

    def group(each: Triplet) -> Group:
        passages = (each.positive, *each.negatives, *[None] * (most - len(each.negatives)))
        return Group(
            each.anchor, passages, tuple(numbers.setdefault(x, len(numbers)) for x in (each.anchor, *passages))
        )

    return list(map(group, examples))


class _RetrievalFiles(FileRules):
    def column_flags(self, settings: Any) -> Collection[str]:
        return ("text_column", "text_pair_column", "label_column")

    def paths(self, settings: Any) -> Paths:
        train, evaluations, tests = super().paths(settings)
        return Paths(
            {prefix: qrels.judgements_for(path, trains=True) for prefix, path in train.items()},
            {prefix: qrels.judgements_for(path, trains=False) for prefix, path in evaluations.items()},
            tests,
        )


class _RetrievalSplitting(SplitRules):
    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        """A passage's questions stay together, so that no held-out passage was trained on."""
        return ((x.positive if isinstance(x, Triplet) else f"{x.text}\t{getattr(x, 'pair', '')}", ()) for x in examples)

    def texts_of(self, example: Any) -> Sequence[str]:
        if isinstance(example, SearchText):
            return (example.text,) if example.role == "query" else ()
        return (example.anchor, example.positive) if isinstance(example, Triplet) else super().texts_of(example)

    def negatives_of(self, example: Any) -> Sequence[str]:
        return example.negatives if isinstance(example, Triplet) else ()

    def with_negatives(self, example: Any, negatives: Sequence[str]) -> Any:
        return replace(example, negatives=tuple(negatives)) if isinstance(example, Triplet) else example


class _RetrievalTraining(TrainingRules):
    trains_alone = True
    fewest_steps = 0

    def with_tokenizer(self, problem: Problem, tokenizer: Tokenizer) -> Problem:
        return replace(
            problem,
            train=without_copies(problem.train, tokenizer),
            evaluations={prefix: without_copies(each, tokenizer) for prefix, each in problem.evaluations.items()},
        )

    def counted(self, examples: Sequence[Any]) -> str:
        """A ranking's scores mean little without the number of its candidates."""
        if isinstance(examples[0], Ranking):
            counts = [len(each.passages) for each in examples]
            fewest, most = min(counts), max(counts)
            return f"{len(examples):,} queries of {most if fewest == most else f'{fewest} to {most}'} candidates each"
        if not isinstance(examples[0], SearchText):
            return super().counted(examples)
        if examples[0].score is not None:
            return f"{len(examples) // 2:,} scored pairs"
        queries = sum(each.role == "query" for each in examples)
        return f"{queries:,} queries over {len(examples) - queries:,} passages"


class _RetrievalKind(TaskKind):
    needs_triplets = False
    """Whether it can use neither scored pairs nor a whole corpus."""
    files = _RetrievalFiles()
    splitting = _RetrievalSplitting()
    training = _RetrievalTraining()

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        if not has_labels:
            return all_inputs(self, path, settings, encoding)
        if not qrels.is_collection(path):
            return read_pairs(path, settings, encoding, self.needs_triplets)
        train, evaluations, tests = self.files.paths(settings)
        is_named = (settings.text_column, settings.text_pair_column, settings.label_column) != (
            "text",
            None,
            ("label",),
        )
        if is_named and not tests and all(map(qrels.is_collection, (*train.values(), *evaluations.values()))):
            warn(f"{path} and its corpus have columns of their own, so the flags that name columns do nothing.")
        if self.needs_triplets or path in train.values():
            return qrels.read_judged_triplets(path, encoding)[0]
        return qrels.read_collection(path, encoding)

    def _texts_in(self, value: Any) -> tuple[str, str | None]:
        if isinstance(value, LabelledText):
            return value.text, value.pair
        return texts_of_row(value, self.files.input_columns) if isinstance(value, Mapping) else as_texts(value)


class _EmbeddingFiles(_RetrievalFiles):
    input_columns = DOCUMENTS

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        return says_it_is_for_search(row)

    def files_in(self, folder: str) -> Sequence[str]:
        return qrels.judgement_files(folder)


class _EmbeddingHeads(HeadRules):
    usage = "embed {} --input my_texts.txt --output vectors.npy"

    def heads_in(self, source: Source) -> Mapping[str, Head]:
        """Any encoder embeds, so there is always a head to go on from."""
        embedder = source.required_embedder()
        own = {name: head for name, head in source.heads.items() if head.embedder}
        embedder = embedder if source.embedder else replace(_NEW, pooling=embedder.pooling)
        return own or {"embedding": Head("embedding", (), embedder=embedder)}

    def summary(self, head: Head) -> str:
        assert head.embedder
        loss = {None: "", True: ", by CoSENT", False: ", with in-batch negatives"}[head.is_pair]
        return f"{' and '.join(head.embedder.pooling)} pooling{loss}"


class _EmbeddingTraining(_RetrievalTraining):
    accumulates_unasked = True  # it changes no result here

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        settings, embedder = problem.settings, head.embedder or _NEW
        if wrong := [x for x in settings.matryoshka_dimensions if not (x.isdecimal() and len(x) < 7 and int(x))]:
            raise UserError(f"--matryoshka_dimensions takes whole numbers, such as 256,64, and not {quote(wrong[0])}.")
        if settings.pooling and embedder.pooling[1:] and embedder_weights(embedder, 1):
            raise UserError("the source's dense layers read several poolings side by side. Leave out --pooling.")
        asked = {"query": settings.query_prompt, "document": settings.document_prompt}
        prompts = {**embedder.prompts, **{role: text for role, text in asked.items() if text is not None}}
        embedder = replace(
            embedder, prompts=prompts, pooling=(settings.pooling,) if settings.pooling else embedder.pooling
        )
        if problem.train:
            is_scored = isinstance(problem.train[0], LabelledText)
            if len({x.label if is_scored else text for x in problem.train for text in _passages(x)}) < 2:
                raise UserError(
                    f"{paths.train['']} has only one {'score' if is_scored else 'passage'}. Training needs more."
                )
            head, embedder = replace(head, is_pair=is_scored), replace(embedder, similarity="cosine")
        evaluations = {prefix: _texts_to_score(each) for prefix, each in problem.evaluations.items()}
        return replace(
            problem, head=replace(head, embedder=embedder), train=_groups(problem.train), evaluations=evaluations
        )

    def check_model(self, problem: Problem, config: BertConfig) -> None:
        assert problem.head and problem.head.embedder
        width = problem.head.embedder.width(config.d_model)
        if (widest := max(map(int, problem.settings.matryoshka_dimensions), default=0)) > width:
            raise UserError(f"--matryoshka_dimensions has {widest}, but this model's vectors have {width}. Use fewer.")


class _EmbeddingEvaluation(EvaluationRules):
    settings = SimilaritySettings

    def is_search(self, examples: Sequence[SearchText]) -> bool:
        return examples[0].score is None


class EmbeddingKind(_RetrievalKind):
    name = "embedding"
    settings = EmbeddingSettings
    takes_pairs = False
    files = _EmbeddingFiles()
    heads = _EmbeddingHeads()
    training = _EmbeddingTraining()
    evaluation = _EmbeddingEvaluation()

    def likeness(self, path: str, start: str) -> int:
        return 5 if qrels.is_collection(path) else 0

    def head_for(self, problem: Problem) -> Head:
        return Head(self.name, (), embedder=_NEW)

    def task_class(self) -> Any:
        from mtf_bert.tasks.retrieval.embedding import Embedding

        return Embedding

    def prediction_keys(self, head: Head) -> Collection[str]:
        return ("embedding",)

    def as_example(self, value: Any, number: int) -> SearchText:
        if isinstance(value, SearchText):
            return value
        text, pair = self._texts_in(value)
        if pair is not None:
            raise UserError(f"input {number + 1} is a pair, and an embedding is of one text. Give each by itself.")
        return SearchText(text)


def _passages(example: Triplet | LabelledText) -> Sequence[str | None]:
    return (example.positive, *example.negatives) if isinstance(example, Triplet) else (example.pair,)


def _texts_to_score(examples: Sequence[Any]) -> Sequence[SearchText]:
    if isinstance(examples[0], LabelledText):
        return [y for x in examples for y in (SearchText(x.text, "query", score=x.label), SearchText(x.pair, "query"))]
    return as_search(examples) if isinstance(examples[0], Triplet) else examples


class _RerankingFiles(_RetrievalFiles):
    input_columns = QUERY_AND_PASSAGE


class _RerankingHeads(HeadRules):
    usage = "predict {} --predict_file my_pairs.tsv"

    def heads_in(self, source: Source) -> Mapping[str, Head]:
        """Released rerankers are stored as regressions."""
        return {name: replace(head, kind="reranking") for name, head in source.heads.items() if len(head.labels) == 1}

    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head:
        return replace(stored, kind=wanted.kind, labels=wanted.labels, is_pair=True, windowed=False, threshold=None)


class _RerankingTraining(_RetrievalTraining):
    training_length = 256

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        count = problem.settings.random_negatives
        train = _groups(_with_negatives(problem.train, paths.train[""], count)) if problem.train else ()
        evaluations = {
            prefix: _rankings(_with_negatives(each, paths.evaluations[prefix], count))
            for prefix, each in problem.evaluations.items()
        }
        return replace(problem, train=train, evaluations=evaluations)


class _RerankingEvaluation(EvaluationRules):
    settings = RerankingSettings


class RerankingKind(_RetrievalKind):
    name = "reranking"
    settings = RerankingSettings
    needs_triplets = True
    files = _RerankingFiles()
    heads = _RerankingHeads()
    training = _RerankingTraining()
    evaluation = _RerankingEvaluation()

    def head_for(self, problem: Problem) -> Head:
        return Head(self.name, ("score",), is_pair=True)

    def task_class(self) -> Any:
        from mtf_bert.tasks.retrieval.reranking import Reranking

        return Reranking

    def prediction_keys(self, head: Head) -> Collection[str]:
        return ("score",)

    def as_example(self, value: Any, number: int) -> Ranking:
        if isinstance(value, Ranking):
            return value
        query, passage = self._texts_in(value)
        if passage is None:
            raise UserError(
                f"input {number + 1} is one text, and a reranker scores a pair. Give a query and a passage."
            )
        return Ranking(query, (passage,))


def _with_negatives(examples: Sequence[Triplet], path: str, count: int) -> list[Triplet]:
    """Returns triplets whose negatives answer none of their anchor's rows. A row with none draws others' passages."""
    relevant, passages, draw = relevant_passages(examples), passages_in(examples), random.Random(0)

    def negatives(each: Triplet) -> tuple[str, ...]:
        known = relevant[each.anchor]
        if own := tuple(text for text in dict.fromkeys(each.negatives) if text not in known):
            return own
        return tuple(x for x in draw.sample(passages, min(count + len(known), len(passages))) if x not in known)[:count]

    found = [replace(each, negatives=negatives(each)) for each in examples]
    if not any(each.negatives for each in found):
        raise UserError(f"every passage of {path} answers every anchor, so there is nothing to rank. Add negatives.")
    if lacking := sum(not each.negatives for each in examples):
        warn(
            f"{lacking:,} rows of {path} have no negatives, and get other rows' passages, which are easy to beat. "
            "`mtf-bert mine-negatives` finds hard ones."
        )
    return found


def _rankings(triplets: Sequence[Triplet]) -> list[Ranking]:
    relevant, negatives = relevant_passages(triplets), dict[str, dict[str, None]]()
    for each in triplets:
        negatives.setdefault(each.anchor, {}).update(dict.fromkeys(each.negatives))
    return [Ranking(anchor, (*own, *negatives[anchor]), len(own)) for anchor, own in relevant.items()]
