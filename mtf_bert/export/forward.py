"""The forward pass in plain TensorFlow. An export needs one of its own, since mtf's dimensions are static."""

from collections.abc import Callable, Mapping
from typing import Any

from mtf_bert.compat import tf2
from mtf_bert.config.architecture import LayerSpec, layer_specs, tables
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.shapes import POOLER, RELATIVE_BIAS, TRANSFORM, head_scope
from mtf_bert.model.attention import distance_buckets
from mtf_bert.model.experts import EVALUATION_CAPACITY_FACTOR, route
from mtf_bert.ops import MASKED
from mtf_bert.ops.rotary import angles, turned

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": tf2.nn.gelu,
    "gelu_tanh": lambda x: tf2.nn.gelu(x, approximate=True),
    "relu": tf2.nn.relu,
    "tanh": tf2.tanh,
    "linear": tf2.identity,
}

Tensors = dict[str, Any]


class Forward:
    def __init__(self, config: BertConfig, weights: Mapping[str, Any]) -> None:
        self._config, self._weights = config, weights

    def _dense(self, x: Any, scope: str, axes: int = 1) -> Any:
        return tf2.tensordot(x, self._weights[f"{scope}/kernel"], axes) + self._weights.get(f"{scope}/bias", 0.0)

    def _normalize(self, x: Any, scope: str) -> Any:
        if self._config.subtracts_mean:
            x -= tf2.reduce_mean(x, -1, keepdims=True)
        x *= tf2.math.rsqrt(tf2.reduce_mean(x * x, -1, keepdims=True) + self._config.layer_norm_eps)
        return x * self._weights[f"{scope}/layer_norm/scale"] + self._weights.get(f"{scope}/layer_norm/bias", 0.0)

    def _attention(self, x: Any, scope: str, spec: LayerSpec, bias: Any) -> Any:
        queries, keys, values = (self._dense(x, f"{scope}/{name}") for name in ("query", "key", "value"))
        places = tf2.range(tf2.shape(x)[1])
        if spec.rope_theta:
            cos, sin = angles(places[:, None], width=self._config.head_size, theta=spec.rope_theta)
            queries, keys = turned(queries, cos, sin), turned(keys, cos, sin)
        if spec.is_local:
            bias += tf2.cast(abs(places[:, None] - places) > self._config.attention_window, tf2.float32) * MASKED
        weights = tf2.nn.softmax(tf2.einsum("bqhd,bkhd->bhqk", queries, keys) * self._config.head_size**-0.5 + bias)
        return self._dense(tf2.einsum("bhqk,bkhd->bqhd", weights, values), f"{scope}/output", 2)

    def _feedforward(self, x: Any, scope: str, spec: LayerSpec, _: Any) -> Any:
        wide = _ACTIVATIONS[self._config.feedforward_intermediate_act](self._dense(x, f"{scope}/intermediate"))
        return self._dense(wide * self._dense(x, f"{scope}/gate") if "gate" in spec.dense else wide, f"{scope}/output")

    def _experts(self, x: Any, scope: str, spec: LayerSpec, mask: Any) -> Any:
        config, weights = self._config, self._weights
        gates = tf2.nn.softmax(self._dense(x, f"{scope}/router"))
        factor = max(config.moe_capacity_factor, EVALUATION_CAPACITY_FACTOR)
        routes = route(gates, mask, config.moe_num_experts, factor)
        shares = routes.kept * gates / (tf2.reduce_sum(routes.chosen * gates, -1, keepdims=True) + 1e-9)
        y, activate = tf2.zeros_like(x), _ACTIVATIONS[config.feedforward_intermediate_act]
        for expert in range(config.moe_num_experts):
            tokens = tf2.where(routes.kept[..., expert] > 0)
            wide = activate(tf2.gather_nd(x, tokens) @ weights[f"{scope}/intermediate/kernel"][expert])
            share = tf2.gather_nd(shares[..., expert], tokens)[:, None]
            y = tf2.tensor_scatter_nd_add(y, tokens, share * (wide @ weights[f"{scope}/output/kernel"][expert]))
        return y

    def encode(self, input_ids: Any, input_mask: Any, segment_ids: Any) -> Tensors:
        config, weights, length = self._config, self._weights, tf2.shape(input_ids)[1]
        ids = {"word": input_ids, "token_type": segment_ids, "position": tf2.range(length)}
        if config.position_offset:
            is_counted = tf2.cast(tf2.not_equal(input_ids, config.position_offset - 1), tf2.int32)
            ids["position"] = tf2.cumsum(is_counted, 1) * is_counted + config.position_offset - 1
        x: Any = sum(
            tf2.gather(weights[f"bert/embeddings/{n}"], ids[n.removesuffix("_embeddings")]) for n in tables(config)
        )
        bias = (1.0 - tf2.cast(input_mask, tf2.float32))[:, None, None, :] * MASKED
        if (table := weights.get(RELATIVE_BIAS)) is not None:
            bias += tf2.gather(table, distance_buckets(length, table.shape[1]), axis=1)
        x = self._normalize(x, "bert/embeddings") if config.normalize_embeddings else x
        x = self._dense(x, "bert/embeddings/projection") if config.embedding_size else x
        branches = {"attention": self._attention, "feedforward": self._feedforward, "moe": self._experts}
        for spec in layer_specs(config):
            scope = f"bert/{spec.scope}"
            y = self._normalize(x, scope) if spec.norm_before else x
            x += branches[spec.kind](y, scope, spec, input_mask if spec.kind == "moe" else bias)
            x = self._normalize(x, scope) if spec.norm_after else x
        x = self._normalize(x, "bert") if config.residual_structure == "direct" else x
        return {"sequence_output": x, "pooled_output": self._pool(x[:, 0])}

    def _pool(self, x: Any) -> Any:
        has_pooler = f"{POOLER}/kernel" in self._weights
        return _ACTIVATIONS[self._config.pooler_activation](self._dense(x, POOLER)) if has_pooler else x

    def head(self, name: str, states: Tensors, input_mask: Any, reads_tokens: bool) -> Any:
        config, x = self._config, states["sequence_output" if reads_tokens else "pooled_output"]
        if config.pooling == "mean" and not reads_tokens:
            mask = tf2.cast(input_mask, tf2.float32)[..., None]
            x = self._pool(
                tf2.reduce_sum(states["sequence_output"] * mask, 1) / tf2.maximum(tf2.reduce_sum(mask, 1), 1)
            )
        if config.head_transform:
            activate = _ACTIVATIONS[config.transform_activation or config.feedforward_intermediate_act]
            x = self._normalize(activate(self._dense(x, f"{TRANSFORM}dense")), TRANSFORM.rstrip("/"))
        return self._dense(x, head_scope(name))
