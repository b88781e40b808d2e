"""Runs written programs through mtf-bert's own runtime: checks them, and times steps beside `torch.compile`."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.accelerator import bundle
from mtf_bert.hardware.machines import accelerator_of_kind, this_cpu
from mtf_bert.xla import attention_check, tuning
from mtf_bert.xla.processors import Processors

_TOLERANCE = 1e-4


@contextlib.contextmanager
def _ours(folder, entry, given):
    """Gives the processors, and what takes a number of steps and returns their losses."""
    if given.platform == "cpu":
        tuning.keep_freed_memory()
    processors = Processors(given.platform, entry.devices)
    processors.arrange([entry.devices], given.deterministic)
    if entry.initialize:
        processors.run(processors.compile(entry.initialize, {}), {})
    else:
        for name, values in np.load(Path(folder, bundle.CHECK_WEIGHTS)).items():
            processors.put(name, entry.variables[name], values)
    compiled, numbers = processors.compile(entry.step, entry.inputs), itertools.count()
    batches = entry.job.batches()

    def steps(count):
        started = [processors.start(compiled, next(batches) | {"global_step": next(numbers)}) for _ in range(count)]
        return np.array([each()["loss"] for each in started])

    yield processors, steps


def _check(given):
    """Returns what is wrong, if anything is."""
    entry = bundle.load(given.folder, bundle.CHECK)
    # Accelerators round float32 to fewer bits to multiply it, unless a program asks for all.
    text = entry.step.text.replace("precision = [DEFAULT, DEFAULT]", "precision = [HIGHEST, HIGHEST]")
    entry = entry._replace(step=replace(entry.step, text=text))
    with _ours(given.folder, entry, given) as (processors, steps):
        difference = np.abs(steps(len(entry.losses)) - entry.losses).max()
        print(f"{entry.devices} x {processors.devices.kind}")
        print(f"{len(entry.losses)} float32 losses differ from TensorFlow's on one CPU by {difference:.1e} at most.")
        if not difference <= _TOLERANCE:
            return f"the losses should agree to {_TOLERANCE:g}"
        calls = (call for name in given.jobs for call in bundle.load(given.folder, name).attention_calls)
        for form, call in {attention_check.form_of(call): call for call in calls}.items():
            if fault := attention_check.disagreement(processors, [entry.devices], call):
                return f"cuDNN's attention failed its check: {fault}"
            hiding = "a bias" if form.bias_heads else "lengths"
            print(f"cuDNN's attention with {hiding} and dropout {form.dropout} agrees with NumPy's, forward and back.")
    return None


def _time(given, name):
    entry, started = bundle.load(given.folder, name), time.perf_counter()
    jobs, starting = {"mtf-bert": entry.job}, {}
    with _ours(given.folder, entry, given) as (processors, ours):
        contestants = {"mtf-bert": lambda count: ours(count)[-1]}
        ours(2)
        starting["mtf-bert"], started = time.perf_counter() - started, time.perf_counter()
        if given.platform != "tpu" and given.peer != "none":
            from benchmarks.accelerator.pytorch_bert import make_steps

            peer = f"torch.compile, {given.peer}" + ", one device" * (entry.devices > 1)
            jobs[peer] = entry.job._replace(batch=entry.job.batch // entry.devices)
            contestants[peer] = make_steps(jobs[peer], given.platform, given.peer)
            contestants[peer](2)
            starting[peer] = time.perf_counter() - started
        seconds, losses = {code: [] for code in contestants}, {}
        for _, (code, steps) in itertools.product(range(given.rounds), contestants.items()):
            started = time.perf_counter()
            losses[code] = steps(given.steps)
            seconds[code].append((time.perf_counter() - started) / given.steps)
        machine = (
            this_cpu() if given.platform == "cpu" else accelerator_of_kind(given.platform, processors.devices.kind)
        )
    for code, job in jobs.items():
        step, devices = statistics.median(seconds[code]), job.batch * entry.devices // entry.job.batch
        peak = given.peak_tflops * 1e12 if given.peak_tflops else machine.flops_16
        share, rate = job.operations(code == "mtf-bert") / step / devices / peak, job.batch * job.length / step
        figures = f"{step * 1000:,.1f} | {rate:,.0f} | {share:.0%} of {peak / 1e12:.3g} | {starting[code]:.0f}"
        print(f"| {name} x {job.batch} | {code} | {figures} | {losses[code]:.3f} |", flush=True)


def _apart(function, *arguments):
    """Neither library gives a GPU's memory back, so each job has a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--platform", choices=("cpu", "gpu", "tpu"), default="gpu")
    parser.add_argument("--jobs", nargs="*", help="default: all that were written")
    parser.add_argument("--peer", choices=("bfloat16", "float32", "none"), default="bfloat16", help="PyTorch's type")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contestant takes")
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--peak_tflops", type=float, help="one device's, in 16 bits; default: the planner's figure")
    given = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share
    if given.jobs is None:
        given.jobs = bundle.timed_names(given.folder)
    if fault := _apart(_check, given):
        sys.exit(f"error: {fault}.")
    print("\n| Job x batch | Code | Step (ms) | Tokens/s | Share of peak TFLOP/s | Start (s) | Last loss |")
    print("| --- " * 7 + "|", flush=True)
    for name in given.jobs:
        _apart(_time, given, name)


if __name__ == "__main__":
    main()
