"""What a task gives the trainer. A task knows nothing of meshes, hooks or checkpoints."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.compat import mtf
from mtf_bert.config.bert import BertConfig
from mtf_bert.model.bert import BertModel

Inputs = Mapping[str, mtf.Tensor]
Outputs = Mapping[str, np.ndarray]


class Loss(NamedTuple):
    """A mean, kept as two scalars so that batches and parts of batches combine exactly."""

    total: mtf.Tensor
    weight: mtf.Tensor
    scale: float = 1.0

    @classmethod
    def of(cls, losses: mtf.Tensor, weights: mtf.Tensor, scale: float = 1.0) -> "Loss":
        return cls(mtf.reduce_sum(losses * weights), mtf.reduce_sum(weights), scale)


@dataclass
class TaskOutput:
    losses: Mapping[str, Loss]
    """Training lowers the sum of their scaled means. Each is logged under its name."""
    outputs: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    """Small tensors that lead with the batch, from which the host computes metrics and predictions."""


@dataclass
class Context:
    """Makes a task's encoders with the run's seed, precision and padding."""

    config: BertConfig
    is_training: bool
    model_options: Mapping[str, Any]
    encoders: list[BertModel] = field(default_factory=list)

    def encoder(self, inputs: Inputs, scope: str = "bert", config: BertConfig | None = None) -> BertModel:
        model = BertModel(
            config or self.config,
            self.is_training,
            inputs["input_ids"],
            inputs.get("input_mask"),
            inputs.get("segment_ids"),
            scope,
            position_ids=inputs.get("position_ids"),
            example_ids=inputs.get("example_ids"),
            **self.model_options,
        )
        self.encoders.append(model)
        return model


TOKEN_FEATURES = {"input_ids": ("seq",), "input_mask": ("seq",), "segment_ids": ("seq",)}


class Task(abc.ABC):
    @abc.abstractmethod
    def features(self) -> Mapping[str, tuple[str, ...]]:
        """Each input, with the names of its dimensions after the batch."""

    @abc.abstractmethod
    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        """The model. `inputs["is_real"]` is 0 for rows that only fill up a last batch: weight losses by it."""

    @abc.abstractmethod
    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        """Scores of a whole data set, from the outputs of all its examples."""

    def parameter_groups(self) -> Mapping[str, float]:
        """For variables whose names match a pattern, the share of the learning rate that they get. 0 freezes them."""
        return {}
