"""A user's own loss is the same with accumulation, or is refused."""

from pathlib import Path

import pytest

from mtf_bert import BertModel, Loss, Task, TaskOutput, UserError, finetune
from mtf_bert.compat import mtf, tf
from mtf_bert.graph.accumulation_check import check_accumulation
from mtf_bert.tokenization.tokenizer import Tokenizer
from tests.support.finetuning import from_nothing, sentences
from tests.support.models import random_source
from tests.support.samples import make_vocabulary

EXAMPLES = [{"text": " ".join(words), "grade": float(n % 3)} for n, words in enumerate(sentences(40, 0))]


class Scoring(Task):
    def __init__(self, loss, has_own_model=False):
        self.loss, self.has_own_model = loss, has_own_model

    def features(self):
        return {"grade": ()}

    def build(self, inputs, context):
        if self.has_own_model:
            config = context.config.replace(hidden_dropout_prob=0.3)
            model = BertModel(config, context.is_training, inputs["input_ids"], inputs["input_mask"])
        else:
            model = context.encoder(inputs)
        pooled = context.dropout(model.get_pooled_output(), 0.1, "pooled")
        direction = mtf.get_variable(pooled.mesh, "direction", [model.model_dim], initializer=tf.zeros_initializer())
        scores = mtf.einsum([pooled, direction], inputs["grade"].shape)
        return TaskOutput({"own": self.loss(scores, inputs["grade"], inputs["is_real"], context)})


def pairwise(scores, grades, is_real, _=None):
    def others(x):
        return mtf.rename_dimension(x, x.shape.dims[0].name, "other")

    is_better = mtf.to_float(mtf.greater(grades, others(grades))) * is_real * others(is_real)
    return Loss.of(mtf.softplus(others(scores) - scores), is_better)


def declared(scores, grades, is_real, context):
    return context.whole_batch_loss(pairwise, scores, grades, is_real)


def by_row(scores, grades, is_real, _):
    return Loss.of(mtf.square(scores - grades), is_real)


def a_mean(scores, grades, is_real, _):
    return Loss(mtf.reduce_mean(mtf.square(scores - grades)), mtf.constant(scores.mesh, 1.0))


def a_sum(scores, grades, is_real, _):
    return Loss(mtf.reduce_sum(mtf.square(scores - grades)), mtf.constant(scores.mesh, 1.0))


def centred(scores, grades, is_real, _):
    return Loss.of(mtf.square(scores - mtf.reduce_mean(scores) - grades), is_real)


def in_tensorflow(scores, grades, is_real, _):
    turned = mtf.slicewise(lambda x: tf.reverse(x, [0]), [grades], grades.shape, splittable_dims=grades.shape.dims)
    return Loss.of(mtf.square(scores - turned), is_real)


def only_in_training(scores, grades, is_real, context):
    return (pairwise if context.is_training else by_row)(scores, grades, is_real, context)


def findings(task):
    vocabulary = make_vocabulary()
    rows = [task.encode(each, Tokenizer(vocabulary, 16))[0] for each in EXAMPLES]
    return check_accumulation(task, random_source(vocabulary=vocabulary).config, rows, {}, 16)


@pytest.mark.parametrize("loss", [declared, by_row, pytest.param(a_mean, marks=pytest.mark.slow)])
def test_a_loss_that_accumulation_keeps_passes(loss):
    assert findings(Scoring(loss)) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("loss", [a_sum, centred, in_tensorflow, only_in_training])
def test_any_way_of_mixing_rows_is_found(loss):
    assert findings(Scoring(loss)) == (["own"], [])


@pytest.mark.slow
def test_a_tasks_own_dropout_neither_hides_nor_feigns_a_change():
    assert findings(Scoring(by_row, has_own_model=True)) == ([], [])
    assert findings(Scoring(pairwise, has_own_model=True)) == (["own"], [])


def test_a_loss_that_compares_rows_is_refused_before_anything_is_written():
    with pytest.raises(UserError, match=r"changes the loss 'own'.*whole_batch_loss"):
        finetune(Scoring(pairwise), EXAMPLES, **from_nothing("."), num_accumulation_steps=2, output_dir="run")
    assert not Path("run").exists()
