"""Weights & Biases, offline."""

import json
import struct
from importlib.util import find_spec
from pathlib import Path

import pytest

from mtf_bert import pretrain
from tests.support.samples import copy_as_of_step_3

pytestmark = pytest.mark.skipif(not find_spec("wandb"), reason="needs the extra `wandb`")


def records(path):
    """The file is a LevelDB log after 7 bytes. These are short enough for one of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    assert len(content) < 1 << 15
    while at < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, at)
        at += 7 + size
        yield Record.FromString(content[at - size : at])


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resume_goes_on_under_the_same_id_with_no_step_twice(one_device, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    pretrain(output_dir=copy_as_of_step_3(one_device, "run"), report_to="wandb")
    run = pretrain(output_dir="run", num_train_steps=8)
    paths = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    assert len(paths) == 2 and paths[0].name == paths[1].name
    found = [record for path in paths for record in records(path)]
    rows = [as_dict(record.history.item) for record in found if record.HasField("history")]
    assert [(x["train/step"], x["train/loss"]) for x in rows if "train/loss" in x] == [
        (x["step"], x["loss"]) for x in run.history
    ]
    assert [x["eval/step"] for x in rows if "eval/masked_lm_loss" in x] == [6, 8]
    configs = [as_dict(record.config.update) for record in found if record.HasField("config")]
    assert [each["num_train_steps"] for each in configs if "num_train_steps" in each] == [6, 8]
