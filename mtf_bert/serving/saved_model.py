"""A SavedModel that plain TensorFlow loads. It has a graph of its own, since mtf's dimensions are static."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mtf_bert import __version__
from mtf_bert.compat import internals, tf2
from mtf_bert.config.bert import BertConfig
from mtf_bert.config.heads import Head, dense_heads, heads_to_json
from mtf_bert.config.shapes import POOLER, POSITIONS, WORDS, head_scope, weight_shapes
from mtf_bert.messages import UserError
from mtf_bert.model.attention import distance_buckets
from mtf_bert.model.experts import EVALUATION_CAPACITY_FACTOR, route
from mtf_bert.ops import MASKED
from mtf_bert.storage import files
from mtf_bert.storage.literal import literal_folder
from mtf_bert.storage.structured import write_json
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS
from mtf_bert.tokenization.vocabulary_files import save_vocabulary
from mtf_bert.weights.source import Source, summarise

FORMAT, FORMAT_VERSION = "mtf-bert export", 1
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": tf2.nn.gelu,
    "gelu_tanh": lambda x: tf2.nn.gelu(x, approximate=True),
    "relu": tf2.nn.relu,
    "tanh": tf2.tanh,
    "linear": tf2.identity,
}

Tensors = dict[str, Any]


class _Forward:
    def __init__(self, config: BertConfig, weights: Mapping[str, Any]) -> None:
        self._config, self._weights = config, weights

    def _dense(self, x: Any, scope: str, axes: int = 1) -> Any:
        return tf2.tensordot(x, self._weights[f"{scope}/kernel"], axes) + self._weights.get(f"{scope}/bias", 0.0)

    def _normalize(self, x: Any, scope: str) -> Any:
        if self._config.use_bias:
            x -= tf2.reduce_mean(x, -1, keepdims=True)
        x *= tf2.math.rsqrt(tf2.reduce_mean(x * x, -1, keepdims=True) + self._config.layer_norm_eps)
        return x * self._weights[f"{scope}/layer_norm/scale"] + self._weights.get(f"{scope}/layer_norm/bias", 0.0)

    def _attention(self, x: Any, scope: str, bias: Any) -> Any:
        queries, keys, values = (self._dense(x, f"{scope}/{name}") for name in ("query", "key", "value"))
        weights = tf2.nn.softmax(tf2.einsum("bqhd,bkhd->bhqk", queries, keys) * self._config.head_size**-0.5 + bias)
        return self._dense(tf2.einsum("bhqk,bkhd->bqhd", weights, values), f"{scope}/output", 2)

    def _feedforward(self, x: Any, scope: str, _: Any) -> Any:
        wide = _ACTIVATIONS[self._config.feedforward_intermediate_act](self._dense(x, f"{scope}/intermediate"))
        return self._dense(wide, f"{scope}/output")

    def _experts(self, x: Any, scope: str, mask: Any) -> Any:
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
        x = tf2.gather(weights[WORDS], input_ids)
        bias = (1.0 - tf2.cast(input_mask, tf2.float32))[:, None, None, :] * MASKED
        if config.type_vocab_size:
            x += tf2.gather(weights["bert/embeddings/token_type_embeddings"], segment_ids)
        if config.position_signal == "embedding":
            x += tf2.gather(weights[POSITIONS], tf2.range(length))
        else:
            table = weights["bert/encoder/relative_attention_bias"]
            bias += tf2.gather(table, distance_buckets(length, table.shape[1]), axis=1)
        x = self._normalize(x, "bert/embeddings") if config.normalize_embeddings else x
        x = self._dense(x, "bert/embeddings/projection") if config.embedding_size else x
        normalize_first = config.residual_structure == "direct"
        for block in range(config.num_blocks):
            for name, kind in config.layer_scopes():
                scope = f"bert/encoder/block_{block}/{name}"
                layer = {"attention": self._attention, "feedforward": self._feedforward, "moe": self._experts}[kind]
                y = self._normalize(x, scope) if normalize_first else x
                x += layer(y, scope, input_mask if kind == "moe" else bias)
                x = x if normalize_first else self._normalize(x, scope)
        x = self._normalize(x, "bert") if normalize_first else x
        has_pooler = f"{POOLER}/kernel" in weights
        pooled = _ACTIVATIONS[config.pooler_activation](self._dense(x[:, 0], POOLER)) if has_pooler else x[:, 0]
        return {"sequence_output": x, "pooled_output": pooled}

    def predict(self, name: str, head: Head, states: Tensors, input_mask: Any) -> Tensors:
        by_token = head.kind in ("tagging", "squad")
        logits = self._dense(states["sequence_output" if by_token else "pooled_output"], head_scope(name))
        if head.kind == "squad":
            logits += (1.0 - tf2.cast(input_mask, tf2.float32))[..., None] * MASKED
            return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
        if head.kind == "regression":
            return {"logits": logits}
        if head.kind == "multilabel":
            return {"logits": logits, "probabilities": tf2.sigmoid(logits)}
        labels = tf2.gather(list(head.labels), tf2.argmax(logits, -1))
        return {"logits": logits, "probabilities": tf2.nn.softmax(logits), "labels": labels}


def write_saved_model(source: Source, folder: str) -> list[str]:
    """Returns the names of the weights that were left out."""
    source, stored = replace(source, heads=dense_heads(source.heads)), source.tensors()
    wanted = [name for name in weight_shapes(source.config, source.heads) if name.startswith(("bert/", "heads/"))]
    if missing := [name for name in wanted if name not in stored and not name.startswith(POOLER)]:
        raise UserError(f"{source.name} has no weights for {summarise(missing)}.")
    with internals.eager_mode(), tf2.device("/device:CPU:0"):
        weights = {name: tf2.Variable(stored[name].read(), name=name) for name in wanted if name in stored}
    forward = _Forward(source.config, weights)

    def signature(name: str | None) -> Any:
        def call(input_ids: Any, input_mask: Any, segment_ids: Any) -> Tensors:
            states = forward.encode(input_ids, input_mask, segment_ids)
            return forward.predict(name, source.heads[name], states, input_mask) if name else states

        specs = [tf2.TensorSpec([None, None], tf2.int32, each) for each in TOKEN_INPUTS]
        return tf2.function(call, autograph=False).get_concrete_function(*specs)

    with internals.eager_mode():
        module = tf2.Module()
        module.weights = list(weights.values())
        signatures = {"encode": signature(None), **{name: signature(name) for name in source.heads}}
        signatures["serving_default"] = signatures[next(iter(source.heads), "encode")]
        tf2.saved_model.save(module, literal_folder(folder), signatures)
    described = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "mtf_bert_version": __version__,
        "model": source.config.to_dict(),
        **save_vocabulary(source.vocabulary, folder),
        "max_seq_length": source.max_seq_length,
        "heads": heads_to_json(source.heads),
    }
    write_json(files.join(folder, "export.json"), described)
    return [name for name in stored if name not in weights]
