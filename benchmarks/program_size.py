"""The time and memory that it takes to write a pre-training step's program, for meshes of several sizes."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from mtf_bert import BertConfig
from mtf_bert.commands.plan_settings import ALL_PLAN_SETTINGS
from mtf_bert.layout.plan import make_plan
from mtf_bert.trainer.workloads import workload_of


def write(preset, mesh_shape, layout, length):
    """The trainer's own step, on 4 rows for each share of the batch."""
    from mtf_bert.trainer.dry_run import portable_step

    plan = make_plan(mesh_shape, layout)
    rows = 4 * plan.parts("batch")
    settings = ALL_PLAN_SETTINGS(max_seq_length=length, train_batch_size=rows, precision="bfloat16", platform="tpu")
    started = time.perf_counter()
    text = portable_step(workload_of(settings, BertConfig.preset(preset)), plan).written.program.text
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    figures = f"{time.perf_counter() - started:.0f} | {len(text.splitlines()):,} | {len(text) / 1e6:.1f} | {peak:.2f}"
    return f"| {preset} | {mesh_shape} | {figures} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("meshes", nargs="+")
    parser.add_argument("--layout")
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    print("| Model | Mesh | Seconds | Lines | Text (MB) | Peak memory (GB) |\n" + "| --- " * 6 + "|")
    for mesh_shape in arguments.meshes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(write, arguments.preset, mesh_shape, arguments.layout, arguments.length).result())


if __name__ == "__main__":
    main()
