"""Attention in chunks and in blocks, and split sequences, give what whole rows give on one device."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import BertConfig, BertModel, pretrain
from mtf_bert.backends.one_processor import OneProcessorMeshImpl
from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.config.target import Target
from tests.support import meshes
from tests.support.models import DEBERTA, MODERN, QWEN
from tests.support.processes import needs_jax
from tests.support.recipes import assert_same
from tests.support.samples import copy_as_of_step_3, write_config

SIZES = {"d_model": 8, "attention_num_heads": 2, "feedforward_intermediate_size": 12, "initializer_range": 0.4}
DROPOUT = {f"{name}_dropout_prob": 0.2 for name in ("hidden", "attention_probs", "feedforward_intermediate")}
MODELS = {
    "deberta": DEBERTA | {"num_blocks": 2, "convolution_size": 3},
    "qwen": QWEN | {"num_blocks": 2},
    "rotary": MODERN | {"attention_pattern": "global,local", "num_blocks": 2},
    "biases": {
        "position_signal": "both",
        "attention_pattern": "local,global",
        "attention_window": 3,
        "num_hidden_layers": 2,
    },
}
SHARED_AXIS = "seq:s,num_heads:s,intermediate:s,vocab:s"


def build(mesh, model, length, mesh_shape, layout, recompute=False):
    """The first row packs two examples, and the second ends in padding."""
    draw, places = np.random.default_rng(0), np.arange(length)
    tf.train.get_or_create_global_step()
    rows = functools.partial(meshes.tensor, mesh, names="batch seq")
    mask, examples = np.array([places >= 0, places < length - 7]), np.array([places >= 9, places < 0])
    bert = BertModel(
        BertConfig(11, **SIZES, **DROPOUT).replace(**MODELS[model]),
        True,
        rows(draw.integers(0, 11, (2, length))),
        rows(mask),
        mesh_shape=mesh_shape,
        layout=layout,
        position_ids=rows(places - 9 * examples),
        example_ids=rows(examples),
        recompute=recompute,
    )
    picks = (meshes.tensor(mesh, draw.integers(1, high, (2, 5)), "batch picks") for high in (length - 7, 11, 3))
    states = bert.get_sequence_output() * rows(mask.astype(float))
    loss = bert.get_masked_lm_output(*picks)[0] + mtf.reduce_mean(mtf.sin(states))
    variables = [each for each in mesh.graph.trainable_variables if "pooler" not in each.name]
    gradients = mtf.gradients([loss], [each.value for each in variables])
    return {"states": states, "loss": loss} | {x.name: y for x, y in zip(variables, gradients, strict=True)}


def computed(model, length, mesh_shape="s:1", layout="", recompute=False):
    mesh_impl = meshes.shared_mesh(mesh_shape, layout)
    found = meshes.run(lambda mesh: build(mesh, model, length, mesh_shape, layout, recompute), mesh_impl)
    return {name: x for name, x in found.items() if name not in ("weights", "history")}


@functools.cache
def with_whole_rows(model, length):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mtf_bert.model.attention.local_block", lambda *_: None)
        return computed(model, length)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "length", "mesh_shape", "layout", "recompute"),
    [
        slow("biases", 23, "s:1", "", False),
        ("biases", 23, "b:2,m:2", "batch:b,num_heads:m", True),
        ("rotary", 24, "s:3", "seq:s", False),
        ("rotary", 24, "s:2", SHARED_AXIS, False),
        slow("biases", 24, "s:2,m:2", "seq:s,num_heads:m,vocab:m", True),
        slow("biases", 24, "s:2", SHARED_AXIS, True),
        slow("biases", 24, "s:2", "seq:s,intermediate:s", False),
        slow("rotary", 26, "s:2", "seq:s", True),
        slow("rotary", 24, "s:2,w:2", "memory_seq:s,attention_head:w", False),
        slow("deberta", 24, "s:2,m:2", "seq:s,num_heads:m", False),
        slow("deberta", 24, "s:2", SHARED_AXIS, True),
        slow("deberta", 24, "s:2,w:2", "memory_seq:s,attention_head:w", False),
        slow("qwen", 24, "s:2,m:2", "seq:s,num_heads:m", True),
        slow("qwen", 24, "m:3", "num_heads:m", False),
    ],
)
def test_states_and_gradients_with_dropout(monkeypatch, model, length, mesh_shape, layout, recompute):
    expected = with_whole_rows(model, length)
    monkeypatch.setattr("mtf_bert.model.attention.MOST_STORED_SCORES", 0)
    monkeypatch.setattr("mtf_bert.ops.long_attention.queries_a_chunk", lambda *_: 5)
    for name, found in computed(model, length, mesh_shape, layout, recompute).items():
        assert_allclose(found[tuple(map(slice, np.shape(expected[name])))], expected[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("model", "mesh_shape", "layout"),
    [
        ("deberta", "s:2,m:2", "seq:s,num_heads:m"),
        slow("deberta", "s:2", SHARED_AXIS),
        slow("deberta", "s:3,h:2", "memory_seq:s,hidden:h"),
        slow("deberta", "b:2,w:2", "batch:b,attention_head:w"),
        slow("qwen", "m:4", "num_heads:m"),
        slow("qwen", "s:2", SHARED_AXIS),
        slow("qwen", "s:2,w:2", "memory_seq:s,attention_head:w"),
    ],
)
def test_short_rows_of_later_families_on_any_layout(model, mesh_shape, layout):
    expected = with_whole_rows(model, 24)
    for name, found in computed(model, 24, mesh_shape, layout).items():
        assert_allclose(found[tuple(map(slice, np.shape(expected[name])))], expected[name], atol=2e-5, err_msg=name)


@pytest.fixture(scope="module")
def unsplit(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsplit")
    config = write_config(folder / "config.json", **DROPOUT, **MODELS["biases"] | {"attention_window": 2})
    settings = inputs | {"bert_config_file": config, "num_train_steps": 5, "save_checkpoints_steps": 3}
    return settings, pretrain(**settings, output_dir=folder / "run")


@pytest.mark.slow
@needs_jax
@pytest.mark.parametrize(
    "where",
    [
        {"mesh_shape": "b:2,s:2", "layout": "context_parallel", "split_weights": True, "num_accumulation_steps": 2},
        {"mesh_shape": "b:1,s:2", "layout": "context_parallel", "platform": "cpu", "process_count": 2},
        {"mesh_shape": "b:2,s:2", "layout": "sequence_parallel", "platform": "cpu", "process_count": 2}
        | {"split_weights": True, "num_accumulation_steps": 2, "recompute": True},
        {"mesh_shape": "b:2,s:4", "layout": "sequence_parallel", "simulate_tpu": True},
        {"mesh_shape": "b:4,s:2", "layout": "context_parallel", "simulate_tpu": True},
    ],
    ids=["local", "processes", "shared_processes", "shared_tpu", "tpu"],
)
def test_training_in_chunks_on_a_split_sequence(unsplit, monkeypatch, where):
    settings, expected = unsplit
    monkeypatch.setattr("mtf_bert.model.attention.MOST_STORED_SCORES", 0)
    monkeypatch.setattr("mtf_bert.ops.long_attention.queries_a_chunk", lambda *_: 5)
    assert_same(pretrain(**settings | where), expected)


@pytest.mark.slow
def test_checkpoints_move_to_a_split_sequence_and_back(unsplit):
    folder = copy_as_of_step_3(unsplit[1], "run")
    split = {"mesh_shape": "b:1,s:2", "layout": "sequence_parallel", "save_checkpoints_steps": 1}
    assert_same(pretrain(output_dir=folder, **split), unsplit[1])
    Path(folder, "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"\n')
    assert_same(pretrain(output_dir=folder, mesh_shape="all:1", layout="data_parallel"), unsplit[1])


def exchanges(layout):
    """Returns the kind and the result's size of each exchange of states in the forward pass."""
    with tf.Graph().as_default():
        mesh, mesh_impl = mtf.Mesh(mtf.Graph(), "mesh"), OneProcessorMeshImpl("s:2", layout, Target("cpu"))
        ids = meshes.tensor(mesh, np.ones((1, 48), int), "batch seq")
        config = BertConfig(11, **SIZES).replace(**MODELS["rotary"])
        states = BertModel(config, False, ids, mesh_shape="s:2", layout=layout).get_sequence_output()
        result = mtf.Lowering(mesh.graph, {mesh: mesh_impl}).tensors[states].one_slice
        operations = stablehlo.ancestors([result])
    texts = (str(x.node_def) if x.type == "XlaCallModule" else x.type for x in operations)
    kinds = (re.search(r"all_gather|collective_permute|XlaAllReduce|XlaReduceScatter", text) for text in texts)
    found = [(kind[0], x.outputs[0].shape.as_list()) for kind, x in zip(kinds, operations, strict=True) if kind]
    return [(kind, np.prod(shape)) for kind, shape in found if len(shape) > 2 and shape[-1] in (4, 8)]


def test_keys_and_values_travel_once_and_in_local_layers_only_to_neighbours():
    assert exchanges("seq:s") == [("all_gather", 48 * 8)] * 2 + [("collective_permute", 2 * 8)] * 4


def test_a_shared_axis_gathers_and_reduce_scatters_once_a_layer():
    assert exchanges(SHARED_AXIS) == [
        ("XlaReduceScatter", 24 * 8),
        *[("all_gather", 48 * 8), ("XlaReduceScatter", 24 * 8)] * 4,
    ]
