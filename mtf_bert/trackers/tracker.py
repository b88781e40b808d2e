"""What a tracker is told of a run, and what it must be able to do."""

import abc
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mtf_bert.storage.run_folder import RunFolder

TRAIN, EVAL = "train", "eval"


class Line(NamedTuple):
    kind: str
    step: int
    values: Mapping[str, float]
    """Under the names that a tracker shows, such as train/loss."""

    @classmethod
    def of(cls, kind: str, entry: Mapping[str, Any]) -> Self:
        numbers = {name: x for name, x in entry.items() if name != "step" and isinstance(x, int | float)}
        return cls(kind, entry["step"], {f"{kind}/{name}": value for name, value in numbers.items()})


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    name: str
    key: str
    """The same for every launch of a run. Going back to an earlier step changes it, as no tracker can go back."""
    settings: Mapping[str, Any]
    first_step: int
    """The step that this launch goes on from."""

    @classmethod
    def of(cls, folder: RunFolder, first_step: int) -> Self:
        described, name = folder.description() or {}, os.path.basename(folder.path)
        returns = described.get("went_back", [])
        key = hashlib.sha256(json.dumps([name, described.get("created"), returns]).encode()).hexdigest()[:16]
        settings = {"job": described.get("task"), **described.get("settings", {})}
        settings |= {f"model.{key}": value for key, value in described.get("model", {}).items()}
        return cls(folder, f"{name} from step {returns[-1]['step']}" if returns else name, key, settings, first_step)


class Tracker(abc.ABC):
    """Opens the tracker's run that has this key, or starts it. Any call may fail, or take minutes."""

    @abc.abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abc.abstractmethod
    def last_steps(self) -> dict[str, int]:
        """Returns the last step that it has of each kind of line."""

    @abc.abstractmethod
    def send(self, lines: Sequence[Line]) -> None: ...

    @abc.abstractmethod
    def finish(self, error: BaseException | None) -> None:
        """Marks the launch as ended, by this error or by none."""
