"""`predict`, `embed` and `fill-mask` in pieces give what one call on the whole input gives."""

import contextlib
import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from mtf_bert import load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.commands import inference, streams
from mtf_bert.commands.shipping import export
from mtf_bert.config.heads import Head
from mtf_bert.config.using import PredictSettings
from mtf_bert.tasks.registry import kind_named, kind_of_head
from tests.support.formats import FORMATS, saved
from tests.support.models import write_model
from tests.support.pipes import piped

HEADS = {
    "classification": Head("classification", ("a", "b")),
    "tagging": Head("tagging", ("O", "B-x")),
    "squad": Head("squad", ("start", "end")),
    "reranking": Head("reranking", ("score",), is_pair=True),
}
TEXTS = ["the cat", "sat on the mat", "mat", "cat sat", "on the cat sat the mat", "the", "the cat"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """ONNX exports, which start quickly."""
    pytest.importorskip("onnxruntime")
    folder = tmp_path_factory.mktemp("streamed")
    for name in (*HEADS, "masks"):
        model = write_model(str(folder / f"{name}-model"), {name: HEADS[name]} if name in HEADS else None)
        export(model, str(folder / name), to="onnx")
    return folder


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "MOST_INPUTS", 3)


def rounded(text):
    return [json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-4)) for line in text.splitlines()]


def printed(capsys, *words):
    assert mtf_bert(list(map(str, words))) == 0
    return rounded(capsys.readouterr().out)


@pytest.mark.parametrize("name", FORMATS)
def test_columns_are_carried(models, name, capsys):
    rows = [{"Ticket ID": f"t{n}", "text": text, "label": "x"} for n, text in enumerate(TEXTS)]
    flags = ["--input", saved(FORMATS[name](rows), name), "--keep_columns", "ticket_id,gold=label"]
    model, kept = load(models / "classification"), [{"ticket_id": row["Ticket ID"], "gold": "x"} for row in rows]
    expected = [a | b for a, b in zip(kept, model.predict(TEXTS), strict=True)]
    assert printed(capsys, "predict", models / "classification", *flags) == expected
    expected = [a | {"embedding": b} for a, b in zip(kept, model.embed(TEXTS).tolist(), strict=True)]
    assert printed(capsys, "embed", models / "classification", *flags) == expected


@pytest.mark.parametrize("name", HEADS)
def test_a_kind_knows_the_keys_of_its_predictions(models, name):
    (prediction,) = load(models / name).predict([("the", "cat") if name in ("squad", "reranking") else "the cat"])
    assert set(prediction) == set(kind_of_head(HEADS[name]).prediction_keys(HEADS[name]))


def test_default_ids_count_through_the_whole_input(models, capsys):
    Path("a.txt").write_text("".join(f"cat\t{text}\n" for text in TEXTS))
    Path("a.csv").write_text("ID,q,c\n" + "".join(f"q{n},cat,{text}\n" for n, text in enumerate(TEXTS)))
    expected = load(models / "squad").predict([("cat", text) for text in TEXTS])
    found = printed(capsys, "predict", models / "squad", "--input=a.txt")
    assert found == expected and [each["id"] for each in found] == list("0123456")
    found = printed(capsys, "predict", models / "squad", "--input=a.csv", "--text_column=q", "--text_pair_column=c")
    assert found == [each | {"id": f"q{each['id']}"} for each in expected]


def test_a_tagger_takes_conll_and_lists_of_words_from_a_pipe(models, monkeypatch, capsys):
    conll = "\n".join("".join(f"{word}\tO\n" for word in text.split()) for text in TEXTS)
    lists = "".join(json.dumps({"tokens": text.split()}) + "\n" for text in TEXTS)
    expected = load(models / "tagging").predict([text.split() for text in TEXTS])
    for text in (conll, lists):
        piped(monkeypatch, text.splitlines(keepends=True))
        assert printed(capsys, "predict", models / "tagging") == expected


@pytest.mark.parametrize(
    ("kind", "lines", "reads"),
    [("tagging", ["the cat\n"] * 9, 1), ("tagging", ["so did I\n", *["a\n"] * 9], 2), ("coreference", ["a\n"] * 9, 1)],
)
def test_plain_lines_do_not_wait_for_a_format(monkeypatch, kind, lines, reads):
    pipe = piped(monkeypatch, lines)
    first = next(iter(inference.read_inputs(kind_named(kind)[1], PredictSettings())))
    assert (first.example, pipe.reads) == (lines[0].strip(), reads)


def test_warnings_come_once(models, capsys):
    Path("a.csv").write_text("id,text\n" + f"1,{'cat ' * 99}\n" * 7 + "Total,\n")
    assert mtf_bert(["predict", str(models / "classification"), "--input=a.csv"]) == 0
    _, totals, cut = capsys.readouterr().err.splitlines()
    assert "like a row of totals" in totals and "7 of 8 texts to predict were cut short" in cut


