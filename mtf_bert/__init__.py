"""BERT split over many devices with Mesh-TensorFlow.

The names below are the public surface. Each loads on first use, so importing this package loads no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mtf_bert import process  # noqa: F401 - it notes the time

__version__ = "0.4.0"

_HOMES = {
    "BertConfig": "config.bert_config",
    "BertModel": "model.bert_model",
    "Loss": "training.task",
    "Pretrained": "jobs.pretrained",
    "QuickMeshImpl": "sharding.quick_mesh",
    "RunResult": "runs.request",
    "Task": "training.task",
    "TaskOutput": "training.task",
    "finetune": "jobs.finetuning.job",
    "load": "jobs.inference",
    "SimulatedTPU": "sharding.simulator",
    "UserError": "messages",
    "create_optimizer": "optim.update",
    "pretrain": "jobs.pretraining.job",
    "register_layout": "layout.registry",
}
__all__ = [
    "BertConfig",
    "BertModel",
    "Loss",
    "Pretrained",
    "QuickMeshImpl",
    "RunResult",
    "SimulatedTPU",
    "Task",
    "TaskOutput",
    "UserError",
    "create_optimizer",
    "finetune",
    "load",
    "pretrain",
    "register_layout",
]

if TYPE_CHECKING:
    from mtf_bert.config.bert_config import BertConfig
    from mtf_bert.jobs.finetuning.job import finetune
    from mtf_bert.jobs.inference import load
    from mtf_bert.jobs.pretrained import Pretrained
    from mtf_bert.jobs.pretraining.job import pretrain
    from mtf_bert.layout.registry import register_layout
    from mtf_bert.messages import UserError
    from mtf_bert.model.bert_model import BertModel
    from mtf_bert.optim.update import create_optimizer
    from mtf_bert.runs.request import RunResult
    from mtf_bert.sharding.quick_mesh import QuickMeshImpl
    from mtf_bert.sharding.simulator import SimulatedTPU
    from mtf_bert.training.task import Loss, Task, TaskOutput


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
