"""Multi-head self-attention. A layer's window and a row's length decide which of four ways computes it."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.derived import FARTHEST_BUCKET, MOST_STORED_SCORES, distance_buckets, local_block
from mtf_bert.model.blocks import Blocks
from mtf_bert.model.layers import Layers
from mtf_bert.ops.fused_attention import fused_attention, kernel_bias, key_order
from mtf_bert.ops.long_attention import Pairs, long_attention
from mtf_bert.ops.rotary import rotate, rotation

Arrange = Callable[[mtf.Tensor], mtf.Tensor]


class KeysValues(NamedTuple):
    keys: mtf.Tensor
    values: mtf.Tensor


class Tokens(NamedTuple):
    """What attention knows of its queries, or of its keys."""

    places: mtf.Tensor
    """Each one's index in the row."""
    positions: mtf.Tensor
    """Its index in its example."""
    examples: mtf.Tensor | None
    numbers: mtf.Tensor
    """Its number in the step's whole batch, which keys dropout."""
    mask: mtf.Tensor

    def arranged(self, arrange: Arrange, places: mtf.Tensor | None = None) -> "Tokens":
        """Rearranges each tensor alike. `places` are given where they differ from that."""
        examples = arrange(self.examples) if self.examples else None
        places = places or arrange(self.places)
        return Tokens(places, arrange(self.positions), examples, arrange(self.numbers), arrange(self.mask))


@dataclass(frozen=True)
class AttentionInputs:
    """Tells every attention layer where to look. What they derive from it is made once, for all."""

    queries: Tokens
    keys: Tokens
    table: mtf.Tensor | None
    order_seeds: tuple[mtf.Tensor, ...]
    """They shuffle the keys of a fused kernel that drops weights."""
    shared: Callable[..., Any] = field(default_factory=lambda: functools.cache(operator.call))
    """Calls a function on its arguments, once for all the layers."""

    @classmethod
    def of(cls, layers: Layers, mask: mtf.Tensor, example_ids: mtf.Tensor | None) -> "AttentionInputs":
        dims, table = layers.dims, None
        if layers.config.has_relative_bias:
            table = layers.bias("relative_attention_bias", [dims.num_heads, dims.buckets])
        examples = mtf.to_int32(example_ids) if example_ids else None
        places = mtf.range(mask.mesh, dims.seq_beside(dims.num_heads), tf.int32)
        tokens = Tokens(places, layers.positions, examples, layers.tokens, mtf.to_float(mask))
        tokens = tokens.arranged(lambda x: layers.gathered(x, dims.num_heads), places)
        is_shuffled = dims.target.fuses_attention and layers.config.attention_probs_dropout_prob
        return cls(tokens, tokens, table, tuple(layers.random.key("order")) if layers.random and is_shuffled else ())

    def for_queries(self, pick: Arrange) -> "AttentionInputs":
        return replace(self, queries=self.queries.arranged(pick))


def _as_memory(x: mtf.Tensor, seq: mtf.Dimension, memory_seq: mtf.Dimension) -> mtf.Tensor:
    return mtf.replace_dimensions(x, seq, memory_seq) if seq in x.shape.dims else x


def _to_memory(layers: Layers, inputs: AttentionInputs) -> Arrange:
    """Returns what gives a tensor the keys' dimension, which gathers a split sequence."""
    return lambda x: inputs.shared(_as_memory, x, inputs.keys.places.shape.dims[0], layers.dims.memory_seq)


def _project(
    layers: Layers, x: mtf.Tensor, names: Sequence[str], inputs: AttentionInputs, positions: mtf.Tensor, spec: LayerSpec
) -> list[mtf.Tensor]:
    (batch, length, _), heads, width = x.shape.dims, layers.dims.num_heads, layers.dims.attention_head
    projected = layers.denses(x, [heads, width], names, [batch, heads, length, width])
    if not spec.rope_theta:
        return projected
    turn = inputs.shared(rotation, positions, width.size, spec.rope_theta)
    return [each if name == "value" else rotate(each, turn) for name, each in zip(names, projected, strict=True)]


