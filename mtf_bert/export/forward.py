"""The forward pass for any batch and length, which every export shares. mtf's own dimensions are static."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from mtf_bert.config.architecture import LayerSpec, layer_specs, tables
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import FARTHEST_BUCKET, MASKED, distance_buckets, rotary_frequencies
from mtf_bert.config.embedder import NORM_EPSILON, PAST_ANY_LENGTH, SMALLEST_SQUARE, Embedder
from mtf_bert.config.heads import Head
from mtf_bert.config.shapes import DECODER, POOLER, RELATIVE_BIAS, TRANSFORM, WORD_BIAS, WORDS, head_modules, head_scope

Tensor = Any
"""It has +, -, * and /, with numbers and arrays too."""


class Math(Protocol):
    """The operations of one format. Reductions keep their axis."""

    @property
    def names(self) -> Collection[str]:
        """The weights that there are."""

    def weight(self, name: str) -> Tensor: ...
    def dense(self, x: Tensor, scope: str, inputs: int = 1) -> Tensor:
        """The kernel's first `inputs` axes are the last of `x`, and its others the last of the result."""

    def layer_norm(self, x: Tensor, scope: str, epsilon: float, centre: bool) -> Tensor: ...
    def experts(self, x: Tensor, scope: str, mask: Tensor) -> Tensor: ...
    def apply(self, function: str, *arguments: Tensor) -> Tensor:
        """Applies an activation, or abs, cos, matmul, maximum, minimum, sign, sin, softmax or sqrt."""

    def reduce(self, function: str, x: Tensor, axis: int) -> Tensor:
        """The function is sum, max or cumsum."""

    def cast(self, x: Tensor, to: type) -> Tensor: ...
    def places(self, ids: Tensor) -> Tensor:
        """Returns each position along the second axis, from 0, as a float."""

    def gather(self, table: Tensor, ids: Tensor, axis: int = 0) -> Tensor: ...
    def expand(self, x: Tensor, *axes: int) -> Tensor: ...
    def reshape_last(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Reshapes all but the first two axes."""

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...
    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor]) -> Tensor: ...


class Forward:
    """Computes one batch. Each method runs the encoder anew, and only as far as its own result needs."""

    def __init__(self, config: BertConfig, math: Math, ids: Tensor, mask: Tensor, token_types: Tensor) -> None:
        self._config, self._math, self._ids, self._token_types = config, math, ids, token_types
        self._mask, self._places = math.cast(mask, float), math.places(ids)
        self._made: dict[Any, Any] = {}

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _normalize(self, x: Tensor, scope: str) -> Tensor:
        return self._math.layer_norm(x, f"{scope}/layer_norm", self._config.layer_norm_eps, self._config.subtracts_mean)

    def _is_positive(self, x: Tensor) -> Tensor:
        return self._math.apply("sign", self._math.apply("relu", x))

    def _is_zero(self, x: Tensor) -> Tensor:
        return 1.0 - self._math.apply("sign", self._math.apply("abs", x))

    def _embedded(self) -> Tensor:
        config, m, positions = self._config, self._math, self._places
        if config.position_offset:
            is_counted = 1.0 - self._is_zero(m.cast(self._ids, float) - (config.position_offset - 1))
            positions = m.reduce("cumsum", is_counted, 1) * is_counted + (config.position_offset - 1)
        ids = {"word": self._ids, "token_type": self._token_types, "position": m.cast(positions, int)}
        x, *others = (
            m.gather(m.weight(f"bert/embeddings/{n}"), ids[n.removesuffix("_embeddings")]) for n in tables(config)
        )
        x = sum(others, x)
        x = self._normalize(x, "bert/embeddings") if config.normalize_embeddings else x
        return m.dense(x, "bert/embeddings/projection") if config.embedding_size else x

    def _bias(self, is_local: bool, is_first: bool) -> Tensor:
        config, m = self._config, self._math
        bias = m.expand((1.0 - self._mask) * MASKED, 1, 2)
        offsets = self._places - m.expand(m.slice(self._places, 0, 0, 1) if is_first else self._places, 1)
        if config.has_relative_bias:
            near = m.apply("minimum", m.apply("relu", offsets + FARTHEST_BUCKET), 2.0 * FARTHEST_BUCKET)
            bias += m.gather(m.weight(RELATIVE_BIAS), m.gather(distance_buckets(), m.cast(near, int)), 1)
        return (
            bias + self._is_positive(m.apply("abs", offsets) - config.attention_window) * MASKED if is_local else bias
        )

    def _rotated(self, x: Tensor, theta: float) -> Tensor:
        m, width = self._math, self._config.head_size

        def angles() -> tuple[Tensor, Tensor]:
            radians = m.expand(self._places, 1, 2) * rotary_frequencies(width, theta)
            return m.apply("cos", radians), m.apply("sin", radians)

        cos, sin = self._once(("angles", theta), angles)
        first, second = m.slice(x, 3, 0, width // 2), m.slice(x, 3, width // 2, width)
        return m.concat([first * cos - second * sin, second * cos + first * sin])

    def _attention(self, x: Tensor, scope: str, spec: LayerSpec, is_first: bool) -> Tensor:
        config, m = self._config, self._math
        heads = (config.attention_num_heads, config.head_size)
        queries, keys, values = (
            m.reshape_last(
                m.dense(m.slice(x, 1, 0, 1) if is_first and name == "query" else x, f"{scope}/{name}"), heads
            )
            for name in ("query", "key", "value")
        )
        if spec.rope_theta:  # the first token does not turn
            queries, keys = (
                queries if is_first else self._rotated(queries, spec.rope_theta),
                self._rotated(keys, spec.rope_theta),
            )
        scores = m.apply("matmul", m.transpose(queries, (0, 2, 1, 3)), m.transpose(keys, (0, 2, 3, 1)))
        bias = self._once(("bias", spec.is_local, is_first), lambda: self._bias(spec.is_local, is_first))
        weights = m.apply("softmax", scores * config.head_size**-0.5 + bias)
        attended = m.transpose(m.apply("matmul", weights, m.transpose(values, (0, 2, 1, 3))), (0, 2, 1, 3))
        return m.dense(m.reshape_last(attended, [heads[0] * heads[1]]), f"{scope}/output", 2)

    def _feedforward(self, x: Tensor, scope: str, spec: LayerSpec) -> Tensor:
        m = self._math
        wide = m.apply(self._config.feedforward_intermediate_act, m.dense(x, f"{scope}/intermediate"))
        return m.dense(wide * m.dense(x, f"{scope}/gate") if "gate" in spec.dense else wide, f"{scope}/output")

    def states(self, only_first: bool = False) -> Tensor:
        """Returns the final hidden states. With `only_first`, all but the first token's may be left out."""
        m, specs, x = self._math, layer_specs(self._config), self._embedded()
        attentions = [spec for spec in specs if spec.kind == "attention"]
        last = attentions[-1] if only_first and attentions and not self._config.has_experts else None
        for spec in specs:
            scope = f"bert/{spec.scope}"
            y = self._normalize(x, scope) if spec.norm_before else x
            if spec.kind == "attention":
                y = self._attention(y, scope, spec, spec is last)
            else:
                y = m.experts(y, scope, self._mask) if spec.kind == "moe" else self._feedforward(y, scope, spec)
            x = y + (m.slice(x, 1, 0, 1) if spec is last else x)
            x = self._normalize(x, scope) if spec.norm_after else x
        return self._normalize(x, "bert") if self._config.residual_structure == "direct" else x

    def _pooled(self, states: Tensor, ranks: Tensor, mode: str) -> Tensor:
        """Returns [batch, 1, hidden]. `ranks` has each token's place, from 1, or 0 if it is not pooled."""
        m, is_pooled = self._math, self._math.apply("sign", ranks)
        if mode == "max":
            return m.reduce("max", states + m.expand((1.0 - is_pooled) * MASKED, 2), 1)
        if mode in ("cls", "lasttoken"):
            order = ranks if mode == "lasttoken" else PAST_ANY_LENGTH - ranks
            shares = self._is_zero(order - m.reduce("max", order * is_pooled, 1)) * is_pooled
        else:
            weights = ranks if mode == "weightedmean" else is_pooled
            total = m.apply("maximum", m.reduce("sum", weights, 1), 1.0)
            shares = weights / (m.apply("sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return m.apply("matmul", m.expand(shares, 1), states)

    def pooler(self, states: Tensor) -> Tensor:
        """Returns the pooler's output for the first token, or its state if there is no pooler."""
        m, x = self._math, self._math.gather(states, 0, 1)
        return m.apply(self._config.pooler_activation, m.dense(x, POOLER)) if f"{POOLER}/kernel" in m.names else x

    def _transformed(self, x: Tensor) -> Tensor:
        config, m = self._config, self._math
        x = m.apply(config.transform_activation or config.feedforward_intermediate_act, m.dense(x, f"{TRANSFORM}dense"))
        return self._normalize(x, TRANSFORM.rstrip("/"))

    def logits(self, name: str, head: Head, reads_tokens: bool) -> Tensor:
        if modules := head_modules(name, head):
            return self.vectors(modules, None)[1]
        is_mean = self._config.pooling == "mean"
        x = self.states(only_first=not (reads_tokens or is_mean))
        if not reads_tokens:
            x = self.pooler(self._pooled(x, self._mask, "mean") if is_mean else x)
        return self._math.dense(self._transformed(x) if self._config.head_transform else x, head_scope(name))

    def mask_logits(self, positions: Tensor) -> Tensor:
        """Returns the masked-LM logits at `positions`, which is [batch, few]."""
        m = self._math
        x = m.apply("matmul", self._is_zero(m.expand(m.cast(positions, float), 2) - self._places), self.states())
        table = m.weight(WORDS if self._config.tie_word_embeddings else DECODER)
        return m.apply("matmul", self._transformed(x), m.transpose(table, (1, 0))) + m.weight(WORD_BIAS)

    def _unit(self, x: Tensor) -> Tensor:
        m = self._math
        return x / m.apply("sqrt", m.apply("maximum", m.reduce("sum", x * x, 1), SMALLEST_SQUARE))

    def vectors(self, embedder: Embedder, prompt_length: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns each text's embedding, and its whole vector before any last normalizing."""
        m, ranks = self._math, self._mask * (self._places + 1.0)
        if prompt_length is not None:
            ranks *= self._is_positive(ranks - m.expand(m.cast(prompt_length, float), 1))
        if embedder.pooling == ("cls",) and prompt_length is None:
            x = m.gather(self.states(only_first=True), 0, 1)
        else:
            states = self.states()
            x = m.gather(m.concat([self._pooled(states, ranks, mode) for mode in embedder.pooling]), 0, 1)
        for scope, layer in embedder.inner_layers.items():
            if layer.kind == "dense":
                x = m.apply(layer.activation, m.dense(x, scope))
            else:
                x = (
                    self._unit(x)
                    if layer.kind == "normalize"
                    else m.layer_norm(x, f"{scope}/layer_norm", NORM_EPSILON, True)
                )
        kept = m.slice(x, 1, 0, embedder.asked_width(None, self._config.d_model)) if embedder.dimensions else x
        return self._unit(kept) if embedder.normalizes else kept, x
