"""Where process 0 spends a step on two processes, by kind of XLA operation."""

import argparse
import collections
import functools
import json
import re
import statistics
import time

from benchmarks.jobs import JOBS
from tests.support.processes import on_processes

_KINDS = {
    "exchanges, with waiting for the other process": r"all-|reduce-scatter",
    "matmuls": r"dot|ynn_fusion",
    "copies and transposes": r"(copy|transpose|bitcast|concatenate|slice|_|wrapped|fusion)+(\.\d+)?$",
    "element-wise work and sums": r"",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="yardstick")
    parser.add_argument("--layout", default="data_parallel")
    parser.add_argument("--split_weights", action="store_true")
    parser.add_argument("--longest", type=int, default=0, help="how many single operations to list")
    on_processes(2, functools.partial(_profile, parser.parse_args()))


def _profile(arguments):
    from benchmarks.mtf_step import on_pjrt

    step, seconds = on_pjrt(JOBS[arguments.job], arguments.layout, arguments.split_weights), []
    for _ in range(7):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    step.processors.devices.start_trace()
    step()
    events = [
        each
        for each in json.loads(step.processors.devices.stop_trace())["traceEvents"]
        if "hlo_op" in each.get("args", {})
    ]
    kinds = collections.Counter()
    for event in events:
        kinds[next(kind for kind, pattern in _KINDS.items() if re.match(pattern, event["name"]))] += event["dur"]
    print(f"{statistics.median(seconds[2:]):.2f} s a step; {len(events):,} operations in the traced one.")
    longest = [(each["name"], each["dur"]) for each in sorted(events, key=lambda each: -each["dur"])]
    for name, microseconds in [*kinds.most_common(), *longest[: arguments.longest]]:
        print(f"{microseconds / 1000:8.1f} ms {microseconds / kinds.total():4.0%}  {name}")


if __name__ == "__main__":
    main()
