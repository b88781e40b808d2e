"""A first step over all the examples has the loss that NumPy computes from the two served models."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, log_softmax, rel_entr, softmax

import mtf_bert
from mtf_bert.compat import tf2
from tests.support.distillation import HEADS, TEXTS, by_characters, write_lines, write_student, write_teacher
from tests.support.finetuning import write_squad
from tests.support.models import add_modules, write_model
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import logged

ONE_STEP = {"init_checkpoint": "student", "num_train_steps": 1, "train_batch_size": 8}
slow = pytest.mark.slow


def first(run, name="teacher_loss"):
    return pytest.approx(logged(run, name)[0], rel=1e-4)


def kl(teacher, student, temperature=2, axis=-1):
    wanted, found = (softmax(np.array(x) / temperature, axis) for x in (teacher, student))
    return rel_entr(wanted, found).sum(axis) * temperature**2


def predicted(source, inputs, key="probabilities"):
    with mtf_bert.load(source) as model:
        return np.array([list(x[key].values()) if key == "probabilities" else x[key] for x in model.predict(inputs)])


def exported(source, inputs):
    """The SavedModel computes the plain form, which shares no graph with training."""
    model = mtf_bert.Pretrained(source)
    model.export(f"{source}_export")
    batch = model.tokenizer.batch(inputs)
    outputs = tf2.saved_model.load(f"{source}_export").signatures["serving_default"](**batch)
    return {name: x.numpy() for name, x in outputs.items()}, model.tokenizer


def test_a_classifier_with_another_tokenizer_and_some_labels():
    write_teacher("classifier"), write_student("classifier", vocabulary=by_characters())
    rows = [{"text": text, "label": "yes" if n < 3 else None} for n, text in enumerate(TEXTS)]
    run = mtf_bert.distill("teacher", rows, temperature=3, label_weight=0.25, **ONE_STEP)
    teacher, student = (np.log(predicted(each, TEXTS)) for each in ("teacher", "student"))
    imitation, labels = kl(teacher, student, 3).mean(), -student[:3, 1].sum() / 8
    assert (imitation, labels, imitation + labels / 4) == (first(run), first(run, "label_loss"), first(run, "loss"))


@slow
def test_several_labels_a_text():
    write_teacher("multilabel"), write_student("multilabel")
    run = mtf_bert.distill("teacher", TEXTS, **ONE_STEP)
    p, q = (expit(np.log(x / (1 - x)) / 2) for x in (predicted(each, TEXTS) for each in ("teacher", "student")))
    assert 4 * (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).mean() == first(run)


@slow
def test_a_regression_over_pairs():
    write_teacher("regression"), write_student("regression")
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    run = mtf_bert.distill("teacher", train_file=write_lines("a.txt", map("\t".join, pairs)), **ONE_STEP)
    assert np.square(predicted("teacher", pairs, "score") - predicted("student", pairs, "score")).mean() == first(run)


@slow
@pytest.mark.parametrize("data", ["lines", "words", "conll"])
def test_a_tagger_with_another_tokenizer(data):
    write_teacher("tagger"), write_student("tagger", vocabulary=by_characters())
    rows = [{"tokens": x.split(), "tags": None if n else ["O"] * len(x.split())} for n, x in enumerate(TEXTS)]
    files = {
        "lines": write_lines("a.txt", TEXTS),
        "words": write_rows("a.jsonl", rows),
        "conll": write_lines("a.conll", ["".join(f"{word}\tO\n" for word in x.split()) for x in TEXTS]),
    }
    run = mtf_bert.distill("teacher", train_file=files[data], **ONE_STEP)

    def by_word(source):
        outputs, tokenizer = exported(source, TEXTS)
        firsts = (np.unique(tokenizer.tokenize(text).word_ids, return_index=True)[1] + 1 for text in TEXTS)
        return np.concatenate([logits[places] for logits, places in zip(outputs["logits"], firsts, strict=True)])

    teacher, student = by_word("teacher"), by_word("student")
    assert kl(teacher, student).mean() == first(run)
    if data != "lines":
        labelled = len(TEXTS[0].split()) if data == "words" else len(student)
        assert -log_softmax(student, 1)[:labelled, 0].sum() / len(student) == first(run, "label_loss")


@slow
def test_a_reader_without_answers():
    write_teacher("reader"), write_student("reader")
    run = mtf_bert.distill("teacher", [{"question": "w1 !", "context": text} for text in TEXTS], **ONE_STEP)
    teacher, student = (exported(each, [("w1 !", text) for text in TEXTS])[0] for each in ("teacher", "student"))
    assert np.mean([kl(teacher[key], student[key]) for key in ("start_logits", "end_logits")]) == first(run)


@slow
def test_a_readers_labels_have_the_loss_of_fine_tuning():
    write_teacher("reader"), write_student("reader")
    data = {"train_file": write_squad("a.json", 8), **ONE_STEP}
    assert logged(mtf_bert.finetune(**data))[0] == first(mtf_bert.distill("teacher", **data), "label_loss")


def embedded(source, texts, **options):
    with mtf_bert.load(source) as model:
        return model.embed(texts, **options)


@slow
@pytest.mark.parametrize("normalizes", [True, False])
def test_an_embedders_vectors(normalizes):
    teacher = write_teacher("embedder")
    if not normalizes:
        teacher = add_modules(write_model("plain", vocabulary=by_characters()), "Pooling")
    write_student("embedder", vocabulary=by_characters())
    run = mtf_bert.distill(teacher, TEXTS, matryoshka_dimensions="4", **ONE_STEP)
    expected = 0
    for width in (8, 4):
        theirs, ours = (embedded(x, TEXTS, dimensions=width, normalize=normalizes) for x in (teacher, "student"))
        expected += (np.square(theirs - ours).sum(1) / np.square(theirs).sum(1)).mean()
    assert expected == first(run)


@slow
def test_an_embedder_reads_its_own_prompts_and_pairs_count_as_in_fine_tuning():
    write_teacher("embedder"), write_student("embedder")
    Path("teacher/config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "w1 w2 "}}))
    rows = list(triplets(8))
    run = mtf_bert.distill("teacher", rows, **ONE_STEP)
    texts = {
        "query": [x["anchor"] for x in rows],
        "document": [y for x in rows for y in (x["positive"], *x["negatives"])],
    }
    theirs, ours = (
        np.concatenate([embedded(x, own, prompt_name=role) for role, own in texts.items()])
        for x in ("teacher", "student")
    )
    assert np.square(theirs - ours).sum(1).mean() == first(run)
    assert logged(mtf_bert.finetune(train_examples=rows, **ONE_STEP))[0] == first(run, "label_loss")


CANDIDATES = [{"query": f"w{100 + n} w1 !", "passages": TEXTS[n % 4 : n % 4 + 2 + n % 3]} for n in range(8)]


def scores(source):
    with mtf_bert.load(source) as model:
        return [
            np.array([x["score"] for x in model.predict([(row["query"], y) for y in row["passages"]])])
            for row in CANDIDATES
        ]


@slow
def test_a_reranker_teaches_a_reranker():
    write_teacher("reranker"), write_student("reranker", vocabulary=by_characters())
    run = mtf_bert.distill("teacher", CANDIDATES, **ONE_STEP)
    assert np.square(np.concatenate(scores("teacher")) - np.concatenate(scores("student"))).mean() == first(run)
    assert logged(run, "loss") == logged(run, "teacher_loss")


@pytest.mark.parametrize(
    "given",
    [
        pytest.param("teacher", marks=slow),
        pytest.param("lists", marks=slow),
        "pairs",
        pytest.param("triplets", marks=slow),
    ],
)
def test_a_reranker_or_its_scores_teach_an_embedder(given):
    write_teacher("reranker"), write_student("embedder")
    known = scores("teacher")
    lists = [row | {"ce": own.tolist()} for row, own in zip(CANDIDATES, known, strict=True)]
    tables = {
        "lists": lists,
        "pairs": [
            {"query": x["query"], "passage": y, "ce": z}
            for x in lists
            for y, z in zip(x["passages"], x["ce"], strict=True)
        ],
        "triplets": [
            {"query": x["query"], "pos": x["passages"][0], "neg": x["passages"][1:], "ce": x["ce"]} for x in lists
        ],
    }
    if given == "teacher":
        run = mtf_bert.distill("teacher", CANDIDATES, **ONE_STEP)
    else:
        run = mtf_bert.distill(None, tables[given], teacher_column="ce", **ONE_STEP)
    with mtf_bert.load("student") as model:
        cosines = [model.embed(row["passages"]) @ model.embed([row["query"]])[0] for row in CANDIDATES]
    assert np.mean([kl(a / 2, 20 * b, 1) for a, b in zip(known, cosines, strict=True)]) == first(run)
    assert (logged(run, "loss") == logged(run, "teacher_loss")) == (given != "triplets")


@slow
@pytest.mark.parametrize("form", ["predictions", "logits", "some"])
def test_a_classifiers_scores_in_a_table(form):
    write_teacher("classifier"), write_student("classifier")
    chances, names = predicted("teacher", TEXTS)[::-1], HEADS["classifier"].labels  # not those of these texts
    cells = [dict(zip(names[::-1], row[::-1].tolist(), strict=True)) for row in chances]
    if form == "logits":
        cells = [str((np.log(row) + 3).tolist()) for row in chances]
    if form == "some":
        cells[:4], chances[:4] = [None] * 4, chances[::-1][:4].copy()
    rows = [{"text": text, "soft": cell} for text, cell in zip(TEXTS, cells, strict=True)]
    run = mtf_bert.distill("teacher", rows, teacher_column="soft", **ONE_STEP)
    assert kl(np.log(chances), np.log(predicted("student", TEXTS))).mean() == first(run)


@slow
def test_one_probability_a_text_teaches_two_classes_without_a_teacher():
    write_student("embedder")
    rows = [{"text": text, "spam": 0.9 if "w7" in text else 0.2} for text in TEXTS]
    recipe = ONE_STEP | {"num_train_steps": 300, "learning_rate": 0.01}
    run = mtf_bert.distill(None, rows, (), TEXTS, teacher_column="spam", labels="ham,spam", **recipe)
    assert [x["probabilities"]["spam"] for x in run.predictions] == pytest.approx([x["spam"] for x in rows], abs=0.02)
    assert run.comparison.keys() == {"student"}
