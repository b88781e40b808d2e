"""The commands and the Python blocks of the README and the docs, with a smaller model and fewer steps."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import mtf_bert
from mtf_bert.cli import main
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.flags import parse_flags
from mtf_bert.commands.preparation import build_dataset
from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.config.declare import parse_values
from mtf_bert.config.heads import Head
from mtf_bert.families.registry import FAMILIES
from mtf_bert.tasks.registry import KINDS
from tests.support.command_effects import (
    EFFECT_CHECKS,
    LAST_RESUMED_STEP,
    STANDARD_INPUT,
    TEXTS,
    Call,
    check_candidates,
    check_classification,
    check_trained,
    check_vectors,
)
from tests.support.coreference import write_documents
from tests.support.finetuning import sentences, write_conll, write_squad
from tests.support.models import write_model
from tests.support.python_blocks import HUB_NAME, LOCAL_MODEL, python_blocks, run_block
from tests.support.retrieval import triplets, write_collection
from tests.support.samples import ROOT, make_corpus, make_vocabulary, write_config
from tools import api_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGE_NAMED = {page.stem.lower(): page for page in PAGES}
COMMANDS = SCRIPTS | SUBCOMMANDS
SMALLER = {
    "--bert_config_file": "small.json",
    "--resume_from_step": "2",
    "--train_batch_size": "8",
    "--max_seq_length": "32",
    "--vocab_size": "300",
}
SMALLER_MESHES = {"b:8,m:4": "b:2,m:2", "v3-32": "v3-4"}
CROSS_ENCODERS = {"cross-encoder/ms-marco-MiniLM-L6-v2": "reranker", "cross-encoder/nli-deberta-v3-xsmall": "nli"}
NEEDS_HARDWARE = {"--use_tpu", "gpu", "--coordinator"}  # other tests run these, or stand-ins


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    lines = (
        shlex.split(line.rpartition("| ")[2].removeprefix("mtf-bert "), comments=True) for line in blocks.splitlines()
    )
    return [words for words in lines if words and words[0] in COMMANDS]


def runnable_commands(page):
    return [words for words in commands(page) if not NEEDS_HARDWARE & set(words)]


def with_few_steps(words):
    """A new run gets two steps, and a resumed one more only if its command asks for more."""
    if "--output_dir" in words and Path(words[words.index("--output_dir") + 1]).exists():
        return [*words, f"--num_train_steps={LAST_RESUMED_STEP}"] if "--num_train_steps" in words else words
    if "--do_eval" in words:
        return words
    words = [*words, "--num_train_steps=2"]
    if words[0] == "run_pretraining" and "--init_checkpoint" not in words:
        words.append("--bert_config_file=small.json")
        if "--config" in words:
            words.append("--train_batch_size=8")
    return words


def at_small_size(words):
    if words[0] in ("plan", "score"):
        return words
    words = [
        SMALLER.get(before, SMALLER_MESHES.get(word, word)) for before, word in zip(["", *words], words, strict=False)
    ]
    words = [LOCAL_MODEL if HUB_NAME.match(word) else word for word in words]
    words = [CROSS_ENCODERS.get(word, word) for word in words]
    words = ["tuned" if word.startswith("distilbert/") else word for word in words]
    if words[:2] == ["distill", LOCAL_MODEL]:
        words[1] = "teacher"  # the student is that model, and would have nothing to learn from itself
    return with_few_steps(words) if words[0].startswith(("run_", "finetune", "distill")) else words


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Runs a command of the docs at small size, checks its effect, and returns what it printed."""

    def run(words):
        name, *arguments = at_small_size(words)
        flags, positional = parse_flags(COMMANDS[name].settings, arguments)
        capsys.readouterr()
        with open(STANDARD_INPUT) as texts:
            monkeypatch.setattr("sys.stdin", texts)
            status = main.mtf_bert([name, *arguments])
        printed = capsys.readouterr()
        print(shlex.join([name, *arguments]), printed.out, printed.err, sep="\n")  # for a failure's report
        assert status == 0
        EFFECT_CHECKS[name](Call(flags, positional, printed.out))
        return printed.out

    return run


