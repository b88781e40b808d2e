"""The PJRT backend gives one device's answers. `tests/xla` has its several processes."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import BertConfig, BertModel, Loss, Task, TaskOutput, UserError, finetune, load, pretrain
from mtf_bert.backends import one_processor
from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.config.target import Target
from mtf_bert.xla.processors import Processors
from tests.support.meshes import on_pjrt, tensor, working_bytes
from tests.support.processes import needs_jax
from tests.support.recipes import ALONE, DROPOUT, TOGETHER, assert_same, settings_for
from tests.support.samples import CONFIG, copy_as_of_step_3, logged, placement, saved, write_config

pytestmark = needs_jax
slow = pytest.mark.slow
SPLIT = {"platform": "cpu", "mesh_shape": "b:2,m:2"}


@pytest.fixture
def compiled(monkeypatch):
    """Each program that is compiled."""
    working, found = Processors.compile, []

    def noting(self, program, inputs):
        result = working(self, program, inputs)
        found.append(SimpleNamespace(text=program.text, **result._asdict()))
        return result

    monkeypatch.setattr(Processors, "compile", noting)
    return found


def test_checkpoints_move_both_ways(one_device, compiled):
    folder = copy_as_of_step_3(one_device, "run")
    run = pretrain(output_dir=folder, **SPLIT, save_checkpoints_steps=1, profile_step=5)
    assert_same(run, one_device)
    assert logged(run, "tokens_seen") == logged(one_device, "tokens_seen")
    assert placement(run)["backend"] == "pjrt" and len(set(placement(run)["devices"])) == 4
    for name, expected in saved(one_device).items():
        assert_allclose(saved(run)[name], expected, atol=1e-4, strict=True)
    events = json.loads(Path("run/trace-5.json").read_text())["traceEvents"]
    assert any(event.get("name", "").startswith("all-reduce") for event in events)
    assert compiled[0].text.count("tf.aliasing_output") == len(saved(run)) - 1  # all but the step

    Path(folder, "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"\n')
    assert_allclose(logged(pretrain(output_dir=folder, mode="train")), logged(one_device), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("name", TOGETHER | ALONE)
def test_every_recipe_for_sixty_steps_with_dropout(inputs, name):
    settings = settings_for(inputs, name, **DROPOUT) | {"num_train_steps": 60, "learning_rate": 1e-3}
    assert_same(pretrain(**settings, **SPLIT, num_accumulation_steps=1 + (name in TOGETHER)), pretrain(**settings))


@slow
@pytest.mark.parametrize(
    ("name", "options", "collective"),
    [
        ("experts", {"mesh_shape": "all:2", "layout": "batch:all,experts:all"}, "all_to_all"),
        ("adam", {"mesh_shape": "all:2", "split_optimizer_state": True}, "reduce_scatter"),
        ("lamb", {"mesh_shape": "b:2,m:3", "split_optimizer_state": True, "num_accumulation_steps": 2}, "all_gather"),
        ("adam", {"mesh_shape": "b:2,m:2", "recompute": True}, "all_reduce"),
        ("adam", {"mesh_shape": "x:3,y:2", "layout": "num_heads:x,intermediate:x,vocab:x,hidden:y"}, "all_reduce"),
        ("adam", {"mesh_shape": "x:2,y:2", "layout": "auto", "local_start": True}, "all_reduce"),
    ],
)
def test_every_option_for_sixty_steps_with_dropout(inputs, name, options, collective, compiled):
    settings = settings_for(inputs, name, **DROPOUT, num_hidden_layers=2) | {"num_train_steps": 60}
    settings |= {"learning_rate": 1e-3, "local_start": options.get("local_start", False)}
    assert_same(pretrain(**settings | options, platform="cpu"), pretrain(**settings))
    assert f"stablehlo.{collective}" in compiled[0].text


@slow
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_low_precision_follows_float32(inputs, one_device, precision, compiled):
    run = pretrain(**inputs, **SPLIT, precision=precision, mode="train")
    assert 1e-4 < np.abs(np.subtract(logged(run), logged(one_device))).max() < 0.1
    exchanged = set(re.findall(r"\}\) : \(tensor<(?:\d+x)*(\w+)>\) ->", compiled[0].text))
    assert {precision.replace("loat", ""), "f32"} <= exchanged


@slow
def test_every_head_from_a_warm_start(all_tasks, finetuned):
    settings = all_tasks | {"init_checkpoint": finetuned.output_dir, "num_train_steps": 60, "learning_rate": 1e-4}
    settings["bert_config_file"] = write_config("config.json", **DROPOUT)
    found, expected = finetune(**settings, **SPLIT), finetune(**settings)
    assert_allclose(logged(found), logged(expected), atol=1e-4, rtol=0)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-3)
    assert [each["label"] for each in found.predictions] == [each["label"] for each in expected.predictions]


@slow
@pytest.mark.parametrize("broken", ["all_reduce", "reduce_scatter", "collective"])
def test_a_broken_collective_is_noticed(inputs, one_device, broken, monkeypatch):
    monkeypatch.setenv("MTF_BERT_CACHE", "")
    working = getattr(stablehlo, broken)
    faults = {
        "all_reduce": lambda x, groups, reduction: x,
        "reduce_scatter": lambda x, groups, axis: working(x, [each[::-1] for each in groups], axis),
        "collective": lambda *given, replica_groups, **more: working(*given, **more, replica_groups=[[1, 0]]),
    }
    monkeypatch.setattr(stablehlo, broken, faults[broken])
    found = pretrain(**inputs, platform="cpu", mesh_shape="all:2", split_optimizer_state=True, mode="train")
    assert np.abs(np.subtract(logged(found), logged(one_device))).max() > 1e-2


@slow
def test_gradients_travel_in_a_few_buckets(inputs, one_device, compiled, monkeypatch):
    monkeypatch.setenv("MTF_BERT_CACHE", "")
    settings = inputs | {"platform": "cpu", "mesh_shape": "all:2", "mode": "train"}
    pretrain(**settings)
    monkeypatch.setattr(one_processor, "BUCKET_BYTES", 1 << 14)
    assert_allclose(logged(pretrain(**settings)), logged(one_device), atol=1e-4, rtol=0)
    one, several = (each.text.count("stablehlo.all_reduce") for each in compiled)
    assert one == 3 and one < several < 10  # the losses' weights, their totals, and the gradients


@slow
def test_recomputation_survives_the_compiler(inputs, compiled):
    settings = inputs | {"bert_config_file": write_config("config.json", num_hidden_layers=6), "num_train_steps": 1}
    for recompute in (False, True):
        pretrain(**settings | {"train_batch_size": 64}, platform="cpu", mode="train", recompute=recompute)
    assert working_bytes(compiled[1]) < 0.7 * working_bytes(compiled[0])


def test_load_takes_a_platform_and_outlives_an_interrupted_call(one_device, monkeypatch):
    texts, asarray = ["w1 w2x", "w5 [MASK] ."], np.asarray

    def interrupted_at_a_result(values, *more, **options):
        if hasattr(values, "block_until_ready"):
            raise KeyboardInterrupt
        return asarray(values, *more, **options)

    with load(one_device.output_dir) as plain, load(one_device.output_dir, **SPLIT) as split:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(np, "asarray", interrupted_at_a_result)
            split.encode(texts)
        assert_allclose(split.encode(texts).sequence_output, plain.encode(texts).sequence_output, atol=1e-4)
        found, expected = (model.fill_mask(texts[1])[0][0] for model in (split, plain))
    assert [each["token"] for each in found] == [each["token"] for each in expected]


class Wide(Task):
    def __init__(self, width):
        self.width = mtf.Dimension("width", width)

    def features(self):
        return {}

    def build(self, inputs, context):
        encoder = context.encoder(inputs)
        loss = mtf.reduce_sum(
            context.head(encoder, encoder.get_pooled_output(), self.width, "h"), reduced_dim=self.width
        )
        return TaskOutput({"own_loss": Loss.of(loss, inputs["is_real"])}, {"progress": loss * 0 + context.progress()})

    def metrics(self, outputs):
        return {"eval_progress": outputs["progress"].mean()}


@slow
def test_evaluation_sees_its_checkpoints_step_and_refuses_other_shapes(one_device):
    examples = [[{"text": "w1 w2"}] * 8] * 2
    settings = {"output_dir": "run", "num_train_steps": 2, "train_batch_size": 4, "max_seq_length": 16}
    expected = finetune(Wide(2), *examples, init_checkpoint=one_device.output_dir, **settings).metrics
    assert finetune(Wide(2), *examples, **settings, platform="cpu").metrics == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UserError, match=r"checkpoint has no \S+ of shape \[(32, )?3\]"):
        finetune(Wide(3), *examples, **settings, platform="cpu")


@slow
def test_an_id_past_its_table_is_an_error_and_not_zeros():
    def build(mesh):
        return BertModel(BertConfig(**CONFIG), False, tensor(mesh, [[1], [1013]], "batch seq")).get_pooled_output()

    with pytest.raises(UserError, match="is 1013, but vocab_size is 1013"):
        on_mesh(build, "all:2", "batch:all")


def on_mesh(build, mesh_shape, layout):
    return on_pjrt(lambda mesh: {"result": build(mesh)}, mesh_shape, layout, Target("cpu"))[0]["result"]


def test_all_to_all_shifts_and_integer_sums_are_exact():
    values = np.random.default_rng(0).integers(1 << 26, size=(4, 6))  # float32 would round these

    def build(mesh):
        rows, columns = mtf.Dimension("rows", 4), mtf.Dimension("hidden", 6)
        moved = mtf.reshape(tensor(mesh, values, "hidden whole"), [rows, columns])
        return mtf.shift(moved, 1, columns, wrap=False) + mtf.reduce_sum(moved, reduced_dim=columns)

    expected = np.pad(values, [(0, 0), (1, 0)])[:, :6] + values.sum(1, keepdims=True)
    assert_array_equal(on_mesh(build, "a:3,b:2", "hidden:b"), expected)


def test_an_operation_that_xla_lacks_is_named():
    def build(mesh):
        return mtf.cwise(lambda x: tf.reshape(tf.py_func(np.sin, [x], tf.float32), [2]), [tensor(mesh, [1.0, 2], "n")])

    with pytest.raises(UserError, match=r"XLA can't compile.*PyFunc"):
        on_mesh(build, "all:1", "")
