"""The name and logical shape of each weight that a checkpoint may hold, from the config alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mtf_bert.config.architecture import layer_specs, tables
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head, dense_heads

WORDS = "bert/embeddings/word_embeddings"
POSITIONS = "bert/embeddings/position_embeddings"
TYPES = "bert/embeddings/token_type_embeddings"
RELATIVE_BIAS = "bert/encoder/relative_attention_bias"
WORD_BIAS = "cls/predictions/output_bias"
DECODER = "cls/predictions/decoder"
TRANSFORM = "cls/predictions/transform/"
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


def head_modules(name: str, head: Head) -> Embedder | None:
    """Returns a head's `modules`, with their weights in its scope."""
    return replace(head.modules, scope=head_scope(name)) if head.modules else None


def weight_shapes(config: BertConfig, heads: Mapping[str, Head]) -> dict[str, Weight]:
    """Returns the weights of the encoder, the pre-training heads, and the fine-tuned `heads`."""
    weights: dict[str, Weight] = {}
    hidden, embedding = (config.d_model,), (config.embedding_size or config.d_model,)

    def layer(scope: str, name: str, weight: Weight, has_bias: bool = config.use_bias) -> None:
        weights[f"{scope}/{name}"] = weight
        if has_bias:
            weights[f"{scope}/bias"] = Weight(weight.outputs)

    def dense(scope: str, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        layer(scope, "kernel", Weight(outputs, inputs))

    def norm(scope: str, shape: tuple[int, ...] = hidden) -> None:
        layer(f"{scope}/layer_norm", "scale", Weight(shape))

    for name, (_, rows) in tables(config).items():
        weights[f"bert/embeddings/{name}"] = Weight((rows, *embedding))
    if config.has_relative_bias:
        weights[RELATIVE_BIAS] = Weight((config.attention_num_heads, DISTANCE_BUCKETS))
    if config.normalize_embeddings:
        norm("bert/embeddings", embedding)
    if config.embedding_size:
        dense("bert/embeddings/projection", embedding, hidden)
    for spec in layer_specs(config):
        if spec.norm_before or spec.norm_after:
            norm(f"bert/{spec.scope}")
        for name, each in spec.dense.items():
            outputs, inputs = (tuple(size for _, size in dims) for dims in (each.outputs, each.inputs))
            layer(f"bert/{spec.scope}/{name}", "kernel", Weight(outputs, inputs), each.has_bias)
    if config.residual_structure == "direct":
        norm("bert")
    if not config.head_transform:
        dense(POOLER, hidden, hidden)

    dense("cls/predictions/transform/dense", hidden, embedding)
    norm("cls/predictions/transform", embedding)
    if not config.tie_word_embeddings:
        weights[DECODER] = weights[WORDS]
    weights[WORD_BIAS] = Weight((config.vocab_size,))
    dense("cls/seq_relationship", hidden, (2,))
    dense("discriminator/dense", hidden, hidden)
    dense("discriminator/prediction", hidden, (1,))
    for name, head in dense_heads(heads).items():
        if modules := head_modules(name, head):
            weights |= {key: Weight(x[-1:], x[:-1]) for key, x in modules.weight_shapes(config.d_model).items()}
            continue
        layer(
            head_scope(name),
            "kernel",
            Weight((len(head.labels),), embedding if config.head_transform else hidden),
            config.heads_have_bias,
        )
    return weights
