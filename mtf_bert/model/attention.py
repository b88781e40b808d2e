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
from mtf_bert.model.disentangled import QUERY_SCALE, Distances, distance_vectors
from mtf_bert.model.layers import Layers
from mtf_bert.ops.fused_attention import fused_attention, kernel_bias, key_order
from mtf_bert.ops.long_attention import Pairs, Reach, long_attention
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
    """Each head's bias for each bucket of distances."""
    distance_vectors: mtf.Tensor | None
    order_seeds: tuple[mtf.Tensor, ...]
    """They shuffle the keys of a fused kernel that drops weights."""
    reach: Reach
    terms: Sequence[mtf.Tensor] = ()
    """What one layer adds to each head's scores."""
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
        seeds = tuple(layers.random.key("order")) if layers.random and is_shuffled else ()
        vectors = distance_vectors(layers) if layers.config.position_signal == "disentangled" else None
        return cls(tokens, tokens, table, vectors, seeds, Reach(is_causal=layers.config.causal_attention))

    def for_queries(self, pick: Arrange) -> "AttentionInputs":
        return replace(self, queries=self.queries.arranged(pick))


def _as_memory(x: mtf.Tensor, seq: mtf.Dimension, memory_seq: mtf.Dimension) -> mtf.Tensor:
    return mtf.replace_dimensions(x, seq, memory_seq) if seq in x.shape.dims else x


def _to_memory(layers: Layers, inputs: AttentionInputs) -> Arrange:
    """Returns what gives a tensor the keys' dimension, which gathers a split sequence."""
    return lambda x: inputs.shared(_as_memory, x, inputs.keys.places.shape.dims[0], layers.dims.memory_seq)


