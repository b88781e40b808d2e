"""A packed batch gives the unpacked batch's loss and gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mtf_bert import BertConfig, BertModel
from mtf_bert.compat import mtf
from mtf_bert.layout.packing import deal, pack
from mtf_bert.model.bert_model import Setup
from tests.support.meshes import run, shared_mesh, tensor
from tests.support.models import DEBERTA, MODERN, QWEN
from tests.support.samples import CONFIG

LENGTHS = np.array([24, 3, 9, 5, 20, 2, 7, 4])
IDS = np.random.default_rng(0).integers(0, 1013, (8, 24))
MASK = np.arange(24) < LENGTHS[:, None]


@given(st.lists(st.integers(2, 200), min_size=1, max_size=300), st.sampled_from([1, 2, 4]), st.integers(1, 8))
def test_every_example_gets_a_place_with_room(lengths, shares, share_size):
    bands = deal(lengths, shares * share_size)
    assert sorted(bands[bands >= 0]) == list(range(len(lengths))) and (bands < 0).sum() < len(bands)
    slot_lengths = np.where(bands < 0, 1, np.array(lengths)[bands]).max(1)
    if packing := pack(slot_lengths.tolist(), shares, 200, 64):
        positions, tokens = packing.positions(200), packing.tokens(200).ravel()
        assert ((positions >= 0).sum(1) >= slot_lengths.reshape(shares, -1)).all()
        assert (tokens[positions[positions >= 0]] == np.flatnonzero(positions >= 0)).all()


def loss_and_gradients(ids, mask, mesh_impl=None, pooled=False, variant=(), **options):
    def build(mesh):
        dropout = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2} if pooled else {}
        tensors = {k: tensor(mesh, v, "batch seq") if isinstance(v, np.ndarray) else v for k, v in options.items()}
        weights = tensor(mesh, mask, "batch seq")
        model = BertModel(
            BertConfig(**CONFIG | dropout).replace(**dict(variant)),
            True,
            tensor(mesh, ids, "batch seq"),
            weights,
            **tensors,
        )
        loss = mtf.reduce_sum(mtf.sin(model.get_sequence_output()) * mtf.to_float(weights))
        loss += mtf.reduce_sum(model.get_pooled_output()) * float(pooled)
        variables = mesh.graph.trainable_variables
        gradients = mtf.gradients([loss], [each.value for each in variables])
        return {"loss": loss} | {each.name: gradient for each, gradient in zip(variables, gradients, strict=True)}

    return {name: x for name, x in run(build, mesh_impl).items() if name not in ("weights", "history")}


def assert_same(found, expected):
    for name, value in expected.items():
        assert_allclose(found[name], value, atol=2e-4, rtol=1e-4, err_msg=name)


ROBERTA = {"position_offset": int(IDS[MASK > 0][1]) + 1}  # so that some texts hold the padding token


@pytest.mark.parametrize(
    ("shares", "variant"),
    [(1, {}), (2, {}), (2, MODERN), (1, ROBERTA), (2, DEBERTA | {"convolution_size": 3}), (1, QWEN)],
)
def test_rows_packed_inside_the_encoder(shares, variant, monkeypatch):
    from mtf_bert.compat import tf

    monkeypatch.setattr(tf.train, "get_global_step", lambda graph=None: tf.Variable(3))  # the same dropout for both
    packing = pack(LENGTHS.tolist(), shares, 24, 32)
    assert shares * len(packing.rows) < 8
    found = loss_and_gradients(
        IDS, MASK, shared_mesh(f"all:{shares}", "batch:all"), True, variant, _setup=Setup(packing=packing)
    )
    assert_same(found, loss_and_gradients(IDS, MASK, pooled=True, variant=variant))


@pytest.mark.parametrize("variant", [{}, MODERN | {"pooling": "first"}, ROBERTA])
def test_rows_that_come_packed(variant):
    examples, positions = (each[None] for each in np.nonzero(MASK))
    found = loss_and_gradients(
        IDS[MASK][None], positions >= 0, variant=variant, position_ids=positions, example_ids=examples
    )
    assert_same(found, loss_and_gradients(IDS, MASK, variant=variant))