def write_files():
    Path("my_text").mkdir()
    Path("my_text/a.txt").write_text(make_corpus(60))
    write_config("small.json", vocab_size=None, max_position_embeddings=128)
    for name, count in (("train", 40), ("dev", 9), ("new", 3), ("reviews", 9)):
        rows = [(" ".join(words), int("w7" in words)) for words in sentences(count, 0)]
        Path(f"{name}.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
        for task, header, line in (
            ("SST-2", "sentence\tlabel", "{0}\t{1}"),
            ("MRPC", "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{1}\t1\t2\t{0}\tw1"),
        ):
            Path(f"glue/{task}").mkdir(parents=True, exist_ok=True)
            Path(f"glue/{task}/{name}.tsv").write_text("\n".join([header, *(line.format(*row) for row in rows)]))
        write_conll(f"{name}.conll", count)
        write_squad(f"{name}-v2.0.json", count)
    shutil.copy("glue/SST-2/train.tsv", "uneven.tsv")
    Path("new.txt").write_text("".join(f"{text}\n" for text in TEXTS))
    shutil.copy("new.txt", "passages.txt")
    for name, count in (("pairs.csv", 60), ("dev_pairs.csv", 9)):
        Path(name).write_text(
            "anchor,positive\n" + "".join(f"{x['anchor']},{x['positive']}\n" for x in triplets(count))
        )
    Path("topic.yaml").write_text("train_file: reviews.csv")
    Path("entities.yaml").write_text("train_file: train.conll")
    shutil.copytree(ROOT / "recipes", "recipes")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_exists(page):
    for name, *arguments in commands(page):
        assert name in EFFECT_CHECKS
        given = parse_flags(COMMANDS[name].settings, arguments)[0]
        parse_values(COMMANDS[name].settings, {key: value for key, value in given.items() if key != "config"})
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall("^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_reference.reference() + "\n", "run `make docs`"


def test_the_plan_that_the_docs_show_is_current(capsys):
    page = PAGE_NAMED["planning"]
    assert main.mtf_bert(commands(page)[0]) == 0
    assert f"```\n{capsys.readouterr().out}```" in page.read_text()


def test_the_readme_goes_from_text_to_a_prediction(run_command):
    pytest.importorskip("onnxruntime", reason="the README exports to ONNX, which needs the onnx extra")
    write_files()
    for words in commands(PAGE_NAMED["readme"]):
        run_command(words)
    assert words[0] == "predict"


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("reader"))
        write_files()
        mtf_bert.pretrain(corpus="my_text", bert_config_file="small.json", num_train_steps=2, output_dir="pretrained")
        files = ["--train_file=train.csv", "--num_train_steps=2", "--output_dir=tuned"]
        assert main.mtf_bert(["run_classifier", "--init_checkpoint=pretrained", *files]) == 0
    return folder


@pytest.fixture
def after_the_readme(readers_folder):
    """Gives the test what a reader has who has followed the README, and the models that other pages start from."""
    shutil.copytree(readers_folder, ".", dirs_exist_ok=True)
    shutil.copytree("tuned", "my_run")
    shutil.copytree("pretrained", LOCAL_MODEL)


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if runnable_commands(page)], ids=lambda page: page.name)
def test_every_command_runs(page, run_command):
    if page.stem == "pretraining":
        shutil.rmtree("my_run")  # the page makes it, and the records
        Path("web.txt").write_text(make_corpus(60, seed=1))
    else:
        build_dataset(corpus="my_text", vocab_file="pretrained/vocab.txt", output_dir="records", held_out_fraction=0.1)
    if page.stem == "coreference":
        for name in ("train", "dev", "test"):
            write_documents(f"{name}.conll", 4)
    if page.stem == "predicting":
        write_model("nli", {"classifier": Head("classification", ("contradiction", "entailment"))})
    if page.stem == "distilling":
        write_for_evaluating()
        write_model("teacher", vocabulary=make_vocabulary())
        shutil.rmtree("my_run")  # a teacher needs blocks to leave out
        write_model(
            "my_run", {"classifier": Head("classification", ("0", "1"))}, vocabulary=make_vocabulary(), num_blocks=2
        )
    if page.stem == "evaluating":
        write_for_evaluating()
    for words in runnable_commands(page):
        run_command(words)


