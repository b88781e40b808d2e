"""The folder that travels from the machine that writes the programs to the one that runs them."""

import gzip
import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.jobs import Job
from mtf_bert.xla.cudnn import Attention
from mtf_bert.xla.portable import PortableProgram, Slicing

CHECK = "check"
CHECK_WEIGHTS = "check.npz"


class Entry(NamedTuple):
    job: Job
    devices: int
    step: PortableProgram
    inputs: dict[str, Slicing]
    variables: dict[str, Slicing]
    attention_calls: list[Attention]
    initialize: PortableProgram | None = None
    """It draws a timed job's weights on the device, since they are too large to travel."""
    losses: list[float] | None = None
    """What TensorFlow computed on one CPU, for the job that checks the accelerator."""


def save(folder, name, entry):
    Path(folder, f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(entry, default=asdict).encode()))


def load(folder, name):
    job, devices, step, *slicings, calls, initialize, losses = json.loads(
        gzip.decompress(Path(folder, f"{name}.json.gz").read_bytes())
    )
    slicings = ({name: Slicing(**fields) for name, fields in each.items()} for each in slicings)
    initialize = initialize and PortableProgram(**initialize)
    return Entry(
        Job(*job), devices, PortableProgram(**step), *slicings, [Attention(*x) for x in calls], initialize, losses
    )


def timed_names(folder):
    return sorted({path.name.removesuffix(".json.gz") for path in Path(folder).glob("*.json.gz")} - {CHECK})
