"""The `model_fn` under a real Estimator gives what our own loop does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert.backends.backend import Backend
from mtf_bert.compat import tf
from mtf_bert.executors.model_fn import make_model_fn
from mtf_bert.layout.plan import make_plan
from tests.support.programs import input_fn, make_program
from tests.support.samples import saved


def test_train_resume_evaluate_and_predict(inputs, one_device, tmp_path):
    backend = Backend(make_plan("all:2", "megatron"), ["/device:CPU:0"])
    config = tf.estimator.RunConfig(str(tmp_path), session_config=backend.session_config())
    estimator = tf.estimator.Estimator(make_model_fn(make_program(backend, tmp_path)), config=config)
    estimator.train(input_fn(inputs, "train"), max_steps=4)
    estimator.train(input_fn(inputs, "train", first_step=4), max_steps=6)
    name = "bert/encoder/block_0/feedforward/output/kernel"
    assert_allclose(estimator.get_variable_value(name), saved(one_device)[name], atol=1e-4)

    expected = pytest.approx(one_device.metrics["masked_lm_loss"], abs=1e-4)
    assert estimator.evaluate(input_fn(inputs, "held_out"))["masked_lm_loss"] == expected
    rows = [row for row in estimator.predict(input_fn(inputs, "held_out")) if row["is_real"]]
    assert np.average([r["masked_lm_loss"] for r in rows], weights=[r["masked_lm_weights"] for r in rows]) == expected
