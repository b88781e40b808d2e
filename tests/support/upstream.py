"""`mesh_tensorflow.bert`, the baseline that tests and benchmarks measure against."""

import importlib
import os
import sys
import types


def import_upstream(module):
    from mtf_bert.compat import mtf

    # The transformer package's own __init__ needs tensorflow-datasets, which BERT does not use.
    mtf.transformer = sys.modules.setdefault(
        "mesh_tensorflow.transformer", types.ModuleType("mesh_tensorflow.transformer")
    )
    mtf.transformer.__path__ = [os.path.join(os.path.dirname(mtf.__file__), "transformer")]
    return importlib.import_module(f"mesh_tensorflow.bert.{module}")
