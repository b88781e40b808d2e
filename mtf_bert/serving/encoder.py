"""What `mtf_bert.load` returns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import LongTextSettings
from mtf_bert.config.shapes import POOLER
from mtf_bert.config.using import LoadSettings
from mtf_bert.serving.engine import Engine
from mtf_bert.serving.row_sharing import joined, share_rows
from mtf_bert.tasks.head_task import probabilities
from mtf_bert.tasks.inspection import MOST_TEXTS, MaskLogits, States
from mtf_bert.tasks.registry import kind_of_head, with_task_options
from mtf_bert.text.inputs import as_list, as_texts
from mtf_bert.tokenization.tokenizer import Tokenizer, warn_of_lost_text
from mtf_bert.training.task import Task, decoded, in_order
from mtf_bert.weights.source import Source

_LONGEST_BY_DEFAULT = 512


@dataclass(frozen=True)
class Encoded:
    """Holds the NumPy arrays that `Encoder.encode` returns, padded to the longest text."""

    sequence_output: np.ndarray
    """These are the final hidden states, of shape [texts, length, hidden]. They are 0 at padding."""
    pooled_output: np.ndarray
    """This is the pooler's output, of shape [texts, hidden]. Without a pooler, it is the first token's state."""
    input_ids: np.ndarray
    """These are the token ids, of shape [texts, length], padded with the vocabulary's padding id."""
    input_mask: np.ndarray
    """This is 1 for tokens and 0 for padding, of shape [texts, length]."""


class Encoder:
    """Runs a loaded model on this machine's devices. `load` returns one.

    Its methods take a list of inputs, and keep their order. Its `config` is the model's `BertConfig`. As a context
    manager, it closes itself at the end of the block.
    """

    def __init__(self, source: Source, settings: LoadSettings) -> None:
        tensors = source.tensors()
        source = replace(source, tensors=lambda: tensors)
        self._engine, self._has_pooler = Engine(source, settings), f"{POOLER}/kernel" in tensors
        self._extras = {name: kind_of_head(head).read_extras(source, name) for name, head in source.heads.items()}
        self._source, self._max_seq_length = replace(source, tensors=dict), settings.max_seq_length
        self._tokenizers: dict[int, Tokenizer] = {}
        self.config = source.config

    def _tokenizer(self, usual_length: int) -> Tokenizer:
        length = self._max_seq_length or min(usual_length, self.config.max_position_embeddings)
        if length not in self._tokenizers:
            self._tokenizers[length] = Tokenizer(self._source.required_vocabulary(), length)
        return self._tokenizers[length]

    def encode(self, texts: Any) -> Encoded:
        """Returns the hidden states of texts, or of (text, text) pairs."""
        tokenizer = self._tokenizer(_LONGEST_BY_DEFAULT)
        rows = [tokenizer.row(*as_texts(each)) for each in as_list(texts)]
        warn_of_lost_text([[row] for row in rows], tokenizer, "to encode")
        shape = (len(rows), max((len(row["input_ids"]) for row in rows), default=0))
        result = Encoded(
            np.zeros((*shape, self.config.d_model), np.float32),
            np.zeros((len(rows), self.config.d_model), np.float32),
            np.full(shape, tokenizer.vocabulary.pad_id, np.int32),
            np.zeros(shape, np.int32),
        )
        task = States(self._has_pooler)
        lengths, most = [len(row["input_ids"]) for row in rows], 1 if self.config.has_experts else MOST_TEXTS
        groups = share_rows(lengths, tokenizer.max_seq_length, most)
        shared = [joined([rows[number] for number in group]) for group in groups]
        for row, outputs in self._engine.outputs(task, shared, tokenizer.max_seq_length):
            for number, first, pooled in zip(groups[row], shared[row]["firsts"], outputs["pooled"], strict=False):
                length, result.pooled_output[number] = lengths[number], pooled
                result.sequence_output[number, :length] = outputs["sequence"][first : first + length]
                result.input_ids[number, :length], result.input_mask[number, :length] = rows[number]["input_ids"], 1
        return result

    def predict(self, inputs: Any, head: str | None = None, **options: Any) -> list[dict[str, Any]]:
        """Returns one dict for each input, from a fine-tuned head. `options` are flags of `mtf-bert predict`.

        An input is a text, a pair of texts or a dict; for a head that tags words, it may also be a list of words.
        `head` names one of a multi-task model's heads.
        """
        name, stored = self._source.head(head)
        kind, asked = kind_of_head(stored), make_settings(with_task_options(LongTextSettings), options)
        tokenizer = self._tokenizer(self._source.max_seq_length or kind.serving_length)
        task = kind.task_class()(
            name, kind.as_asked(stored, asked), asked, tokenizer.max_seq_length, self._extras[name]
        )
        examples = [kind.as_example(value, number) for number, value in enumerate(as_list(inputs))]
        kind.check_inputs(examples, stored)
        return self._predict(task, examples, tokenizer)

    def _predict(self, task: Task, examples: Sequence[Any], tokenizer: Tokenizer) -> list[Any]:
        examples = task.after_first_pass(examples, functools.partial(self._predict, tokenizer=tokenizer))
        rows = [task.encode(example, tokenizer) for example in examples]
        warn_of_lost_text(rows, tokenizer, "to predict")
        computed = self._engine.outputs(task, [row for own in rows for row in own], tokenizer.max_seq_length)
        return in_order(decoded(task, examples, rows, computed))

    def fill_mask(self, texts: Any, top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """Returns the `top_k` likeliest tokens for each [MASK] of each text, as dicts with `token` and `score`."""
        tokenizer = self._tokenizer(_LONGEST_BY_DEFAULT)
        vocabulary, masked = tokenizer.vocabulary, [tokenizer.masked_row(*as_texts(text)) for text in as_list(texts)]
        rows = [row | {"position": [place]} for row, places in masked for place in places]

        def likeliest(logits: np.ndarray) -> list[dict[str, Any]]:
            chances = probabilities(logits)[: len(vocabulary)]
            return [{"token": vocabulary.text_of(n), "score": float(chances[n])} for n in np.argsort(-chances)[:top_k]]

        computed = self._engine.outputs(MaskLogits(), rows, tokenizer.max_seq_length)
        found = iter(in_order((row, likeliest(outputs["logits"][0])) for row, outputs in computed))
        return [[next(found) for _ in places] for _, places in masked]

    def close(self) -> None:
        """Frees the model's programs and weights."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
