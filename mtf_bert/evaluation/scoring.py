"""What an evaluation scores, and how. Two results compare only if both are the same."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mtf_bert import world
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files, results, run_folder
from mtf_bert.storage.run_folder import RunFolder

EVALUATED_ON = "evaluated_on"


def digest_of(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode(errors="backslashreplace"))
    return digest.hexdigest()[:12]


def scorer_digest(run: Request[Any]) -> str | None:
    """It changes when the scorer's file is edited."""
    code = getattr(inspect.unwrap(run.scorer), "__code__", None) if run.scorer else None
    path = code.co_filename if code else (run.settings.scorer or "").rpartition(":")[0]
    parts: list[Any] = [files.read(path)] if os.path.isfile(path) else []
    if code:  # it may be in a notebook, or one of a file's several lambdas
        parts += [code.co_code, code.co_names, [each for each in code.co_consts if not inspect.iscode(each)]]
    return digest_of([run.settings.scorer, *parts]) if parts else run.settings.scorer


def names_stored_data(run: Request[Any], flags: Iterable[str]) -> bool:
    """Says whether this launch leaves these settings as the run has stored them."""
    stored = run.description.get("settings", {})
    return all(json.dumps(run.chosen[name]) == json.dumps(stored.get(name)) for name in run.chosen.keys() & flags)


@dataclass(frozen=True)
class Scoring:
    data: str
    size: str
    data_digest: str
    settings: Mapping[str, Any]
    """Whatever else the results depend on, beside the weights."""
    is_stored: bool
    """Whether it is the data that the run's stored settings name."""
    is_apart: bool = False
    """Whether it is never taken for the run's own data, even where the run has no results yet."""

    @property
    def digest(self) -> str:
        return digest_of([self.data_digest, sorted(self.settings.items())])

    def stamped(self, step: int, values: Mapping[str, float]) -> dict[str, Any]:
        """Returns a line of evaluations.jsonl."""
        return {"step": step, **values, EVALUATED_ON: {"data": self.data, "size": self.size, "digest": self.digest}}

    def origin(self, run: Request[Any], step: int) -> dict[str, Any]:
        """Returns an entry of results.json."""
        more = {
            "data_digest": self.data_digest,
            "digest": self.digest,
            "settings": {name: value for name, value in self.settings.items() if value is not None},
        }
        return origin_of(run, step, self.data, self.size) | more

    @world.on_first
    def is_other_data(self, run: Request[Any]) -> bool:
        """Says whether, in a launch that takes no step, its results would replace those of the run's own data."""
        if run.saved_step and self.is_apart:
            return True
        if self.is_stored or not run.saved_step or not files.exists(run.folder.file(run_folder.EVAL_RESULTS)):
            return False
        return results.origins(run.folder).get(run_folder.EVAL_RESULTS, {}).get("data_digest") != self.data_digest

    def own_folder(self, run: Request[Any], step: int) -> RunFolder:
        name = re.sub(r"[^A-Za-z0-9]+", "_", os.path.splitext(os.path.basename(self.data))[0]).strip("_")[:40]
        return RunFolder(run.folder.file(f"{run_folder.OTHER_DATA}/{name or 'data'}-{self.digest[:8]}-step-{step}"))


def weights_name(run: Request[Any], step: int) -> str:
    return f"step {step} of this run" if step else run.settings.init_checkpoint or "the first weights"


def origin_of(run: Request[Any], step: int, data: str, size: str) -> dict[str, Any]:
    return {"step": step, "weights": weights_name(run, step), "data": data, "size": size}


def digest_in(entry: Mapping[str, Any]) -> str | None:
    """Returns the digest of a stored evaluation's `Scoring`. Those before format version 4 have none."""
    return entry.get(EVALUATED_ON, {}).get("digest")


def values_in(entry: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in entry.items() if name not in ("step", EVALUATED_ON) and value is not None}
