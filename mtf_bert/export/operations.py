"""The plain model's operations for any batch and length, in terms of one format's own."""

import functools
import math

import numpy as np

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import FARTHEST_BUCKET, MASKED, distance_buckets
from mtf_bert.config.embedder import PAST_ANY_LENGTH, SMALLEST_SQUARE
from mtf_bert.config.positions import DistanceRows, Rotary
from mtf_bert.config.weight_record import Dim, Weight
from mtf_bert.export.math import Math
from mtf_bert.plain.operations import FIRST, Expert, Operations, Positions, Tensor


class ExportOperations(Operations):
    """It picks only the first token or the last, and attends from few tokens only if that is the first."""

    def __init__(self, config: BertConfig, math: Math, ids: Tensor, mask: Tensor, token_types: Tensor) -> None:
        self._config, self._math, self._ids, self._token_types = config, math, ids, token_types
        self.mask, self.places = math.cast(mask, float), math.places(ids)
        # All layers share these.
        self._distance_places = functools.cache(self._make_distance_places)
        self._angles, self._bias = functools.cache(self._make_angles), functools.cache(self._make_bias)

    def is_positive(self, x: Tensor) -> Tensor:
        return self._math.apply("sign", self._math.apply("relu", x))

    def is_zero(self, x: Tensor) -> Tensor:
        return 1.0 - self._math.apply("sign", self._math.apply("abs", x))

    def _positions(self) -> Tensor:
        m, padding = self._math, self._config.position_offset - 1
        if not self._config.position_offset:
            return m.cast(self.places, int)
        is_counted = 1.0 - self.is_zero(m.cast(self._ids, float) - padding)
        return m.cast(m.reduce("cumsum", is_counted, 1) * is_counted + padding, int)

    def embed(self, table: Weight) -> Tensor:
        given, rows = {"vocab": self._ids, "token_type_vocab": self._token_types}, table.dims[0][0]
        return self._math.gather(self._math.weight(table.name), given[rows] if rows in given else self._positions())

    def dense(self, x: Tensor, kernel: Weight, bias: Weight | None, expert: int | None = None) -> Tensor:
        if len(kernel.inputs) > 1:
            x = self._math.reshape_last(x, [math.prod(size for _, size in kernel.inputs)])
        y = self._math.dense(x, kernel, bias, expert)
        return self._math.reshape_last(y, [size for _, size in kernel.outputs]) if len(kernel.outputs) > 1 else y

    def word_logits(self, x: Tensor, table: Weight, bias: Weight) -> Tensor:
        m = self._math
        return m.apply("matmul", x, m.transpose(m.weight(table.name), (1, 0))) + m.weight(bias.name)

    def normalize(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Tensor:
        return self._math.layer_norm(x, scale, bias, epsilon, centre)

    def activate(self, x: Tensor, function: str) -> Tensor:
        return self._math.apply(function, x)

    def _make_angles(self, rotary: Rotary) -> list[Tensor]:
        radians = self._math.expand(self.places, 1, 2) * rotary.frequencies(self._config.head_size)
        return [self._math.apply(function, radians) * rotary.amplitude for function in ("cos", "sin")]

    def rotate(self, x: Tensor, rotary: Rotary, at: Dim | None = None) -> Tensor:
        if at:  # the first token does not turn
            return x * rotary.amplitude
        m, width, (cos, sin) = self._math, self._config.head_size, self._angles(rotary)
        first, second = m.slice(x, 3, 0, width // 2), m.slice(x, 3, width // 2, width)
        return m.concat([first * cos - second * sin, second * cos + first * sin])

    def _make_bias(self, is_local: bool, table: Weight | None, at: Dim | None) -> Tensor:
        m = self._math
        bias = m.expand((1.0 - self.mask) * MASKED, 1, 2)
        offsets = self.places - m.expand(m.slice(self.places, 0, 0, 1) if at else self.places, 1)
        if table:
            near = m.apply("minimum", m.apply("relu", offsets + FARTHEST_BUCKET), 2.0 * FARTHEST_BUCKET)
            bias += m.gather(m.weight(table.name), m.gather(distance_buckets(), m.cast(near, int)), 1)
        if is_local:
            bias += self.is_positive(m.apply("abs", offsets) - self._config.attention_window) * MASKED
        if self._config.causal_attention:
            bias += self.is_positive(offsets) * MASKED
        return bias

    def repeat_heads(self, x: Tensor, heads: int) -> Tensor:
        return self._math.gather(x, np.arange(heads) // (heads // self._config.key_value_heads), 2)

    def distance_vectors(self, table: Weight) -> Tensor:
        return self._math.expand(self._math.weight(table.name), 0)

    def neighbours(self, x: Tensor, count: int) -> Tensor:
        m, offsets = self._math, self.places - self._math.expand(self.places, 1)
        x *= m.expand(self.mask, 2)
        return m.concat([m.apply("matmul", self.is_zero(offsets - (tap - count // 2)), x) for tap in range(count)])

    def _make_distance_places(self) -> list[Tensor]:
        """Returns where each pair's score lies in the flattened scores of the queries, and in those of the keys."""
        m, rows = self._math, DistanceRows.of(self._config)
        of_queries, farthest = m.expand(self.places, 1), rows.farthest
        near = m.apply("minimum", m.apply("relu", of_queries - self.places + farthest), 2.0 * farthest)
        row = m.gather(rows.rows(np.arange(-farthest, farthest + 1)).astype(np.float32), m.cast(near, int))
        return [m.cast(own * (2 * rows.buckets), int) + m.cast(row, int) for own in (of_queries, self.places)]

    def _scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        m = self._math
        return m.apply("matmul", m.transpose(queries, (0, 2, 1, 3)), m.transpose(keys, (0, 2, 3, 1)))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, spec: LayerSpec, positions: Positions) -> Tensor:
        m, scores, scale = self._math, self._scores(queries, keys), self._config.head_size**-0.5
        if positions.distances:
            pairs = zip((queries, keys), positions.distances[::-1], self._distance_places(), strict=True)
            for own, distances, places in pairs:
                scores += m.gather(m.reshape_last(self._scores(own, distances), [-1]), places, 2)
            scale *= 3**-0.5
        weights = m.apply("softmax", scores * scale + self._bias(spec.is_local, positions.table, positions.at))
        return m.transpose(m.apply("matmul", weights, m.transpose(values, (0, 2, 1, 3))), (0, 2, 1, 3))

    def mixture(self, x: Tensor, logits: Tensor, expert: Expert) -> Tensor:
        return self._math.mixture(x, logits, self.mask, expert)

    def is_worth_picking(self, positions: Dim) -> bool:
        return positions == FIRST

    def pick(self, x: Tensor, positions: Dim) -> Tensor:
        return self._math.slice(x, 1, 0, 1) if positions == FIRST else self._last(x)

    def pool(self, states: Tensor, ranks: Tensor, mode: str) -> Tensor:
        """Returns [batch, 1, hidden]. `ranks` has each token's place, from 1, or 0 if it is not pooled."""
        m, is_pooled = self._math, self._math.apply("sign", ranks)
        if mode == "max":
            return m.reduce("max", states + m.expand((1.0 - is_pooled) * MASKED, 2), 1)
        if mode in ("cls", "lasttoken"):
            order = ranks if mode == "lasttoken" else PAST_ANY_LENGTH - ranks
            shares = self.is_zero(order - m.reduce("max", order * is_pooled, 1)) * is_pooled
        else:
            weights = ranks if mode == "weightedmean" else is_pooled
            total = m.apply("maximum", m.reduce("sum", weights, 1), 1.0)
            shares = weights / (m.apply("sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return m.apply("matmul", m.expand(shares, 1), states)

    def mean(self, x: Tensor) -> Tensor:
        return self.pool(x, self.mask, "mean")

    def _last(self, x: Tensor) -> Tensor:
        is_token, skipped_id = self.mask, self._config.pooling_skips_id
        if skipped_id is not None:
            is_token *= 1.0 - self.is_zero(self._math.cast(self._ids, float) - skipped_id)
        chosen = self.is_zero(self.places - self._math.reduce("max", is_token * self.places, 1))
        return self._math.apply("matmul", self._math.expand(chosen, 1), x)

    def unit(self, x: Tensor) -> Tensor:
        m = self._math
        return x / m.apply("sqrt", m.apply("maximum", m.reduce("sum", x * x, 1), SMALLEST_SQUARE))
