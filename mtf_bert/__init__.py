"""BERT split over many devices with Mesh-TensorFlow.

The names below are the public surface. Each loads on first use, so importing this package loads no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mtf_bert import process  # noqa: F401 - it notes the time

__version__ = "0.5.0"

_HOMES = {
    "BertConfig": "config.bert_config",
    "BertModel": "model.bert_model",
    "ExtraEncoder": "config.extra_encoder",
    "Loss": "graph.loss",
    "Pretrained": "commands.pretrained",
    "QuickMeshImpl": "backends.quick_mesh",
    "RunResult": "run_setup.request",
    "Task": "graph.task",
    "TaskOutput": "graph.task",
    "distill": "distillation.job",
    "finetune": "finetuning.job",
    "load": "commands.inference",
    "SimulatedTPU": "backends.simulator",
    "UserError": "messages",
    "create_optimizer": "optim.update",
    "pretrain": "pretraining.job",
    "register_layout": "layout.registry",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from mtf_bert.backends.quick_mesh import QuickMeshImpl as QuickMeshImpl
    from mtf_bert.backends.simulator import SimulatedTPU as SimulatedTPU
    from mtf_bert.commands.inference import load as load
    from mtf_bert.commands.pretrained import Pretrained as Pretrained
    from mtf_bert.config.bert_config import BertConfig as BertConfig
    from mtf_bert.config.extra_encoder import ExtraEncoder as ExtraEncoder
    from mtf_bert.distillation.job import distill as distill
    from mtf_bert.finetuning.job import finetune as finetune
    from mtf_bert.graph.loss import Loss as Loss
    from mtf_bert.graph.task import Task as Task
    from mtf_bert.graph.task import TaskOutput as TaskOutput
    from mtf_bert.layout.registry import register_layout as register_layout
    from mtf_bert.messages import UserError as UserError
    from mtf_bert.model.bert_model import BertModel as BertModel
    from mtf_bert.optim.update import create_optimizer as create_optimizer
    from mtf_bert.pretraining.job import pretrain as pretrain
    from mtf_bert.run_setup.request import RunResult as RunResult


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
