"""The TPU backend's own program, executed on CPUs. Every simulated run also passes the compile check."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import BertConfig, BertModel, SimulatedTPU, UserError, pretrain
from mtf_bert.backends.simulator import open_simulated_tpu
from mtf_bert.backends.tpu import ExactSimdMeshImpl
from mtf_bert.compat import mtf, tf
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.executors.tpu import make_estimator
from tests.support.meshes import run, tensor
from tests.support.programs import input_fn, make_program
from tests.support.samples import CONFIG, copy_as_of_step_3, logged, placement, write_config

EVERYTHING = "batch:b,num_heads:m,intermediate:m,vocab:m"


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "topology", "hosts"),
    [pytest.param("all:8", "num_heads:all", None, 1, marks=pytest.mark.slow), ("b:4,m:2", EVERYTHING, "v4-16", 2)],
)
def test_six_steps_and_evaluation_match_one_device(inputs, one_device, mesh_shape, layout, topology, hosts):
    settings = {"mesh_shape": mesh_shape, "layout": layout, "tpu_topology": topology}
    found = pretrain(**inputs, **settings, simulate_tpu=True, iterations_per_loop=4)
    assert_allclose(logged(found), logged(one_device), atol=1e-4, rtol=0)
    assert found.metrics == pytest.approx(one_device.metrics, abs=1e-4)
    assert placement(found)["backend"] == "simulated_tpu" and len(set(placement(found)["devices"])) == 8
    assert len({device.split("/device")[0] for device in placement(found)["devices"]}) == hosts
    assert tf.control_flow_v2_enabled()


def test_a_broken_all_reduce_is_noticed(inputs, one_device, monkeypatch):
    working, calls = ExactSimdMeshImpl.allreduce, []

    def without_the_third(self, x, mesh_axes, reduction):
        calls.append(mesh_axes)
        return x.to_laid_out_tensor() if len(calls) == 3 else working(self, x, mesh_axes, reduction)

    monkeypatch.setattr(ExactSimdMeshImpl, "allreduce", without_the_third)
    found = pretrain(**inputs, mesh_shape="all:2", layout="megatron", simulate_tpu=True, mode="train")
    assert np.abs(np.subtract(logged(found), logged(one_device))).max() > 1e-2


@pytest.mark.slow
def test_checkpoints_move_both_ways(one_device):
    folder = copy_as_of_step_3(one_device, "run")
    pretrain(
        output_dir=folder,
        simulate_tpu=True,
        mesh_shape="all:4",
        layout="megatron",
        mode="train",
        save_checkpoints_steps=1,
    )
    assert_allclose(logged(folder), logged(one_device), atol=1e-4, rtol=0)
    Path(folder, "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"\n')
    assert_allclose(logged(pretrain(output_dir=folder, mode="train")), logged(one_device), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_dropout_bfloat16_variants_and_a_warm_start(inputs):
    variants = {"position_signal": "relative_attention_bias", "residual_structure": "direct", "use_bias": False}
    config = write_config("c.json", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1, **variants)
    settings = inputs | {
        "bert_config_file": config,
        "mode": "train",
        "masking_strategy": "whole_word",
        "num_train_steps": 3,
    }
    settings["init_checkpoint"] = pretrain(**settings).output_dir
    expected = logged(pretrain(**settings))
    on_tpu = settings | {"simulate_tpu": True, "mesh_shape": "all:2", "layout": "megatron"}
    assert_allclose(logged(pretrain(**on_tpu)), expected, atol=1e-4, rtol=0)
    rounded = logged(pretrain(**on_tpu, precision="bfloat16"))
    assert 1e-4 < np.abs(np.subtract(rounded, expected)).max() < 0.1


def test_estimator_evaluate(inputs, one_device, tmp_path):
    backend = open_simulated_tpu(MeshSettings(simulate_tpu=True, mesh_shape="all:2"))
    with backend.active():
        estimator = make_estimator(make_program(backend, tmp_path), 8)
        steps = len(list(input_fn(inputs, "held_out")({})))
        found = estimator.evaluate(
            input_fn(inputs, "held_out"), steps, checkpoint_path=f"{one_device.output_dir}/model.ckpt-6"
        )
    assert found["masked_lm_loss"] == pytest.approx(one_device.metrics["masked_lm_loss"], abs=1e-4)


def on_two_cores(build, layout, mesh_class=mtf.simd_mesh_impl.SimdMeshImpl):
    tpu, lowerings = SimulatedTPU("v3-2"), []

    def computation():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        result = mtf.anonymize(build(mesh))
        lowerings.append(mtf.Lowering(mesh.graph, {mesh: mesh_class("all:2", layout, None, tpu.device_assignment)}))
        return lowerings[0].export_to_tf_tensor(result)

    with tf.Graph().as_default():
        results = tf.tpu.replicate(computation, [[], []], device_assignment=tpu.device_assignment)
        initialise, restore = tf.global_variables_initializer(), lowerings[0].copy_masters_to_slices()
        with tpu.session() as session:
            session.run(initialise)
            session.run(restore)
            (first,), (second,) = session.run(results)
    assert_array_equal(first, second)
    return first


def test_a_callers_own_simd_mesh():
    def pooled(mesh):
        ids = tensor(mesh, np.arange(15).reshape(3, 5), "batch seq")
        return BertModel(BertConfig(**CONFIG), True, ids).get_pooled_output()

    found = on_two_cores(pooled, "num_heads:all")
    assert found.shape == (3, 32)
    assert_allclose(found, run(lambda mesh: {"pooled": pooled(mesh)})["pooled"], atol=1e-5)


def test_all_to_all_is_exact_and_shifts_cross_cores():
    values = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)

    def build(mesh):
        moved = mtf.reshape(tensor(mesh, values, "split whole"), [mtf.Dimension("rows", 4), mtf.Dimension("split", 6)])
        return mtf.shift(moved, 1, moved.shape.dims[1], wrap=False)

    assert_array_equal(on_two_cores(build, "split:all", ExactSimdMeshImpl), np.pad(values, [(0, 0), (1, 0)])[:, :6])


def sum_along_a_random_axis():
    """Every shape is static and every operation known, so only XLA itself can object."""
    total = tf.reduce_sum(tf.ones([2, 2]), tf.random.uniform([], 0, 2, tf.int32))
    total.set_shape([2])
    return total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.reshape(tf.py_func(np.sin, [x], tf.float32), [2]), "PyFunc"),
        (lambda x: tf.cast(tf.cast(x, tf.float64) * 2, tf.float32), "float64"),
        (lambda x: x + tf.reduce_sum(tf.boolean_mask(x, x > 0)), "not static"),
        (lambda x: x + sum_along_a_random_axis(), "constant"),
    ],
)
def test_the_compile_check_refuses(function, message):
    with pytest.raises(UserError, match=f"(?s)could not compile.*{message}"):
        on_two_cores(lambda mesh: mtf.cwise(function, [tensor(mesh, [1.0, 2.0], "n")]), "")
