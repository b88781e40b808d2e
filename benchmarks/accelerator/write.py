"""Writes the timed programs in bfloat16, and that of a small float32 job with its CPU losses."""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks import mtf_step
from benchmarks.accelerator import bundle
from benchmarks.jobs import Job
from mtf_bert.compat import stablehlo, tf
from mtf_bert.layout.plan import make_plan
from mtf_bert.ops.fused_attention import CALLS
from mtf_bert.xla.portable import PortableProgram

_TIMED = {  # the batch follows from --tokens
    "base-128": Job(12, 768, 12, 0, 128, 20),
    "base-512": Job(12, 768, 12, 0, 512, 80),
    "large-128": Job(24, 1024, 16, 0, 128, 20),
    "large-512": Job(24, 1024, 16, 0, 512, 80),
    "modern-1024": Job(22, 768, 12, 0, 1024, 304, 50368, is_modern=True),
    "modern-8192": Job(22, 768, 12, 0, 8192, 2456, 50368, is_modern=True),
}
_USUAL = ("base-512", "large-512", "modern-1024")
_CHECK_STEPS = 20


def _initializing(lowering, step):
    """Data parallelism leaves every variable whole, so its slice is its initial value."""
    (mesh_impl,) = lowering.mesh_to_impl.values()
    values = {variable.name: variable._master.initial_value for variable in lowering.variables}
    for number, (name, value) in enumerate(values.items()):
        if any(each.type.startswith("Stateless") for each in stablehlo.ancestors([value])):  # XLA needs a shorter seed
            values[name] = tf.random.stateless_normal(value.shape, tf.stack([mesh_impl.processor * 0, number]), 0, 0.02)
    results = [*(values[name] for name, *_ in step.updated), mesh_impl.processor * 0 + tf.constant([-1, 0])]
    text = stablehlo.write_module(stablehlo.ancestors(results), [mesh_impl.processor], results)
    return PortableProgram(text, [], [], step.updated, [])


def write(folder, name, job, devices, platform):
    is_check, more = name == bundle.CHECK, {}
    with tf.Graph().as_default():
        plan, dtype = make_plan(f"all:{devices}", "data_parallel"), "float32" if is_check else "bfloat16"
        lowering, written = mtf_step.lower_for_one_processor(job, plan, platform, dtype=dtype)
        more["attention_calls"] = tf.get_collection(CALLS)
        if not is_check:
            more["initialize"] = _initializing(lowering, written.program)
    if is_check:
        weights = {name: each.initial_value() for name, each in written.variables.items()}
        np.savez_compressed(Path(folder, bundle.CHECK_WEIGHTS), **weights)
        step = mtf_step.in_one_process(job, "all:1", dtype=dtype)
        more["losses"] = [step() for _ in range(_CHECK_STEPS)]
    variables = {name: each.slicing for name, each in written.variables.items()}
    bundle.save(folder, name, bundle.Entry(job, devices, written.program, written.inputs, variables, **more))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--platform", choices=("cpu", "gpu", "tpu"), default="gpu", help="each has kernels of its own")
    parser.add_argument("--devices", type=int, default=1, help="over which the batch is split")
    parser.add_argument("--tokens", type=int, default=16384, help="on each device, in each step")
    parser.add_argument("--jobs", nargs="*", choices=_TIMED, default=_USUAL)
    given = parser.parse_args(arguments)
    given.folder.mkdir(parents=True, exist_ok=True)
    jobs = {bundle.CHECK: Job(2, 64, 4, 8 * given.devices, 32, 5, 1000)}
    for name in given.jobs:
        jobs[name] = _TIMED[name]._replace(batch=max(given.tokens // _TIMED[name].length, 1) * given.devices)
    for name, job in jobs.items():
        started = time.perf_counter()
        write(given.folder, name, job, given.devices, given.platform)
        print(f"{name}: written in {time.perf_counter() - started:.0f} s", flush=True)
    print(f"{given.folder}: {sum(path.stat().st_size for path in given.folder.iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
