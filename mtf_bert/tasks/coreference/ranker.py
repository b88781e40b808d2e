"""The mention ranker: a score for each candidate antecedent of a mention, and one for having none."""

from typing import NamedTuple

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.graph.context import Inputs
from mtf_bert.tasks.coreference.features import CANDIDATES, MENTION_FEATURES, PAIR_FEATURES, PAIR_KINDS, PAIR_STATE_SIZE
from mtf_bert.tasks.coreference.head_layers import HeadLayers

PLACES = ("first", "last", "head", "before", "after")
"""The states of these words describe a mention."""
PAIR_INPUTS = ("back", "pair_features", "pair_kinds")

_CANDIDATE = mtf.Dimension("choice", CANDIDATES)
_MENTION = mtf.Dimension("mention_state", 128)
_WIDE, _NARROW = mtf.Dimension("pair_wide", 64), mtf.Dimension("pair_narrow", PAIR_STATE_SIZE)


class Ranking(NamedTuple):
    scores: mtf.Tensor
    """The shape is [batch, mentions, choice]. Choice 0 is no antecedent, and absent choices score `MASKED`."""
    targets: mtf.Tensor
    """The mention that each choice links to. For choice 0 and absent choices, it is the mention itself."""
    pair_states: mtf.Tensor
    """Cluster ranking pools these. Their shape is [batch, mentions, candidate, state]."""


def _mention_states(layers: HeadLayers, words: mtf.Tensor, inputs: Inputs) -> mtf.Tensor:
    parts = [
        layers.project(ops.lookup(words, inputs[place], words.shape.dims[1]), [_MENTION], f"mentions/{place}", 0.3)
        for place in PLACES
    ]
    features = layers.embed(inputs["mention_features"], MENTION_FEATURES, _MENTION, "mentions/features")
    return layers.dropout(mtf.relu(mtf.add_n(parts) + features), "mentions")


def _with_first(first: mtf.Tensor, rest: mtf.Tensor) -> mtf.Tensor:
    one = mtf.Dimension(_CANDIDATE.name, 1)
    return mtf.concat([mtf.broadcast(first, rest.shape - _CANDIDATE + one), rest], _CANDIDATE.name)


def rank(layers: HeadLayers, words: mtf.Tensor, inputs: Inputs) -> Ranking:
    states = _mention_states(layers, words, inputs)
    batch, mentions, _ = states.shape.dims
    back, features, kinds = (mtf.reshape(inputs[name], [batch, mentions, _CANDIDATE]) for name in PAIR_INPUTS)
    own = mtf.range(states.mesh, mentions, tf.int32)
    antecedents = mtf.broadcast(own, back.shape) - back

    # The first layer is a sum, so all that depends on one mention is computed once, not once for each pair.
    def of_antecedent(x: mtf.Tensor) -> mtf.Tensor:
        return ops.lookup(x, antecedents, mentions)

    kind = mtf.Dimension("pair_kind", PAIR_KINDS)
    likeness = layers.project(states, [_WIDE], "pairs/likeness", 0.7)
    hidden = (
        layers.embed(features, PAIR_FEATURES, _WIDE, "pairs/features")
        + ops.lookup(layers.weights("pairs/kinds", [kind, _WIDE], 0.1), kinds, kind)
        + of_antecedent(layers.project(states, [_WIDE], "pairs/antecedent", 0.5))
        + of_antecedent(likeness) * likeness
        + layers.project(states, [_WIDE], "pairs/mention", 0.5)
    )
    pair_states = mtf.relu(layers.dense(mtf.relu(hidden), [_NARROW], "pairs/hidden", 1.4))
    exists = mtf.to_float(mtf.greater(back, 0))
    links = layers.dense(pair_states, [], "pairs/score") * exists + (1.0 - exists) * ops.MASKED
    is_new = layers.dense(mtf.relu(layers.dense(states, [_WIDE], "anaphoricity/hidden")), [], "anaphoricity/score")
    return Ranking(_with_first(is_new, links), _with_first(own, antecedents), pair_states)
