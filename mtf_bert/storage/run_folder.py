"""The run folder: all that a user must keep of a run."""

import contextlib
import copy
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mtf_bert import world
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.literal import require_utf_8
from mtf_bert.storage.lock import taking_turns
from mtf_bert.storage.structured import read_json, read_versioned, write_json

FORMAT = "mtf-bert run"
FORMAT_VERSION = 4
DESCRIPTION = "run.json"
CONFIG = "bert_config.json"
VOCABULARY = "vocab.txt"
METRICS = "metrics.jsonl"
PLACEMENT = "placement.json"
EVAL_RESULTS = "eval_results.txt"
CHECKPOINT_STEM = "model.ckpt"
CHECKPOINT_LIST = "checkpoint"
EVALUATIONS = "evaluations.jsonl"
PROGRESS = "progress.jsonl"
STARTS = "starts.jsonl"
CURVES = "curves.png"
CLASS_SCORES, MISTAKES, CONFUSION = "eval_classes.csv", "eval_mistakes.csv", "eval_confusion.png"
BEST = "best.json"
BEST_STEM = "best.ckpt"
EXPORTS = "exports"
EVAL_PREDICTIONS = "eval_predictions"
RESULTS = "results.json"
OTHER_DATA = "other_data"
SET_ASIDE = "set_aside"
SECRET_STEM = ".secret-"
_NAMES = {CONFIG, VOCABULARY, METRICS, PLACEMENT, EVAL_RESULTS, CHECKPOINT_LIST, EVALUATIONS, PROGRESS, STARTS, BEST}
_NAMES |= {RESULTS, OTHER_DATA}
_OTHER_NAMES = re.compile(
    rf"{CHECKPOINT_STEM}|{BEST_STEM}|{EVAL_PREDICTIONS}$|{EXPORTS}/\d+$|trace-\d+\.json$"
    r"|records/(train\.|evaluate-|predict-|first-pass\.|masking-ratios\.)"
)


def step_of(prefix: str) -> int:
    return int(prefix.rpartition("-")[2])


