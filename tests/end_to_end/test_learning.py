"""What the recipes reach on real text. `pytest -m slow -s` prints the figures."""

import numpy as np
import pytest

from mtf_bert import load, pretrain
from mtf_bert.commands.shipping import convert
from tests.support.samples import logged

pytestmark = pytest.mark.slow
SHORT = {"max_seq_length": 32, "vocab_size": 2048}


def test_electra_finds_replaced_tokens_and_converts(shared):
    run = pretrain(objective="electra", corpus=shared / "novels", num_train_steps=600)
    assert run.metrics["disc_auc"] > 0.6

    peer = pytest.importorskip("transformers", reason="needs the `peers` extra")
    convert(run.output_dir, "face", to="huggingface")
    model, loading = peer.ElectraForPreTraining.from_pretrained("face", output_loading_info=True)
    inputs = peer.AutoTokenizer.from_pretrained("face")("It was the best of times.", return_tensors="pt")
    theirs = model.eval().electra(**inputs).last_hidden_state.detach().numpy()
    difference = np.abs(load(run.output_dir).encode("It was the best of times.").sequence_output - theirs).max()
    print(f"largest difference {difference:.1e}")
    assert difference < 2e-4 and not loading["missing_keys"]


def test_a_local_start_leaves_the_plateau(shared):
    run = pretrain(corpus=shared / "novels", num_train_steps=600)
    assert run.metrics["masked_lm_loss"] < 5.9  # the tokens' frequencies alone give 6.44


def test_the_teacher_picks_harder_positions(shared):
    run = pretrain(masking_strategy="adversarial", corpus=shared / "novels", num_train_steps=300, **SHORT)
    assert run.metrics["teacher_masked_lm_loss"] > run.metrics["masked_lm_loss"] + 0.1


def test_low_precision_ends_near_float32(shared):
    settings = {"corpus": shared / "novels", "num_train_steps": 200, "log_every_steps": 1, **SHORT}
    runs = [pretrain(**settings, precision=precision) for precision in ("float32", "bfloat16", "float16")]
    for losses in ([np.mean(logged(run)[-10:]) for run in runs], [run.metrics["masked_lm_loss"] for run in runs]):
        print(losses)
        assert losses[1:] == pytest.approx([losses[0]] * 2, rel=0.02)


def test_going_on_from_released_weights(shared):
    settings = {
        "corpus": shared / "novels",
        "init_checkpoint": "google/bert_uncased_L-2_H-128_A-2",
        "max_eval_steps": 30,
    }
    before, after = pretrain(**settings, mode="eval"), pretrain(**settings, num_train_steps=200)
    assert after.metrics["masked_lm_loss"] < before.metrics["masked_lm_loss"]
