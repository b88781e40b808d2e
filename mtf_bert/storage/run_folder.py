"""The run folder: all that a user must keep of a run."""

import json
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_versioned, write_json

FORMAT = "mtf-bert run"
FORMAT_VERSION = 1
DESCRIPTION = "run.json"
CONFIG = "bert_config.json"
VOCABULARY = "vocab.txt"
METRICS = "metrics.jsonl"
PLACEMENT = "placement.json"
EVAL_RESULTS = "eval_results.txt"
CHECKPOINT_STEM = "model.ckpt"
CHECKPOINT_LIST = "checkpoint"


def is_prediction_file(name: str) -> bool:
    return bool(re.search(r"(^|_)(predictions\.(jsonl?|conll)|null_odds\.json|test_results\.tsv)$", name))


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def fresh(cls, stem: str = "mtf-bert-run") -> "RunFolder":
        """A name under the current folder that is not taken. Nothing is created yet."""
        name, number = stem, 1
        while files.exists(name):
            number += 1
            name = f"{stem}-{number}"
        return cls(files.absolute(name))

    def file(self, name: str) -> str:
        return files.join(self.path, name)

    def description(self) -> dict[str, Any] | None:
        """What `run.json` says, or None where no run has started."""
        if not files.exists(self.file(DESCRIPTION)):
            return None
        return read_versioned(self.file(DESCRIPTION), FORMAT, FORMAT_VERSION)

    def describe(self, **description: Any) -> None:
        files.make_folder(self.path)
        write_json(self.file(DESCRIPTION), {"format": FORMAT, "format_version": FORMAT_VERSION, **description})

    def check_is_ours(self, inputs: Collection[str]) -> None:
        """Refuse a folder where a run would replace someone else's files, other than its own `inputs`."""
        if files.exists(self.path) and not files.is_folder(self.path):
            raise UserError(f"--output_dir {self.path} is a file. Name a folder.")
        if self.description():
            return
        ours = {CONFIG, VOCABULARY, METRICS, PLACEMENT, EVAL_RESULTS, CHECKPOINT_LIST}
        for name in files.names_in(self.path):
            if (name in ours or name.startswith(CHECKPOINT_STEM) or is_prediction_file(name)) and name not in inputs:
                raise UserError(
                    f"{self.path} already holds {name}, which mtf-bert did not write. Choose another --output_dir."
                )

    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest finished checkpoint."""
        if not files.exists(self.file(CHECKPOINT_LIST)):
            return None
        listed = re.search(rb'^model_checkpoint_path: "(?:.*/)?(.+)"', files.read(self.file(CHECKPOINT_LIST)), re.M)
        prefix = self.file(listed[1].decode(errors="replace")) if listed else None
        if prefix is None or not files.exists(f"{prefix}.index"):
            raise UserError(f"{self.file(CHECKPOINT_LIST)} names no checkpoint that exists. Restore the missing files.")
        return prefix

    def last_kept_time(self) -> float:
        """When the newest checkpoint that is kept for good was written; before there is one, when the run began."""
        listed = files.read(self.file(CHECKPOINT_LIST)) if files.exists(self.file(CHECKPOINT_LIST)) else b""
        prefixes = (name.removesuffix(".index") for name in files.names_in(self.path) if name.endswith(".index"))
        kept = [self.file(f"{prefix}.index") for prefix in prefixes if f'{prefix}"'.encode() not in listed]
        began = (self.description() or {}).get("created", time.time())
        return max([began, *(files.size_and_time(path)[1] / 1e9 for path in kept)])

    def saved_step(self) -> int:
        prefix = self.latest_checkpoint()
        return int(prefix.rpartition("-")[2]) if prefix else 0

    def eval_results(self) -> dict[str, float]:
        lines = (
            files.read(self.file(EVAL_RESULTS)).decode().splitlines() if files.exists(self.file(EVAL_RESULTS)) else []
        )
        return {key: float(value) for key, _, value in (line.partition(" = ") for line in lines) if value}

    def write_eval_results(self, results: Mapping[str, float]) -> None:
        files.write(self.file(EVAL_RESULTS), "".join(f"{key} = {results[key]}\n" for key in sorted(results)))


class MetricsLog:
    """`metrics.jsonl`, continued from `step`. Later lines go: those steps were never saved, and will run again."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._path = folder.file(METRICS)
        self._lines: list[bytes] = []
        self.elapsed_before = 0.0
        for line in files.read(self._path).splitlines() if files.exists(self._path) else []:
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # a kill cut it short
            if entry["step"] <= step:
                self._lines.append(line + b"\n")
                self.elapsed_before = entry["elapsed_seconds"]
        files.write(self._path, b"".join(self._lines))

    def append(self, entry: Mapping[str, float]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        if files.is_remote(self._path):  # object stores can't append
            self._lines.append(line)
            files.write(self._path, b"".join(self._lines))
        else:
            with open(self._path, "ab") as file:
                file.write(line)
