"""Compares an ONNX export with the model that it was made from."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.config.heads import dense_heads
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.graph.task import in_order
from mtf_bert.messages import say, warn
from mtf_bert.serving.encoder import served_length
from mtf_bert.serving.onnx_engine import OnnxEngine
from mtf_bert.tasks.inspection import HeadLogits, States, Vectors
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tasks.vectors import prompted_rows, unit_vectors
from mtf_bert.tokenization.tokenizer import Row, Tokenizer
from mtf_bert.weights.source import Source

_SAMPLES = (
    "The ferry to the island leaves at 7:45, unless there is fog.",
    "What a dull, slow film!",
    "How long should rice be cooked?",
    "Maria Olsen joined the bank in Lisbon in 2019.",
    "I loved it.",
    "Refunds take five days.",
    "Two dogs are running across a field.",
    "Yes",
)
_FLOAT_TOLERANCE, _MOST_CHANGED, _LEAST_COSINE, _FEWEST_TO_JUDGE = 1e-3, 0.005, 0.99, 200


class _Use(NamedTuple):
    label: str
    task: Any
    output: str
    rows: list[Row]
    has_tokens: bool = False
    has_labels: bool = False


def _uses(source: Source, texts: Sequence[tuple[str, str | None]], tokenizer: Tokenizer) -> Iterator[_Use]:
    """Yields each head and the embedding; or, for a model with neither, the hidden states."""
    for name, head in dense_heads(source.heads).items():
        pairs = [(head.prompted(text), (pair or text) if head.is_pair else pair) for text, pair in texts]
        of_tokens = kind_of_head(head).task_class().reads_tokens
        yield _Use(
            f"Head {name}",
            HeadLogits(name, head, of_tokens=of_tokens),
            "logits",
            tokenizer.rows(pairs),
            of_tokens,
            True,
        )
    if embedder := source.embedder:
        rows = prompted_rows([text for text, _ in texts], embedder.prompt(), embedder, tokenizer)
        yield _Use("Embeddings", Vectors(embedder), "vector", rows)
    elif not dense_heads(source.heads):
        yield _Use("Hidden states", States(False), "sequence", tokenizer.rows(texts[:_FEWEST_TO_JUDGE]), True)


def _report(use: _Use, exact: np.ndarray, found: np.ndarray, int8: bool) -> None:
    difference, count = float(np.abs(found - exact).max()), len(use.rows)
    line, is_changed = (
        f"{use.label}: on {count:,} texts, the export differs from the model by {difference:.1e} at most",
        False,
    )
    if use.has_labels and exact.shape[1] > 1:
        changed = np.mean(exact.argmax(1) != found.argmax(1))
        line, is_changed = f"{line}, and {changed:.1%} of the top labels change", changed >= _MOST_CHANGED
    elif use.has_labels:
        is_changed = np.abs(found - exact).mean() > (1 - _LEAST_COSINE) * exact.std()
    else:
        cosine = np.mean((unit_vectors(exact) * unit_vectors(found)).sum(1))
        line, is_changed = f"{line}; their mean cosine is {cosine:.5f}", cosine < _LEAST_COSINE
    say(f"{line}.")
    if int8 and is_changed:
        warn(
            "int8 may cost this model over half a point of its score. Leave out --int8 if that matters. To measure it: "
            "mtf-bert evaluate SOURCE EXPORT --eval_file my_dev_set"
        )
    elif int8 and count < _FEWEST_TO_JUDGE:
        warn(f"{count} texts are too few to show what int8 costs. Give {_FEWEST_TO_JUDGE} or more with --check_file.")
    elif not int8 and not difference <= _FLOAT_TOLERANCE * max(1, np.abs(exact).max()):
        warn("that is more than float32's rounding explains. Check the export before you ship it.")


def compare(source: Source, folder: str, texts: Sequence[tuple[str, str | None]], int8: bool) -> None:
    """Prints how far the export's results are from those of the model on a mesh."""
    from mtf_bert.serving.engine import MeshEngine

    tokenizer = Tokenizer(source.required_vocabulary(), served_length(source))

    def values(engine: Any, use: _Use) -> np.ndarray:
        found = in_order((n, x[use.output]) for n, x in engine.outputs(use.task, use.rows, tokenizer.max_seq_length))
        if use.has_tokens:
            return np.concatenate([x[: len(row["input_ids"])] for x, row in zip(found, use.rows, strict=True)])
        return np.array(found)

    with (
        contextlib.closing(MeshEngine(source, LayoutSettings())) as mesh,
        contextlib.closing(OnnxEngine(folder)) as onnx,
    ):
        for use in _uses(source, texts or [(text, None) for text in _SAMPLES], tokenizer):
            _report(use, values(mesh, use), values(onnx, use), int8)
