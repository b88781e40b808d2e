"""DeBERTa's positions (He et al., 2021): queries and keys are also scored against a vector for their distance."""

from typing import NamedTuple

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.positions import DistanceRows
from mtf_bert.model.layers import Layers
from mtf_bert.ops.long_attention import DistanceScores
from mtf_bert.ops.skew import skewed

QUERY_SCALE = 3**-0.5
"""A score is the sum of three terms."""


def distance_vectors(layers: Layers) -> mtf.Tensor:
    """Returns the normalized rows of the table that this length can reach, which all blocks share."""
    reached = DistanceRows.of(layers.config).within(layers.dims.seq.size)
    rows = mtf.Dimension("distances", 2 * layers.config.position_buckets)
    table = layers.table("distance_embeddings", rows, layers.dims.hidden)
    return ops.cast(layers.normalize(mtf.slice(table, reached.start, len(reached), rows.name)), layers.dtype)


class Distances(NamedTuple):
    """One layer's queries and keys of the distances, each [distances, heads, width] and scaled."""

    layers: Layers
    queries: mtf.Tensor
    keys: mtf.Tensor

    @classmethod
    def projected(cls, layers: Layers, vectors: mtf.Tensor) -> "Distances":
        """Uses the layer's own query and key weights."""
        dims, config = layers.dims, layers.config
        first = DistanceRows.of(config).within(dims.seq.size).start
        rows = mtf.range(vectors.mesh, vectors.shape.dims[0], tf.int32) + first  # so that any length drops alike
        x = ops.dropout(vectors, config.layer_output_dropout_prob, layers.random, "distances", [rows])
        heads, scale = [dims.num_heads, dims.attention_head], dims.attention_head.size**-0.5
        queries, keys = (
            layers.dense(x, [dims.hidden], heads, name, has_bias=config.block_has_bias()) for name in ("query", "key")
        )
        return cls(layers, queries * (scale * QUERY_SCALE), keys * scale)

    def by_row(self, queries: mtf.Tensor, keys: mtf.Tensor) -> DistanceScores:
        """Returns each token's scores with each row of the table. Their size grows only in step with the length."""
        rows = DistanceRows.of(self.layers.config)
        first = rows.within(self.layers.dims.seq.size).start
        return DistanceScores(_scores(queries, self.keys), _scores(keys, self.queries), rows, first)

    def by_pair(self, queries: mtf.Tensor, keys: mtf.Tensor) -> list[mtf.Tensor]:
        """Returns the two terms to add to the scaled scores of the `queries` with the `keys`."""
        rows, length = DistanceRows.of(self.layers.config), self.layers.dims.seq.size
        offsets = np.minimum(np.arange(1 - length, length + 1), length - 1)  # of the other token; the last is not read

        def term(own: mtf.Tensor, table: mtf.Tensor, distances: np.ndarray, other: mtf.Tensor) -> mtf.Tensor:
            places = rows.rows(distances) - rows.within(length).start
            ids = mtf.import_tf_tensor(own.mesh, places, [mtf.Dimension("offsets", 2 * length)])
            others = other.shape.dims[2]
            scores = _scores(own, ops.lookup(table, ids, table.shape.dims[0]))
            return skewed(scores, others, self.layers.dims.parts(others.name))

        return [term(queries, self.keys, -offsets, keys), term(keys, self.queries, offsets, queries)]


def _scores(x: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    return mtf.einsum([x, table], [*x.shape.dims[:3], table.shape.dims[0]])
