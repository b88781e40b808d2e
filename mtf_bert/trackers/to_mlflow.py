"""A run in MLflow. It uses a client of its own, and so leaves the program's active run alone."""

import json
import os
import re
import time
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from mtf_bert.trackers.tracker import EVAL, TRAIN, Line, TrackedRun, Tracker

_TAG = "mtf_bert.run"
_IN_EVERY_LINE = f"{TRAIN}/elapsed_seconds"
_MOST_METRICS, _LONGEST_PARAM = 1000, 6000  # in a request


class Mlflow(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient()
        experiments = [each.experiment_id for each in client.search_experiments()]
        found = client.search_runs(experiments, f"tags.`{_TAG}` = '{run.key}'", max_results=1) if experiments else []
        tags = {_TAG: run.key, "mtf_bert.output_dir": run.folder.path}
        self._run = found[0] if found else client.create_run(self._experiment(), tags=tags, run_name=run.name)
        self._id = self._run.info.run_id
        client.update_run(self._id, "RUNNING")
        self._log_settings(run)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        found = self._client.get_experiment_by_name(name or "mtf-bert")
        return found.experiment_id if found else self._client.create_experiment(name or "mtf-bert")

    def _log_settings(self, run: TrackedRun) -> None:
        """A parameter can't change, so a later value gets a name of its own."""
        stored, new = self._run.data.params, []
        for name, value in run.settings.items():
            text = (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_PARAM]
            changes = [key for key in stored if key.startswith(f"{name}_after_step_")]
            latest = max(changes, key=lambda key: int(key.rpartition("_")[2]), default=name)
            key = f"{name}_after_step_{run.first_step}" if name in stored else name
            if stored.get(latest) != text and key not in stored:
                new.append(Param(key, text))
        self._client.log_batch(self._id, params=new, synchronous=True)

    def last_steps(self) -> dict[str, int]:
        steps: dict[str, int] = {}
        for name in self._run.data.metrics:
            if name == _IN_EVERY_LINE or name.startswith(f"{EVAL}/"):
                kind, history = name.partition("/")[0], self._client.get_metric_history(self._id, name)
                steps[kind] = max(steps.get(kind, 0), *(each.step for each in history))
        return steps

    def send(self, lines: Sequence[Line]) -> None:
        """A request holds whole lines, so that one which fails leaves no step half sent."""
        now, batch = int(time.time() * 1000), list[Metric]()
        for line in lines:
            if batch and len(batch) + len(line.values) > _MOST_METRICS:
                self._client.log_batch(self._id, batch, synchronous=True)
                batch = []
            batch += [Metric(re.sub(r"[^\w./ -]", "_", name), x, now, line.step) for name, x in line.values.items()]
        self._client.log_batch(self._id, batch, synchronous=True)

    def finish(self, error: BaseException | None) -> None:
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self._id, status if error else "FINISHED")
