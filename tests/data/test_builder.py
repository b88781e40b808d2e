import os
from pathlib import Path

import pytest

from mtf_bert import UserError
from mtf_bert.commands.preparation import build_dataset
from mtf_bert.compat import tf
from mtf_bert.data.tfrecord import encode_record, read_examples
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.corpus_encoder import corpus_tokenizer
from tests.support.samples import make_corpus, make_vocabulary

VOCABULARY = make_vocabulary()


def build(text, output_dir="out", **settings):
    Path("c.txt").write_text(text)
    Path("v.txt").write_text(VOCABULARY.to_text())
    return build_dataset(
        **{"corpus": "c.txt", "vocab_file": "v.txt", "max_seq_length": 24, "pack": False} | settings,
        output_dir=output_dir,
    )


def examples(folder, part="train"):
    return [example for path in folder.records(part).paths for example in read_examples(path)]


def tokens(folder, part="train"):
    return [n for example in examples(folder, part) for n in example["token_ids"]]


def test_records_are_what_tensorflow_reads_and_writes():
    Path("r").write_bytes(encode_record({"ids": [1, -2, 2**40], "weights": [0.5]}))
    (record,) = tf.data.TFRecordDataset("r").as_numpy_iterator()
    feature = tf.train.Example.FromString(record).features.feature
    assert (feature["ids"].int64_list.value, feature["weights"].float_list.value) == ([1, -2, 2**40], [0.5])
    with tf.io.TFRecordWriter("theirs") as writer:
        writer.write(tf.train.Example.FromString(record).SerializeToString())
    assert list(read_examples("theirs")) == [{"ids": [1, -2, 2**40], "weights": [0.5]}]
    Path("cut").write_bytes((Path("r").read_bytes() * 3)[:-2])
    with pytest.raises(UserError, match="record 3"):
        list(read_examples("cut"))


def test_every_token_once_however_many_processes():
    text = make_corpus(4000)
    one, two = (build(text, f"out{n}", num_processes=n, num_out_files=5) for n in (1, 2))
    assert examples(one) == examples(two)
    assert tokens(one) == corpus_tokenizer(VOCABULARY).encode(text, add_special_tokens=False).ids
    sizes = list(two.parts["train"]["files"].values())
    assert len(sizes) == 5 and max(sizes) < 1.2 * min(sizes)
    for example in examples(one):
        ids, (split,) = example["token_ids"], example["split"]
        assert len(ids) <= 21 and not VOCABULARY.tokens[ids[0]].startswith("##")
        assert split == 0 or (split < len(ids) and VOCABULARY.tokens[ids[split - 1]] == ".")


def test_whole_documents_are_held_out(capsys):
    folder = build("".join(f"w{n} " * 50 + "\n\n" for n in range(100, 200)), held_out_fraction=0.1)
    held, trained = set(tokens(folder, "held_out")), set(tokens(folder))
    assert 5 <= len(held) <= 15 and held | trained == set(range(100, 200)) and held.isdisjoint(trained)
    assert max(held) - min(held) > 70
    single = build("w1 " * 900 + "w2 " * 100, "single", held_out_fraction=0.1)
    assert set(tokens(single, "held_out")) == {2} and "too few documents" in capsys.readouterr().out


def test_only_its_own_files_are_replaced(capsys):
    os.mkdir("out")
    Path("out/train-mine.tfrecord").write_text("mine")
    first = build(make_corpus(5), num_out_files=3)
    build_dataset(corpus="c.txt", vocab_file="v.txt", output_dir="out", max_seq_length=24, num_out_files=3, pack=False)
    assert "up to date" in capsys.readouterr().out
    second = build(make_corpus(6))
    assert first.own_names().isdisjoint(second.own_names())
    expected = second.own_names() | {"manifest.json", "train-mine.tfrecord"}
    with pytest.raises(UserError, match="line 2"):
        build('{"text": "w1"}\nbroken')
    assert set(os.listdir("out")) == expected and examples(second)


@pytest.mark.parametrize("size", [0, 24, 30])
def test_an_index_that_was_cut_short(size):
    folder = build(make_corpus(60))
    os.truncate(f"out/{folder.parts['train']['index']}", size)
    with pytest.raises(UserError, match=r"\.index is missing, or is not the size"):
        folder.records("train")


def test_failures_leave_no_output():
    with pytest.raises(UserError, match="nothing matches"):
        build("w1", corpus="missing*")
    with pytest.raises(UserError, match="no text left"):
        build(" \n\n")
    assert not Path("out").exists()
    os.mkdir("theirs")
    Path("theirs/manifest.json").write_text("{}")
    with pytest.raises(UserError, match="not written by mtf-bert"):
        build("w1", "theirs")


def test_a_novel_gives_the_tokens_of_its_clean_text(shared):
    novel = shared / "novels" / "alices_adventures_in_wonderland.txt"
    folder = build_dataset(corpus=novel, vocab_file=shared / "tfrecord" / "vocab.txt", output_dir="out", pack=False)
    clean = " ".join(novel.read_text("utf-8-sig").split())
    assert tokens(folder) == corpus_tokenizer(folder.vocabulary()).encode(clean, add_special_tokens=False).ids
    assert folder.manifest["corpus"]["documents"] == 1


def test_a_folder_gives_all_files_but_our_own():
    os.makedirs("text/medicine")
    Path("text/law.txt").write_text("w1 w2")
    Path("text/medicine/a.txt").write_text("w3")
    Path("text/medicine/manifest.json").write_text('{"text": "w4"}')
    RunFolder("text/run").describe(task="pretraining", settings={"corpus": ["text"] * 50})
    Path("text/run/vocab.txt").write_text("w5")
    for length in (24, 32):
        assert tokens(build("", "text", corpus="text", max_seq_length=length)) == [1, 2, 3, 4]


def test_the_held_out_share_is_near_what_was_asked():
    books = "".join(f"w{n} " * 1000 + "\n\n" for n in range(4))
    for text in (books, books.replace("\n\n", "\n\nw9\n\n", 1)):
        assert len(tokens(build(text, held_out_fraction=0.01), "held_out")) == pytest.approx(40, abs=3)
