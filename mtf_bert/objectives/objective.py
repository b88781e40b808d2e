"""What an objective of pre-training must say about itself."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import NoSettings, declared
from mtf_bert.graph.task import Task
from mtf_bert.plain.trace import Trace


@dataclass
class Objective(Task):
    """A `Task` over masked rows, which also says what it costs and what it scores."""

    settings: Any

    name: ClassVar[str]
    """Its name for --objective."""
    settings_class: ClassVar[type] = NoSettings
    """The dataclass of its own flags."""
    costless_settings: ClassVar[Sequence[str]] = ()
    """Those of its flags that `mtf-bert plan` has no use for."""
    learning_rates: ClassVar[Sequence[tuple[int, float]]] = ((128, 2e-3), (256, 1e-3), (512, 3e-4))
    """The default from random weights, for models up to each width."""
    fills_masks: ClassVar[bool] = False
    """Whether the main encoder learns the masked-LM head."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes its own settings from those of a command."""
        return cls(
            cls.settings_class(**{name: values[name] for name in declared(cls.settings_class) if name in values})
        )

    @abc.abstractmethod
    def outline(self, trace: Trace) -> None:
        """Runs the encoders and heads of `build` in their plain form, for the planner."""

    @abc.abstractmethod
    def metric_directions(self) -> Mapping[str, str]:
        """Returns the name of each of its `metrics`, and whether the lowest or the highest is best."""

    def for_new_model(self, config: BertConfig) -> BertConfig:
        """Returns the config of a model that starts from random weights."""
        return config
