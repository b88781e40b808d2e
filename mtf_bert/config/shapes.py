"""The name and logical shape of each weight that a checkpoint may hold, from the config alone."""

from collections.abc import Mapping
from typing import NamedTuple

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.heads import Head, dense_heads

WORDS = "bert/embeddings/word_embeddings"
POSITIONS = "bert/embeddings/position_embeddings"
WORD_BIAS = "cls/predictions/output_bias"
POOLER = "bert/pooler"


class Weight(NamedTuple):
    outputs: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    """Only a dense layer's kernel has them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs + self.outputs


def head_scope(name: str) -> str:
    return f"heads/{name}"


def weight_shapes(config: BertConfig, heads: Mapping[str, Head]) -> dict[str, Weight]:
    """The encoder, the pre-training heads, and the fine-tuned `heads`."""
    weights: dict[str, Weight] = {}
    hidden, embedding = (config.d_model,), (config.embedding_size or config.d_model,)
    attention, wide = (config.attention_num_heads, config.head_size), (config.feedforward_intermediate_size,)

    def layer(scope: str, name: str, weight: Weight) -> None:
        weights[f"{scope}/{name}"] = weight
        if config.use_bias:
            weights[f"{scope}/bias"] = Weight(weight.outputs)

    def dense(scope: str, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        layer(scope, "kernel", Weight(outputs, inputs))

    def norm(scope: str, shape: tuple[int, ...] = hidden) -> None:
        layer(f"{scope}/layer_norm", "scale", Weight(shape))

    weights[WORDS] = Weight((config.vocab_size, *embedding))
    if config.type_vocab_size:
        weights["bert/embeddings/token_type_embeddings"] = Weight((config.type_vocab_size, *embedding))
    if config.position_signal == "embedding":
        weights[POSITIONS] = Weight((config.max_position_embeddings, *embedding))
    else:
        weights["bert/encoder/relative_attention_bias"] = Weight((config.attention_num_heads, DISTANCE_BUCKETS))
    if config.normalize_embeddings:
        norm("bert/embeddings", embedding)
    if config.embedding_size:
        dense("bert/embeddings/projection", embedding, hidden)
    for block in range(config.num_blocks):
        for name, kind in config.layer_scopes():
            scope = f"bert/encoder/block_{block}/{name}"
            norm(scope)
            if kind == "attention":
                for projection in ("query", "key", "value"):
                    dense(f"{scope}/{projection}", hidden, attention)
                dense(f"{scope}/output", attention, hidden)
            elif kind == "moe":
                experts, inner = (config.moe_num_experts,), (config.moe_intermediate_size,)
                weights[f"{scope}/router/kernel"] = Weight(experts, hidden)
                weights[f"{scope}/intermediate/kernel"] = Weight(inner, experts + hidden)
                weights[f"{scope}/output/kernel"] = Weight(hidden, experts + inner)
            else:
                dense(f"{scope}/intermediate", hidden, wide)
                dense(f"{scope}/output", wide, hidden)
    if config.residual_structure == "direct":
        norm("bert")
    dense(POOLER, hidden, hidden)

    dense("cls/predictions/transform/dense", hidden, embedding)
    norm("cls/predictions/transform", embedding)
    weights[WORD_BIAS] = Weight((config.vocab_size,))
    dense("cls/seq_relationship", hidden, (2,))
    dense("discriminator/dense", hidden, hidden)
    dense("discriminator/prediction", hidden, (1,))
    for name, head in dense_heads(heads).items():
        dense(head_scope(name), hidden, (len(head.labels),))
    return weights
