"""Puts back what `mesh-tensorflow` 0.1.21 and `tensorflow-estimator` 2.15 expect of TensorFlow."""

import contextlib
import importlib
import importlib.util
import os
import sys
import types
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from mtf_bert.compat import environment, views
from mtf_bert.messages import UserError
from mtf_bert.process import UNNEEDED_IMPORTS, held_stderr, wants_quiet

_EMBEDDING_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)


class UnsupportedTensorFlow(UserError, ImportError):
    """A repair does not fit the installed TensorFlow."""


def load() -> tuple[Any, Any, Any]:
    """Import and return `tensorflow.compat.v1`, `tensorflow` and `mesh_tensorflow`."""
    has_keras_3 = _has_keras_3()
    with environment.defaults(), held_stderr(), environment.no_collection(), contextlib.ExitStack() as hidden:
        for name in set(UNNEEDED_IMPORTS) - sys.modules.keys():
            hidden.enter_context(views.imported_as(name, None))
        # TensorFlow tries to import this, and Keras 3 would cost seconds. It still loads when `tf.keras` is first used.
        lazy_keras = views.imported_as("keras.src.optimizers", None) if has_keras_3 else contextlib.nullcontext()
        with repairing("importing it", "as installed"), lazy_keras:
            import tensorflow as tf2
            import tensorflow.compat.v1 as tf
        if wants_quiet():
            tf2.get_logger().setLevel("ERROR")
        with repairing("restoring register_tensor_conversion_function", tf2.__version__):
            from tensorflow.python.framework import ops

            ops.register_tensor_conversion_function = tf2.register_tensor_conversion_function
        with repairing("importing Keras 2", tf2.__version__):
            tf, estimators_tf = views.with_keras_2(tf, tf2) if has_keras_3 else (tf, tf2)
        with repairing("attaching Estimator", tf2.__version__):
            if not tf2.__version__.startswith("2.15."):
                _attach_estimator(tf, estimators_tf)
        with repairing("importing mesh_tensorflow", tf2.__version__):
            import mesh_tensorflow as mtf
    return tf, tf2, mtf


@contextlib.contextmanager
def repairing(step: str, version: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnsupportedTensorFlow(
            f"mtf-bert can't use TensorFlow {version}: {step} failed ({type(error).__name__}: {error}).\n"
            "Install a tested version: pip install 'tensorflow==2.22.*' 'tf-keras==2.22.*'"
        ) from error


def _has_keras_3() -> bool:
    from importlib import metadata

    try:
        return not metadata.version("keras").startswith("2.")
    except metadata.PackageNotFoundError:
        return True


def _attach_estimator(tf: Any, tf2: Any) -> None:
    from tensorflow.python.util import tf_export

    tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        names = tf_export._Attributes(f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        table.setdefault("estimator", names)

    _stand_in(
        "tensorflow.python.distribute.estimator_training",
        init_run_config=lambda *_: None,
        should_run_distribute_coordinator=lambda _: False,
    )
    _stand_in("tensorflow.python.tpu.session_support")
    _stand_in("tensorflow.python.tpu.tpu_embedding_gradient")
    classes = {f"{name}Parameters": type(f"{name}Parameters", (), {}) for name in _EMBEDDING_OPTIMIZERS}
    _stand_in("tensorflow.python.tpu.tpu_embedding", **classes)

    with views.imported_as("tensorflow", tf2):  # Estimator is written against Keras 2
        from tensorflow_estimator.python.estimator.api._v1 import estimator
        from tensorflow_estimator.python.estimator.tpu import tpu_estimator

    # Any other mode calls into session_support.
    tpu_estimator.os = views.View(os, environ=ChainMap({"TF_TPU_GRACEFUL_SHUTDOWN_MODE": ""}, os.environ))
    tf.estimator = tf2.compat.v1.estimator = sys.modules["tensorflow.compat.v1.estimator"] = estimator


def _stand_in(name: str, **members: Any) -> None:
    """Supply a module that Estimator imports and TensorFlow has dropped."""
    if name in sys.modules or importlib.util.find_spec(name):
        return
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    setattr(importlib.import_module(parent), child, module)
