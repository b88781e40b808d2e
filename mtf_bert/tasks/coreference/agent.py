"""Cluster ranking: an agent that visits mentions, easiest first, and merges each one's cluster with an earlier one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtf_bert.tasks.coreference.cues import FEMALE, MALE, PLURAL
from mtf_bert.tasks.coreference.features import PAIR_STATE_SIZE

_MARGIN, _MOST_CHOICES = 1.0, 5
_SHARPNESS = 4.0  # a margin of 1 is a sure choice to the ranker, and so should be to a softmax
_HIDDEN, _FEATURES = 32, 2 * PAIR_STATE_SIZE + 8


class Evidence(NamedTuple):
    """Holds the frozen mention ranker's outputs for a document. Each array's first axis is the mention."""

    scores: np.ndarray
    back: np.ndarray
    pair_states: np.ndarray
    genders: np.ndarray
    clusters: np.ndarray
    """The gold clusters, which only training reads."""


class Turn(NamedTuple):
    """Holds a mention and its candidate antecedents, best first. A link to itself means that it passes."""

    mention: int
    targets: list[int]
    scores: list[float]


class State(NamedTuple):
    """Describes one decision of the agent, with a row for each action."""

    scores: np.ndarray
    features: np.ndarray


def _targets(back: np.ndarray) -> np.ndarray:
    return np.arange(len(back))[:, None] - np.pad(back, [(0, 0), (1, 0)])


def ranked_links(scores: np.ndarray, back: np.ndarray) -> list[int]:
    """Returns each mention's best antecedent, or the mention itself if it has none."""
    return _targets(back)[np.arange(len(back)), scores[: len(back)].argmax(1)].tolist()


def turns(evidence: Evidence) -> list[Turn]:
    """Returns the turns, most confident link first. Choices that score far below a mention's best are left out."""
    scores, targets, found = evidence.scores, _targets(evidence.back), []
    for mention in np.argsort(scores[:, 0] - scores[:, 1:].max(1), kind="stable").tolist():
        own = scores[mention]
        kept = [each for each in np.argsort(-own, kind="stable")[:_MOST_CHOICES] if own[each] >= own.max() - _MARGIN]
        found.append(Turn(mention, targets[mention, kept].tolist(), own[kept].tolist()))
    return found


class Clustering:
    """Tracks clusters, each named by its first mention. Until its turn, a mention is the first of its cluster."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._antecedents = evidence, _targets(evidence.back)[:, 1:]
        self.firsts = np.arange(len(evidence.back))
        self._members = {mention: [mention] for mention in self.firsts.tolist()}

    def actions(self, turn: Turn) -> dict[int, float]:
        """Returns each cluster that the mention can join, with the score of its best link into that cluster."""
        found: dict[int, float] = {}
        for target, score in zip(turn.targets, turn.scores, strict=True):
            found.setdefault(int(self.firsts[target]), score)
        return found

    def merge(self, mention: int, into: int) -> None:
        if into != mention:
            self.firsts[self._members[mention]] = into
            self._members[into] += self._members.pop(mention)

    def _pairs(self, later: int, earlier: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mention and the candidate's number for each scored pair between the two clusters."""
        members = np.array(self._members[later])
        rows, candidates = np.nonzero(self.firsts[self._antecedents[members]] == earlier)
        return members[rows], candidates

    def _features(self, mention: int, other: int) -> np.ndarray:
        evidence = self._evidence
        if other == mention:
            return np.zeros(_FEATURES, np.float32)
        rows, candidates = map(
            np.concatenate, zip(self._pairs(mention, other), self._pairs(other, mention), strict=True)
        )
        states = evidence.pair_states[rows, candidates]
        margins = np.tanh((evidence.scores[rows, candidates + 1] - evidence.scores[rows].max(1)) / _MARGIN)
        ours, theirs = (evidence.genders[self._members[each]] for each in (mention, other))
        shares = np.array([[np.mean(each == gender) for gender in (MALE, FEMALE, PLURAL)] for each in (ours, theirs)])
        agreement = shares[0] @ shares[1]
        clash = shares[0].sum() * shares[1].sum() - agreement
        sizes = np.log([len(ours), len(theirs), len(rows)]) / 2
        summaries = [1.0, margins.mean(), margins.min(), 3 * agreement, 3 * clash, *sizes]
        return np.concatenate([np.log1p(states.max(0)), np.log1p(states.mean(0)), summaries], dtype=np.float32)

    def state(self, mention: int, actions: Mapping[int, float]) -> State:
        return State(np.array([*actions.values()]), np.stack([self._features(mention, each) for each in actions]))


Policy = Callable[[int, Clustering, dict[int, float]], int]
"""A policy maps the turn's number, the clustering and the possible actions to the action taken."""


def play(evidence: Evidence, order: list[Turn], policy: Policy) -> list[int]:
    """Runs a policy over a document, and returns the first mention of each mention's cluster.

    The policy is called only where there is a choice.
    """
    clustering = Clustering(evidence)
    for number, turn in enumerate(order):
        actions = clustering.actions(turn)
        clustering.merge(turn.mention, policy(number, clustering, actions) if len(actions) > 1 else next(iter(actions)))
    return clustering.firsts.tolist()


@dataclass
class Agent:
    """Scores an action as the ranker's score, plus a correction from the pooled pairs of the two clusters."""

    hidden: np.ndarray
    output: np.ndarray

    @classmethod
    def untrained(cls, seed: int) -> "Agent":
        """Returns an agent whose correction is zero, and so decides as the ranker does."""
        return cls(np.random.default_rng(seed).normal(0, _FEATURES**-0.5, (_FEATURES, _HIDDEN)), np.zeros(_HIDDEN))

    def scores(self, state: State) -> np.ndarray:
        return _SHARPNESS * state.scores + np.tanh(state.features @ self.hidden) @ self.output

    def links(self, evidence: Evidence) -> list[int]:
        order = turns(evidence)

        def best(number: int, clustering: Clustering, actions: dict[int, float]) -> int:
            return list(actions)[self.scores(clustering.state(order[number].mention, actions)).argmax()]

        return play(evidence, order, best)
