"""Trains the cluster-ranking agent by learning to search."""

import copy
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import numpy as np

from mtf_bert.tasks.coreference.agent import Agent, Clustering, Evidence, State, Turn, play, turns

_EXPERT_DECAY = 0.5
_STATES_A_DOCUMENT, _MEMORY = 24, 20_000
_BATCH, _UPDATES_A_DOCUMENT, _RATE = 64, 8, 1e-3
_MOST_COST = 8.0


class Expert:
    """Knows the gold clusters, and takes whichever action leaves B-cubed highest."""

    def __init__(self, truth: Sequence[int]) -> None:
        self._sizes = Counter(truth)
        self._parents = list(range(len(truth)))
        # By first mention: the count of each true cluster, the size, and the sum of the squared counts.
        self._clusters = [({each: 1}, 1, 1) for each in truth]
        self._precise, self._recalled = float(len(truth)), float(len(self._sizes))

    def copy(self) -> "Expert":
        twin = copy.copy(self)
        vars(twin).update(_parents=self._parents.copy(), _clusters=self._clusters.copy())
        return twin

    def _first(self, mention: int) -> int:
        parents = self._parents
        while parents[mention] != mention:
            parents[mention] = parents[parents[mention]]
            mention = parents[mention]
        return mention

    def _after(self, mention: int, into: int) -> tuple[float, float, int]:
        """Returns the numerators of precision and recall after a merge, and the new cluster's sum of squared counts."""
        if into == mention:
            return self._precise, self._recalled, 0
        (ours, size, squares), (theirs, their_size, their_squares) = self._clusters[mention], self._clusters[into]
        merged, recalled = squares + their_squares, self._recalled
        for cluster in ours.keys() & theirs.keys():
            merged += 2 * ours[cluster] * theirs[cluster]
            recalled += 2 * ours[cluster] * theirs[cluster] / self._sizes[cluster]
        change = merged / (size + their_size) - squares / size - their_squares / their_size
        return self._precise + change, recalled, merged

    def reward(self, mention: int = 0, into: int = 0) -> float:
        """Returns B-cubed F1 times the number of mentions, either now or after the given merge."""
        precise, recalled, _ = self._after(mention, into)
        return 2 * precise * recalled / (precise + recalled)

    def merge(self, mention: int, into: int) -> None:
        if into != mention:
            self._precise, self._recalled, squares = self._after(mention, into)
            (ours, size, _), (theirs, their_size, _) = self._clusters[mention], self._clusters[into]
            counts = theirs | {cluster: count + theirs.get(cluster, 0) for cluster, count in ours.items()}
            self._parents[mention], self._clusters[into] = into, (counts, size + their_size, squares)

    def choose(self, turn: Turn) -> int:
        options = dict.fromkeys(map(self._first, turn.targets))
        return (
            max(options, key=lambda into: self.reward(turn.mention, into)) if len(options) > 1 else next(iter(options))
        )

    def roll_out(self, mention: int, into: int, later: Sequence[Turn]) -> float:
        """Returns the final reward if this action is taken, and the expert takes all the `later` turns."""
        future = self.copy()
        future.merge(mention, into)
        for turn in later:
            future.merge(turn.mention, future.choose(turn))
        return future.reward()


def explore(
    agent: Agent, evidence: Evidence, expert_share: float, random: np.random.Generator
) -> list[tuple[State, np.ndarray]]:
    """Plays a document with a mix of the two policies. Returns some of the states, with each action's cost."""
    order, expert = turns(evidence), Expert(evidence.clusters.tolist())
    open_turns = [number for number, turn in enumerate(order) if turn.targets[1:]]
    studied, lessons, replayed = set(random.permutation(open_turns)[:_STATES_A_DOCUMENT].tolist()), [], 0

    def policy(number: int, clustering: Clustering, actions: dict[int, float]) -> int:
        nonlocal replayed
        for turn in order[replayed:number]:  # these had no choice
            expert.merge(turn.mention, expert.choose(turn))
        mention, replayed = order[number].mention, number + 1
        state = clustering.state(mention, actions)
        if number in studied:
            rewards = np.array([expert.roll_out(mention, into, order[number + 1 :]) for into in actions])
            lessons.append((state, np.minimum(rewards.max() - rewards, _MOST_COST)))
        follows = random.random() < expert_share
        into = expert.choose(order[number]) if follows else list(actions)[agent.scores(state).argmax()]
        expert.merge(mention, into)
        return into

    play(evidence, order, policy)
    return lessons


def risk(agent: Agent, lessons: Sequence[tuple[State, np.ndarray]]) -> tuple[float, list[np.ndarray]]:
    """Returns the mean expected cost under a softmax of the agent's scores, and its gradients."""
    state = State(*map(np.concatenate, zip(*(state for state, _ in lessons), strict=True)))
    costs, counts = np.concatenate([costs for _, costs in lessons]), [len(costs) for _, costs in lessons]
    starts = np.cumsum([0, *counts[:-1]])

    def by_state(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(reduce.reduceat(values, starts), counts)

    scores, hidden = agent.scores(state), np.tanh(state.features @ agent.hidden)
    odds = np.exp(scores - by_state(np.maximum, scores))
    chances = odds / by_state(np.add, odds)
    slopes = chances * (costs - by_state(np.add, chances * costs)) / len(lessons)
    of_hidden = state.features.T @ (slopes[:, None] * agent.output * (1 - hidden**2))
    return float(chances @ costs / len(lessons)), [of_hidden, slopes @ hidden]


def learn(agent: Agent, documents: Sequence[Evidence], epochs: int, seed: int) -> Iterator[tuple[Agent, float]]:
    """Trains the agent. After each epoch, it yields a copy of the agent and its risk over the replay memory."""
    random, agent = np.random.default_rng(seed), copy.deepcopy(agent)
    memory: deque[tuple[State, np.ndarray]] = deque(maxlen=_MEMORY)
    squares, updates = [np.zeros_like(agent.hidden), np.zeros_like(agent.output)], 0
    for epoch in range(epochs):
        for number in random.permutation(len(documents)):
            memory += explore(agent, documents[number], _EXPERT_DECAY ** (epoch + 1), random)
            for _ in range(_UPDATES_A_DOCUMENT if memory else 0):
                _, gradients = risk(agent, [memory[each] for each in random.integers(len(memory), size=_BATCH)])
                updates += 1
                for weights, square, gradient in zip((agent.hidden, agent.output), squares, gradients, strict=True):
                    square += (gradient**2 - square) / min(updates, 100)  # RMSProp
                    weights -= _RATE * gradient / (np.sqrt(square) + 1e-8)
        yield copy.deepcopy(agent), risk(agent, list(memory))[0] if memory else 0.0
