"""The task that goes with a stored head."""

from typing import Any

from mtf_bert.config.coreference import CoreferenceSettings
from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.using import PredictionOptions
from mtf_bert.tasks.classification import Classification
from mtf_bert.tasks.coreference.agent_file import find_agent
from mtf_bert.tasks.coreference.task import Coreference
from mtf_bert.tasks.squad import Squad
from mtf_bert.tasks.tagging import Tagging
from mtf_bert.training.task import Task
from mtf_bert.weights.source import Source


def extras_of(source: Source, name: str, head: Head) -> Any:
    """Reads what a head keeps beside its weights."""
    return find_agent(source, name) if head.kind == "coreference" else None


def task_for(name: str, head: Head, settings: TaskSettings | PredictionOptions, length: int, extras: Any) -> Task:
    if head.kind == "coreference":
        own = settings if isinstance(settings, TaskSettings) else CoreferenceSettings(mentions=settings.mentions)
        return Coreference(name, head, length, own, extras and extras.choose(settings.cluster_ranking))
    if head.kind == "squad":
        return Squad(name, head, settings)
    return (Tagging if head.kind == "tagging" else Classification)(name, head, settings.doc_stride)
