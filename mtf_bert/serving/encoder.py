"""What `mtf_bert.load` returns."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from mtf_bert.config.bert_config import check_length
from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import LongTextSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.config.using import VectorSettings
from mtf_bert.config.variable_names import POOLER
from mtf_bert.graph.task import Outputs, Task, decoded, in_order
from mtf_bert.messages import UserError, each_warning_once, quote, warn
from mtf_bert.serving.bootstrap import Evaluation
from mtf_bert.serving.eval_data import EvalData, Prepared, is_reranker
from mtf_bert.serving.evaluating import ModelScorer, pieces, reranked, with_progress
from mtf_bert.tasks import own_task
from mtf_bert.tasks.head_task import probabilities
from mtf_bert.tasks.inspection import HeadLogits, MaskLogits, States, Vectors
from mtf_bert.tasks.registry import kind_of_head, with_task_options
from mtf_bert.tasks.vectors import prompted_rows, unit_vectors
from mtf_bert.tasks.zero_shot import COSINE_SCALE, Candidates, Entailment
from mtf_bert.text.inputs import as_documents, as_list, as_texts
from mtf_bert.tokenization.tokenizer import LostText, Row, Tokenizer, warn_of_lost_text
from mtf_bert.weights.length import max_length, with_asked_length
from mtf_bert.weights.source import Source

E = TypeVar("E", bound="Encoder")
P = ParamSpec("P")
T = TypeVar("T")

CLOSED = "this model has been closed. Load it again."


def served_length(source: Source, asked: int | None = None) -> int:
    """Returns the most tokens in a row of a loaded or exported model."""
    usual = min((kind_of_head(head).heads.serving_length for head in source.heads.values()), default=MAX_SEQ_LENGTH)
    length = max_length(source.config, source, asked, usual)
    check_length(source.config, length, "Use a shorter --max_seq_length")
    return length


def reranking_head(source: Source, asked: str | None) -> tuple[str, Head]:
    name, head = source.head(asked) if source.heads or source.head_fault else ("", None)
    if not (head and is_reranker(head)):
        raise UserError(
            f"{source.name} is no reranker: it has no head that gives a pair of texts one score.\n"
            "Train one with --task_name reranking, or compare the vectors of `embed`."
        )
    return name, head


def _warning_once(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """A model that is called in a loop gives each kind of warning once, whatever the counts in it."""

    @functools.wraps(method)
    def quiet(self: E, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with each_warning_once(self._warned, lambda message: re.sub(r"\d[\d,.]*", "", message)):
            return method(self, *arguments, **keywords)

    return quiet


class Engine(Protocol):
    def outputs(self, task: Any, rows: Sequence[Row], max_length: int) -> Iterator[tuple[int, Outputs]]:
        """Yields each row's number and its outputs, in any order."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Encoded:
    """Holds the NumPy arrays that `Encoder.encode` returns, padded to the longest text."""

    sequence_output: np.ndarray
    """The final hidden states, of shape [texts, length, hidden]. They are 0 at padding."""
    pooled_output: np.ndarray
    """The pooler's output, of shape [texts, hidden]. Without a pooler, it is the first token's state."""
    input_ids: np.ndarray
    """The token ids, of shape [texts, length], padded with the vocabulary's padding id."""
    input_mask: np.ndarray
    """1 for tokens and 0 for padding, of shape [texts, length]."""


