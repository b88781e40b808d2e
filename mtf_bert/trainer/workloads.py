"""From a command's settings to what the planner prices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.training import predictions_per_example
from mtf_bert.graph.task import Task
from mtf_bert.objectives.objective import Objective
from mtf_bert.objectives.registry import OBJECTIVES
from mtf_bert.planner.workload import Workload
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.registry import kind_of_head


def _task_named(name: str, values: Mapping[str, Any]) -> Objective | HeadTask:
    if name in OBJECTIVES:
        return OBJECTIVES[name].of(values)
    head = Head(name, tuple(map(str, range(values.get("num_labels", 2)))))
    return kind_of_head(head).task_class()("task", head, TaskSettings())


def make_workload(config: BertConfig, task: Task | None = None, objective: str = "mlm", **values: Any) -> Workload:
    """Takes the `values` that it knows. A fine-tuning `task` is priced at its worst, with a head on every token."""
    priced = task if isinstance(task, Objective) else _task_named("tagging" if task else objective, values)
    own = {each.name: values[each.name] for each in dataclasses.fields(Workload) if values.get(each.name) is not None}
    return Workload(config=config, task=priced, extra_encoders=(task or priced).extra_encoders(config), **own)


def workload_of(settings: Any, config: BertConfig, task: Task | None = None) -> Workload:
    values = dict(vars(settings))
    most_masked = max(getattr(settings, "training_mask_probs", [values.get("mask_prob", 1)]))
    values["max_predictions_per_seq"] = predictions_per_example(
        settings.max_seq_length, most_masked, values.get("max_predictions_per_seq")
    )
    values["packs_rows"] = "objective" not in values and settings.pack
    values["other_batch_sizes"] = tuple(filter(None, map(values.get, ("eval_batch_size", "predict_batch_size"))))
    return make_workload(config, task, **values)
