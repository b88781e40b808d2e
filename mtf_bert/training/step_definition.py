"""All that a step's graph is built from."""

from dataclasses import dataclass

from mtf_bert.optim.schedule import Recipe
from mtf_bert.training.context import GraphSettings
from mtf_bert.training.task import Task
from mtf_bert.training.task_graph import Batching


@dataclass(frozen=True)
class StepDefinition:
    """A written program is found again by this, so a graph must depend on nothing else."""

    task: Task
    settings: GraphSettings
    batching: Batching
    recipe: Recipe | None = None
    """None for a step that only computes outputs."""
