"""A graph is limited to 2 GB, so a model past that shows whether any weight became a constant."""

import math
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import BertConfig, finetune, load
from mtf_bert.commands.shipping import convert, export
from mtf_bert.compat import tf2
from mtf_bert.families.stored import Stored
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage import files
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from mtf_bert.weights.source import Source
from tests.support.finetuning import write_table
from tests.support.samples import make_vocabulary


@pytest.mark.slow
def test_over_two_gigabytes_load_save_convert_and_export():
    config, draw = (
        BertConfig(1013, 2048, num_blocks=11, attention_num_heads=16, intermediate_size=8192),
        np.random.default_rng(0),
    )
    shapes = {name: weight.shape for name, weight in weight_records(config, {}).items() if name.startswith("bert/")}
    assert 4 * sum(map(math.prod, shapes.values())) > 2**31
    tensors = {
        name: Stored(
            shape, lambda name=name, shape=shape: (draw.random(shape, np.float32) - 0.5) / 20 + name.endswith("scale")
        )
        for name, shape in shapes.items()
    }
    with files.new_folder(files.absolute("first")) as folder:
        write_hugging_face(Source("random", config, make_vocabulary(), lambda: tensors), folder)
    with load("first") as encoder:
        expected = encoder.encode("w1 w2")

    settings = {"train_batch_size": 2, "num_train_steps": 1, "learning_rate": 0, "max_optimized_variable_size": 10_000}
    finetune(init_checkpoint="first", train_file=write_table("t.jsonl", 9), output_dir="run", **settings)
    convert("run", "google", to="google")
    convert("google", "face", to="huggingface")
    export("face", "saved")
    ids = tf2.constant(expected.input_ids)
    found = tf2.saved_model.load("saved").signatures["encode"](
        input_ids=ids, input_mask=ids * 0 + 1, segment_ids=ids * 0
    )
    export("face", "onnx", to="onnx")
    assert_allclose(load("onnx").encode("w1 w2").sequence_output, expected.sequence_output, atol=1e-4)
    for folder in ("first", "run", "google", "face", "saved", "onnx"):
        shutil.rmtree(folder)
    assert_allclose(found["sequence_output"], expected.sequence_output, atol=2e-4)
