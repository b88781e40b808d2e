"""Training from any format, and from data in memory."""

import os
from pathlib import Path

import pandas
import pytest

from mtf_bert import UserError, finetune, pretrain
from tests.support.finetuning import from_nothing, sentences
from tests.support.formats import FORMATS, as_json_lines, saved
from tests.support.samples import logged, make_corpus

ROWS = [{"text": " ".join(words), "label": "yes" if "w7" in words else "no"} for words in sentences(40, 0)]


def small():
    return from_nothing(".") | {"num_train_steps": 3}


def test_one_table_trains_to_the_same_losses_in_every_format():
    flags = small()
    finetune(train_examples=ROWS, output_dir="list", **flags)
    assert len(set(logged("list"))) == 3
    for name in ("t.csv", "t.parquet", "t.jsonl.zst", "t.xlsx"):
        finetune(train_file=saved(FORMATS[name](ROWS), name), output_dir=f"{name}.run", **flags)
        assert logged(f"{name}.run") == logged("list")


@pytest.mark.slow
def test_a_run_finds_its_held_out_share_again():
    flags = {"train_examples": ROWS, "output_dir": "run", "save_eval_predictions": True}
    first = finetune(**flags, **small(), held_out_fraction=0.25, predict_examples=["w7 w11", {"text": "w12"}])
    assert [each["label"] in ("yes", "no") for each in first.predictions] == [True, True]
    assert finetune(**flags, do_eval=True).metrics == pytest.approx(first.metrics)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train_file": "t.csv"}, "give train_examples or train_file, not both"),
        ({"task_name": "sst2,mrpc"}, "several tasks can't share train_examples"),
        ({"task_name": "coreference"}, "reads only files of its own format"),
        ({"eval_examples": iter(())}, "eval_examples has no rows"),
        ({"eval_examples": [{"text": "a", "label": "maybe"}]}, "eval_examples, row 1, has the label 'maybe'"),
    ],
)
def test_mistakes_with_examples_are_named(given, message):
    with pytest.raises(UserError, match=message):
        finetune(train_examples=ROWS, output_dir="run", **given)
    assert not os.path.exists("run")


def test_texts_give_the_records_of_a_corpus_of_them():
    def records(folder, **source):
        pretrain(**source, **from_nothing("."), output_dir=folder, num_train_steps=0, max_seq_length=16)
        return [each.read_bytes() for each in sorted(Path(folder, "records").glob("*.tfrecord"))]

    texts = make_corpus(20).split("\n\n")
    expected = records("file", corpus=saved(as_json_lines({"text": each} for each in texts), "c.jsonl"))
    assert expected and records("run", texts=iter(texts)) == expected
    assert records("rows", texts=pandas.DataFrame({"id": 1, "text": texts})) == expected


@pytest.mark.slow
def test_texts_pretrain_as_a_corpus_of_them_does(capsys):
    texts, flags = make_corpus(20).split("\n\n"), small() | {"max_seq_length": 16, "mode": "train"}
    pretrain(corpus=saved(as_json_lines({"text": each} for each in texts), "c.jsonl"), output_dir="file", **flags)
    pretrain(texts=iter(texts), output_dir="run", **flags)
    assert logged("run") == logged("file")
    capsys.readouterr()
    pretrain(texts=[{"id": 1, "text": each} for each in texts], output_dir="run", mode="train")
    assert "are up to date" in capsys.readouterr().out
    assert pretrain(texts=texts[1:], output_dir="run", mode="train", num_train_steps=4).step == 4
    assert len(list(Path("run/records").glob("texts*"))) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"texts": "One text."}, "is one text or path"),
        ({"texts": iter(())}, "holds no text"),
        ({"texts": ["a", 7]}, "texts, row 2, has the type int"),
        ({"texts": [{"body": "a"}]}, "row 1, has no field 'text'"),
        ({"texts": ["a"], "corpus": "c.txt"}, "give texts or corpus, not both"),
    ],
)
def test_mistakes_with_texts_are_named(given, message):
    with pytest.raises(UserError, match=message):
        pretrain(output_dir="run", **given)
