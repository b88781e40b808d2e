"""Each loss, against its formula written out for one mention at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from mtf_bert.compat import mtf, tf
from mtf_bert.ops import MASKED
from mtf_bert.tasks.coreference.objectives import Objectives
from mtf_bert.tasks.coreference.proposals import WIDTHS, likely_mentions, span_losses
from mtf_bert.tasks.coreference.rewards import regrets
from mtf_bert.tasks.coreference.settings import OBJECTIVES
from tests.support.coreference import b_cubed

COUNTS, PADDED, CHOICES, COSTS = (13, 7), 14, 5, (0.8, 0.4, 1.0)


def computed(build, **arrays):
    """Each array comes with the names of its dimensions."""
    with tf.Graph().as_default(), tf.Session() as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        tensors = {
            key: mtf.import_tf_tensor(mesh, tf.constant(x), list(map(mtf.Dimension, names.split(), x.shape)))
            for key, (x, names) in arrays.items()
        }
        results = build(**tensors)
        lowering = mtf.Lowering(mesh.graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])})
        return session.run({name: lowering.export_to_tf_tensor(x) for name, x in results.items()})


@pytest.fixture(scope="module")
def case():
    random = np.random.default_rng(0)
    own, back = np.arange(PADDED)[:, None], np.arange(CHOICES)
    is_real = own < np.array(COUNTS)[:, None, None]
    exists = (back == 0) | ((back <= own) & is_real)
    scores = np.where(exists, random.normal(0, 1, exists.shape), MASKED).astype(np.float32)
    targets = np.where(exists, own - back, own).astype(np.int32)
    clusters = (random.integers(1, 5, (2, PADDED)) * is_real[..., 0]).astype(np.int32)

    def build(scores, targets, clusters):
        objectives = Objectives(scores, targets, clusters, COSTS)
        losses = {name: getattr(objectives, name)() for name in OBJECTIVES}
        slopes = {f"{name} slope": mtf.gradients([mtf.reduce_sum(x)], [scores])[0] for name, x in losses.items()}
        return losses | slopes | {"regrets": regrets(scores, targets, clusters)}

    each = "batch mentions choice"
    found = computed(build, scores=(scores, each), targets=(targets, each), clusters=(clusters, "batch mentions"))
    return scores.astype(float), targets, clusters, found


def mentions_of(case):
    scores, targets, clusters, _ = case
    for document, count in enumerate(COUNTS):
        truth = clusters[document, :count]
        links = [targets[document, n, scores[document, n].argmax()] for n in range(count)]
        for n in range(count):
            options = targets[document, n, : n + 1]
            rewards = np.array([count * b_cubed(truth, [*links[:n], each, *links[n + 1 :]]) for each in options])
            right = (truth[options] == truth[n]) & (options < n)
            right[0] = not right.any()
            yield (document, n), scores[document, n, : n + 1], right, rewards.max() - rewards


def by_formula(name, scores, right, regret):
    def minus_log_sigmoid(x):
        return np.logaddexp(0, -x)

    if name == "all_pairs":
        return minus_log_sigmoid(np.where(right, scores, -scores)).sum() / CHOICES**0.5
    if name == "top_pairs":
        return minus_log_sigmoid(scores[right].max()) + minus_log_sigmoid(-scores[~right].max(initial=-np.inf))
    if name == "likelihood":
        return logsumexp(scores) - logsumexp(scores[right])
    if name == "reward_rescaling":
        return (np.minimum(regret, 4) * (1 + scores - scores[regret < 1e-6].max())).max()
    costs = np.array([COSTS[0], *[COSTS[1] if right[0] else COSTS[2]] * (len(scores) - 1)]) * ~right
    return (costs * (1 + scores - scores[right].max())).max()


def test_regrets_are_what_the_scorer_finds_after_changing_one_link(case):
    assert max(regret.max() for *_, regret in mentions_of(case)) > 1
    for place, scores, _, regret in mentions_of(case):
        assert_allclose(case[-1]["regrets"][place][: len(scores)], regret, atol=1e-4)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_loss_and_its_gradient(case, name):
    for place, scores, right, regret in mentions_of(case):
        loss = by_formula(name, scores, right, regret)
        slopes = [(by_formula(name, scores + step, right, regret) - loss) / 1e-6 for step in np.eye(len(scores)) * 1e-6]
        assert case[-1][name][place] == pytest.approx(loss, abs=1e-4)
        assert_allclose(case[-1][f"{name} slope"][place], np.pad(slopes, (0, CHOICES - len(slopes))), atol=1e-3)


def test_the_span_loss_is_binary_cross_entropy_without_mentions_that_are_no_span():
    logits = np.random.default_rng(0).normal(0, 1, (1, 30, WIDTHS.size)).astype(np.float32)
    logits[0, 5, 2:] = MASKED  # the sentence ends
    first, last, is_mention = np.array([[[0, 3, 3, 5, 0]], [[0, 6, 25, 8, 0]], [[1, 1, 1, 1, 0]]], np.int32)
    labels, each = np.zeros_like(logits), "batch mentions"
    labels[0, 0, 0] = labels[0, 3, 3] = 1
    found = computed(
        lambda **tensors: {"loss": span_losses(**tensors)},
        logits=(logits, f"batch words {WIDTHS.name}"),
        first=(first, each),
        last=(last, each),
        is_mention=(is_mention.astype(np.float32), each),
    )
    assert found["loss"][0] == pytest.approx(np.logaddexp(0, np.where(labels, -logits, logits)).sum(), rel=1e-5)


def test_proposed_mentions_nest_and_do_not_cross():
    logits = np.full((9, WIDTHS.size), -5.0)
    for (start, end), logit in {(0, 3): 2, (2, 5): 1, (1, 2): 0.9, (0, 6): 0.8, (4, 8): 0.7, (6, 7): 3}.items():
        logits[start, end - start - 1] = logit
    assert likely_mentions(logits) == [(0, 3), (0, 6), (1, 2), (6, 7)]