@pytest.mark.parametrize(
    ("command", "flags", "last", "message"),
    [
        ("predict", [], "{", "line 8"),
        ("embed", [], '{"id": 1}', "line 8, has no text"),
        ("predict", ["--keep_columns=id"], '{"text": "a"}', "input 8, has no column 'id'"),
        ("embed", ["--keep_columns=idd"], "", "Did you mean 'id'"),
        ("predict", ["--keep_columns=label"], "", "--keep_columns input_label=label"),
        ("embed", ["--keep_columns=embedding=id"], "", "its own 'embedding'"),
        ("embed", ["--keep_columns=a=id,a=text"], "", "two columns the name 'a'"),
        ("embed", ["--keep_columns=id", "--output=out.npy"], "", "no place for --keep_columns"),
    ],
)
def test_a_wrong_file_is_refused_before_the_model_loads(models, monkeypatch, capsys, command, flags, last, message):
    monkeypatch.setattr(inference, "_with_engine", None)
    Path("a.jsonl").write_text('{"id": 1, "text": "cat", "label": "a"}\n' * 7 + last)
    assert mtf_bert([command, str(models / "classification"), "--input=a.jsonl", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_late_error_in_a_pipe_leaves_no_file(models, monkeypatch):
    piped(monkeypatch, ['{"text": "cat"}\n'] * 20 + ["{\n"])
    assert mtf_bert(["predict", str(models / "classification"), "--output=out.jsonl"]) == 1
    assert not list(Path().iterdir())


def test_fill_mask(models, monkeypatch, capsys):
    texts = [f"{text} [MASK]" for text in TEXTS]
    expected = [{"text": a, "masks": b} for a, b in zip(texts, load(models / "masks").fill_mask(texts), strict=True)]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n\n".join(texts).encode())))
    assert printed(capsys, "fill-mask", models / "masks") == expected
    assert printed(capsys, "fill-mask", models / "masks", *texts) == expected
    monkeypatch.setattr(inference, "_with_engine", None)
    assert mtf_bert(["fill-mask", str(models / "masks"), *texts, "cat"]) == 1
    assert "'cat' has no [MASK]" in capsys.readouterr().err


def test_a_pipe_of_long_lines_is_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(streams, "MOST_INPUTS", 1000)
    taken, ahead = [], []
    lines = (taken.append(n) or n for n in range(200))
    for piece in streams.pieces(lines, lambda _: streams.MOST_CHARACTERS // 2, True):
        ahead.append(len(taken) - 1 - piece[-1])
    assert len(taken) == 200 and max(ahead) <= 2


COMMAND = """
import sys
from mtf_bert.cli.main import mtf_bert
code = mtf_bert()
assert ("tensorflow" in sys.modules) == sys.argv[2].endswith("-model")
sys.exit(code)
"""
ANSWERS = [("predict", "classification", "label"), ("fill-mask", "masks", "masks"), ("embed", "masks", "embedding")]


@contextlib.contextmanager
def started(command, source):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", COMMAND, command, source], text=True, bufsize=1, **pipes) as process:
        (deadline := threading.Timer(120, process.kill)).start()
        try:
            yield process
        finally:
            deadline.cancel()
            process.kill()


@pytest.mark.parametrize("engine", ["", pytest.param("-model", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("command", "source", "key"), ANSWERS)
def test_a_real_pipe_is_answered_line_by_line_until_its_reader_goes(models, engine, command, source, key):
    with started(command, models / (source + engine)) as process:
        for text in TEXTS[:3]:
            process.stdin.write(f"{text} [MASK]\n")
            assert key in json.loads(process.stdout.readline())
        process.stdout.close()  # as `head` does
        process.stdin.write("cat [MASK]\n")
        assert (process.wait(), process.stderr.read()) == (1, "")


def test_an_error_ends_the_command_while_its_input_is_open(models):
    with started("fill-mask", models / "masks") as process:
        process.stdin.write("cat " * 99 + "[MASK]\n")
        assert process.wait() == 1
        (line,) = process.stderr.read().splitlines()
    assert line.startswith("error: ") and "has no [MASK] in the 64 tokens that fit" in line


def test_embed_joins_titles_and_gives_each_row_a_vector(models, capsys):
    saved("title,text\nthe cat,sat\n,\nmat,\n", "corpus.csv")
    with load(models / "masks") as model:
        expected = model.embed(["the cat sat", "", "mat"]).tolist()
    found = printed(capsys, "embed", models / "masks", "--input=corpus.csv")
    assert found == [{"embedding": each} for each in expected]


def test_mining_keeps_the_other_columns(models, capsys):
    rows = (
        "Row ID,query,pos,topic,neg_id,source\n"
        "1,the cat,['cat sat'],pets,7,a\n2,on mat,\"['the mat', 'mat']\",rugs,8,b\n"
    )
    flags = ["--input", str(saved(rows, "pairs.csv")), "--ignore_columns=source"]
    assert mtf_bert(["mine-negatives", str(models / "masks"), *flags, "--output=mined.jsonl", "--negatives=1"]) == 0
    mined = rounded(Path("mined.jsonl").read_text())
    assert all([*row] == ["Row ID", "topic", "anchor", "positive", "negatives"] for row in mined)
    kept = [(row["Row ID"], row["topic"], row["positive"]) for row in mined]
    assert kept == [("1", "pets", "cat sat"), ("2", "rugs", "the mat"), ("2", "rugs", "mat")]
    assert "a column that is not used: 'neg_id'" in capsys.readouterr().err


def test_no_copy_of_a_positive_is_mined_as_its_negative(models):
    saved("anchor,positive,label\nthe cat,cat sat,1\nthe cat,the mat,0\n", "pairs.csv")
    saved("title,text\n,cat sat \n,CAT  sat\nthe,cat sat\non,mat\n,on mat\n", "corpus.csv")
    flags = ["--input=pairs.csv", "--passages=corpus.csv", "--negatives=9", "--output=mined.jsonl"]
    assert mtf_bert(["mine-negatives", str(models / "masks"), *flags]) == 0
    expected = {"anchor": "the cat", "positive": "cat sat", "negatives": ["the mat", "on mat"]}
    assert rounded(Path("mined.jsonl").read_text()) == [expected]