class Encoder:
    """Runs a loaded model on this machine's devices. `load` returns one.

    Its methods take a list of inputs, and keep their order. Its `config` is the model's `BertConfig`. As a context
    manager, it closes itself at the end of the block.
    """

    def __init__(
        self,
        source: Source,
        engine: Engine,
        max_seq_length: int | None,
        lost: LostText | None = None,
        task: Task | None = None,
    ) -> None:
        self._own_task = task
        self._engine, self._has_pooler, self._lost = engine, f"{POOLER}/kernel" in source.tensors(), lost
        self._extras = {name: kind_of_head(head).heads.read_extras(source, name) for name, head in source.heads.items()}
        self._source = replace(with_asked_length(source, max_seq_length), tensors=dict)
        self._tokenizer = Tokenizer(source.required_vocabulary(), served_length(self._source))
        self._warned: set[str] = set()
        self._label_vectors: tuple[Sequence[str], np.ndarray] = (), np.zeros(0)
        self.config = source.config

    def _count_lost(self, rows: Sequence[Sequence[Row]], tokenizer: Tokenizer, where: str) -> None:
        """A command that streams counts through all its calls, and warns at the end."""
        if self._lost:
            self._lost.add(rows, tokenizer)
        else:
            warn_of_lost_text(rows, tokenizer, where)

    @_warning_once
    def encode(self, texts: Any) -> Encoded:
        """Returns the hidden states of texts, or of (text, text) pairs. For vectors to compare, use `embed`."""
        if self._source.embedder:
            warn(f"{self._source.name} is an embedding model. Its vectors come from `embed`, not pooled_output.")
        tokenizer = self._tokenizer
        rows = tokenizer.rows(list(map(as_texts, as_list(texts))))
        self._count_lost([[row] for row in rows], tokenizer, "to encode")
        shape = (len(rows), max((len(row["input_ids"]) for row in rows), default=0))
        result = Encoded(
            np.zeros((*shape, self.config.d_model), np.float32),
            np.zeros((len(rows), self.config.d_model), np.float32),
            np.full(shape, tokenizer.vocabulary.pad_id, np.int32),
            np.zeros(shape, np.int32),
        )
        for number, outputs in self._engine.outputs(States(self._has_pooler), rows, tokenizer.max_seq_length):
            length, result.pooled_output[number] = len(rows[number]["input_ids"]), outputs["pooled"]
            result.sequence_output[number, :length] = outputs["sequence"][:length]
            result.input_ids[number, :length], result.input_mask[number, :length] = rows[number]["input_ids"], 1
        return result

    @_warning_once
    def embed(
        self,
        texts: Any,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> np.ndarray:
        """Returns a float32 vector for each text, of shape [texts, width], from the model's own pooling or the mean.

        `prompt` goes before each text; `prompt_name` picks one of the model's own, such as `query` or `document`.
        `dimensions` keeps only the first so many. `normalize` then scales each vector to a length of 1; by default,
        that happens if the model does it.
        """
        given = {"prompt": prompt, "prompt_name": prompt_name, "dimensions": dimensions, "normalize": normalize}
        return self._start_embedding(texts, make_settings(VectorSettings, given))()

    def _start_embedding(self, texts: Any, asked: VectorSettings) -> Callable[[], np.ndarray]:
        embedder = self._source.required_embedder()
        width, texts = embedder.asked_width(asked.dimensions, self.config.d_model), as_documents(texts)
        tokenizer = self._tokenizer
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        prompt = embedder.prompt(asked.prompt, asked.prompt_name)
        rows = prompted_rows(list(numbers), prompt, embedder, tokenizer, asked.prompt_name)
        self._count_lost([[rows[numbers[text]]] for text in texts], tokenizer, "to embed")

        def finish() -> np.ndarray:
            vectors = np.zeros((len(rows), width), np.float32)
            for number, outputs in self._engine.outputs(Vectors(embedder), rows, tokenizer.max_seq_length):
                vectors[number] = outputs["vector"][:width]
            if embedder.normalizes if asked.normalize is None else asked.normalize:
                vectors = unit_vectors(vectors)
            return vectors if len(rows) == len(texts) else vectors[[numbers[text] for text in texts]]

        return finish

    @_warning_once
    def rerank(self, query: str, texts: Any, head: str | None = None) -> list[dict[str, Any]]:
        """Returns each text's `index` and its `score` as an answer to the query, best first.

        The model must be a cross-encoder, whose head has one output. That is the score, after any activation that
        the model's folder names.
        """
        (name, stored), (query,) = reranking_head(self._source, head), as_documents([query])
        logits = self._pair_logits([(query, text) for text in as_documents(texts)], name, "to rerank")
        best_first = np.argsort(-logits[:, 0], kind="stable").tolist()  # large logits share a sigmoid
        return [{"index": number, "score": float(stored.scores(logits[number])[0])} for number in best_first]

    def _pair_logits(
        self, pairs: Sequence[tuple[str, str]], name: str, where: str, shows_progress: bool = False
    ) -> np.ndarray:
        stored, tokenizer, lost = self._source.heads[name], self._tokenizer, self._lost or LostText()

        def computed() -> Iterator[tuple[int, np.ndarray]]:
            for piece in pieces(len(pairs)):
                rows = tokenizer.rows([(stored.prompted(pairs[n][0]), pairs[n][1]) for n in piece])
                lost.add([[row] for row in rows], tokenizer)
                for number, outputs in self._engine.outputs(HeadLogits(name, stored), rows, tokenizer.max_seq_length):
                    yield piece[number], outputs["logits"]

        logits = np.zeros((len(pairs), len(stored.labels)), np.float32)
        for number, own in with_progress(computed(), len(pairs), "reranking") if shows_progress else computed():
            logits[number] = own
        if not self._lost:
            lost.warn(where)
        return logits

    def evaluate(
        self, data: Any = None, head: str | None = None, reranker: "Encoder | None" = None, **options: Any
    ) -> Evaluation:
        """Returns the metrics that fine-tuning would report on the data. `options` are flags of `mtf-bert evaluate`.

        `data` is a file or a BEIR folder; or a list of dicts, a data frame or a `datasets.Dataset` with a file's
        columns. With a `task` of your own, it may be a list of what that encodes. A `reranker` is another loaded model,
        which puts the first `rerank_top` results of each of this one's searches in order.
        """
        found = EvalData.of(data, {"head": head, **options})
        if self._own_task and not reranker:
            return self._score(found.for_own_task(self._own_task))
        if reranker is not None and not isinstance(reranker, Encoder):
            raise UserError(f"reranker is {quote(reranker)}. Give a loaded model: reranker=mtf_bert.load(source).")
        models = [self, reranker] if reranker else [self]
        sources, tokenizers = zip(*((each._source, each._tokenizer) for each in models), strict=True)  # noqa: SLF001
        if reranker:
            reranking_head(sources[1], None)
        own, *others = found.for_sources(sources, tokenizers)
        if not own or any(others):
            raise UserError("a reranker needs a search: an embedding model, and queries with their passages.")
        scores = self._score(own)
        return reranker._rerank_search(scores, found.asked.rerank_top) if reranker else scores  # noqa: SLF001

    def _score(self, prepared: Prepared) -> Evaluation:
        """Scores a problem whose `name` is that of one of this model's heads."""
        (problem, order), tokenizer = prepared, self._tokenizer
        task = problem.own_task
        if problem.head:
            task = kind_of_head(problem.head).task_class()(
                problem.name, problem.head, problem.settings, tokenizer.max_seq_length, self._extras.get(problem.name)
            )
        predict = functools.partial(self._predict, tokenizer=tokenizer)
        scores = ModelScorer(task, tokenizer, self._engine.outputs, predict, order.add if order else None).score(
            problem
        )
        if order:
            order.check()
        return scores

    def _rerank_search(self, search: Evaluation, top: int, head: str | None = None) -> Evaluation:
        name = reranking_head(self._source, head)[0]
        return reranked(
            search, lambda pairs: self._pair_logits(pairs, name, "to rerank", shows_progress=True)[:, 0], top
        )

    @_warning_once
    def predict(self, inputs: Any, head: str | None = None, **options: Any) -> list[dict[str, Any]]:
        """Returns one dict for each input, from a fine-tuned head. `options` are flags of `mtf-bert predict`.

        An input is a text, a pair of texts or a dict; for a head that tags words, it may also be a list of words.
        `head` names one of a multi-task model's heads. With a `task` of your own, an input is what its `encode` takes,
        and a prediction is what its `decode` returns.
        """
        if self._own_task:
            if head or options:
                raise UserError(f"{next(iter(options), 'head')} is for the built-in tasks. Leave it out with your own.")
            examples = [own_task.as_example(self._own_task, value) for value in as_list(inputs)]
        else:
            stored = self._source.head(head)[1]
            kind = kind_of_head(stored)
            examples = [kind.as_example(value, number) for number, value in enumerate(as_list(inputs))]
            kind.heads.check_inputs(examples, stored)
        return self._start_predicting(examples, head, make_settings(with_task_options(LongTextSettings), options))()

    def _start_predicting(self, examples: Sequence[Any], head: str | None, asked: Any) -> Callable[[], list[Any]]:
        task, tokenizer = self._own_task, self._tokenizer
        if not task:
            name, stored = self._source.head(head)
            kind = kind_of_head(stored)
            task = kind.task_class()(
                name, kind.heads.as_asked(stored, asked), asked, tokenizer.max_seq_length, self._extras[name]
            )
        if type(task).after_first_pass is Task.after_first_pass:
            return self._start_task(task, examples, tokenizer)
        return lambda: self._predict(task, examples, tokenizer)  # its rows come from a pass of the model

    def _predict(self, task: Task, examples: Sequence[Any], tokenizer: Tokenizer) -> list[Any]:
        examples = task.after_first_pass(examples, functools.partial(self._predict, tokenizer=tokenizer))
        return self._start_task(task, examples, tokenizer)()

    def _start_task(self, task: Task, examples: Sequence[Any], tokenizer: Tokenizer) -> Callable[[], list[Any]]:
        rows = [task.encode(example, tokenizer) for example in examples]
        self._count_lost(rows, tokenizer, "to predict")

        def finish() -> list[Any]:
            computed = self._engine.outputs(task, [row for own in rows for row in own], tokenizer.max_seq_length)
            return in_order(decoded(task, examples, rows, computed))

        return finish

    @_warning_once
    def classify(
        self,
        texts: Any,
        labels: Sequence[str] | str,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
        head: str | None = None,
    ) -> list[dict[str, Any]]:
        """Returns what `predict` would for a classifier with these labels, going by their names alone.

        An entailment model reads each text beside "This example is {}.", or another `hypothesis_template`. With
        `multi_label`, it judges each label by itself. An embedding model compares each text's vector with the labels'.
        """
        candidates = Candidates.of(self._source, labels, hypothesis_template, multi_label, head)
        return self._start_classifying(as_documents(texts), candidates)()

    def _start_classifying(self, texts: Sequence[str], candidates: Candidates) -> Callable[[], list[Any]]:
        if candidates.head_name:
            task = Entailment(self._source.heads[candidates.head_name], candidates, self._tokenizer)
            return self._start_task(task, texts, self._tokenizer)
        asked = VectorSettings(prompt_name="query", normalize=True)
        of_texts = self._start_embedding(texts, asked)

        def finish() -> list[Any]:
            known, vectors = self._label_vectors
            if known != candidates.hypotheses:
                vectors = self._start_embedding(candidates.hypotheses, asked)()
                self._label_vectors = candidates.hypotheses, vectors
            return list(map(candidates.prediction, probabilities(COSINE_SCALE * of_texts() @ vectors.T)))

        return finish

    @_warning_once
    def fill_mask(self, texts: Any, top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """Returns the `top_k` likeliest tokens for each [MASK] of each text, as dicts with `token` and `score`."""
        return self._start_filling(texts, top_k)()

    def _start_filling(self, texts: Any, top_k: int) -> Callable[[], list[Any]]:
        tokenizer = self._tokenizer
        vocabulary, masked = tokenizer.vocabulary, [tokenizer.masked_row(*as_texts(text)) for text in as_list(texts)]
        rows = [row | {"position": [place]} for row, places in masked for place in places]
        self._count_lost([[row] for row, _ in masked], tokenizer, "to fill")

        def likeliest(logits: np.ndarray) -> list[dict[str, Any]]:
            chances = probabilities(logits)[: len(vocabulary)]
            return [{"token": vocabulary.text_of(n), "score": float(chances[n])} for n in np.argsort(-chances)[:top_k]]

        def finish() -> list[Any]:
            computed = self._engine.outputs(MaskLogits(), rows, tokenizer.max_seq_length)
            found = iter(in_order((row, likeliest(outputs["logits"][0])) for row, outputs in computed))
            return [[next(found) for _ in places] for _, places in masked]

        return finish

    def close(self) -> None:
        """Frees the model's programs and weights."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StagedEncoder(Encoder):
    """Serves the commands. Each `start_` method tokenizes, and returns the function that runs the model."""

    start_embedding = Encoder._start_embedding  # noqa: SLF001
    start_predicting = Encoder._start_predicting  # noqa: SLF001
    start_filling = Encoder._start_filling  # noqa: SLF001
    start_classifying = Encoder._start_classifying  # noqa: SLF001
    score = Encoder._score  # noqa: SLF001
    rerank_search = Encoder._rerank_search  # noqa: SLF001
