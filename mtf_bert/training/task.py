"""What a task gives the trainer. A task knows nothing of meshes or hooks, and saves no weights of the graph."""

import abc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.compat import mtf
from mtf_bert.messages import UserError
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS, Row, Tokenizer
from mtf_bert.training.context import Context, Inputs
from mtf_bert.weights.source import Source

Outputs = Mapping[str, np.ndarray]
Predict = Callable[["Task", Sequence[Any]], list[Any]]
"""Gives a task's predictions for examples, from the weights in use."""

TOKEN_FEATURES = dict.fromkeys(TOKEN_INPUTS, ("seq",))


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
    figures: Mapping[str, Loss] = field(default_factory=dict)
    """Means that are logged, and not trained on."""


class Trained(NamedTuple):
    """What a task has once its weights are final."""

    train_examples: Sequence[Any]
    eval_examples: Sequence[Any]
    predict: Predict
    source: Source
    seed: int


class Task(abc.ABC):
    """Subclass it with `features` and `build`; the other methods run on the host, and have defaults."""

    padded_dims: tuple[str, ...] = ()
    """Dimensions of its features that vary by example. Serving pads them to powers of two, to need few graphs."""
    metric_outputs: tuple[str, ...] | None = None
    """The outputs that `metrics` reads. Others are dropped once they are decoded. By default, all are kept."""

    @abc.abstractmethod
    def features(self) -> Mapping[str, tuple[str, ...]]:
        """Each input beyond `input_ids`, `input_mask` and `segment_ids`, with its dimensions after the batch."""

    @abc.abstractmethod
    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        """The model. `inputs["is_real"]` is 0 for rows that are not this task's examples: weight losses by it."""

    def parameter_groups(self) -> Mapping[str, float]:
        """For variables whose names match a pattern, the share of the learning rate that they get. 0 freezes them."""
        return {}

    def graph_variant(self) -> Hashable:
        """What else, beside its class and its `name`, decides the outputs that `build` makes."""
        return None

    def after_training(self, trained: Trained) -> None:  # noqa: B027
        """A second stage, on the host. A resume calls it again, so it should return at once if its work is saved."""

    def after_first_pass(self, examples: Sequence[Any], predict: Predict) -> Sequence[Any]:
        """The examples to `encode` for predictions, where those come from a first pass by another task."""
        return examples

    def encode(self, example: Any, tokenizer: Tokenizer) -> list[Row]:
        """An example's rows. By default it is a dict: `text`, perhaps `text_pair`, and the task's features."""
        if not isinstance(example, Mapping) or not isinstance(example.get("text"), str):
            raise UserError("an example must be a dict with a 'text', unless the task has its own `encode`.")
        return [{**example, **tokenizer.row(example["text"], example.get("text_pair"))}]

    def feature_examples(self) -> Row:
        """A value for each feature that unlabelled examples lack, to show its type and size."""
        return {}

    def decode(self, example: Any, rows: Sequence[Row], outputs: Outputs) -> Any:
        """An example's prediction, from the outputs of its rows."""
        return {name: values[0].tolist() for name, values in outputs.items()}

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        """Scores of a whole data set, from the outputs of all its rows. By default, the mean of a `loss` output."""
        if "loss" not in outputs:
            return {}
        weights = outputs.get("weight", np.ones(len(outputs["loss"])))
        return {"eval_loss": outputs["loss"].sum(dtype=np.float64) / max(weights.sum(), 1)}

    def verdict(self, example: Any, prediction: Any) -> Any:
        """Returns what `score` needs of a prediction, where that is much smaller. By default, it is the prediction."""
        return prediction

    def score(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, float]:
        """Returns more scores, from the `verdict` of each example's prediction."""
        return {}


def all_features(task: Task) -> dict[str, tuple[str, ...]]:
    return {**TOKEN_FEATURES, **task.features()}


def decoded(
    task: Task, examples: Sequence[Any], rows: Sequence[Sequence[Row]], computed: Iterable[tuple[int, Outputs]]
) -> Iterator[tuple[int, Any]]:
    """Yields each example's number and prediction as soon as its rows are done, so that their outputs can go.

    `computed` has each row's number and outputs, in any order. Rows are numbered through all the examples.
    """
    owners = [number for number, own in enumerate(rows) for _ in own]
    waiting: dict[int, dict[int, Outputs]] = {}
    outputs: Outputs = {}
    for row, outputs in computed:
        number = owners[row]
        waiting.setdefault(number, {})[row] = outputs
        if len(waiting[number]) == len(rows[number]):
            yield number, task.decode(examples[number], rows[number], _stacked(in_order(waiting.pop(number).items())))
    for number in (number for number, own in enumerate(rows) if not own):
        yield number, task.decode(examples[number], [], {name: x[None][:0] for name, x in outputs.items()})


def in_order(numbered: Iterable[tuple[int, Any]]) -> list[Any]:
    return [value for _, value in sorted(numbered, key=lambda each: each[0])]


def _stacked(outputs: Sequence[Outputs]) -> Outputs:
    """An example's windows may have run at different lengths."""
    if len(outputs) == 1:
        return {name: np.array(x)[None] for name, x in outputs[0].items()}
    stacked = {}
    for name in outputs[0]:
        shape = np.max([each[name].shape for each in outputs], 0)
        values = [each[name] for each in outputs]
        stacked[name] = np.stack([np.pad(x, [(0, n) for n in shape - x.shape]) if x.ndim else x for x in values])
    return stacked
