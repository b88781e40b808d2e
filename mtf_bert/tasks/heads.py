"""The task that goes with a stored head."""

from mtf_bert.config.finetuning import AnswerSettings
from mtf_bert.config.heads import Head
from mtf_bert.tasks.classification import Classification
from mtf_bert.tasks.squad import Squad
from mtf_bert.tasks.tagging import Tagging
from mtf_bert.training.task import Task


def task_for(name: str, head: Head, settings: AnswerSettings) -> Task:
    if head.kind == "squad":
        return Squad(name, head, settings)
    return (Tagging if head.kind == "tagging" else Classification)(name, head, settings.doc_stride)
