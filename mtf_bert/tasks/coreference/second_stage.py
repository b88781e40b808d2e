"""Coreference's second stage: trains the cluster ranker on the host, over the frozen mention ranker."""

import itertools
from collections.abc import Callable, Mapping

from mtf_bert.graph.task import Task, Trained
from mtf_bert.messages import say
from mtf_bert.tasks.coreference.agent import Agent
from mtf_bert.tasks.coreference.learning_to_search import learn

_DOCUMENTS_A_PASS = 256  # their outputs are all padded to the longest


def train_cluster_ranker(
    trained: Trained, epochs: int, examination: Task, score: Callable[[list[list[int]]], Mapping[str, float]]
) -> tuple[Agent, list[dict[str, float]]]:
    """Returns the agent of the best epoch, and each epoch's results. Epoch 0 is the mention ranker.

    `examination` predicts each document's `Evidence`, and `score` takes the links of each evaluation document.
    Without such documents, the last epoch counts as the best.
    """
    documents, seed = [*trained.train_examples, *trained.eval_examples], trained.seed
    parts = (documents[start : start + _DOCUMENTS_A_PASS] for start in range(0, len(documents), _DOCUMENTS_A_PASS))
    found = [each for part in parts for each in trained.predict(examination, part)]
    train, dev = found[: len(trained.train_examples)], found[len(trained.train_examples) :]
    best = untrained = Agent.untrained(seed)
    history: list[dict[str, float]] = []
    for epoch, (agent, risk) in enumerate(itertools.chain([(untrained, None)], learn(untrained, train, epochs, seed))):
        results = {} if risk is None else {"risk": risk}
        if dev:
            results |= score([agent.links(each) for each in dev])
        if not dev or all(results["eval_conll_f1"] > earlier["eval_conll_f1"] for earlier in history):
            best = agent
        history.append({"epoch": epoch, **results})
        shown = [f"{name} {results[name]:.4f}" for name in ("risk", "eval_conll_f1") if name in results]
        if shown:
            say(f"Cluster ranking, epoch {epoch} of {epochs}: {', '.join(shown)}")
    return best, history
