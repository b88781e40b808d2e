"""What a task gives the trainer. A task knows nothing of meshes or hooks, and saves no weights of the graph."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.graph.loss import Loss
from mtf_bert.messages import UserError
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS, Row, Tokenizer
from mtf_bert.weights.source import Source

if TYPE_CHECKING:  # an ONNX export is served without TensorFlow
    from mtf_bert.compat import mtf
    from mtf_bert.graph.context import Context, Inputs

Outputs = Mapping[str, np.ndarray]
Predict = Callable[["Task", Sequence[Any]], list[Any]]
"""Returns a task's predictions for examples, from the weights in use."""

TEXT_LENGTHS = "_text_lengths"
"""The key under which a row with several texts lists their lengths, so that each is packed by itself."""
TOKEN_FEATURES = dict.fromkeys(TOKEN_INPUTS, ("seq",))


@dataclass
class TaskOutput:
    """Holds what `Task.build` returns."""

    losses: Mapping[str, Loss]
    """The losses, each logged under its name. Training minimizes the sum of their scaled means."""
    outputs: Mapping[str, mtf.Tensor] = field(default_factory=dict)
    """Small tensors, with the batch first, from which the host computes metrics and predictions."""
    figures: Mapping[str, Loss] = field(default_factory=dict)
    """Means that are logged, and not trained on."""


class Trained(NamedTuple):
    """Holds what a task has once its weights are final. `Task.after_training` is given one."""

    train_examples: Sequence[Any]
    """The examples that the task was trained on."""
    eval_examples: Sequence[Any]
    """The examples that it was evaluated on."""
    predict: Predict
    """`predict(task, examples)` returns a task's predictions from the final weights."""
    source: Source
    """The final weights. Its type is not part of the stable surface."""
    seed: int
    """The run's seed."""


class Task(abc.ABC):
    """Defines a task's inputs, losses and predictions.

    A subclass must implement `features` and `build`. The other methods run on the host, and have defaults.
    """

    padded_dims: tuple[str, ...] = ()
    """The features' dimensions that vary by example. Serving pads them to powers of two, to need few graphs."""
    metric_outputs: tuple[str, ...] | None = None
    """The outputs that `metrics` reads. Others are dropped after decoding. By default, all are kept."""

    @abc.abstractmethod
    def features(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the name of each input beyond `input_ids`, `input_mask` and `segment_ids`, with its dimensions.

        The dimensions are those after the batch: `()` for one value a row, `("seq",)` for one a token, or names of the
        task's own.
        """

    @abc.abstractmethod
    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        """Builds the model, and returns its losses and outputs.

        `inputs["is_real"]` is 0 for rows that are not this task's examples, so weight the losses by it.
        """

    def extra_encoders(self, config: BertConfig) -> Sequence[ExtraEncoder]:
        """Returns the encoders that it needs beside the main one, whose `config` it is given."""
        return ()

    def parameter_groups(self) -> Mapping[str, float]:
        """Returns a learning-rate multiplier for each regular expression of variable names. 0 freezes them."""
        return {}

    def graph_variant(self) -> Hashable:
        """Returns whatever, beside the task's class and `name`, decides the outputs that `build` makes."""
        return None

    def after_training(self, trained: Trained) -> None:  # noqa: B027
        """Runs a second stage of training on the host, once the weights are final.

        A resumed run calls it again, so it should return at once if its work is saved.
        """

    def after_first_pass(self, examples: Sequence[Any], predict: Predict) -> Sequence[Any]:
        """Returns the examples to `encode` for prediction. Override it if another task must find them first."""
        return examples

    def encode(self, example: Any, tokenizer: Tokenizer) -> list[Row]:
        """Returns an example's rows, each a dict of unpadded features.

        By default an example is a dict with `text`, optionally `text_pair`, and the task's features.
        """
        if not isinstance(example, Mapping) or not isinstance(example.get("text"), str):
            raise UserError("an example must be a dict with a 'text', unless the task has its own `encode`.")
        return [{**example, **tokenizer.row(example["text"], example.get("text_pair"))}]

    def feature_examples(self) -> Row:
        """Returns a sample value for each feature that unlabelled examples lack, to show its type and size."""
        return {}

    def decode(self, example: Any, rows: Sequence[Row], outputs: Outputs) -> Any:
        """Returns an example's prediction from the outputs of its rows. By default, it is the first row's outputs."""
        return {name: values[0].tolist() for name, values in outputs.items()}

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        """Returns a data set's scores from the outputs of all its rows.

        By default, `eval_loss` is the sum of a `loss` output, over that of a `weight` output or the number of rows.
        """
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
            yield number, task.decode(examples[number], rows[number], stacked(in_order(waiting.pop(number).items())))
    for number in (number for number, own in enumerate(rows) if not own):
        yield number, task.decode(examples[number], [], {name: x[None][:0] for name, x in outputs.items()})


def in_order(numbered: Iterable[tuple[int, Any]]) -> list[Any]:
    return [value for _, value in sorted(numbered, key=lambda each: each[0])]


def stacked(outputs: Sequence[Outputs]) -> Outputs:
    """An example's windows may have run at different lengths."""
    if len(outputs) == 1:
        return {name: np.array(x)[None] for name, x in outputs[0].items()}
    found = {}
    for name in outputs[0]:
        shape = np.max([each[name].shape for each in outputs], 0)
        values = [each[name] for each in outputs]
        found[name] = np.stack([np.pad(x, [(0, n) for n in shape - x.shape]) if x.ndim else x for x in values])
    return found
