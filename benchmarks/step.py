"""The yardstick step beside `mesh_tensorflow.bert`: step time, time to the first step, and peak memory.

Each contestant has its own process. They start one after another, then take steps in turn, so that a machine whose
speed drifts treats all alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

CONTESTANTS = [(name, mesh) for mesh in ("all:1", "all:8") for name in ("ours", "upstream")]


class Contestant:
    def __init__(self, name, mesh_shape):
        command = [sys.executable, "-m", "benchmarks.yardstick", name, mesh_shape, "num_heads:all"]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
        )
        self.reports = []
        self._listen()

    def _listen(self):
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"error: {self.process.args} ended early")
        self.reports.append(json.loads(line))

    def step(self):
        print(file=self.process.stdin, flush=True)
        self._listen()

    @property
    def seconds(self):
        return statistics.median(report["seconds"] for report in self.reports[2:])  # the second step still warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    steps = parser.parse_args().steps
    running = {key: Contestant(*key) for key in CONTESTANTS}
    for _ in range(steps + 1):
        for contestant in running.values():
            contestant.step()

    print("| Code | Mesh | Step (s) | First step (s) | Peak memory (GB) |\n| --- | --- | --- | --- | --- |")
    for (name, mesh), each in running.items():
        each.process.communicate()
        first, peak = each.reports[0]["seconds"], each.reports[-1]["peak_bytes"] / 1e9
        print(f"| {name} | {mesh} | {each.seconds:.2f} | {first:.0f} | {peak:.1f} |")
    for mesh in ("all:1", "all:8"):
        print(f"{mesh}: {running['upstream', mesh].seconds / running['ours', mesh].seconds:.2f}x as fast as upstream")
    print(f"all:8 costs {running['ours', 'all:8'].seconds / running['ours', 'all:1'].seconds:.2f}x our one-device step")


if __name__ == "__main__":
    main()
