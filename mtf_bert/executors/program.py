"""All that an executor needs to know of a run."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mtf_bert.backends.backend import Backend
from mtf_bert.backends.placement import describe_placement
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared
from mtf_bert.config.lora import Lora
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.executors.checkpointer import Keeping
from mtf_bert.families.stored import Stored
from mtf_bert.graph.context import GraphSettings
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.graph.task import Task
from mtf_bert.graph.task_graph import Batching
from mtf_bert.messages import say
from mtf_bert.optim.schedule import Recipe
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.local_start import is_started_locally, with_local_start
from mtf_bert.weights.source import Source
from mtf_bert.weights.warm_start import WantedWeights, WarmStart

Readers = dict[str, Callable[[], np.ndarray]]


@dataclass
class Program:
    task: Task
    config: BertConfig
    backend: Backend
    folder: RunFolder
    recipe: Recipe
    seed: int = 0
    precision: str = "float32"
    keeping: Keeping = field(default_factory=Keeping)
    source: Source | None = None
    """The first weights, until the folder has a checkpoint."""
    monitor: Monitor | None = None
    """Only the first process has one."""
    batching: Batching = field(default_factory=Batching)
    recompute: bool = False
    local_start: bool = False
    peak_flops: float | None = None
    """Of all the devices together, in this precision, if that is known."""
    lora: Lora | None = None

    def base_weights(self) -> Mapping[str, Stored]:
        """Returns the frozen weights of a run with LoRA, which its checkpoints lack."""
        return self.source.adapter.base() if self.lora and self.source and self.source.adapter else {}

    def record_training_step(self, variables: dict[str, Any], flops: int) -> None:
        if self.monitor:
            self.monitor.record_placement(describe_placement(self.backend, variables))
            self.monitor.peak_seconds_per_step = self.peak_flops and flops / self.peak_flops

    def first_weights(self, wanted: WantedWeights, draw: Callable[[str], np.ndarray]) -> Readers:
        """Returns what reads each weight that does not start as its initializer would `draw` it."""

        def locally(name: str) -> np.ndarray:
            return with_local_start(name, draw(name), self.config)

        readers: Readers = {}
        if self.local_start and not self.source:
            readers |= {name: functools.partial(locally, name) for name in filter(is_started_locally, wanted.variables)}
        start = WarmStart.checked(self.source, wanted)
        if start.name:
            (self.monitor.record_warm_start if self.monitor else say)(start.report())
        return readers | {name: each.read for name, each in start.loaded.items()}

    def step(self, is_training: bool) -> StepDefinition:
        recipe = self.recipe
        numerics = (self.seed, self.precision, self.recompute, recipe.num_train_steps)
        splits = bool(recipe.settings.split_weights)
        settings = GraphSettings(self.config, is_training, self.backend.plan, *numerics, splits, lora=self.lora)
        if not is_training:
            return StepDefinition(self.task, settings, replace(self.batching, micro_batches=1))
        # A job's other settings, such as its folder, must not tell equal steps apart.
        own = OptimizerSettings(**{name: getattr(recipe.settings, name) for name in declared(OptimizerSettings)})
        return StepDefinition(self.task, settings, self.batching, replace(recipe, settings=own))
