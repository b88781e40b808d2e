"""A fork of a process with a loaded model works or fails, and exits."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mtf_bert.weights.finding import open_source
from tests.support.models import write_model

PROGRAM = """
import os, sys
import mtf_bert

model = mtf_bert.load(sys.argv[1])
expected = model.embed("the cat")
if os.fork() == 0:
    for get in (lambda: model, lambda: mtf_bert.load(sys.argv[1])):
        try:
            print("same" if (get().embed("the cat") == expected).all() else "other", flush=True)
        except mtf_bert.UserError as error:
            print("refused" if "fork" in str(error) else error, flush=True)
    model.close()
    sys.exit()
print("exit", os.wait()[1], (model.embed("the cat") == expected).all())
"""
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def printed(folder):
    command = [sys.executable, "-c", PROGRAM, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            return process.communicate(timeout=120)[0].split()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_an_onnx_export_works_in_a_fork():
    pytest.importorskip("onnxruntime")
    from mtf_bert.export.onnx_model import write_onnx

    Path("onnx").mkdir()
    write_onnx(open_source(write_model("model")), "onnx", False)
    assert printed("onnx") == ["same", "same", "exit", "0", "True"]


@pytest.mark.slow
def test_a_model_on_a_mesh_is_refused_in_a_fork():
    assert printed(write_model("model")) == ["refused", "refused", "exit", "0", "True"]
