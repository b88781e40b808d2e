"""One contestant's run of a training step, driven by `step.py`.

It builds the graph, then runs one step for each line of its standard input and answers with a line of JSON.
"""

import functools
import json
import os
import resource
import sys
import time

import numpy as np

from benchmarks.jobs import JOBS
from mtf_bert import world

_PRODUCT_SIDE = 3072
PRODUCT_OPERATIONS = 2 * _PRODUCT_SIDE**3


def prepare(job, name, *words):
    """Imports what the contestant needs, and returns what builds its step."""
    precision = "bfloat16" if "bfloat16" in words else "float32"
    if name == "numpy":
        square = np.ones((_PRODUCT_SIDE, _PRODUCT_SIDE), np.float32)
        return lambda: lambda: float((square @ square)[0, 0])
    rules = "megatron" if "megatron" in words else "data_parallel"
    is_split = "split_weights" in words
    if name == "pytorch":
        from benchmarks import pytorch_processes, pytorch_step

        if "product" in words:
            return functools.partial(pytorch_step.make_product, _PRODUCT_SIDE, precision)
        if "processes" in words:
            return functools.partial(
                pytorch_processes.make_step, job, precision, "onednn" in words, "fsdp" if is_split else rules
            )
        return functools.partial(pytorch_step.make_step, job, precision, "onednn" in words)
    if "pjrt" in words or "processes" in words:
        from mtf_bert.xla import tuning

        tuning.keep_freed_memory()  # as a command does, before TensorFlow starts its threads
    from benchmarks import mtf_step

    options = {"dtype": precision, "recompute": "recompute" in words}
    if "pjrt" in words or "processes" in words:
        return functools.partial(mtf_step.on_pjrt, job, rules, is_split, **options)
    mesh_shape = next((word for word in words if ":" in word), "all:1")
    if name == "upstream":
        return functools.partial(mtf_step.upstream, job, mesh_shape, *mtf_step.upstream_modules())
    return functools.partial(mtf_step.in_one_process, job, mesh_shape, **options)


def _serve(arguments, descriptor):
    """Only the first process reads the lines. A job's process has no standard input, so it gets them by a path."""
    started = time.perf_counter()
    build = prepare(JOBS[arguments[0]], *arguments[1:])
    imported = time.perf_counter()
    step = build()
    building = time.perf_counter() - imported
    with open(descriptor) as lines:
        while True:
            loss = step()
            seconds = time.perf_counter() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(json.dumps({"seconds": seconds, "building": building, "loss": loss, "peak_bytes": peak}), flush=True)
            if not world.on_first(lines.readline)():
                return
            started = time.perf_counter()


def main():
    arguments = sys.argv[1:]
    if arguments[1] == "ours" and "processes" in arguments:
        from tests.support.processes import on_processes

        on_processes(2, functools.partial(_serve, arguments, f"/proc/{os.getpid()}/fd/0"))
    else:
        _serve(arguments, 0)


if __name__ == "__main__":
    main()
