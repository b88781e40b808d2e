"""Runs an ONNX export with ONNX Runtime. It loads no TensorFlow."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mtf_bert.graph.task import Outputs
from mtf_bert.hardware.this_machine import cores
from mtf_bert.messages import UserError
from mtf_bert.process import default_variables
from mtf_bert.serving import forks
from mtf_bert.serving.encoder import CLOSED
from mtf_bert.serving.onnx_folder import WEIGHTS, read_description, weights_digest
from mtf_bert.storage import files
from mtf_bert.tokenization.tokenizer import Row

# Its telemetry starts a thread on import, for which every forked process would wait as it exits.
with default_variables({"ORT_DISABLE_TELEMETRY": "1"}):
    import onnxruntime

_TOKENS_A_BATCH = 512
_MOST_PADDING = 16
_FEWEST_BATCHES_A_CORE = 3
_READ = {
    "input_ids": lambda row: row["input_ids"],
    "attention_mask": lambda row: [1] * len(row["input_ids"]),
    "token_type_ids": lambda row: row["segment_ids"],
    "position": lambda row: row["position"],
    "prompt_length": lambda row: [row["ranks"].count(0)],
}


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yields rows' numbers, longest first. A batch ends where its padding would cost more than another call."""
    batch: list[int] = []
    padding = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        padding += lengths[batch[0]] - lengths[number] if batch else 0
        if batch and (padding > _MOST_PADDING or (len(batch) + 1) * lengths[batch[0]] > _TOKENS_A_BATCH):
            yield batch
            batch, padding = [], 0
        batch.append(number)
    if batch:
        yield batch


def _padded(values: Sequence[Sequence[int]]) -> np.ndarray:
    array = np.zeros((len(values), max(map(len, values))), np.int64)
    for row, own in zip(array, values, strict=True):
        row[: len(own)] = own
    return array


class OnnxEngine:
    def __init__(self, folder: str) -> None:
        """Holds its files now, so that the model keeps working whatever happens to the folder."""
        self._folder, described = folder, read_description(folder)
        self._graphs = {
            name: files.read(os.path.join(folder, os.path.basename(path))) for name, path in described["graphs"].items()
        }
        with files.open_read(os.path.join(folder, WEIGHTS)) as file:
            is_whole = os.fstat(file.fileno()).st_size == described["weight_bytes"]
            if not is_whole or described.get("weights_digest") not in (None, weights_digest(file)):
                raise UserError(f"{folder}: {WEIGHTS} is not the file that was exported. Copy it again.")
            self._weights: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._sessions: dict[tuple[str, int], Any] = {}
        self._opening, self._cores = threading.Lock(), cores()
        forks.watch(self)

    def after_fork(self) -> None:
        """The child opens sessions of its own, over the same mapped weights."""
        forks.never_free(self._sessions)
        self._sessions, self._opening = {}, threading.Lock()

    def _session(self, name: str, threads: int) -> Any:
        with self._opening:
            if self._weights is None:
                raise UserError(CLOSED)
            if name not in self._graphs:
                raise UserError(f"{self._folder} has no {name} graph, since its model had no such head.")
            if (name, threads) not in self._sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 4
                options.add_external_initializers_from_files_in_memory([WEIGHTS], [self._weights], [len(self._weights)])
                try:
                    session = onnxruntime.InferenceSession(self._graphs[name], options, ["CPUExecutionProvider"])
                except Exception as error:  # its own classes share no other base
                    raise UserError(
                        f"ONNX Runtime can't open {self._folder} ({str(error)[:300]}). Export it again."
                    ) from None
                self._sessions[name, threads] = (
                    session,
                    [each.name for each in session.get_inputs()],
                    [each.name for each in session.get_outputs()],
                )
            return self._sessions[name, threads]

    def _batches_at_once(self, rows: Sequence[Row]) -> int:
        """Cores that each take a batch never wait for one another. Few rows, or long ones, share all the cores."""
        lengths = [len(row["input_ids"]) for row in rows]
        is_bulk = sum(lengths) >= _FEWEST_BATCHES_A_CORE * self._cores * _TOKENS_A_BATCH
        return self._cores if is_bulk and max(lengths) <= _TOKENS_A_BATCH else 1

    def outputs(self, task: Any, rows: Sequence[Row], max_length: int) -> Iterator[tuple[int, Outputs]]:
        """Yields each row's number and its outputs. Equal rows are computed once."""
        at_once = self._batches_at_once(rows)
        session, input_names, output_names = self._session(task.export_name, self._cores // at_once)
        copies: dict[tuple[Any, ...], list[int]] = {}
        for number, row in enumerate(rows):
            copies.setdefault(tuple(tuple(_READ[name](row)) for name in input_names), []).append(number)
        distinct = list(copies)

        def compute(batch: list[int]) -> list[tuple[int, Outputs]]:
            columns = zip(input_names, zip(*(distinct[n] for n in batch), strict=True), strict=True)
            feeds = {name: _padded(x)[:, 0] if name == "prompt_length" else _padded(x) for name, x in columns}
            found = dict(zip(output_names, session.run(None, feeds), strict=True))
            if output_names[0].endswith("_logits"):
                found = {"logits": np.stack(list(found.values()), -1)}
            named = task.from_export(found).items()
            return [
                (row, {name: x[at] for name, x in named}) for at, n in enumerate(batch) for row in copies[distinct[n]]
            ]

        batches = list(_batches([len(each[0]) for each in distinct]))
        if at_once == 1:
            yield from (each for batch in batches for each in compute(batch))
            return
        with ThreadPoolExecutor(at_once) as pool:
            running = deque(pool.submit(compute, batch) for batch in batches[: 2 * at_once])
            for batch in batches[2 * at_once :]:
                running.append(pool.submit(compute, batch))
                yield from running.popleft().result()
            yield from (each for computing in running for each in computing.result())

    def close(self) -> None:
        self._sessions, self._weights = {}, None
