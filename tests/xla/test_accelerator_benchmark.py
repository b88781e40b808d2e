"""Both halves of the benchmark, on CPU devices."""

import subprocess
import sys

import pytest

from benchmarks.accelerator import bundle, write
from benchmarks.jobs import Job
from tests.support.processes import needs_jax
from tests.support.samples import ROOT


@needs_jax
@pytest.mark.slow
def test_the_second_half_checks_the_first_halfs_losses(tmp_path):
    def run():
        command = [sys.executable, "-m", "benchmarks.accelerator.run", tmp_path, "--platform=cpu"]
        return subprocess.run(command, cwd=ROOT).returncode

    write.main([str(tmp_path), "--devices=2", "--jobs"])
    assert run() == 0
    entry = bundle.load(tmp_path, bundle.CHECK)
    entry.losses[-1] += 2e-4
    bundle.save(tmp_path, bundle.CHECK, entry)
    assert run() == 1


@needs_jax
@pytest.mark.slow
def test_a_fused_kernel_that_cannot_run_stops_it(tmp_path):
    write.main([str(tmp_path), "--jobs"])
    write.write(tmp_path, "small", Job(3, 64, 4, 2, 320, 8, 1000, is_modern=True), 1, "gpu")
    assert {call.bias_heads for call in bundle.load(tmp_path, "small").attention_calls} == {0, 1}
    command = [sys.executable, "-m", "benchmarks.accelerator.run", tmp_path, "--platform=cpu"]
    assert (
        "cuDNN's attention failed its check" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    )
