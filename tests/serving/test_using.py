import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import UserError, load, pretrain
from mtf_bert.cli.main import mtf_bert
from tests.support.numpy_bert import NumpyBert, log_softmax
from tests.support.samples import make_vocabulary, saved, write_config

TEXTS = ["w1 w2x", "", ("w3 " * 20, "w4 " * 20), "w5 [MASK] ."]


def features(encoded):
    is_separator = encoded.input_ids == make_vocabulary().ids["[SEP]"]
    types = (is_separator.cumsum(1) - is_separator == 1) * encoded.input_mask
    return {"input_ids": encoded.input_ids, "input_mask": encoded.input_mask, "segment_ids": types}


def test_encode_and_fill_mask_on_a_mesh_match_numpy(one_device):
    with load(one_device.output_dir, mesh_shape="b:2,m:3", max_seq_length=64) as encoder:
        found, filled = encoder.encode(TEXTS), encoder.fill_mask(TEXTS[3], top_k=3)
        alone = encoder.encode(TEXTS[0])
        assert encoder.encode([]).pooled_output.shape == (0, 32)
        with pytest.raises(UserError, match="no fine-tuned head"):
            encoder.predict(TEXTS)
    with pytest.raises(UserError, match="has been closed"):
        encoder.encode(TEXTS)
    expected = NumpyBert(encoder.config, saved(one_device), *features(found).values())
    assert list(found.input_mask.sum(1)) == [5, 2, 43, 5]
    assert_allclose(found.sequence_output, expected.sequence * found.input_mask[..., None], atol=1e-4)
    assert_allclose(found.pooled_output, expected.pooled, atol=1e-4)
    assert_allclose(alone.pooled_output[0], expected.pooled[0], atol=1e-4)
    chances = np.exp(log_softmax(expected.masked_lm_logits(np.full((4, 1), 2))))[3, 0]
    best = {make_vocabulary().tokens[n]: chances[n] for n in np.argsort(-chances)[:3]}
    assert {each["token"]: each["score"] for each in filled[0][0]} == pytest.approx(best, abs=1e-5)


def test_predict_with_each_head(finetuned):
    encoder = load(finetuned.output_dir, max_seq_length=12)
    assert [each["label"] for each in encoder.predict(["w11 w7", {"text": "w12 w13"}], "topic")] == ["yes", "no"]
    long = "w12 " * 10 + "w7 " * 30
    assert [encoder.predict(long, "topic", long_texts=way)[0]["label"] for way in ("truncate", "windows")] == [
        "no",
        "yes",
    ]
    assert encoder.predict("w7 w11", "words")[0]["labels"] == ["has", "w7"]
    (tagged,) = encoder.predict("w12x " * 20 + " W7 w13", "entities")
    seven = {"type": "seven", "text": "W7", "score": pytest.approx(1, abs=0.2)}
    assert tagged["entities"] == [seven | {"start": 101, "end": 103, "word_start": 20, "word_end": 21}]
    (tagged,) = encoder.predict([["w12x", "W7", "w13"]], "entities")
    assert tagged["entities"] == [seven | {"start": 5, "end": 7, "word_start": 1, "word_end": 2}]
    (answer,) = encoder.predict({"question": "w1 !", "context": "w12 " * 20 + "W7 w13"}, "answers")
    assert (answer["answer"], answer["start"]) == ("W7", 80)
    assert all(("w12 " * 20 + "W7 w13")[each["start"] : each["end"]] == each["text"] for each in answer["n_best"])
    with pytest.raises(UserError, match="--head: topic, amount"):
        encoder.predict("w1")


def test_the_predict_command(finetuned, monkeypatch, capsys):
    command = ["predict", finetuned.output_dir, "--head", "topic"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w11 w7\r\n\r\nw12 w13\r\n")))
    assert mtf_bert(command) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (len(lines), lines[0]["label"], lines[2]["label"]) == (3, "yes", "no")
    Path("in.csv").write_text("id,text\n1,w11 w7\n2,\n3,w12 w13\n")
    assert mtf_bert([*command, "--predict_file", "in.csv", "--output", "out.jsonl"]) == 0
    assert [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()] == lines
    assert mtf_bert([*command, "--predict_file", "in.csv", "--output", "in.csv"]) == 1


PLAIN_TENSORFLOW = """
import json, sys, tensorflow as tf
results = {}
for folder, signature, inputs in json.load(sys.stdin):
    outputs = tf.saved_model.load(folder).signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    results[signature] = {k: v.numpy().astype(str if k == "labels" else float).tolist() for k, v in outputs.items()}
assert "mtf_bert" not in sys.modules
print(json.dumps(results))
"""


@pytest.mark.slow
def test_an_export_runs_in_plain_tensorflow_at_any_size(inputs, finetuned):
    variants = {"position_signal": "relative_attention_bias", "residual_structure": "direct", "use_bias": False}
    config = write_config("c.json", **variants, embedding_size=16, hidden_act="gelu_tanh", pooler_activation="relu")
    unusual = pretrain(**inputs | {"bert_config_file": config}, mode="train")
    calls, expected = [], {}
    for run, folder, signatures in (
        (unusual, "a", ["serving_default"]),
        (finetuned, "b", ["encode", "topic", "answers"]),
    ):
        assert mtf_bert(["export", run.output_dir, folder]) == 0
        encoder = load(run.output_dir)
        for count, signature in enumerate(signatures):
            encoded = encoder.encode(["w7 w11", *TEXTS][: 5 - count])
            calls.append([folder, signature, {name: x.tolist() for name, x in features(encoded).items()}])
            expected[signature] = encoded.pooled_output
    done = subprocess.run(
        [sys.executable, "-c", PLAIN_TENSORFLOW], input=json.dumps(calls), capture_output=True, text=True
    )
    found = json.loads(done.stdout or done.stderr)
    for signature in ("serving_default", "encode"):
        assert_allclose(found[signature]["pooled_output"], expected[signature], atol=1e-4)
    (predicted,) = encoder.predict("w7 w11", "topic")
    assert found["topic"]["labels"][0] == "yes"
    assert found["topic"]["probabilities"][0] == pytest.approx(list(predicted["probabilities"].values()), abs=1e-5)
    assert np.shape(found["answers"]["start_logits"]) == (3, 5)
    assert json.loads(Path("b/export.json").read_text())["heads"]["topic"]["labels"] == ["no", "yes"]
    assert Path("b/vocab.txt").read_text() == make_vocabulary().to_text()
    assert mtf_bert(["export", finetuned.output_dir, "b"]) == 1
