"""The task that goes with a stored head."""

from mtf_bert.config.coreference import CoreferenceSettings
from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.using import PredictionOptions
from mtf_bert.tasks.classification import Classification
from mtf_bert.tasks.coreference.agent_file import load_agent
from mtf_bert.tasks.coreference.task import Coreference
from mtf_bert.tasks.squad import Squad
from mtf_bert.tasks.tagging import Tagging
from mtf_bert.training.task import Task
from mtf_bert.weights.source import Source


def task_for(
    name: str, head: Head, settings: TaskSettings | PredictionOptions, length: int, trained: Source | None
) -> Task:
    """`trained` holds the weights, unless they are about to change."""
    if head.kind == "coreference":
        own = settings if isinstance(settings, TaskSettings) else CoreferenceSettings(mentions=settings.mentions)
        agent = load_agent(trained, name, settings.cluster_ranking) if trained else None
        return Coreference(name, head, length, own, agent)
    if head.kind == "squad":
        return Squad(name, head, settings)
    return (Tagging if head.kind == "tagging" else Classification)(name, head, settings.doc_stride)
