import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import BertModel, Loss, Task, TaskOutput, UserError, finetune, load, pretrain
from mtf_bert.compat import mtf, tf2
from tests.support.finetuning import from_nothing, write_table
from tests.support.samples import ROOT, logged, make_corpus, make_vocabulary, saved

SCORER = """
def score(records):
    right = [each["prediction"]["label"] == ("yes" if "w7" in each["example"]["text"] else "no") for each in records]
    score.calls = getattr(score, "calls", 0) + 1
    return {"mine": sum(right) / len(right), "peaks_second": -abs(score.calls - 2)}
"""


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_best_is_kept_exported_and_used_and_a_stalled_run_stops(capsys):
    Path("mine.py").write_text(SCORER)
    data = {"train_file": write_table("t.jsonl", 40), "eval_file": write_table("d.jsonl", 13, seed=1)}
    settings = from_nothing(".") | data | {"predict_file": "d.jsonl", "num_train_epochs": 20, "output_dir": "run"}
    settings |= {
        "scorer": "mine.py:score",
        "best_metric": "peaks_second",
        "best_is": "highest",
        "early_stopping_patience": 2,
    }
    run = finetune(**settings, export_after_eval="best", save_eval_predictions=True, keep_checkpoint_max=1)

    history = lines("run/evaluations.jsonl")
    assert [each["step"] for each in history] == [3, 6, 9, 12] and run.step == 12  # an epoch is three steps
    assert run.best == history[1] and all(each["mine"] == each["eval_accuracy"] for each in history)
    assert sorted(path.stem for path in Path("run").glob("*.index")) == ["best.ckpt-6", "model.ckpt-12"]
    assert [each["prediction"] for each in lines("run/eval_predictions/6.jsonl")] == list(run.predictions)
    assert sorted(path.name for path in Path("run/exports").iterdir()) == ["3", "6"]
    assert logged(run, "examples_seen")[2::3] == [40, 80, 120, 160]
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")

    model, text = load("run/best"), lines("d.jsonl")[0]["text"]
    expected = list(run.predictions[0]["probabilities"].values())
    assert_allclose(list(model.predict(text)[0]["probabilities"].values()), expected, atol=1e-5)
    ids = tf2.constant(model.encode(text).input_ids)
    exported = tf2.saved_model.load("run/exports/6").signatures["serving_default"]
    assert_allclose(
        exported(input_ids=ids, input_mask=ids * 0 + 1, segment_ids=ids * 0)["probabilities"][0], expected, atol=1e-5
    )
    assert "Stopped early, at step 12" in capsys.readouterr().out


@pytest.mark.slow
def test_a_second_phase_brings_the_optimizer_along(inputs, one_device):
    changes = {"num_train_steps": 2, "freeze": "embeddings,block_0/feedforward", "profile_step": 2, "seed": 1}
    changes |= {"mesh_shape": "all:2", "scale_lr": True, "secs_per_eval": 1e-6, "max_eval_steps": 1}
    run = pretrain(**inputs | changes, init_checkpoint=one_device.output_dir, init_optimizer=True, output_dir="run")
    before, after = saved(one_device), saved(run)
    assert (after["global_step"], after["optimizer/updates"]) == (2, 8)
    for name in before:
        if name.endswith(("kernel", "embeddings")):
            assert np.array_equal(before[name], after[name]) == ("embeddings" in name or "feedforward" in name), name
    square = "bert/pooler/kernel/adam_v"
    assert (after[square] >= 0.998 * before[square]).all()
    assert logged(run, "learning_rate") == pytest.approx([0.01, 0.02])
    assert [each["step"] for each in lines("run/evaluations.jsonl")] == [0, 1, 2]
    assert any(
        "Einsum" in event.get("name", "") for event in json.loads(Path("run/trace-2.json").read_text())["traceEvents"]
    )
    (start,) = lines("run/starts.jsonl")
    assert start["versions"]["mesh-tensorflow"] == "0.1.21" and start["settings"]["seed"] == 1


def test_counters_and_the_update_size(one_device):
    shares = np.array(logged(one_device, "real_token_share"))
    assert_array_equal(logged(one_device, "tokens_seen"), np.cumsum(np.round(shares * 8 * 24)))
    assert min(logged(one_device, "update_norm")) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"best_metric": "masked_lm_acc"}, "Did you mean 'masked_lm_accuracy'"),
        ({"early_stopping_patience": 2, "mode": "train"}, "needs evaluations"),
        ({"scorer": "missing.py:score"}, "can't load missing.py"),
        ({"masking_strategy": "ratio"}, "needs --ratio_file"),
        ({"num_accumulation_steps": 3}, "Use 6 or 9"),
        ({"precision": "float16", "simulate_tpu": True}, "bfloat16"),
        ({"init_optimizer": True}, "needs --init_checkpoint"),
        ({"freeze": "embedings"}, "Did you mean 'embeddings'"),
        ({"skip_batches": 3}, "needs --resume_from_step"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(inputs, changes, message):
    with pytest.raises(UserError, match=message):
        pretrain(**inputs | changes, output_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "change", [{"optimizer": "lamb"}, {"objective": "electra"}, {"precision": "float16"}, {"masking_strategy": "mixed"}]
)
def test_what_decides_a_checkpoints_variables_cannot_change(one_device, change):
    shutil.copytree(one_device.output_dir, "run")
    with pytest.raises(UserError, match=f"--{next(iter(change))} can't change"):
        pretrain(output_dir="run", num_train_steps=9, **change)


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_loads(path):
    from mtf_bert.config.declare import make_settings
    from mtf_bert.families.registry import read_config
    from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS

    settings = make_settings(ALL_PRETRAIN_SETTINGS, {"config": path})
    assert settings.num_warmup_steps < settings.num_train_steps
    assert settings.train_batch_size % settings.num_accumulation_steps == 0
    assert not settings.bert_config_file or read_config(settings.bert_config_file)[0].max_position_embeddings >= (
        settings.max_seq_length or 512
    )
    assert path.name in (ROOT / "docs/recipes.md").read_text()


def test_a_task_may_build_its_own_model_and_sees_each_example_once_an_epoch():
    class Own(Task):
        def features(self):
            return {}

        def build(self, inputs, context):
            model = BertModel(context.config, context.is_training, inputs["input_ids"], inputs["input_mask"])
            losses = mtf.reduce_mean(mtf.square(model.get_pooled_output()), reduced_dim=model.model_dim)
            return TaskOutput({"own_loss": Loss.of(losses, inputs["is_real"])})

    run = finetune(Own(), [{"text": "w1"}] * 17, **from_nothing("."), num_train_epochs=4)
    assert logged(run, "examples_seen")[-1] == 4 * 17


@pytest.mark.slow
def test_a_generator_and_a_teacher_are_resized_too(inputs):
    Path("c.txt").write_text(make_corpus(50))
    Path("v.txt").write_text(make_vocabulary().to_text() + "more\n")
    recipe = {"objective": "electra", "masking_strategy": "mixed", "num_train_steps": 1, "mode": "train"}
    first = pretrain(**inputs | recipe)
    assert pretrain(**inputs | recipe, output_dir=first.output_dir).step == 1
    larger = {"corpus": "c.txt", "vocab_file": "v.txt", "max_seq_length": 80, "resize": True, "init_optimizer": True}
    weights = saved(pretrain(**recipe, **larger, init_checkpoint=first.output_dir))
    assert weights["generator/cls/predictions/output_bias"].shape == (1014,)
    assert len(weights["teacher/embeddings/position_embeddings/adam_m"]) == 80