def is_prediction_file(name: str) -> bool:
    """Says whether a run writes predictions, or a report of them, under this name. A task's name may come first."""
    reports = "|".join(map(re.escape, (CLASS_SCORES, MISTAKES, CONFUSION)))
    return bool(re.search(rf"(^|_)(predictions\.(jsonl?|conll)|null_odds\.json|test_results\.tsv|{reports})$", name))


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def fresh(cls) -> "RunFolder":
        """Picks an unused name under the current folder. Nothing is created yet."""
        name, number = "mtf-bert-run", 1
        while files.exists(name):
            number += 1
            name = f"mtf-bert-run-{number}"
        return cls(files.absolute(name))

    @classmethod
    def of_checkpoint(cls, prefix: str) -> "RunFolder | None":
        """Returns the run that a source's name lies in, if it is a run's checkpoint."""
        path, name = os.path.split(prefix)
        is_checkpoint = re.fullmatch(rf"({CHECKPOINT_STEM}|{BEST_STEM})-\d+", name)
        return cls(path) if is_checkpoint and files.exists(files.join(path, DESCRIPTION)) else None

    def file(self, name: str) -> str:
        return files.join(self.path, name)

    @world.on_first
    def description(self) -> dict[str, Any] | None:
        """Returns what `run.json` says, or None where no run has started."""
        if not files.exists(self.file(DESCRIPTION)):
            return None
        return read_versioned(self.file(DESCRIPTION), FORMAT, FORMAT_VERSION)

    def describe(self, **description: Any) -> None:
        """Replaces the whole description. To change a part, use `editing`."""
        with self.editing() as stored:
            stored.clear()
            stored.update(description)

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """Yields the description, and stores any change to it. Other processes wait, so no change is lost."""
        files.make_folder(self.path)
        with taking_turns(self.file(DESCRIPTION)):
            before = self.description() or {}
            after = copy.deepcopy(before)
            yield after
            if after != before:
                write_json(self.file(DESCRIPTION), {**after, "format": FORMAT, "format_version": FORMAT_VERSION})

    def chosen_thresholds(self) -> dict[str, dict[str, float]]:
        """Returns the decision thresholds that evaluations chose, by step and then by head."""
        return (self.description() or {}).get("thresholds", {})

    def heads(self, step: int | str | None = None) -> dict[str, Any]:
        """Returns the stored heads, each with the threshold that was chosen at that step, or else the latest."""
        described = self.description() or {}
        heads, own = described.get("heads", {}), described.get("thresholds", {}).get(str(step), {})
        return {name: head | ({"threshold": own[name]} if name in own else {}) for name, head in heads.items()}

    @world.on_first
    def keep_threshold(self, name: str, threshold: float, step: int | None = None) -> None:
        """Stores a head's decision threshold for one step's weights, or else for all."""
        with self.editing() as description:
            head, chosen = description["heads"][name], description.pop("thresholds", {})
            if step is None:
                for own in chosen.values():
                    own.pop(name, None)
            else:
                chosen.setdefault(str(step), {})[name] = threshold
            if step in (None, self.saved_step()) or "threshold" not in head:
                head["threshold"] = threshold
            if any(chosen.values()):
                description["thresholds"] = {at: own for at, own in chosen.items() if own}

    @world.on_first
    def check_is_ours(self, inputs: Collection[str]) -> None:
        """Refuses a folder where a run would replace someone else's files, other than its own `inputs`."""
        require_utf_8(self.path)
        if files.exists(self.path) and not files.is_folder(self.path):
            raise UserError(f"--output_dir {self.path} is a file. Name a folder.")
        if self.description():
            return
        names = files.names_in(self.path)
        names += [f"{inner}/{name}" for inner in ("records", EXPORTS) for name in files.names_in(self.file(inner))]
        for name in names:
            if (name in _NAMES or _OTHER_NAMES.match(name) or is_prediction_file(name)) and name not in inputs:
                raise UserError(
                    f"{self.path} already holds {name}, which mtf-bert did not write. Choose another --output_dir."
                )

    def checkpoint(self, step: int) -> str:
        return self.file(f"{CHECKPOINT_STEM}-{step}")

    def listed_checkpoints(self) -> list[str]:
        """Returns the latest checkpoint's name, and then those that the saver will remove in turn."""
        text = files.read(self.file(CHECKPOINT_LIST)) if files.exists(self.file(CHECKPOINT_LIST)) else b""
        pattern = r'^(?:all_)?model_checkpoint_paths?: "(?:.*/)?(.+)"'
        return re.findall(pattern, text.decode(errors="replace"), re.M)

    def latest_checkpoint(self) -> str | None:
        """Returns the prefix of the newest finished checkpoint."""
        name = self._latest_name()
        return self.file(name) if name else None

    @world.on_first
    def _latest_name(self) -> str | None:
        if not files.exists(self.file(CHECKPOINT_LIST)):
            return None
        earlier = None
        while (listed := self.listed_checkpoints()) != earlier:  # a save may list a newer one, and remove this
            if listed and files.exists(self.file(f"{listed[0]}.index")):
                return listed[0]
            earlier = listed
        raise UserError(f"{self.file(CHECKPOINT_LIST)} names no checkpoint that exists. Restore the missing files.")

    @world.on_first
    def best(self) -> dict[str, Any]:
        """Returns the step and the results of the best evaluation, if one is kept."""
        return read_json(self.file(BEST)) if files.exists(self.file(BEST)) else {}

    def best_checkpoint(self) -> str | None:
        return self.file(f"{BEST_STEM}-{best['step']}") if (best := self.best()) else None

    def last_kept_time(self, unless: int = -1) -> float:
        """Returns when the newest permanent checkpoint was written or, if there is none, when the run began.

        The checkpoint of step `unless` is new, and not yet listed.
        """
        listed = {f"{name}.index" for name in (*self.listed_checkpoints(), f"{CHECKPOINT_STEM}-{unless}")}
        names = (name for name in files.names_in(self.path) if re.fullmatch(rf"{CHECKPOINT_STEM}-\d+\.index", name))
        kept = [self.file(name) for name in names if name not in listed]
        began = (self.description() or {}).get("created", time.time())
        return max([began, *map(files.modified, kept)])

    def saved_step(self) -> int:
        prefix = self.latest_checkpoint()
        return step_of(prefix) if prefix else 0

    @world.on_first
    def eval_results(self) -> dict[str, float]:
        if not files.exists(self.file(EVAL_RESULTS)):
            return {}
        lines = files.read(self.file(EVAL_RESULTS)).decode().splitlines()
        return {key: float(value) for key, _, value in (line.partition(" = ") for line in lines) if value}

    def write_eval_results(self, results: Mapping[str, float]) -> None:
        files.write(self.file(EVAL_RESULTS), "".join(f"{key} = {results[key]}\n" for key in sorted(results)))
