"""Sizes that follow from a config, on which the model and the planner must agree."""

from typing import Any

from mtf_bert.config.bert_config import BertConfig

DISTANCE_BUCKETS = 32
FEWEST_SEATS = 4
"""At each expert, for each row."""
_TEACHER_BLOCKS = 2


def expert_capacity(tokens: Any, experts: int, factor: float) -> Any:
    """For a number of tokens, or a tensor of them. It rounds up in whole numbers, so that both agree."""
    return (tokens * round(200 * factor) + 100 * experts - 1) // (100 * experts)


def expert_seats(length: int, experts: int, factor: float) -> int:
    return min(max(expert_capacity(length, experts, factor), FEWEST_SEATS), length)


def generator_config(config: BertConfig, share: float) -> BertConfig:
    """ELECTRA's generator, which shares the model's embeddings."""
    return config.narrowed(share).replace(embedding_size=config.embedding_size or config.d_model)


def teacher_config(config: BertConfig, share: float) -> BertConfig:
    """The network that picks positions in adversarial masking."""
    without_dropout = {key: 0.0 for key in config.to_dict() if key.endswith("dropout_prob")}
    return config.narrowed(share).replace(
        num_blocks=min(config.num_blocks, _TEACHER_BLOCKS), head_transform=False, **without_dropout
    )
