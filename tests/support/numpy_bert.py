"""BERT in NumPy, in float64, from the paper: the truth that the model is held to."""

import math

import numpy as np

erf = np.vectorize(math.erf)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def t5_bucket(offset):
    edges = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]  # the first distance of buckets 1 to 15
    return np.searchsorted(edges, abs(offset), "right") + 16 * (offset > 0)


class NumpyBert:
    def __init__(self, config, weights, ids, mask, types):
        self.config, self.w = config, {name: np.float64(value) for name, value in weights.items()}
        w, length = self.w, ids.shape[1]
        x = w["bert/embeddings/word_embeddings"][ids] + w["bert/embeddings/token_type_embeddings"][types]
        bias = np.where(mask[:, None, None, :], 0, -np.inf)
        if config.position_signal == "embedding":
            x = x + w["bert/embeddings/position_embeddings"][:length]
        else:
            offsets = np.arange(length)[None, :] - np.arange(length)[:, None]
            bias = bias + w["bert/encoder/relative_attention_bias"][:, t5_bucket(offsets)]
        x = self.norm(x, "bert/embeddings")
        is_direct = config.residual_structure == "direct"
        for block in range(config.num_blocks):
            for kind in config.block_layers:
                scope = f"bert/encoder/block_{block}/{kind}"
                x = x + getattr(self, kind)(self.norm(x, scope) if is_direct else x, scope, bias)
                x = x if is_direct else self.norm(x, scope)
        self.sequence = self.norm(x, "bert") if is_direct else x
        self.pooled = np.tanh(self.dense(self.sequence[:, 0], "bert/pooler"))

    def dense(self, x, scope, axes=1):
        return np.tensordot(x, self.w[f"{scope}/kernel"], axes) + self.w.get(f"{scope}/bias", 0)

    def norm(self, x, scope):
        x = x - x.mean(-1, keepdims=True) * self.config.use_bias
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config.layer_norm_eps)
        return x * self.w[f"{scope}/layer_norm/scale"] + self.w.get(f"{scope}/layer_norm/bias", 0)

    def attention(self, x, scope, bias):
        q, k, v = (self.dense(x, f"{scope}/{name}") for name in ("query", "key", "value"))
        weights = np.exp(log_softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1]) + bias))
        return self.dense(np.einsum("bhqk,bkhd->bqhd", weights, v), f"{scope}/output", 2)

    def feedforward(self, x, scope, _):
        return self.dense(gelu(self.dense(x, f"{scope}/intermediate")), f"{scope}/output")

    def masked_lm_logits(self, positions):
        x = np.take_along_axis(self.sequence, positions[..., None], 1)
        x = self.norm(gelu(self.dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform")
        return x @ self.w["bert/embeddings/word_embeddings"].T + self.w["cls/predictions/output_bias"]