def run_python(page_name, **missing_names):
    """Runs a page's Python blocks in order, and returns their variables."""
    names = {"mtf_bert": mtf_bert, **missing_names}
    for block in python_blocks(PAGE_NAMED[page_name]):
        if not re.match(r"from (optimum|fastembed)\b", block):  # tests/export/test_other_tools.py makes those calls
            run_block(block, names)
    return SimpleNamespace(**names)


def test_every_page_with_python_has_a_test():
    wanted = {f"test_the_python_of_{name}" for name, page in PAGE_NAMED.items() if python_blocks(page)}
    assert wanted == {name for name in globals() if name.startswith("test_the_python_of_")}


@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_readme():
    page = run_python("readme")
    page.encoder.close()
    check_vectors(page.returned["encoder.embed"], 2)


@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_predicting():
    returned = run_python("predicting").returned
    (prediction,) = returned["model.predict"]
    check_classification(prediction)
    check_vectors(returned["model.embed"], 1)
    ((candidates,),) = returned["model.fill_mask"]
    check_candidates(candidates)
    encoded = returned["model.encode"]
    check_vectors(encoded.pooled_output, 2)
    assert encoded.sequence_output.shape[:2] == encoded.input_ids.shape == encoded.input_mask.shape


@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_search():
    write_model("reranker", {"classifier": Head("regression", ("score",))})
    page = run_python("search")
    check_vectors(page.vectors, 2)
    best, other = page.returned["model.rerank"]
    assert {best["index"], other["index"]} == {0, 1} and best["score"] > other["score"]


def write_for_evaluating():
    write_model("reranker", {"classifier": Head("regression", ("score",))})
    write_collection("scifact")


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_evaluating():
    write_for_evaluating()
    mtf_bert.Pretrained("my_run").export("my_int8", to="onnx", int8=True)
    page = run_python("evaluating")
    assert (
        page.scores["eval_accuracy"]
        == mtf_bert.finetune(init_checkpoint="my_run", eval_file="dev.csv").metrics["eval_accuracy"]
    )
    assert page.returned["shipped.evaluate('dev.csv').differences"].keys() == page.scores.keys() - {"eval_loss"}
    assert 0 < page.returned["embedder.evaluate"]["eval_ndcg_at_10"] < 1


@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_exporting():
    onnxruntime = pytest.importorskip("onnxruntime")
    mtf_bert.Pretrained("my_run").export("my_onnx", to="onnx")
    mtf_bert.Pretrained("my_run").export("saved_model")
    returned = run_python("exporting", numpy=np, onnxruntime=onnxruntime).returned
    (logits,) = returned["session.run"]
    assert logits.shape == (1, 2)
    assert_allclose(returned["predict"]["logits"], logits, atol=1e-4)


