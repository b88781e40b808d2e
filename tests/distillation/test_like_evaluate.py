"""A student that is an exact copy of its teacher shows where distillation reads a model otherwise than `evaluate`."""

import pytest

import mtf_bert
from mtf_bert import UserError
from mtf_bert.config.heads import Head
from tests.support.distillation import NO_DROPOUT, write_teacher
from tests.support.finetuning import from_nothing, sentences
from tests.support.models import change_json, write_model
from tests.support.retrieval import triplets
from tests.support.samples import make_vocabulary

TEXTS = [" ".join(words) for words in sentences(40, 0)]
AS_A_COPY = {"init_checkpoint": "teacher", "learning_rate": 0, "num_train_steps": 1, "train_batch_size": 8}


def test_the_threshold_is_kept_and_a_class_that_is_never_predicted_is_reported(capsys):
    write_model("teacher", {"own": Head("classification", ("no", "yes"), threshold=1e-6)}, vocabulary=make_vocabulary())
    dev = {"text": TEXTS, "label": ["yes", "no"] * 20}
    run = mtf_bert.distill("teacher", TEXTS, dev, **AS_A_COPY)
    assert run.comparison["student"]["same_as_teacher"] == 1 and run.metrics["eval_threshold"] == 1e-6
    assert "never predicts 'no'" in capsys.readouterr().err


def test_a_teachers_sigmoid_is_kept_and_its_own_scores_cost_nothing_as_labels_or_in_a_table():
    write_teacher("regression", **NO_DROPOUT)
    change_json("teacher/config.json", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Sigmoid"})
    with mtf_bert.load("teacher") as teacher:
        scores = [each["score"] for each in teacher.predict(TEXTS)]
    rows = {"text": TEXTS, "label": scores, "known": [*scores[:20], *[None] * 20]}
    with pytest.raises(UserError, match=r"scores lie from 0 to 1.*--label_weight 0"):
        mtf_bert.distill("teacher", {"text": TEXTS, "label": [5 * x for x in scores]}, **AS_A_COPY)
    run = mtf_bert.distill("teacher", rows, teacher_column="known", **AS_A_COPY | {"train_batch_size": 40})
    assert run.history[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert run.comparison["student"]["distance_from_teacher"] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_the_flags_prompts_reach_the_teacher():
    prompts, dev = {"query_prompt": "w1 w2 ", "document_prompt": "w3 "}, [*triplets(20, 1)]
    run = mtf_bert.distill(write_teacher("embedder"), TEXTS, dev, **AS_A_COPY, **prompts)
    with mtf_bert.load("teacher") as model:
        expected = model.evaluate(dev, **prompts)["eval_ndcg_at_10"]
    assert run.comparison["teacher"]["eval_ndcg_at_10"] == pytest.approx(expected)
    assert run.history[0]["teacher_loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_a_trained_teachers_labels_and_texts_are_known():
    data = {"text": [*dict.fromkeys(" ".join(words) for words in sentences(300, 0))]}
    data["label"] = ["yes" if "w7" in text else "no" for text in data["text"]]
    mtf_bert.finetune(None, data, output_dir="teacher", **from_nothing("."))
    reversed_numbers = data | {"label": [int(label == "no") for label in data["label"]]}
    with pytest.raises(UserError, match="seem to be in another order"):
        mtf_bert.distill("teacher", reversed_numbers, **AS_A_COPY)

    other = {"text": ["w1", "w2"], "label": ["no", "yes"]}
    mtf_bert.finetune(None, other, output_dir="student", num_train_steps=1, **from_nothing("."))
    with pytest.raises(UserError, match="trained on"):
        mtf_bert.distill("teacher", data, **AS_A_COPY | {"init_checkpoint": "student"}, held_out_fraction=0.2)


def test_other_rows_in_memory_are_not_paired():
    with mtf_bert.load(write_teacher("classifier")) as model:
        first, second = (model.evaluate({"text": x, "label": ["no"] * 20}) for x in (TEXTS[:20], TEXTS[20:]))
    with pytest.raises(UserError, match="Use the same data"):
        first.differences(second)
