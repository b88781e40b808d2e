"""The cluster-ranking agent's file. It lies beside the checkpoints, and fits the weights of only one of them."""

import hashlib
import os

import numpy as np

from mtf_bert.config.shapes import head_scope
from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_versioned, write_json
from mtf_bert.tasks.coreference.agent import Agent
from mtf_bert.weights.source import Source

_NAME, _FORMAT, _VERSION = "cluster_ranker.json", "mtf-bert cluster ranker", 1


def _path(source: Source) -> str:
    return files.join(os.path.dirname(source.name), _NAME)


def _fingerprint(source: Source, head: str) -> str:
    stored = source.tensors().get(f"{head_scope(head)}/pairs/hidden/kernel")
    return hashlib.sha256(stored.read().tobytes()).hexdigest() if stored else ""


def save_agent(agent: Agent, source: Source, head: str, history: list[dict[str, float]]) -> None:
    described = {"format": _FORMAT, "format_version": _VERSION, "checkpoint": os.path.basename(source.name)}
    weights = {"hidden": agent.hidden.tolist(), "output": agent.output.tolist()}
    write_json(_path(source), described | {"fingerprint": _fingerprint(source, head), "history": history} | weights)


def trained_epochs(source: Source, head: str) -> int:
    """For how long an agent has been trained on these weights."""
    stored = read_versioned(_path(source), _FORMAT, _VERSION) if files.exists(_path(source)) else {}
    return len(stored.get("history", ())) - 1 if stored.get("fingerprint") == _fingerprint(source, head) else 0


def load_agent(source: Source, head: str, is_wanted: bool | None) -> Agent | None:
    """`is_wanted` is None to take one if there is one."""
    path = _path(source)
    if is_wanted is False or not (is_wanted or files.exists(path)):
        return None
    if not files.exists(path):
        raise UserError(f"{source.name} has no cluster ranker. Train one with --cluster_epochs, or leave the flag out.")
    stored = read_versioned(path, _FORMAT, _VERSION)
    if stored.get("fingerprint") != _fingerprint(source, head):
        problem = f"the cluster ranker fits {stored.get('checkpoint')}, not {source.name}"
        fix = "Use that checkpoint, such as RUN/best: in `predict`, or as the --init_checkpoint of another folder."
        if is_wanted:
            raise UserError(f"{problem}. {fix}")
        warn(f"{problem}, so only mentions are ranked. {fix}")
        return None
    try:
        agent, blank = Agent(np.array(stored["hidden"], float), np.array(stored["output"], float)), Agent.untrained(0)
        if (agent.hidden.shape, agent.output.shape) == (blank.hidden.shape, blank.output.shape):
            return agent
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(f"{path} is damaged. Copy it again, or remove it and train with --cluster_epochs.")
