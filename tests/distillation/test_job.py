"""What a student starts from, what its run holds, what the run reports, and what is refused."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import mtf_bert
from mtf_bert import UserError
from mtf_bert.cli import main
from mtf_bert.config.declare import declared
from mtf_bert.config.distillation import DistillationSettings
from mtf_bert.config.heads import Head
from mtf_bert.distillation.student import kept_blocks, with_blocks
from mtf_bert.distillation.teacher import Teacher
from mtf_bert.weights.finding import open_source
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from tests.support.distillation import (
    HEADS,
    TEXTS,
    by_characters,
    lesson_settings,
    write_lines,
    write_student,
    write_teacher,
)
from tests.support.finetuning import from_nothing, sentences, write_squad, write_table
from tests.support.models import DEBERTA, MODERN, random_source, write_model
from tests.support.samples import ROOT, logged, saved

slow = pytest.mark.slow
WORDS = "bert/embeddings/word_embeddings"


def blocks_kept(head, **family):
    def of(count, total):
        source = replace(random_source(num_blocks=total, **family), heads={"own": head})
        return kept_blocks(Teacher(source), count)

    return [of(3, 6), of(1, 12), of(4, 12), of(11, 12)]


def test_a_heads_student_keeps_the_last_block_of_each_group():
    assert blocks_kept(HEADS["classifier"]) == [[1, 3, 5], [11], [2, 5, 8, 11], [*range(10), 11]]


def test_an_embedder_and_a_model_with_norms_before_its_layers_keep_their_first_block():
    expected = [[0, 2, 5], [0], [0, 3, 7, 11], [*range(10), 11]]
    assert blocks_kept(Head("embedding", ())) == blocks_kept(HEADS["classifier"], **MODERN) == expected


@pytest.mark.parametrize(
    ("flags", "is_frozen"), [([], True), pytest.param(["--freeze", "none"], False, marks=slow)], ids=["default", "none"]
)
def test_a_cut_students_word_table_stays_the_teachers_through_a_resume(flags, is_frozen):
    command = ["distill", write_teacher("classifier"), "--train_file", write_lines("a.txt", TEXTS), "--output_dir=run"]
    assert main.mtf_bert([*command, *flags, "--num_train_steps=2"]) == 0
    weights = saved(mtf_bert.distill(output_dir="run", num_train_steps=3))
    table = open_source("teacher").tensors()[WORDS].read()
    assert (weights[WORDS] == table).all() == is_frozen == (f"{WORDS}/adam_m" not in weights)


def test_a_student_keeps_the_block_with_the_convolution():
    assert blocks_kept(HEADS["classifier"], **DEBERTA, convolution_size=3)[0] == [0, 2, 5]


@slow
@pytest.mark.parametrize("family", [{}, MODERN], ids=["bert", "modernbert"])
def test_a_cut_model_is_what_transformers_computes_with_those_blocks(family):
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("transformers")
    family = family and family | {"type_vocab_size": 0}
    model = peer.AutoModel.from_pretrained(write_model("whole", num_blocks=5, **family)).eval()
    owner, name = (model, "layers") if family else (model.encoder, "layer")
    setattr(owner, name, torch.nn.ModuleList(getattr(owner, name)[block] for block in (0, 3, 4)))
    Path("cut").mkdir()
    write_hugging_face(with_blocks(random_source(num_blocks=5, **family), [0, 3, 4]), "cut")
    with mtf_bert.load("cut") as cut:
        found = cut.encode(["the cat sat on the mat the cat"])
    expected = model(torch.tensor(found.input_ids)).last_hidden_state.detach().numpy()
    assert_allclose(found.sequence_output, expected, atol=1e-4)


@slow
def test_texts_without_labels_teach_a_new_model_a_trained_teachers_task(capsys):
    recipe, dev = from_nothing("."), write_table("dev.jsonl", 40, seed=1)
    teacher = mtf_bert.finetune(train_file=write_table("a.jsonl", 400), eval_file=dev, output_dir="teacher", **recipe)
    texts = [" ".join(words) for words in sentences(400, 2)]
    run = mtf_bert.distill("teacher", texts, eval_file=dev, best_metric="eval_loss", seed=1, **recipe)
    assert run.metrics["eval_accuracy"] == teacher.metrics["eval_accuracy"] == 1
    assert run.comparison["student"]["same_as_teacher"] == 1
    assert f"Running the teacher on {len(set(texts))} different inputs" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("lesson", ["classifier", "tagger", "reader", "projection", "reranker", "reranker_to_embedder"])
def test_the_closing_table_is_what_evaluate_finds_and_the_run_needs_no_teacher(lesson):
    pytest.importorskip("onnxruntime")
    settings = lesson_settings(lesson)
    run, dev = mtf_bert.distill(**settings, output_dir="run"), settings["eval_file"]
    length = {"max_seq_length": settings.get("max_seq_length")}
    with mtf_bert.load("teacher", **length) as teacher, mtf_bert.load("run") as student:
        expected = {"student": student.evaluate(dev)}
        if lesson == "reranker_to_embedder":
            expected["teacher"] = student.evaluate(dev, reranker=teacher, rerank_top=10)
        else:
            expected["teacher"] = teacher.evaluate(dev)
    stored = json.loads(Path("run/comparison.json").read_text())
    for who, own in run.comparison.items():
        scores = {name: value for name, value in own.items() if name.startswith("eval_")}
        wanted = {name: value for name, value in expected[who].items() if not re.search("^eval_loss|threshold$", name)}
        if lesson == "reranker_to_embedder" and who == "teacher":  # it sees only the best 10
            wanted = {name: value for name, value in wanted.items() if not name.endswith("_100")}
        assert scores == pytest.approx(wanted, abs=1e-5)
        assert own == stored[who] and own["inputs_per_second"] > 0
    weights = [x for name, x in saved(run).items() if f"{name}/adam_m" in saved(run) or name == WORDS]
    assert run.comparison["student"]["parameters"] == sum(x.size for x in weights)

    shutil.rmtree("teacher")
    assert main.mtf_bert(["convert", "run", "converted", "--to=huggingface"]) == 0
    assert main.mtf_bert(["export", "run", "exported", "--to=onnx"]) == 0
    for copy in ("converted", "exported"):
        with mtf_bert.load(copy, **length) as model:
            scores = model.evaluate(dev)
        assert scores == pytest.approx({name: expected["student"][name] for name in scores}, abs=1e-3)


@slow
def test_a_narrower_student_gives_vectors_in_the_teachers_space(capsys):
    write_teacher("embedder")
    write_model("student", seed=1, vocabulary=by_characters(), d_model=16)
    texts = [f"w{number}" for number in range(10)]
    recipe = {"num_train_steps": 400, "learning_rate": 0.005, "train_batch_size": 10}
    run = mtf_bert.distill("teacher", texts, init_checkpoint="student", **recipe)
    with mtf_bert.load("teacher") as teacher, mtf_bert.load(run.output_dir) as student:
        theirs, ours = teacher.embed(texts), student.embed(texts)
    assert_allclose(ours, theirs, atol=0.03)
    assert run.comparison["student"]["cosine_with_teacher"] == pytest.approx((ours * theirs).sum(1).mean(), abs=1e-4)
    assert "a dense layer from its 16 dimensions to the teacher's 8" in capsys.readouterr().out


@slow
def test_held_out_texts_without_labels_show_how_far_the_models_agree(capsys):
    texts = [f"w{number} w{number + 100}" for number in range(40)]
    run = mtf_bert.distill(write_teacher("classifier"), texts, held_out_fraction=0.25, num_train_epochs=1)
    assert logged(run, "examples_seen") == [30] and not run.metrics
    assert "On 10 held-out examples, which have no labels" in capsys.readouterr().out


@slow
def test_what_the_teacher_was_trained_on_is_not_held_out():
    data = {"train_file": write_table("a.jsonl", 40), "num_train_steps": 1}
    mtf_bert.finetune(output_dir="teacher", **data, **from_nothing("."))
    with pytest.raises(UserError, match="trained on every example"):
        mtf_bert.distill("teacher", init_checkpoint=write_student("embedder"), held_out_fraction=0.2, **data)


@slow
def test_one_head_of_several_teaches_under_new_names_and_a_student_may_have_lora(finetuned):
    student = {"init_checkpoint": write_student("classifier"), "num_train_steps": 2, "lora_rank": 2}
    with pytest.raises(UserError, match="Choose one with --name: topic"):
        mtf_bert.distill(finetuned.output_dir, TEXTS, **student)
    dev = [{"text": text, "label": "yes" if "w7" in text else "no"} for text in TEXTS]
    run = mtf_bert.distill(finetuned.output_dir, TEXTS, dev, TEXTS, name="topic", labels="yes,no", **student)
    assert [*run.predictions[0]["probabilities"]] == ["yes", "no"]
    with mtf_bert.load(finetuned.output_dir) as model:
        assert run.comparison["teacher"]["eval_accuracy"] == model.evaluate(dev, "topic")["eval_accuracy"] > 0.8
    assert not [name for name in saved(run) if "word_embeddings" in name]


def test_every_setting_says_what_a_change_does():
    assert all(each.change for each in declared(DistillationSettings).values())


PAIRS = [{"query": f"w{n} w1 w2", "positive": f"w3 w{n} w4"} for n in range(8)]
SOFT = [{"text": text, "soft": [0.1, 0.2, 0.7]} for text in TEXTS]


@pytest.mark.parametrize(
    ("kind", "data", "settings", "message"),
    [
        (None, TEXTS, {}, "give the TEACHER"),
        ("classifier", (), {}, "give the texts"),
        ("classifier", TEXTS, {"keep_blocks": 2}, "2 blocks, so a student with 2 is no smaller"),
        ("classifier", TEXTS, {"keep_blocks": 1, "init_checkpoint": "teacher"}, "--keep_blocks has no effect"),
        ("classifier", TEXTS, {"lora_rank": 2}, "its student must exist"),
        ("classifier", TEXTS, {"task_name": "tagging"}, "can't teach tagging"),
        ("classifier", TEXTS, {"task_name": "sst2,mrpc"}, "one task at a time"),
        ("classifier", TEXTS, {"labels": "a,b"}, "2 names, and the teacher has 3"),
        ("classifier", TEXTS, {"label_weight": 2}, "--label_weight has no effect here: it needs examples with labels"),
        ("classifier", TEXTS, {"class_weights": "balanced"}, "--class_weights has no effect"),
        ("classifier", TEXTS, {"label_column": "gold"}, "no column 'gold'"),
        ("classifier", TEXTS, {"teacher_column": "soft"}, "no column 'soft'"),
        ("classifier", [{"text": "w1", "label": "perhaps"}], {}, "has the label 'perhaps'"),
        ("classifier", [{"text": "w1", "rating": n} for n in "12"], {}, "'rating' that looks like scores or labels"),
        ("classifier", [{"text": "w1", "soft": [1, 2]}], {"teacher_column": "soft"}, "each of no, yes, maybe"),
        ("classifier", [{"text": "w1", "soft": [1, 2, "x"]}], {"teacher_column": "soft"}, "'x' among the teacher's"),
        (None, [*SOFT, {"text": "w2"}], {"teacher_column": "soft", "init_checkpoint": "teacher"}, "row 9, has no"),
        (None, SOFT, {"teacher_column": "soft", "keep_blocks": 1}, "it needs a TEACHER"),
        ("tagger", TEXTS, {"teacher_column": "soft"}, "for the scores of a classifier or a reranker"),
        ("embedder", TEXTS, {"temperature": 1}, "--temperature has no effect"),
        ("reranker", PAIRS, {"task_name": "embedding"}, "mine-negatives"),
        ("reranker", [x | {"ce": [1, 2]} for x in PAIRS], {"teacher_column": "ce"}, "1 passages, and 2 scores"),
    ],
)
def test_what_is_refused(kind, data, settings, message):
    teacher = write_teacher(kind or "classifier")
    with pytest.raises(UserError, match=message):
        mtf_bert.distill(kind and teacher, data, output_dir="run", **settings)
    assert not Path("run").exists()


def test_a_model_without_a_head_has_nothing_to_teach():
    with pytest.raises(UserError, match="has no fine-tuned head"):
        mtf_bert.distill(write_model("plain", num_blocks=2), TEXTS)


def test_a_reader_needs_the_teachers_tokens_and_says_so_before_tensorflow_loads():
    write_teacher("reader"), write_student("reader", vocabulary=by_characters()), write_squad("a.json", 4)
    code = (
        "import sys; from mtf_bert.cli.main import mtf_bert; print(mtf_bert(sys.argv[1:]), 'tensorflow' in sys.modules)"
    )
    arguments = ["distill", "teacher", "--init_checkpoint=student", "--train_file=a.json"]
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {code}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "has other tokens than its teacher" in done.stderr and done.stdout.endswith("1 False\n")
