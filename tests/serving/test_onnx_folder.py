"""An ONNX folder's files must be those that were exported together."""

import json
import shutil
from pathlib import Path

import pytest

from mtf_bert import UserError, load
from mtf_bert.weights.finding import open_source
from tests.support.models import TOKENS, change_json, remove_keys, write_model
from tests.support.tokenizers import unigram

pytest.importorskip("onnxruntime")


def exported(folder, **changes):
    from mtf_bert.export.onnx_model import write_onnx

    Path(folder).mkdir()
    write_onnx(open_source(write_model(f"{folder}_source", **changes)), folder, False)
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_another_list_of_as_many_tokens(version):
    expected = load(exported("onnx")).embed("the cat").tolist()
    if version == 1:
        change_json("onnx/mtf_bert_onnx.json", format_version=1, token_count=len(TOKENS))
        remove_keys("onnx/mtf_bert_onnx.json", "vocabulary_digests", "weights_digest")
    Path("onnx/vocab.txt").write_bytes("\r\n".join(TOKENS).encode("utf-8-sig"))
    assert load("onnx").embed("the cat").tolist() == expected
    Path("onnx/vocab.txt").write_text("\n".join([*TOKENS[:10], *reversed(TOKENS[10:])]))
    with pytest.raises(UserError, match=r"vocab\.txt .* not the file that was exported"):
        load("onnx")


def test_other_rules_over_the_same_tokens():
    path = Path(exported("onnx", vocabulary=unigram()), "tokenizer.json")
    load("onnx")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UserError, match=r"tokenizer\.json .* not the file that was exported"):
        load("onnx")


def test_other_weights_of_the_same_size():
    shutil.copy(f"{exported('other', seed=1)}/model.onnx_data", exported("onnx"))
    with pytest.raises(UserError, match=r"model\.onnx_data is not the file that was exported"):
        load("onnx")
