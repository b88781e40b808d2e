"""All that a step's graph is built from."""

from dataclasses import dataclass

from mtf_bert.graph.context import GraphSettings
from mtf_bert.graph.task import Task
from mtf_bert.graph.task_graph import Batching
from mtf_bert.optim.schedule import Recipe


@dataclass(frozen=True)
class StepDefinition:
    """A written program is found again by this, so a graph must depend on nothing else."""

    task: Task
    settings: GraphSettings
    batching: Batching
    recipe: Recipe | None = None
    """None for a step that only computes outputs."""
