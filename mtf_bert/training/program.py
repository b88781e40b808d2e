"""Everything that the `model_fn` needs to know."""

from dataclasses import dataclass, field, replace
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.optim.schedule import Recipe
from mtf_bert.sharding.backend import Backend
from mtf_bert.sharding.placement import describe_placement
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.training.checkpointer import Keeping
from mtf_bert.training.context import GraphSettings
from mtf_bert.training.monitor import Monitor
from mtf_bert.training.step_definition import StepDefinition
from mtf_bert.training.task import Task
from mtf_bert.training.task_graph import Batching
from mtf_bert.weights.source import Source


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
    """This supplies the initial weights, until the folder has a checkpoint."""
    monitor: Monitor | None = None
    """Only the first process has one."""
    batching: Batching = field(default_factory=Batching)
    recompute: bool = False
    local_start: bool = False
    peak_flops: float | None = None
    """Of all the devices together, in this precision, if that is known."""

    def record_training_step(self, variables: dict[str, Any], flops: int) -> None:
        if self.monitor:
            self.monitor.record_placement(describe_placement(self.backend, variables))
            self.monitor.peak_seconds_per_step = self.peak_flops and flops / self.peak_flops

    def step(self, is_training: bool) -> StepDefinition:
        recipe = self.recipe
        numerics = (self.seed, self.precision, self.recompute, recipe.num_train_steps)
        splits = bool(recipe.settings.split_weights)
        settings = GraphSettings(self.config, is_training, self.backend.plan, *numerics, splits)
        if not is_training:
            return StepDefinition(self.task, settings, replace(self.batching, micro_batches=1))
        # A job's other settings, such as its folder, must not tell equal steps apart.
        own = OptimizerSettings(**{name: getattr(recipe.settings, name) for name in declared(OptimizerSettings)})
        return StepDefinition(self.task, settings, self.batching, replace(recipe, settings=own))
