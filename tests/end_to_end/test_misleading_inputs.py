"""Inputs that would otherwise hang, or give results that are out of step with them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mtf_bert import UserError, load
from mtf_bert.commands.inference import read_inputs
from mtf_bert.config.heads import Head
from mtf_bert.tasks.classification.glue import read_benchmark
from mtf_bert.tasks.classification.labels import check_pairs
from mtf_bert.tasks.registry import kind_named
from mtf_bert.text.corpus import corpus_files
from mtf_bert.text.inputs import as_list
from mtf_bert.weights.bundle import write_checkpoint
from mtf_bert.weights.checkpoint import checkpoint_weights
from tests.support.settings import PredictSettings


def test_a_corpus_with_links_to_its_parent_gives_each_file_once():
    os.makedirs("text/inner")
    Path("text/inner/a.txt").write_text("a")
    for name in "xyz":
        os.symlink("..", f"text/inner/{name}")
    assert corpus_files(["text"]) == [os.path.abspath("text/inner/a.txt")]


def test_a_glue_file_without_its_header():
    Path("val.tsv").write_text("1\tThe mill is old.\tIt is not new.\tentailment\n")
    with pytest.raises(UserError, match="header is missing"):
        read_benchmark("rte", "val.tsv", "en", None, True)


@pytest.mark.parametrize(("content", "warns"), [(b"a\nb\rc\nd\n", True), (b"a\rb\r", False), (b"a\r\nb\n", False)])
def test_a_stray_carriage_return_draws_a_warning(content, warns, capsys):
    Path("new.txt").write_bytes(content)
    list(read_inputs(kind_named("classification")[1], PredictSettings(predict_file="new.txt")))
    assert ("carriage return" in capsys.readouterr().err) == warns


def test_a_tab_in_one_line_to_predict_is_found():
    Path("new.txt").write_text("a\nb\tc\n")
    inputs = read_inputs(kind_named("classification")[1], PredictSettings(predict_file="new.txt"))
    with pytest.raises(UserError, match="line 2, split at its tab, has two texts"):
        check_pairs([each.example for each in inputs], Head("classification", ("a", "b"), is_pair=False))


def test_a_bare_pair_draws_a_warning(capsys):
    assert as_list(["a", "b"]) and as_list([("a", "b")]) and not capsys.readouterr().err
    assert as_list(("query", "doc")) == ["query", "doc"] and "two inputs" in capsys.readouterr().err


def test_a_weight_that_is_nan_is_named(one_device):
    shutil.copytree(one_device.output_dir, "run")
    tensors, name = checkpoint_weights(f"{one_device.output_dir}/model.ckpt-6"), "bert/embeddings/layer_norm/bias"
    tensors[name] = tensors[name].changed(tensors[name].shape, lambda x: np.append(x[1:], np.float32("nan")))
    write_checkpoint("run/model.ckpt-6", tensors)
    with pytest.raises(UserError, match=f"{name} in .* holds NaN"):
        load("run").encode("w1")
