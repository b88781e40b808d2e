"""A file system that is not local, and on which we may neither append nor rename."""

import json
import os

import pytest
from numpy.testing import assert_allclose

from mtf_bert import pretrain
from mtf_bert.compat import tf
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from tests.support.samples import logged, make_corpus, make_vocabulary


@pytest.mark.parametrize("path", ["ram://kept/file", "file"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_write_that_fails_keeps_the_old_file(path, failure):
    files.write(path, "old")
    with pytest.raises(failure), files.writing(path) as file:
        file.write(b"half of the new")
        raise failure
    assert files.read(path) == b"old"
    files.write(path, "")
    assert files.read(path) == b""


def test_text_records_and_the_run_are_all_remote(inputs, one_device):
    files.write("ram://bucket/text/a.txt", make_corpus(60))
    files.write("ram://bucket/vocab.txt", make_vocabulary().to_text())
    settings = {name: value for name, value in inputs.items() if name != "input_train_files"}
    settings |= {
        "corpus": "ram://bucket/text",
        "vocab_file": "ram://bucket/vocab.txt",
        "output_dir": "ram://bucket/run",
    }
    run = pretrain(
        **settings, max_seq_length=24, held_out_fraction=0.2, save_checkpoints_secs=1e-6, keep_checkpoint_max=4
    )
    assert run.metrics == one_device.metrics
    assert len([name for name in files.names_in("ram://bucket/run") if name.endswith(".index")]) == 4

    tf.train.update_checkpoint_state("ram://bucket/run", "ram://bucket/run/model.ckpt-3")
    pretrain(output_dir="ram://bucket/run/", simulate_tpu=True, mesh_shape="all:2", mode="train")
    lines = files.read("ram://bucket/run/metrics.jsonl").splitlines()
    assert_allclose([json.loads(line)["loss"] for line in lines], logged(one_device), atol=1e-4, rtol=0)
    assert RunFolder("ram://bucket/run").saved_step() == 6 and os.listdir() == []
