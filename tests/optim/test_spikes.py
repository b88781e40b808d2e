"""A step whose loss or gradient norm is far above those of recent steps changes nothing."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from mtf_bert import Loss, Task, TaskOutput, UserError, finetune, pretrain
from mtf_bert.compat import mtf, tf
from mtf_bert.config.variable_names import WORDS
from mtf_bert.optim import spikes
from tests.support.finetuning import from_nothing
from tests.support.processes import needs_jax
from tests.support.samples import copy_as_of_step_3, logged, saved


def skipped(losses, norms):
    with tf.Graph().as_default(), tf.Session() as session:
        given = [tf.placeholder(tf.float32, shape) for shape in ([2, spikes.RECENT_STEPS], [], [], [], [])]
        judge, found = session.make_callable(spikes._judged(*given), given), []
        kept = [np.zeros(each.shape, np.float32) for each in given[:3]]
        for step, (loss, norm) in enumerate(zip(losses, norms, strict=True)):
            is_spike, *kept = judge(*kept, np.float32(loss), np.float32(norm))
            found += [step] if is_spike else []
    return found


def healthy(steps=3000):
    draw = np.random.default_rng(0)
    return 3 + 5 / np.sqrt(1 + np.arange(steps) / 30) + draw.normal(0, 0.1, steps), draw.lognormal(0, 0.3, steps)


def test_only_the_spikes_are_skipped():
    losses, norms = healthy()
    losses[[10, 400, 401, 2000]] += 3  # the first comes before there is a range
    norms[[700, 710]] *= 30
    losses[900], norms[901] = 0, 1e-6
    losses[1000], norms[1001] = math.nan, math.inf
    assert skipped(losses, norms) == [400, 401, 700, 710, 2000]


def test_frequent_spikes_do_not_widen_the_range():
    losses, norms = healthy()
    losses[300::10] += 2
    assert skipped(losses, norms) == [*range(300, 3000, 10)]


def test_a_rise_that_lasts_is_the_new_level():
    losses, norms = healthy()
    losses[1000:] += 2
    losses[1500] += 2
    assert skipped(losses, norms) == [*range(1000, 1000 + spikes.MOST_IN_A_ROW), 1500]


class Planted(Task):
    """Its loss is a thousand times too high at step 36."""

    def features(self):
        return {}

    def build(self, inputs, context):
        model = context.encoder(inputs)
        logits = context.head(model, model.get_pooled_output(), mtf.Dimension("one", 1), "planted")
        is_bad = mtf.to_float(mtf.less(mtf.abs(context.progress() * 40 - 35), 0.5))
        losses = (1 + mtf.reduce_mean(mtf.square(logits), reduced_dim=logits.shape[-1])) * (1 + 1000 * is_bad)
        return TaskOutput({"planted_loss": Loss.of(losses, inputs["is_real"])})


def train(inputs, **more):
    examples = [{"text": f"w{n} w{n + 1}"} for n in range(32)]
    settings = {"num_train_steps": 40, "save_checkpoints_steps": 1, "learning_rate": 1e-4, "skip_spikes": True}
    return finetune(Planted(), examples, **inputs | settings | more)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    inputs = from_nothing(folder := tmp_path_factory.mktemp("spikes"))
    return inputs, train(inputs, output_dir=folder / "run")


def test_a_spike_changes_nothing_and_is_counted(planted):
    run = planted[1]
    before, after, later = (saved(f"{run.output_dir}/model.ckpt-{step}") for step in (35, 36, 37))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert {name for name in changed if not name.startswith("optimizer/spikes/")} == {"global_step"}
    assert later["optimizer/updates"] == 36 and not np.array_equal(later[WORDS], after[WORDS])
    assert [line.get("spikes_skipped", 0) for line in run.history] == [0] * 35 + [1] * 5


@pytest.mark.parametrize("step", [34, 37])
def test_it_resumes_exactly(planted, step):
    inputs, run = planted
    shutil.copytree(run.output_dir, "run")
    resumed = train(inputs, output_dir="run", resume_from_step=step)
    assert logged(resumed) == logged(run) and resumed.history[-1]["spikes_skipped"] == 1


@pytest.mark.parametrize(
    "more",
    [
        {"mesh_shape": "b:2,m:2", "layout": "batch:b,num_heads:m", "num_accumulation_steps": 2},
        pytest.param(
            {"platform": "cpu", "mesh_shape": "all:2", "layout": "batch:all"}, marks=[needs_jax, pytest.mark.slow]
        ),
        pytest.param({"simulate_tpu": True, "mesh_shape": "all:2", "layout": "batch:all"}, marks=pytest.mark.slow),
    ],
)
def test_every_layout_and_backend_skips_alike(planted, more):
    inputs, run = planted
    other = train(inputs, **more, save_checkpoints_steps=40)
    assert logged(other) == pytest.approx(logged(run), rel=1e-4) and other.history[-1]["spikes_skipped"] == 1


def test_pretraining_skips_by_default_and_finetuning_does_not(one_device, planted):
    finetuned = train(planted[0], skip_spikes=None, num_train_steps=1)
    assert "optimizer/spikes/recent" in saved(one_device) and "optimizer/spikes/recent" not in saved(finetuned)


def test_it_cannot_begin_in_mid_run(one_device):
    path = Path(copy_as_of_step_3(one_device, "run"), "run.json")
    path.write_text(path.read_text().replace('"skip_spikes": true', '"skip_spikes": false'))
    with pytest.raises(UserError, match="--skip_spikes can't change from False to True"):
        pretrain(output_dir="run", skip_spikes=True)
