"""A mesh pads a vocabulary that does not divide, as BERT's own does not by 4. The padding must never show."""

import math
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from mtf_bert import load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import tf
from mtf_bert.data.tfrecord import encode_record
from tests.support.samples import logged, make_vocabulary, placement, saved, write_config

pytestmark = pytest.mark.slow
SIZE, WORDS = 30522, "bert/embeddings/word_embeddings"


def test_trained_on_eight_processors_and_used_with_no_mesh_flags(inputs):
    settings = inputs | {"bert_config_file": write_config("c.json", vocab_size=SIZE), "num_train_steps": 3}
    whole, split = pretrain(**settings), pretrain(**settings, mesh_shape="all:8", layout="megatron")
    assert placement(split)["variables"][WORDS]["slice_shape"] == [3816, 32]
    assert_allclose(logged(split), logged(whole), atol=1e-4, rtol=0)
    assert {name: x.shape for name, x in saved(split).items()} == {name: x.shape for name, x in saved(whole).items()}

    encoder = load(split.output_dir)
    encoded = encoder.encode("w1 w2x .")
    rows = {"input_ids": encoded.input_ids, "input_mask": encoded.input_mask, "segment_ids": 0 * encoded.input_ids}
    assert_allclose(encoded.pooled_output, load(whole.output_dir).encode("w1 w2x .").pooled_output, atol=1e-3)
    assert mtf_bert(["export", split.output_dir, "exported"]) == 0
    served = tf.saved_model.load_v2("exported").signatures["serving_default"]
    found = served(**{name: tf.constant(x) for name, x in rows.items()})
    assert_allclose(found["pooled_output"], encoded.pooled_output, atol=1e-5)


@pytest.mark.parametrize("processors", [4, 8])
def test_padding_loses_even_to_very_unlikely_tokens(one_device, processors):
    """Padding would have a logit of 0, and every real token is given one near -50."""
    assert mtf_bert(["convert", one_device.output_dir, "face", "--to", "huggingface"]) == 0
    weights, ids = load_file("face/model.safetensors"), make_vocabulary().ids
    weights["cls.predictions.transform.LayerNorm.weight"] *= 0
    weights["cls.predictions.transform.LayerNorm.bias"] *= 0
    weights["cls.predictions.bias"] = np.where(np.arange(1013) == 7, -48, -50).astype(np.float32)
    save_file(weights, "face/model.safetensors")
    record = {
        "input_ids": [ids["[CLS]"], ids["[MASK]"], ids["[SEP]"], 0, 0, 0],
        "input_mask": [1, 1, 1, 0, 0, 0],
        "segment_ids": [0] * 6,
        "masked_lm_positions": [1],
        "masked_lm_ids": [7],
        "masked_lm_weights": [1.0],
        "next_sentence_labels": [0],
    }
    Path("r.tfrecord").write_bytes(encode_record(record) * 4)
    mesh = {"mesh_shape": f"all:{processors}", "layout": "vocab:all"}
    found = pretrain(init_checkpoint="face", input_eval_files="r.tfrecord", mode="eval", **mesh).metrics
    assert found["masked_lm_accuracy"] == 1
    # Plain cross-entropy: a z-loss would be large at these logits.
    assert found["masked_lm_loss"] == pytest.approx(math.log(1 + 1012 * math.exp(-2)), abs=1e-4)
