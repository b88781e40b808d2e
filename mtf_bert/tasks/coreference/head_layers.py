"""What the mention ranker and the span scorer share: a state for each word, and small float32 layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.variable_names import head_scope
from mtf_bert.graph.context import Context, Inputs
from mtf_bert.graph.task import TOKEN_FEATURES
from mtf_bert.ops.kernel import kernel, like, with_gradient
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.features import WORD_FEATURES, word_features
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

WORD_INPUTS = {"word_places": ("words",), "word_features": ("words",), "words_left": ("words",)}
WORD = mtf.Dimension("word_state", 128)
_MOST_PIECES_A_WORD = 8


def document_row(document: Document, tokenizer: Tokenizer) -> Row:
    """Returns a document's segments, concatenated. All but the last are full, so the row reshapes into them."""
    ids: list[int] = []
    firsts, room, before = [], tokenizer.room(1), len(tokenizer.vocabulary.template.before)
    for word in document.words:
        firsts.append(len(ids))
        ids += tokenizer.word(word)[:_MOST_PIECES_A_WORD]
    segments = [tokenizer.join(ids[start : start + room])["input_ids"] for start in range(0, len(ids) or 1, room)]
    joined = [piece for segment in segments for piece in segment]
    return {
        "input_ids": joined,
        "segment_ids": [0] * len(joined),
        "word_places": [first // room * tokenizer.max_seq_length + before + first % room for first in firsts],
        "word_features": word_features(document).tolist(),
        "words_left": [left for sentence in document.sentences for left in range(len(sentence), 0, -1)],
    }


def _refolded(x: mtf.Tensor, dims: list[mtf.Dimension]) -> mtf.Tensor:
    """Reshapes [batch, seq, ...]. mtf can't do that while `seq` is split, so the dimension is renamed meanwhile."""
    batch, seq, *rest = dims
    whole = mtf.rename_dimension(x, seq.name, "whole_seq")
    return mtf.reshape(mtf.reshape(whole, [batch, mtf.Dimension("whole_seq", seq.size), *rest]), dims)


def _multi_hot(packed: tf.Tensor, *, sizes: tuple[int, ...]) -> tf.Tensor:
    digits = [packed // math.prod(sizes[number + 1 :]) % size for number, size in enumerate(sizes)]
    return tf.concat([tf.one_hot(digit, size) for digit, size in zip(digits, sizes, strict=True)], -1)


def _softplus(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.softplus(x)


def softplus(x: mtf.Tensor) -> mtf.Tensor:
    return with_gradient(kernel(_softplus, [x], [like(x)], fuse=False)[0], [x], lambda dy: [dy * mtf.sigmoid(x)])


@dataclass(frozen=True)
class HeadLayers:
    context: Context
    name: str

    def weights(self, name: str, dims: list[mtf.Dimension], deviation: float, decays: bool = True) -> mtf.Tensor:
        return self.context.weights(f"{head_scope(self.name)}/{name}", dims, deviation, decays)

    def project(self, x: mtf.Tensor, outputs: list[mtf.Dimension], name: str, gain: float = 1.0) -> mtf.Tensor:
        """Applies a linear layer to the last dimension of `x`."""
        *others, last = x.shape.dims
        weights = self.weights(f"{name}/kernel", [last, *outputs], gain / math.sqrt(last.size))
        return mtf.einsum([x, weights], others + outputs)

    def dense(self, x: mtf.Tensor, outputs: list[mtf.Dimension], name: str, gain: float = 1.0) -> mtf.Tensor:
        return self.project(x, outputs, name, gain) + self.weights(f"{name}/bias", outputs, 0.0, decays=False)

    def embed(self, packed: mtf.Tensor, sizes: Mapping[str, int], output: mtf.Dimension, name: str) -> mtf.Tensor:
        """Sums one embedding for each digit of `packed`. The result serves as a bias too."""
        values = mtf.Dimension("feature_values", sum(sizes.values()))
        (hot,) = kernel(_multi_hot, [packed], [(packed.shape + values, tf.float32)], sizes=tuple(sizes.values()))
        return self.project(hot, [output], name, gain=math.sqrt(values.size / len(sizes)) / 2)

    def dropout(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        """Applies dropout at a higher rate than the encoder's, since these layers are new and documents are few."""
        kept = 1 - self.context.config.layer_output_dropout_prob
        return self.context.dropout(x, 1 - kept**3, f"{self.name}/{name}")

    def word_states(self, inputs: Inputs, segment_length: int) -> mtf.Tensor:
        """Returns word states of shape [batch, words, WORD]. Segments are encoded separately, as rows of the batch."""
        batch, seq = inputs["input_ids"].shape.dims
        length = min(segment_length, seq.size)
        folded = [mtf.Dimension(batch.name, batch.size * seq.size // length), mtf.Dimension(seq.name, length)]
        model = self.context.encoder({name: _refolded(inputs[name], folded) for name in TOKEN_FEATURES})
        states = _refolded(mtf.to_float(model.get_sequence_output()), [batch, seq, model.model_dim])
        words = self.dropout(ops.lookup(states, inputs["word_places"], seq), "words")
        shapes = self.embed(inputs["word_features"], WORD_FEATURES, WORD, "word_features")
        return self.project(words, [WORD], "words") + shapes
