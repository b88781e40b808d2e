"""B-cubed after changing one mention's link, for every mention and every choice at once.

Links make a forest whose trees are the clusters. Another link moves a mention's subtree to another tree, and B-cubed
needs only how many mentions of each true cluster the subtree and the two trees hold.
"""

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like

_ROUNDING = 1e-3


def _pick(table: tf.Tensor, places: tf.Tensor, matched_axes: int = 1) -> tf.Tensor:
    return tf.gather(table, places, axis=matched_axes, batch_dims=matched_axes)


def _lineages(parents: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whether j is i or an ancestor of i, as [batch, i, j], and each mention's root.

    A root is its own parent.
    """
    count = parents.shape.as_list()[1]
    lineages = tf.maximum(tf.one_hot(parents, count), tf.eye(count))
    for _ in range((count - 1).bit_length()):
        lineages, parents = tf.maximum(lineages, _pick(lineages, parents)), _pick(parents, parents)
    return lineages, parents


def _regrets(scores: tf.Tensor, targets: tf.Tensor, clusters: tf.Tensor) -> tf.Tensor:
    count = clusters.shape.as_list()[1]
    lineages, roots = _lineages(_pick(targets, tf.argmax(scores, -1, output_type=tf.int32)[..., None], 2)[..., 0])
    truth = tf.one_hot(clusters - 1, count)  # padding is in no cluster
    per_true_size = 1 / tf.maximum(tf.reduce_sum(truth, 1, keepdims=True), 1.0)
    subtree = tf.matmul(lineages, truth, transpose_a=True)  # [batch, mention, true cluster]
    tree = _pick(subtree, roots)
    rest = tree - subtree

    def total(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x, -1, keepdims=True)

    def precision(squares: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return squares / tf.maximum(size, 1.0)

    def of_target(x: tf.Tensor) -> tf.Tensor:
        return _pick(x[..., 0], targets)

    def with_target(x: tf.Tensor) -> tf.Tensor:
        return _pick(tf.matmul(x, tree, transpose_b=True), targets, 2)

    # Numerators of precision and recall: now, and their changes once the subtree is cut off and once it joins a target.
    of_subtree, of_tree, of_rest = (precision(total(x * x), total(x)) for x in (subtree, tree, rest))
    is_root = tf.cast(tf.equal(roots, tf.range(count)), tf.float32)[..., None]
    precise, recalled = (
        tf.reduce_sum(is_root * x, 1, keepdims=True) for x in (of_tree, total(tree * tree * per_true_size))
    )
    cut = of_subtree + of_rest - of_tree, -2 * total(subtree * rest * per_true_size)
    squares = total(subtree * subtree) + of_target(total(tree * tree)) + 2 * with_target(subtree)
    join = (
        precision(squares, total(subtree) + of_target(total(tree))) - of_subtree - of_target(of_tree),
        2 * with_target(subtree * per_true_size),
    )
    is_alone = tf.cast(tf.equal(targets, tf.range(count)[:, None]), tf.float32)
    moves = tf.cast(tf.not_equal(_pick(roots, targets), roots[..., None]), tf.float32)
    more_precise, more_recalled = (is_alone * a + moves * (a + b) for a, b in zip(cut, join, strict=True))

    # The change in 2PR / (P + R), in a form that subtracts no large numbers.
    gain = more_precise * recalled * (recalled + more_recalled) + more_recalled * precise * (precise + more_precise)
    gain *= 2 / tf.maximum((precise + recalled) * (precise + recalled + more_precise + more_recalled), 1.0)
    lost = tf.reduce_max(gain, -1, keepdims=True) - gain
    return tf.where_v2(lost > _ROUNDING, lost, 0.0)


def regrets(scores: mtf.Tensor, targets: mtf.Tensor, clusters: mtf.Tensor) -> mtf.Tensor:
    """Returns how far each choice's B-cubed F1 is below the mention's best, times the number of mentions."""
    return kernel(_regrets, [scores, targets, clusters], [like(scores)], fuse=False)[0]
