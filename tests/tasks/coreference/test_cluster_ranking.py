import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert.ops import MASKED
from mtf_bert.tasks.coreference.agent import Agent, Evidence, ranked_links, turns
from mtf_bert.tasks.coreference.features import PAIR_STATE_SIZE
from mtf_bert.tasks.coreference.learning_to_search import Expert, explore, learn, risk
from tests.support.coreference import b_cubed


def evidence(seed, count=24, candidates=6):
    """The scores are noise. Only the pairs' states tell which pairs corefer."""
    random = np.random.default_rng(seed)
    own, truth = np.arange(count)[:, None], random.integers(1, 5, count)
    back = np.where(np.arange(1, candidates + 1) <= own, np.arange(1, candidates + 1), 0)
    scores = np.where(np.pad(back, [(0, 0), (1, 0)], constant_values=1), random.normal(0, 0.3, (count, 7)), MASKED)
    states = random.uniform(0, 0.3, (count, candidates, PAIR_STATE_SIZE))
    states[..., :8] += 3 * (truth[own - back] == truth[own])[..., None]
    states[..., 8:16] += 3 * (truth[own - back] != truth[own])[..., None]
    return Evidence(scores, back, states, np.zeros(count, int), truth)


def test_an_untrained_agent_finds_the_mention_rankers_clusters():
    each = evidence(0)
    firsts = []
    for number, link in enumerate(ranked_links(each.scores, each.back)):
        firsts.append(firsts[link] if link < number else number)
    assert Agent.untrained(0).links(each) == firsts and 1 < len(set(firsts)) < 12


def test_the_surest_link_comes_first():
    each = evidence(1)
    each.scores[9, 3] = 50
    assert turns(each)[0][:2] == (9, [6])


def test_a_roll_out_gives_the_b_cubed_of_a_greedy_search_with_the_scorer():
    each = evidence(2, count=14)
    first, *later = turns(each)
    for target in first.targets:
        links = list(range(14))
        links[first.mention] = target
        for turn in later:
            tried = ([*links[: turn.mention], option, *links[turn.mention + 1 :]] for option in turn.targets)
            links = max(tried, key=lambda links: round(b_cubed(each.clusters, links), 9))
        found = Expert(each.clusters.tolist()).roll_out(first.mention, target, later)
        assert found == pytest.approx(14 * b_cubed(each.clusters, links))


def test_the_risks_gradient():
    random, agent = np.random.default_rng(0), Agent.untrained(0)
    agent.output += random.normal(0, 0.3, agent.output.shape)
    lessons = explore(agent, evidence(3), 0.5, random)
    value, gradients = risk(agent, lessons)
    steps = [random.normal(0, 1e-7, each.shape) for each in gradients]
    moved, _ = risk(Agent(agent.hidden + steps[0], agent.output + steps[1]), lessons)
    assert_allclose(moved - value, sum((a * b).sum() for a, b in zip(steps, gradients, strict=True)), rtol=1e-3)


def test_the_agent_learns_what_the_ranker_missed():
    def score(agent):
        return np.mean([b_cubed(each.clusters, agent.links(each)) for each in map(evidence, range(100, 105))])

    *_, (trained, _) = learn(Agent.untrained(0), [evidence(seed, count=14) for seed in range(8)], 4, seed=0)
    assert score(trained) > score(Agent.untrained(0)) + 0.2
