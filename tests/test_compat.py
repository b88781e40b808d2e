import pytest

from mtf_bert.compat import repairs, tf


def test_eager_mode_is_left_alone():
    assert tf.executing_eagerly() and tf.estimator.tpu.TPUEstimator


def test_a_repair_that_no_longer_fits_says_what_to_install(monkeypatch):
    import tensorflow
    from tensorflow.python.util import tf_export

    monkeypatch.setattr(tensorflow, "__version__", "2.99.0")
    monkeypatch.delattr(tf_export, "_Attributes")
    with pytest.raises(ImportError, match=r"(?s)TensorFlow 2\.99\.0: attaching Estimator failed.*pip install"):
        repairs.load()