def test_the_python_of_migrating():
    page = run_python("migrating")
    assert page.tf.layers.dense and page.tf.estimator.Estimator and page.tf.keras.Model and page.mtf.Dimension
    assert page.tf.executing_eagerly()


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_runs():
    (scorer,) = python_blocks(PAGE_NAMED["runs"])
    Path("mine.py").write_text(scorer)
    run = mtf_bert.finetune(
        init_checkpoint="tuned", eval_file="dev.csv", predict_file="dev.csv", scorer="mine.py:score"
    )
    assert run.metrics["sure"] == pytest.approx(np.mean([each["score"] > 0.9 for each in run.predictions]))


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_following():
    page = run_python("following")
    assert page.lines == [*page.run.history, *page.run.evaluations] and page.run.metrics["count"] == 1
    assert page.losses and page.stop_when_good({"eval_accuracy": 1}) is True


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_files():
    pages = [SimpleNamespace(body=text) for text in make_corpus(60).split("\n\n")]
    shutil.rmtree("pretrained")  # the page makes it
    returned = run_python("files", pages=pages).returned
    (prediction,) = returned["mtf_bert.finetune"].predictions
    assert prediction["probabilities"].keys() == {"bad", "good"}
    check_trained(returned["mtf_bert.finetune"].output_dir, 2)
    check_trained(returned["mtf_bert.pretrain"].output_dir, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme")
def test_the_python_of_coreference(capsys):
    write_documents("train.conll", 16)
    recipe = {"num_train_steps": 150, "train_batch_size": 4, "learning_rate": 1e-3, "steps_per_eval": 150}
    mtf_bert.finetune(
        init_checkpoint="pretrained", train_file="train.conll", eval_file="train.conll", output_dir="coref", **recipe
    )
    capsys.readouterr()
    run_python("coreference")
    assert "['w1', 'w1']" in capsys.readouterr().out


def run_in_own_graph(block, names):
    """Runs the block that builds a `BertModel`, and compares that model's output with `load`'s."""
    with mtf_bert.load(LOCAL_MODEL) as model:
        expected = model.encode(["a text", ("a", "pair")])
    with tf.Graph().as_default(), tf.Session() as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        names |= {"session": session, "mesh": mesh, "graph": mesh.graph, "shape": "all:2", "layout": "num_heads:all"}
        feeds = {name: tf.placeholder(tf.int32, [2, 128]) for name in ("input_ids", "input_mask", "segment_ids")}
        for name, feed in feeds.items():
            names[name] = mtf.import_tf_tensor(mesh, feed, [mtf.Dimension("batch", 2), mtf.Dimension("seq", 128)])
        run_block(block, names)
        pooled = names["lowering"].export_to_tf_tensor(names["model"].get_pooled_output())
        found = session.run(pooled, {feeds[name]: value for name, value in names["batch"].items()})
    assert_allclose(found, expected.pooled_output, atol=1e-4)


@pytest.fixture
def restored_registries():
    kinds, families = list(KINDS), list(FAMILIES)
    yield
    KINDS[:], FAMILIES[:] = kinds, families


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_readme", "restored_registries")
def test_the_python_of_extending():
    example = runpy.run_path(str(ROOT / "examples" / "own_task.py"))
    start = {"init_checkpoint": "pretrained", "num_train_steps": 2, "train_batch_size": 8}
    mtf_bert.finetune(example["Counting"](), example["examples"](16), output_dir="counting", **start)
    Path("a.count").write_text("the mat\nmat on mat\n" * 8)
    names = {name: getattr(mtf_bert, name) for name in mtf_bert.__all__}
    names |= {"mtf_bert": mtf_bert, "mtf": mtf, "tf": tf, "Counting": example["Counting"]}
    for block in python_blocks(PAGE_NAMED["extending"]):
        if "mtf.Lowering" in block:
            run_in_own_graph(block, names)
        else:
            run_block(block, names)

    estimates = [each["estimate"] for each in names["returned"]["model.predict"]]
    batch = mtf_bert.Pretrained("counting").tokenizer.batch(["go go go", ("go", "go")])
    exported = tf2.saved_model.load("counting_export").signatures["serving_default"](**batch)
    assert_allclose(exported["estimate"], estimates, rtol=1e-3)

    graded = [{"text": f"w{number}", "grade": float(number)} for number in range(16)]
    check_trained(mtf_bert.finetune(names["Ranking"](), graded, num_accumulation_steps=2, **start).output_dir, 2)

    check_trained(names["run"].output_dir, 2)
    with mtf_bert.load(names["run"].output_dir) as model:
        assert np.isfinite(model.predict(["the mat"])[0]["count"])

    write_model("fused", family="fused")
    assert load_file("fused/model.safetensors")["body.layers.0.qkv.weight"].shape == (24, 8)
