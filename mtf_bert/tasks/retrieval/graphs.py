"""The mtf parts of training for search: rows cut into their texts, and losses that compare a whole batch."""

from collections.abc import Sequence

from mtf_bert.compat import mtf, tf
from mtf_bert.graph.context import Inputs
from mtf_bert.graph.loss import Loss
from mtf_bert.model.pooling import WIDTH, normalized
from mtf_bert.ops.contrastive import contrastive_cross_entropy
from mtf_bert.ops.kernel import kernel, like


def _cut(values: tf.Tensor, lengths: tf.Tensor, start: tf.Tensor, *, length: int) -> tf.Tensor:
    places = tf.range(length) + start
    taken = tf.minimum(tf.cumsum(lengths, 1, exclusive=True)[..., None] + places, values.shape.as_list()[1] - 1)
    return tf.where_v2(places < lengths[..., None], tf.gather(values, taken, batch_dims=1), 0)


def cut_into_texts(inputs: Inputs, max_seq_length: int) -> Inputs:
    """Returns the features of each token, with a row for each text. An example's texts stay on its processor."""
    (batch, joined), lengths = inputs["input_ids"].shape.dims, inputs["lengths"]
    texts, whole = lengths.shape.dims[1], mtf.Dimension("whole_text", min(joined.size, max_seq_length))
    rows = [mtf.Dimension(batch.name, batch.size * texts.size), mtf.Dimension(joined.name, whole.size)]

    def cut(x: mtf.Tensor) -> mtf.Tensor:
        x, output = mtf.rename_dimension(x, joined.name, "joined"), ([batch, texts, whole], tf.int32)
        return mtf.reshape(kernel(_cut, [x, lengths], [output], starts=[whole], length=whole.size)[0], rows)

    return {name: cut(x) for name, x in inputs.items() if joined in x.shape.dims}


def _of_others(x: mtf.Tensor) -> mtf.Tensor:
    """Under another name the batch is not split, so every processor sees all its rows."""
    return mtf.rename_dimension(x, x.shape.dims[0].name, "others")


def _part(x: mtf.Tensor, start: int, count: int) -> mtf.Tensor:
    return mtf.slice(x, start, count, x.shape.dims[1].name)


def _text(x: mtf.Tensor, place: int) -> mtf.Tensor:
    return mtf.reshape(_part(x, place, 1), x.shape - x.shape.dims[1])


def _at_widths(vectors: mtf.Tensor, widths: Sequence[int]) -> list[mtf.Tensor]:
    return [normalized(x) for x in (vectors, *(mtf.slice(vectors, 0, width, WIDTH) for width in widths))]


def _renumbered(numbers: tf.Tensor) -> tf.Tensor:
    """Gives equal texts equal numbers below the count of all, in order, so that they can index a table."""
    flat = tf.reshape(numbers, [-1])
    order = tf.argsort(flat, stable=True)
    ascending = tf.gather(flat, order)
    is_new = tf.not_equal(ascending, tf.concat([[0], ascending[:-1]], 0))
    ranks = tf.cumsum(tf.cast(is_new, tf.int32))
    return tf.reshape(tf.gather(ranks, tf.argsort(order)), numbers.shape)


def _is_no_negative(rows: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """Rules out each candidate that is absent, is the query itself, or is known to answer it."""
    queries, candidates = tf.gather(numbers[:, 0], rows), tf.reshape(numbers[:, 1:], [-1])
    has_same_query = tf.cast(tf.equal(numbers[:, :1], queries), tf.float32)
    answers = tf.unsorted_segment_sum(has_same_query, numbers[:, 1], numbers.shape.num_elements() + 1)
    is_answer = tf.transpose(tf.gather(answers, candidates)) > 0
    return is_answer | tf.equal(candidates, queries[:, None]) | tf.equal(candidates, 0)


def in_batch_negatives(vectors: mtf.Tensor, numbers: mtf.Tensor, scale: float, widths: Sequence[int]) -> Loss:
    """Returns the cross-entropy of each query's positive among all the batch's passages (Henderson et al., 2017).

    `vectors` is [batch, texts, width], with the query first. `numbers` tells texts apart, and is 0 for absent ones.
    """
    batch, texts, _ = vectors.shape.dims
    count, rows = texts.size - 1, mtf.range(vectors.mesh, batch, tf.int32)
    candidates = mtf.Dimension("candidates", batch.size * count)
    everyones = _of_others(numbers)
    known = kernel(_renumbered, [everyones], [like(everyones)])
    losses = []
    for each in _at_widths(vectors, widths):
        passages = mtf.reshape(_of_others(_part(each, 1, count)), [candidates, each.shape.dims[-1]])
        queries = _text(each, 0) * scale
        losses.append(contrastive_cross_entropy(queries, passages, rows * count, _is_no_negative, rows, known))
    return Loss.of(mtf.add_n(losses), mtf.to_float(mtf.sign(_text(numbers, 0))))


def _is_not_above(rows: tf.Tensor, scores: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    own_scores, is_own_real = (tf.gather(x, rows)[:, None] for x in (scores, is_real))
    return (scores <= own_scores) | (is_real * is_own_real <= 0)


def cosent(vectors: mtf.Tensor, scores: mtf.Tensor, is_real: mtf.Tensor, scale: float, widths: Sequence[int]) -> Loss:
    """Returns the CoSENT loss (Su, 2022): it grows wherever a pair with a lower score has a higher cosine.

    That is log(1 + sum(exp(own - other))), over every two pairs of which the other has the higher score. One pair's
    terms are exp(x) - 1, where x is its cross-entropy among those others when the logits are the negated cosines.
    """
    mesh, one = vectors.mesh, mtf.Dimension("one", 1)
    rows, known = mtf.range(mesh, scores.shape.dims[0], tf.int32), [_of_others(scores), _of_others(is_real)]
    negation = mtf.constant(mesh, -1.0, scores.shape + one, tf.float32)
    losses = []
    for each in _at_widths(vectors, widths):
        cosines = _of_others(mtf.reduce_sum(_text(each, 0) * _text(each, 1), output_shape=scores.shape) * scale)
        candidates = mtf.reshape(cosines, cosines.shape + one)
        own = contrastive_cross_entropy(negation, candidates, rows, _is_not_above, rows, known)
        peak = mtf.reduce_max(mtf.stop_gradient(own))
        losses.append(peak + mtf.log(mtf.exp(-peak) + mtf.reduce_sum(mtf.exp(own - peak) - mtf.exp(-peak))))
    return Loss(mtf.add_n(losses), mtf.constant(mesh, 1.0))
