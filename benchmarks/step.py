"""A training step beside PyTorch, `mesh_tensorflow.bert`, and the machine's own rate of matrix products.

Each contestant has its own process. They start one after another, then take steps in turn, so that a machine whose
speed drifts treats all alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contestant import PRODUCT_OPERATIONS
from benchmarks.jobs import JOBS

_KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 34))
_USUAL = ("ours", "pytorch", "pytorch,onednn")
_PRODUCTS = ("numpy", "pytorch,product", "pytorch,product,bfloat16")  # which library is quickest depends on the CPU


class Contestant:
    def __init__(self, job, description):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contestant", job, *description.split(",")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | (_KEEP_FREED_MEMORY if "pytorch" in description else {}),
        )
        self.reports = []
        self._listen()

    def _listen(self):
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"error: {self.process.args} ended early")
        self.reports.append(json.loads(line))

    def step(self):
        time.sleep(0.3)  # the last contestant's threads spin for a while
        print(file=self.process.stdin, flush=True)
        self._listen()

    @property
    def seconds(self):
        return statistics.median(report["seconds"] for report in self.reports[2:])  # the second step still warms up


def draw(seconds, title, path):
    from matplotlib.figure import Figure

    figure = Figure((6, 0.4 * len(seconds) + 1), layout="constrained")
    panel = figure.add_subplot(xlabel="seconds a step", title=title)
    colours = ["C0" if name.startswith("ours") else "C7" for name in seconds]
    panel.bar_label(panel.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.2f", padding=3)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="*", default=_USUAL, help="such as ours,all:8,bfloat16")
    parser.add_argument("--job", choices=JOBS, default="yardstick")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--chart", help="a picture to write")
    arguments = parser.parse_args()
    running = {each: Contestant(arguments.job, each) for each in [*arguments.contestants, *_PRODUCTS]}
    for _ in range(arguments.steps + 1):
        for contestant in running.values():
            contestant.step()
    for contestant in running.values():
        contestant.process.communicate()

    *wide, narrow = (PRODUCT_OPERATIONS / running.pop(each).seconds for each in _PRODUCTS)
    rates = {"float32": max(wide), "bfloat16": max(narrow, *wide)}
    print(f"{arguments.job}; large products:", ", ".join(f"{x / 1e9:.0f} GFLOP/s in {k}" for k, x in rates.items()))
    print()
    print("| Code | Step (s) | Share of that rate | Building (s) | First step (s) | Peak memory (GB) | Last loss |")
    print("| --- " * 7 + "|")
    for name, each in running.items():
        rate = rates["bfloat16" if "bfloat16" in name else "float32"]
        share = JOBS[arguments.job].operations(name.startswith("ours")) / each.seconds / rate
        first, peak = each.reports[0], each.reports[-1]["peak_bytes"] / 1e9
        starting = f"{first['building']:.1f} | {first['seconds']:.0f}"
        print(
            f"| {name} | {each.seconds:.2f} | {share:.0%} | {starting} | {peak:.2f} | {each.reports[-1]['loss']:.6f} |"
        )
    if arguments.chart:
        draw({name: each.seconds for name, each in running.items()}, arguments.job, arguments.chart)


if __name__ == "__main__":
    main()
