"""The cluster-ranking agent's file. It lies beside the checkpoints, and fits the weights of only one of them."""

import hashlib
import os
from typing import NamedTuple

import numpy as np

from mtf_bert import world
from mtf_bert.config.variable_names import head_scope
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


@world.on_first
def save_agent(agent: Agent, source: Source, head: str, history: list[dict[str, float]]) -> None:
    described = {"format": _FORMAT, "format_version": _VERSION, "checkpoint": os.path.basename(source.name)}
    weights = {"hidden": agent.hidden.tolist(), "output": agent.output.tolist()}
    write_json(_path(source), described | {"fingerprint": _fingerprint(source, head), "history": history} | weights)


@world.on_first
def trained_epochs(source: Source, head: str) -> int:
    """Returns how many epochs an agent has been trained for on these weights."""
    stored = read_versioned(_path(source), _FORMAT, _VERSION) if files.exists(_path(source)) else {}
    return len(stored.get("history", ())) - 1 if stored.get("fingerprint") == _fingerprint(source, head) else 0


class FoundAgent(NamedTuple):
    """Holds the agent that was found beside a checkpoint, or the reason that there is none."""

    agent: Agent | None
    error: str = ""
    warning: str = ""
    is_damaged: bool = False

    def choose(self, is_wanted: bool | None) -> Agent | None:
        """Returns the agent to use, if any. If `is_wanted` is None, it is used wherever there is one."""
        if is_wanted is False:
            return None
        if self.error and (is_wanted or self.is_damaged):
            raise UserError(self.error)
        if self.warning:
            warn(self.warning)
        return self.agent


def find_agent(source: Source, head: str) -> FoundAgent:
    path = _path(source)
    if not files.exists(path):
        fix = "Train one with --cluster_epochs, or leave the flag out."
        return FoundAgent(None, f"{source.name} has no cluster ranker. {fix}")
    error = f"{path} is damaged. Copy it again, or remove it and train with --cluster_epochs."
    try:
        stored = read_versioned(path, _FORMAT, _VERSION)
        if stored.get("fingerprint") != _fingerprint(source, head):
            problem = f"the cluster ranker fits {stored.get('checkpoint')}, not {source.name}"
            fix = "Use that checkpoint, such as RUN/best: in `predict`, or as the --init_checkpoint of another folder."
            return FoundAgent(None, f"{problem}. {fix}", f"{problem}, so only mentions are ranked. {fix}")
        agent, blank = Agent(np.array(stored["hidden"], float), np.array(stored["output"], float)), Agent.untrained(0)
        if (agent.hidden.shape, agent.output.shape) == (blank.hidden.shape, blank.output.shape):
            return FoundAgent(agent)
    except UserError as refusal:
        error = str(refusal)
    except (KeyError, TypeError, ValueError):
        pass
    return FoundAgent(None, error, is_damaged=True)
