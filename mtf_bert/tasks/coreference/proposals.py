"""The span scorer, which proposes mentions where none are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.graph.context import Context, Inputs
from mtf_bert.graph.task import Outputs, Task, TaskOutput
from mtf_bert.tasks.coreference.document import Document, Mention
from mtf_bert.tasks.coreference.head_layers import WORD_INPUTS, HeadLayers, document_row, softplus
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

WIDTHS = mtf.Dimension("span_width", 16)
_SPAN = mtf.Dimension("span_state", 32)
_PRIOR_LOGIT = -4.0  # few spans are mentions
_LEAST_LOGIT = 0.5  # on held-out documents, even odds propose too many


def span_logits(layers: HeadLayers, words: mtf.Tensor, inputs: Inputs) -> mtf.Tensor:
    """Returns span logits of shape [batch, first word, width - 1]. No span crosses a sentence boundary."""
    batch, places, _ = words.shape.dims
    mesh, shape = words.mesh, mtf.Shape([batch, places, WIDTHS])

    def shifted(x: mtf.Tensor, by: mtf.Tensor | int, at: mtf.Shape) -> mtf.Tensor:
        """Shifts along the words, reading zeros outside the document however it is padded."""
        x *= mtf.to_float(mtf.greater(inputs["words_left"], 0))
        return ops.lookup(x, mtf.broadcast(mtf.range(mesh, places, tf.int32) + by, at), places)

    def edge(name: str, outward: int) -> mtf.Tensor:
        beyond = shifted(layers.project(words, [_SPAN], f"spans/beyond_{name}", 0.5), outward, shape - WIDTHS)
        return layers.project(words, [_SPAN], f"spans/{name}", 0.5) + beyond

    widths = mtf.range(mesh, WIDTHS, tf.int32)
    hidden = shifted(edge("last", 1), widths, shape) + edge("first", -1)
    hidden = mtf.relu(hidden + layers.weights("spans/widths", [WIDTHS, _SPAN], 0.3))
    fits = mtf.to_float(mtf.greater(mtf.broadcast(inputs["words_left"], shape), widths))
    return (layers.dense(hidden, [], "spans/score") + _PRIOR_LOGIT) * fits + (1.0 - fits) * ops.MASKED


def span_losses(logits: mtf.Tensor, first: mtf.Tensor, last: mtf.Tensor, is_mention: mtf.Tensor) -> mtf.Tensor:
    """Returns each document's binary cross-entropy over all its spans. Mentions that are no such span are ignored."""
    batch, places, _ = logits.shape.dims
    spans = mtf.Dimension("spans", places.size * WIDTHS.size)
    of_mentions = ops.lookup(mtf.reshape(logits, [batch, spans]), first * WIDTHS.size + last - first, spans)
    is_span = mtf.to_float(mtf.less(last - first, WIDTHS.size)) * mtf.to_float(mtf.greater(of_mentions, ops.MASKED / 2))
    counted = mtf.stop_gradient(is_span * is_mention)
    return mtf.reduce_sum(softplus(logits), output_shape=[batch]) - mtf.reduce_sum(
        of_mentions * counted, output_shape=[batch]
    )


def likely_mentions(logits: np.ndarray) -> list[Mention]:
    """Selects mentions greedily, the likeliest first. Mentions may nest, and may not cross."""
    starts, widths = np.nonzero(logits > _LEAST_LOGIT)
    ends_from: dict[int, list[int]] = {}
    for number in np.argsort(-logits[starts, widths], kind="stable"):
        start, end = int(starts[number]), int(starts[number] + widths[number] + 1)
        near = ((a, b) for a in range(start - WIDTHS.size, end) for b in ends_from.get(a, ()))
        if not any(a < start < b < end or start < a < end < b for a, b in near):
            ends_from.setdefault(start, []).append(end)
    return sorted((start, end) for start, ends in ends_from.items() for end in ends)


@dataclass
class Proposals(Task):
    """Predicts the same document, with each proposed mention as a cluster. `Coreference` trains its weights."""

    name: str
    segment_length: int
    padded_dims = ("words",)

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return WORD_INPUTS

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        layers = HeadLayers(context, self.name)
        return TaskOutput({}, {"spans": span_logits(layers, layers.word_states(inputs, self.segment_length), inputs)})

    def encode(self, example: Document, tokenizer: Tokenizer) -> list[Row]:
        return [document_row(example, tokenizer)]

    def decode(self, example: Document, rows: Sequence[Row], outputs: Outputs) -> Document:
        return replace(example, clusters=tuple((each,) for each in likely_mentions(outputs["spans"][0])))
