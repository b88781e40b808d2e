"""What a program that uses the library finds in its own process afterwards."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from mtf_bert.compat import tf
from mtf_bert.process import default_variables
from tests.support.samples import ROOT

START = """
import json, os, sys
import mtf_bert
before = dict(os.environ)
"""
END = """
assert dict(os.environ) == before, os.environ.items() ^ before.items()

import tensorflow, keras
from mtf_bert.compat import tf
assert tensorflow.keras.Model is keras.Model and tensorflow.optimizers.Adam is keras.optimizers.Adam
model = tensorflow.keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(0.25), "mse")
model.train_on_batch(tf.ones([1, 1]), tf.zeros([1, 1]))
assert [each.item() for each in model.get_weights()] == [0.5, -0.5]
"""
JOB = """
mtf_bert.pretrain(**json.loads(sys.argv[1]), mode="train")
"""
SERVING = """
mtf_bert.load(sys.argv[1]).encode("w1")
"""
TUNED = """
from mtf_bert.compat import tf
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # too late to count, even on a CPU where oneDNN is not the default
with tf.Graph().as_default(), tf.Session() as session:
    x, trace = tf.random.normal([64, 64]), tf.RunMetadata()
    session.run(x @ x, options=tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), run_metadata=trace)
del os.environ["TF_ENABLE_ONEDNN_OPTS"]
print(trace.step_stats)
"""


def run_program(text, *arguments):
    """The variables that TensorFlow sets for itself are inherited from this process, which has imported it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "GCS_"))}
    environment = inherited | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", text, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def assert_tuned(trace):
    assert "bfc_cpu_allocator" in trace
    assert "_MklMatMul" in trace or os.uname().machine != "x86_64"


def test_a_job_is_tuned_and_leaves_keras_and_the_environment_alone(inputs):
    done = run_program(START + JOB + TUNED + END, json.dumps(inputs | {"num_train_steps": 2}))
    assert_tuned(done.stdout)
    assert ".cc:" not in done.stderr


def test_a_loaded_model_is_tuned_and_quiet(one_device):
    done = run_program(START + SERVING + TUNED + "assert dict(os.environ) == before", one_device.output_dir)
    assert_tuned(done.stdout)
    assert not done.stderr


@pytest.mark.slow
def test_a_program_that_imported_tensorflow_first_keeps_its_keras():
    done = run_program("import tensorflow" + START + "mtf_bert.BertModel" + END)
    assert "warning:" not in done.stderr


def test_our_tf_has_keras_2_with_its_layers_and_estimator():
    keras_2 = "keras" if metadata.version("keras").startswith("2.") else "tf_keras"
    for member in (tf.keras.Model, tf.compat.v2.keras.Model, tf.layers.Dense, tf.nn.rnn_cell.LSTMCell):
        assert member.__module__.startswith(f"{keras_2}.")

    def one_batch():
        return {"x": tf.constant([[1.0], [2.0]])}, tf.constant([[2.0], [4.0]])

    estimator = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], "run")
    assert estimator.evaluate(one_batch, steps=1)["average_loss"] == (2**2 + 4**2) / 2  # its weights start at zero


def test_a_default_yields_to_the_user_and_lasts_until_its_last_block_ends(monkeypatch):
    monkeypatch.setenv("THEIRS", "user")
    first, second = (default_variables({"THEIRS": "default", "OURS": "default"}) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)  # as a job on another thread would
        assert (os.environ["THEIRS"], os.environ["OURS"]) == ("user", "default")
    assert os.environ["THEIRS"] == "user" and "OURS" not in os.environ