def project_keys_values(layers: Layers, x: mtf.Tensor, spec: LayerSpec, inputs: AttentionInputs) -> KeysValues:
    """Each processor projects only its own tokens."""
    positions = inputs.keys.positions
    if layers.dims.parts("memory_seq") > 1:
        x, positions = map(_to_memory(layers, inputs), (x, positions))
    return KeysValues(*_project(layers, x, ("key", "value"), inputs, positions, spec))


def _visibility_bias(mask: mtf.Tensor, query_examples: Any, key_examples: Any) -> mtf.Tensor:
    """Hides padding and, in a packed row, the other examples."""
    if key_examples is not None:
        shape = [*dict.fromkeys([*query_examples.shape, *key_examples.shape])]
        mask = mtf.to_float(mtf.equal(query_examples, key_examples, shape)) * mask
    return (1.0 - mask) * ops.MASKED


def _offsets(query_places: mtf.Tensor, key_places: mtf.Tensor) -> mtf.Tensor:
    return mtf.sub(key_places, query_places, query_places.shape + key_places.shape)


def _window_bias(offsets: mtf.Tensor, window: int) -> mtf.Tensor:
    return mtf.to_float(mtf.greater(mtf.abs(offsets), window)) * ops.MASKED


def _relative_bias(offsets: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    def bucket(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(distance_buckets(), tf.clip_by_value(x + FARTHEST_BUCKET, 0, 2 * FARTHEST_BUCKET))

    heads, buckets = table.shape.dims
    return ops.lookup(mtf.transpose(table, [buckets, heads]), mtf.cwise(bucket, [offsets]), buckets)


def _biases(inputs: AttentionInputs, window: int | None) -> list[mtf.Tensor]:
    own, theirs = inputs.queries, inputs.keys
    offsets = inputs.shared(_offsets, own.places, theirs.places)
    biases = [inputs.shared(_visibility_bias, theirs.mask, own.examples, theirs.examples)]
    if inputs.table:
        biases.append(inputs.shared(_relative_bias, offsets, inputs.table))
    if window is not None:
        biases.append(inputs.shared(_window_bias, offsets, window))
    return biases


def _with_stored_scores(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs, window: int | None
) -> mtf.Tensor:
    """The last dimension but one of the keys is what each query attends over."""
    (keys, values), own, theirs = projected, inputs.queries, inputs.keys
    *_, memory, width = keys.shape.dims
    scores = mtf.einsum([queries, keys], queries.shape - width + memory)
    weights = ops.softmax(scores, memory, *_biases(inputs, window), scale=width.size**-0.5)
    rate = layers.config.attention_probs_dropout_prob
    return mtf.einsum(
        [ops.dropout(weights, rate, layers.random, "weights", [own.numbers, theirs.positions]), values], queries.shape
    )


def _fused(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs, window: int | None
) -> mtf.Tensor | None:
    """Returns None for what the kernel can't take. It gets examples, windows and position biases as one bias."""
    dims, theirs, memory = layers.dims, inputs.keys, projected.keys.shape.dims[-2]
    batch, heads, *blocks, length, width = queries.shape.dims
    has_bias = theirs.examples is not None or inputs.table is not None or window is not None
    matrices = (batch, *blocks, heads) if inputs.table else (batch, *blocks)
    sizes = (dims.sliced([length]), memory.size, width.size, dims.sliced(matrices) if has_bias else 0)
    if not dims.target.can_fuse(*sizes) or dims.parts(memory.name) * dims.parts(width.name) > 1:
        return None
    order = bias = None
    if inputs.order_seeds or not has_bias:
        order = inputs.shared(key_order, theirs.mask, theirs.numbers, (heads, length), *inputs.order_seeds)
    if has_bias:
        bias = inputs.shared(kernel_bias, (*matrices, length, memory), queries.dtype, order, *_biases(inputs, window))
    if layers.random and inputs.order_seeds:
        rate, seed = layers.config.attention_probs_dropout_prob, layers.random.salt("weights")
        return fused_attention(queries, *projected, order, bias, rate, seed)
    return fused_attention(queries, *projected, order, bias, 0.0, 0)


def _in_blocks(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs, window: int, size: int
) -> mtf.Tensor:
    """A block of queries sees its own keys and those of the two blocks beside it, so only those travel."""
    blocks, mesh = Blocks(queries.shape.dims[2], size), queries.mesh

    query_places, key_places = inputs.shared(blocks.places, mesh)
    own = inputs.keys.arranged(functools.partial(inputs.shared, blocks.cut), query_places)
    theirs = inputs.keys.arranged(functools.partial(inputs.shared, blocks.with_neighbours), key_places)
    projected = KeysValues(*map(blocks.with_neighbours, projected))
    arguments = (layers, blocks.cut(queries), projected, replace(inputs, queries=own, keys=theirs), window)
    return blocks.joined(_fused(*arguments) or _with_stored_scores(*arguments))


def _pairs(own: Tokens, theirs: Tokens) -> Pairs:
    queries, keys = own.numbers.shape, theirs.mask.shape
    examples = mtf.where(
        mtf.greater(theirs.mask, 0),
        theirs.examples or mtf.zeros(own.numbers.mesh, keys, tf.int32),
        mtf.constant(own.numbers.mesh, -1, keys, tf.int32),
    )
    spread = functools.partial(mtf.broadcast, new_shape=queries)
    return Pairs(
        spread(own.places),
        own.examples or mtf.zeros_like(own.numbers),
        own.numbers,
        examples,
        mtf.broadcast(theirs.positions, keys),
    )


def _over_whole_rows(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs, window: int | None
) -> mtf.Tensor:
    to_memory = _to_memory(layers, inputs)
    projected = KeysValues(*map(to_memory, projected))
    inputs = replace(inputs, keys=inputs.keys.arranged(to_memory))
    if attended := _fused(layers, queries, projected, inputs, window):
        return attended
    if queries.shape.dims[2].size * layers.dims.seq.size <= MOST_STORED_SCORES:
        return _with_stored_scores(layers, queries, projected, inputs, window)
    rate, chunk = layers.config.attention_probs_dropout_prob, layers.dims.target.scores_a_chunk
    seeds = layers.random.key("weights") if layers.random and rate else []
    pairs = inputs.shared(_pairs, inputs.queries, inputs.keys)
    return long_attention(queries, *projected, pairs, window, inputs.table, rate, seeds, chunk)


def attend(
    layers: Layers, x: mtf.Tensor, projected: KeysValues | None, spec: LayerSpec, inputs: AttentionInputs
) -> mtf.Tensor:
    """Attends from `x` to the `projected` keys and values, or else to its own.

    Splitting `num_heads` costs one all-reduce, of the output. Splitting `seq` gathers the keys and the values.
    """
    dims, config, length = layers.dims, layers.config, x.shape.dims[1]
    if projected is None and dims.parts("memory_seq") == 1:
        keys, values, queries = _project(layers, x, ("key", "value", "query"), inputs, inputs.queries.positions, spec)
        projected = KeysValues(keys, values)
    else:
        projected = projected or project_keys_values(layers, x, spec, inputs)
        (queries,) = _project(layers, x, ("query",), inputs, inputs.queries.positions, spec)
    window = config.attention_window if spec.is_local and dims.seq.size > config.attention_window + 1 else None
    has_own_keys = length == projected.keys.shape.dims[2]
    if window is not None and has_own_keys and (size := local_block(length.size, dims.parts(length.name), window)):
        attended = _in_blocks(layers, queries, projected, inputs, window, size)
    else:
        attended = _over_whole_rows(layers, queries, projected, inputs, window)
    return layers.dense(attended, [dims.num_heads, dims.attention_head], [dims.hidden], "output")
