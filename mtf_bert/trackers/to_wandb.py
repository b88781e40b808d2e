"""A run in Weights & Biases. It opens a run of its own, and so leaves the program's alone."""

import os
from collections.abc import Sequence

import wandb

from mtf_bert.storage import files
from mtf_bert.storage.structured import read_versioned, write_json
from mtf_bert.trackers.tracker import EVAL, TRAIN, Line, TrackedRun, Tracker

SENT, FORMAT, FORMAT_VERSION = "wandb_offline.json", "mtf-bert offline steps", 1


class Wandb(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        self._key, self._path = run.key, run.folder.file(SENT)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "mtf-bert"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run.key,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        for kind in (TRAIN, EVAL):  # W&B's own step can't go back, as it would for an evaluation that is sent late
            self._run.define_metric(f"{kind}/*", step_metric=f"{kind}/step")
        self._steps = self._stored_steps()

    def _stored_steps(self) -> dict[str, int]:
        """Offline there is no server to ask, so the run folder remembers."""
        if not self._run.offline:
            summary = dict(self._run.summary)
            return {kind: summary[f"{kind}/step"] for kind in (TRAIN, EVAL) if f"{kind}/step" in summary}
        stored = read_versioned(self._path, FORMAT, FORMAT_VERSION) if files.exists(self._path) else {}
        return stored["steps"] if stored.get("run") == self._key else {}

    def last_steps(self) -> dict[str, int]:
        return dict(self._steps)

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log({f"{line.kind}/step": line.step, **line.values})
            self._steps[line.kind] = line.step
        if self._run.offline:
            write_json(
                self._path, {"format": FORMAT, "format_version": FORMAT_VERSION, "run": self._key, "steps": self._steps}
            )

    def finish(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=1 if error else 0)