def _for_each_head(layers: Layers, x: mtf.Tensor) -> mtf.Tensor:
    """Gives each of the queries' heads the keys, or the values, of its group. Nothing travels."""
    (batch, groups, *rest), heads = x.shape.dims, layers.dims.num_heads
    members = mtf.Dimension("members", layers.config.attention_num_heads // groups.size)
    if groups.name == heads.name:
        return mtf.reshape(mtf.broadcast(x, [batch, groups, members, *rest]), [batch, heads, *rest])
    own_group = mtf.one_hot(mtf.range(x.mesh, heads, tf.int32) // members.size, groups, dtype=x.dtype)
    return mtf.einsum([x, own_group], [batch, heads, *rest])


def _project(
    layers: Layers, x: mtf.Tensor, names: Sequence[str], inputs: AttentionInputs, positions: mtf.Tensor, spec: LayerSpec
) -> list[mtf.Tensor]:
    """Returns each as [batch, heads, length, width]. All must have as many heads."""
    (batch, length, _), config, width = x.shape.dims, layers.config, layers.dims.attention_head
    heads = layers.dims.num_heads if "query" in names else layers.dims.key_value_heads

    def finished(name: str, y: mtf.Tensor) -> mtf.Tensor:
        if config.normalize_queries_keys and name != "value":
            with tf.variable_scope(name):
                y = layers.normalize(y)
        if spec.rotary and name != "value":
            y = rotate(y, inputs.shared(rotation, positions, width.size, spec.rotary))
        if inputs.distance_vectors and name == "query":
            y *= QUERY_SCALE
        return y if heads == layers.dims.num_heads else _for_each_head(layers, y)

    return list(map(finished, names, layers.denses(x, [heads, width], names, [batch, heads, length, width])))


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


def _causal_bias(offsets: mtf.Tensor) -> mtf.Tensor:
    return mtf.to_float(mtf.greater(offsets, 0)) * ops.MASKED


def _relative_bias(offsets: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    def bucket(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(distance_buckets(), tf.clip_by_value(x + FARTHEST_BUCKET, 0, 2 * FARTHEST_BUCKET))

    heads, buckets = table.shape.dims
    return ops.lookup(mtf.transpose(table, [buckets, heads]), mtf.cwise(bucket, [offsets]), buckets)


def _biases(inputs: AttentionInputs) -> list[mtf.Tensor]:
    own, theirs = inputs.queries, inputs.keys
    offsets = inputs.shared(_offsets, own.places, theirs.places)
    biases = [inputs.shared(_visibility_bias, theirs.mask, own.examples, theirs.examples)]
    if inputs.table:
        biases.append(inputs.shared(_relative_bias, offsets, inputs.table))
    if inputs.reach.window is not None:
        biases.append(inputs.shared(_window_bias, offsets, inputs.reach.window))
    if inputs.reach.is_causal:
        biases.append(inputs.shared(_causal_bias, offsets))
    return [*biases, *inputs.terms]


def _with_stored_scores(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs
) -> mtf.Tensor:
    """The last dimension but one of the keys is what each query attends over."""
    (keys, values), own, theirs = projected, inputs.queries, inputs.keys
    *_, memory, width = keys.shape.dims
    scores = mtf.einsum([queries, keys], queries.shape - width + memory)
    weights = ops.softmax(scores, memory, *_biases(inputs), scale=width.size**-0.5)
    rate = layers.config.attention_probs_dropout_prob
    return mtf.einsum(
        [ops.dropout(weights, rate, layers.random, "weights", [own.numbers, theirs.positions]), values], queries.shape
    )


def _fused(layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs) -> mtf.Tensor | None:
    """Returns None for what the kernel can't take. It gets examples, windows and position biases as one bias."""
    dims, theirs, memory = layers.dims, inputs.keys, projected.keys.shape.dims[-2]
    batch, heads, *blocks, length, width = queries.shape.dims
    is_by_head = bool(inputs.table or inputs.terms)
    has_bias = is_by_head or theirs.examples is not None or inputs.reach != Reach()
    matrices = (batch, *blocks, heads) if is_by_head else (batch, *blocks)
    sizes = (dims.sliced([length]), memory.size, width.size, dims.sliced(matrices) if has_bias else 0)
    if not dims.target.can_fuse(*sizes) or dims.parts(memory.name) * dims.parts(width.name) > 1:
        return None
    order = bias = None
    if inputs.order_seeds or not has_bias:
        order = inputs.shared(key_order, theirs.mask, theirs.numbers, (heads, length), *inputs.order_seeds)
    if has_bias:
        bias = inputs.shared(kernel_bias, (*matrices, length, memory), queries.dtype, order, *_biases(inputs))
    if layers.random and inputs.order_seeds:
        rate, seed = layers.config.attention_probs_dropout_prob, layers.random.salt("weights")
        return fused_attention(queries, *projected, order, bias, rate, seed)
    return fused_attention(queries, *projected, order, bias, 0.0, 0)


def _in_blocks(
    layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs, size: int
) -> mtf.Tensor:
    """A block of queries sees its own keys and those of the two blocks beside it, so only those travel."""
    blocks, mesh = Blocks(queries.shape.dims[2], size), queries.mesh

    query_places, key_places = inputs.shared(blocks.places, mesh)
    own = inputs.keys.arranged(functools.partial(inputs.shared, blocks.cut), query_places)
    theirs = inputs.keys.arranged(functools.partial(inputs.shared, blocks.with_neighbours), key_places)
    projected = KeysValues(*map(blocks.with_neighbours, projected))
    arguments = (layers, blocks.cut(queries), projected, replace(inputs, queries=own, keys=theirs))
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


def _over_whole_rows(layers: Layers, queries: mtf.Tensor, projected: KeysValues, inputs: AttentionInputs) -> mtf.Tensor:
    to_memory = _to_memory(layers, inputs)
    projected = KeysValues(*map(to_memory, projected))
    inputs = replace(inputs, keys=inputs.keys.arranged(to_memory))
    is_short = queries.shape.dims[2].size * layers.dims.seq.size <= MOST_STORED_SCORES
    distances = Distances.projected(layers, inputs.distance_vectors) if inputs.distance_vectors else None
    if is_short:
        inputs = replace(inputs, terms=distances.by_pair(queries, projected.keys) if distances else ())
        return _fused(layers, queries, projected, inputs) or _with_stored_scores(layers, queries, projected, inputs)
    if not distances and (attended := _fused(layers, queries, projected, inputs)):
        return attended
    rate, chunk = layers.config.attention_probs_dropout_prob, layers.dims.target.scores_a_chunk
    seeds = layers.random.key("weights") if layers.random and rate else []
    pairs = inputs.shared(_pairs, inputs.queries, inputs.keys)
    scores = distances.by_row(queries, projected.keys) if distances else None
    return long_attention(queries, *projected, pairs, inputs.reach, inputs.table, scores, rate, seeds, chunk)


def attend(
    layers: Layers, x: mtf.Tensor, projected: KeysValues | None, spec: LayerSpec, inputs: AttentionInputs
) -> mtf.Tensor:
    """Attends from `x` to the `projected` keys and values, or else to its own.

    Splitting `num_heads` costs one all-reduce, of the output. Splitting `seq` gathers the keys and the values.
    """
    dims, config, length = layers.dims, layers.config, x.shape.dims[1]
    if projected is None and dims.parts("memory_seq") == 1 and not config.num_key_value_heads:
        keys, values, queries = _project(layers, x, ("key", "value", "query"), inputs, inputs.queries.positions, spec)
        projected = KeysValues(keys, values)
    else:
        projected = projected or project_keys_values(layers, x, spec, inputs)
        (queries,) = _project(layers, x, ("query",), inputs, inputs.queries.positions, spec)
    window = config.attention_window if spec.is_local and dims.seq.size > config.attention_window + 1 else None
    inputs = replace(inputs, reach=inputs.reach._replace(window=window))
    has_own_keys = length == projected.keys.shape.dims[2]
    if window is not None and has_own_keys and (size := local_block(length.size, dims.parts(length.name), window)):
        attended = _in_blocks(layers, queries, projected, inputs, size)
    else:
        attended = _over_whole_rows(layers, queries, projected, inputs)
    return layers.dense(
        attended, [dims.num_heads, dims.attention_head], [dims.hidden], "output", has_bias=config.block_has_bias()
    )
