"""All that the commands need to know about a kind of task. None of it loads TensorFlow."""

import abc
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mtf_bert.config.declare import NoSettings
from mtf_bert.config.heads import Head
from mtf_bert.tasks.parts import EvaluationRules, FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Problem

if TYPE_CHECKING:
    from mtf_bert.tasks.head_task import HeadTask

_as_json = json.JSONEncoder(default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)).encode


def json_lines(values: Iterable[Any]) -> str:
    return "".join(_as_json(value) + "\n" for value in values)


class TaskKind(abc.ABC):
    """Connects a kind of task to the commands. A subclass needs a `name` and the four abstract methods.

    One that `mtf-bert score` knows also has a `score_name`, and `score_files(gold, predictions)`.
    """

    name: str
    settings: type = NoSettings
    """The dataclass of its own flags in fine-tuning."""
    options: type = NoSettings
    """The dataclass of those of its flags that `predict` takes too."""
    takes_pairs = True
    files, splitting, heads, training = FileRules(), SplitRules(), HeadRules(), TrainingRules()
    evaluation = EvaluationRules()

    @abc.abstractmethod
    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        """Returns a file's examples."""

    @abc.abstractmethod
    def head_for(self, problem: Problem) -> Head | None:
        """Returns the head that the data asks for, or None if only a trained head can say."""

    @abc.abstractmethod
    def task_class(self) -> "type[HeadTask]":
        """Imports and returns its `Task`, which loads TensorFlow."""

    @abc.abstractmethod
    def as_example(self, value: Any, number: int) -> Any:
        """Returns the example for one input of `predict`: a text, a pair, a dict, a `LabelledText` or an example."""

    def likeness(self, path: str, start: str) -> int:
        """Rates from 0 to 5 how likely a file with this `start` is to be its own. The highest-rated kind reads it."""
        return 0

    def prediction_keys(self, head: Head) -> Collection[str]:
        """Returns the keys of a prediction, so that `predict` finds a clash with --keep_columns before it starts."""
        return ()

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        """Returns the name and text of each file that a run writes."""
        return {"predictions.jsonl": json_lines(predictions)}

    def output_text(self, examples: Sequence[Any], predictions: Sequence[Any], path: str) -> str:
        """Returns what `mtf-bert predict` adds to that path for one piece of its input."""
        return json_lines(predictions)
