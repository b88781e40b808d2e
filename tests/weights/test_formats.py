import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import BertConfig, UserError, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.commands.shipping import convert
from mtf_bert.compat import mtf, tf
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage import files
from mtf_bert.weights import source as source_module
from mtf_bert.weights.finding import open_source
from tests.support.meshes import stock_mesh, tensor
from tests.support.samples import CONFIG, make_vocabulary, placement
from tests.support.upstream import import_upstream


def values(source):
    return {name: stored.read() for name, stored in open_source(str(source)).tensors().items()}


def test_the_table_of_shapes_is_the_models(one_device):
    table = {name: list(weight.shape) for name, weight in weight_records(BertConfig(**CONFIG), {}).items()}
    built = {name: each["shape"] for name, each in placement(one_device)["variables"].items()}
    assert built == {name: shape for name, shape in table.items() if not name.startswith("discriminator")}


@pytest.mark.parametrize("head", [None, "topic", "words", "entities", "answers"])
def test_out_to_google_and_on_to_hugging_face(one_device, finetuned, head, monkeypatch):
    monkeypatch.setattr(source_module, "SHARD_BYTES", 150_000)
    run = (finetuned if head else one_device).output_dir
    convert(run, "google", to="google", head=head)
    convert("google", "face", to="huggingface")
    assert Path("face/model.safetensors.index.json").exists()
    first, last, original = open_source(run), open_source("face"), values(run)
    assert (last.config, last.vocabulary) == (first.config, first.vocabulary)
    assert list(last.heads.values()) == ([first.heads[head]] if head else [])
    found = {
        name.replace(f"heads/{next(iter(last.heads), '')}/", f"heads/{head}/"): v for name, v in values("face").items()
    }
    assert found.keys() >= {name for name in original if name.startswith(("bert/e", "cls/", f"heads/{head}/"))}
    for name, value in found.items():
        assert_array_equal(value, original[name])


def test_a_remote_destination(one_device):
    convert(one_device.output_dir, "memory://models/google", to="google")
    assert "vocab.txt" in files.names_in("memory://models/google")
    assert values("memory://models/google").keys() == values(one_device.output_dir).keys()


def test_googles_checkpoint_with_adam_slots(shared):
    folder = shared / "tf1_ckpt_toy"
    found, raw = values(folder / "bert_model.ckpt"), tf.train.load_checkpoint(str(folder / "bert_model.ckpt"))
    assert found.keys() <= weight_records(open_source(str(folder)).config, {}).keys()
    assert_array_equal(found["cls/seq_relationship/kernel"], raw.get_tensor("cls/seq_relationship/output_weights").T)
    assert list(load(folder).encode("All work").input_ids[0]) == [2, 5, 6, 3]


@pytest.mark.parametrize(
    "variant", [{}, {"residual_structure": "direct", "position_signal": "relative_attention_bias"}]
)
def test_upstreams_own_checkpoint_gives_its_outputs(variant):
    bert, vocabulary = import_upstream("bert"), make_vocabulary()
    ids = np.array([[vocabulary.ids[token] for token in ["[CLS]", "[MASK]", *["w5", "w6"] * 20, "[SEP]"]]])
    config = bert.BertConfig.from_dict(CONFIG | variant)
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        model = bert.BertModel(config, False, tensor(mesh, ids, "batch seq"), tensor(mesh, ids * 0 + 1, "batch seq"))
        logits = model.get_masked_lm_output(*(tensor(mesh, [[x]], "batch picks") for x in (1, 1, 1.0)))[2]
        lowering = mtf.Lowering(mesh.graph, {mesh: stock_mesh()})
        outputs = [
            lowering.export_to_tf_tensor(x) for x in (model.get_sequence_output(), model.get_pooled_output(), logits)
        ]
        with tf.Session() as session:
            session.run(
                [
                    var.assign(tf.random.normal(var.shape, stddev=0.4, seed=n))
                    for n, var in enumerate(tf.global_variables())
                ]
            )
            sequence, pooled, logits = session.run(outputs)
            tf.train.Saver().save(session, os.path.abspath("theirs/model.ckpt"), 7)
    Path("config.json").write_text(config.to_json_string())
    Path("vocab.txt").write_text(vocabulary.to_text())
    with pytest.raises(UserError, match="--bert_config_file"):
        load("theirs")
    encoder = load("theirs", "all:2", "megatron", bert_config_file="config.json", vocab_file="vocab.txt")
    text = "[MASK] " + "w5 w6 " * 20
    assert_allclose(encoder.encode(text).sequence_output, sequence, atol=2e-5)
    assert_allclose(encoder.encode(text).pooled_output, pooled, atol=2e-5)
    assert encoder.fill_mask(text)[0][0][0]["token"] == vocabulary.tokens[logits[0, 0, :1013].argmax()]


@pytest.fixture
def face(one_device):
    convert(one_device.output_dir, "face", to="huggingface")

    def change(**keys):
        Path("face/config.json").write_text(json.dumps(json.loads(Path("face/config.json").read_text()) | keys))

    return change


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "deberta"}, "is a 'deberta' model"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"intermediate_size": 48}, r"has shape \[40, 32\], but the config calls for \[48, 32\]"),
        ({"num_hidden_layers": 2}, r"no weights for bert/encoder/block_\*"),
        ({"model_type": "distilbert", "dim": 32, "n_heads": 8}, "nothing in .* matches"),
    ],
)
def test_never_a_silently_wrong_model(face, keys, message):
    face(**keys)
    with pytest.raises(UserError, match=message):
        load("face").encode("w1")


def test_a_config_with_too_few_layers(shared):
    shutil.copytree(shared / "tf1_ckpt_toy", "toy", copy_function=shutil.copyfile)
    config = Path("toy/bert_config.json")
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1'))
    with pytest.raises(UserError, match="only 1 layers"):
        load("toy")


def test_pickles_and_damaged_files_are_refused(face):
    Path("face/model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="damaged"):
        load("face")
    shutil.move("face/model.safetensors", "face/pytorch_model.bin")
    with pytest.raises(UserError, match=r"damaged|needs PyTorch"):
        load("face")


def test_a_tokenizer_file_stands_in_for_the_vocabulary(face):
    os.remove("face/vocab.txt")
    os.remove("face/tokenizer_config.json")
    assert open_source("face").vocabulary == make_vocabulary()


def test_a_variant_that_a_format_cannot_hold_is_named(one_device, capsys):
    shutil.copytree(one_device.output_dir, "run")
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace('"use_bias": true', '"use_bias": false'))
    for format_name in ("google", "huggingface"):
        assert mtf_bert(["convert", "run", "out", "--to", format_name]) == 1
        assert "use_bias = False" in capsys.readouterr().err
    assert os.listdir() == ["run"]
