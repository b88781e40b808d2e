"""Everything that the `model_fn` needs to know."""

from dataclasses import dataclass, field

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.optim.schedule import Recipe
from mtf_bert.sharding.backend import Backend
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.training.monitor import Monitor
from mtf_bert.training.saving import Saving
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
    saving: Saving = field(default_factory=Saving)
    source: Source | None = None
    """This supplies the initial weights, until the folder has a checkpoint."""
    monitor: Monitor | None = None
    batching: Batching = field(default_factory=Batching)
    recompute: bool = False
    local_start: bool = False
