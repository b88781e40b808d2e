"""Training and evaluation in turn: the history, early stopping, exports, and where results go."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtf_bert.export.saved_model import write_saved_model
from mtf_bert.messages import say
from mtf_bert.runs.best import Best
from mtf_bert.runs.metrics import Metrics
from mtf_bert.runs.run_plan import RunPlan
from mtf_bert.runs.scorer import run_scorer
from mtf_bert.runs.scoring import Scoring, digest_in, origin_of, weights_name
from mtf_bert.storage import files, logs, results, run_folder
from mtf_bert.storage.run_folder import RunFolder, step_of
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.weights.tensorflow_formats import run_source

_BEST_FLAGS = ("best_metric", "best_is")


class Measured(NamedTuple):
    results: Mapping[str, float]
    records: Callable[[], list[dict[str, Any]]]
    """Returns a record for each example, with its prediction."""


class Evaluator(NamedTuple):
    scoring: Scoring
    metrics: Metrics
    measure: Callable[[str | None], Measured]
    """Scores a checkpoint, or else the first weights."""


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Evaluations:
    """Alternates training and evaluation.

    Its state is in the run folder, so a resumed run decides as an unbroken one.
    """

    def __init__(self, run: RunPlan[Any], runner: Runner, evaluator: Evaluator | None, trains: bool) -> None:
        self._run, self._folder, self._settings = run, run.folder, run.settings
        self._runner, self._evaluator = runner, evaluator
        self._path = run.folder.file(run_folder.EVALUATIONS)
        takes_steps = trains and run.steps > run.saved_step
        self._is_other_data = bool(evaluator and not takes_steps and evaluator.scoring.is_other_data(run))
        self._best = None
        if evaluator and run.settings.keeps_best and not self._is_other_data:
            self._best = Best(run, evaluator.scoring, evaluator.metrics)
        unknown = origin_of(run, self._predicting_step(), "unknown", "unknown")
        self._unlisted = dict.fromkeys(results.unlisted_predictions(run.folder), unknown)

    def results_folder(self, step: int) -> RunFolder:
        if self._evaluator and self._is_other_data:
            return self._evaluator.scoring.own_folder(self._run, step)
        return self._folder

    def train(self, feed: Callable[[], Feed], last_step: int, every: int) -> dict[str, float]:
        """Returns the results of an evaluation at the step where training ends."""
        if self._is_other_data:
            return self.evaluate()
        step, seconds, values = self._folder.saved_step(), self._settings.secs_per_eval or math.inf, None
        logs.StepLog(self._path, step)  # drops the lines of steps that were never saved
        self._choose_best_again()
        self.set_aside_stale_results()
        history = logs.StepLog(self._path, step)
        was_due = step % every == 0 or history.last.get("step") == step
        if self._evaluator and 0 < step < last_step and was_due and not self._is_in(history, step):
            values = self._evaluate(history)  # a kill came before the evaluation, or the evaluation has changed
        while step < last_step and not self._has_stalled():
            until = min((step // every + 1) * every, last_step) if self._evaluator else last_step
            self._runner.train(feed(), until, seconds if self._evaluator else math.inf)
            step, values = self._folder.saved_step(), self._evaluate(history)
        if step < last_step:
            best_step = self._folder.best()["step"]
            say(f"Stopped early, at step {step:,}: no evaluation has beaten that of step {best_step:,}.")
        return self._evaluate(history) if values is None else values

    def evaluate(self) -> dict[str, float]:
        """Evaluates the latest checkpoint, outside the history of training."""
        return self._evaluate(None)

    def record_start(self, measure: Callable[[], Measured]) -> None:
        """Records the results of the first weights. They have no checkpoint, and so can't be the best."""
        monitor = self._runner.program.monitor
        assert monitor and self._evaluator
        monitor.reports_warm_start = False  # training's report follows, and covers the whole objective
        values = measure().results
        monitor.reports_warm_start = True
        self._record(self._evaluator.scoring, values, 0)
        logs.StepLog(self._path, -1).append(self._evaluator.scoring.stamped(0, values))

    def _predicting_step(self) -> int:
        best = self._folder.best() if self._settings.keeps_best else {}
        return best.get("step") or self._folder.saved_step()

    def set_aside_stale_results(self) -> None:
        """Leaves only the predictions and reports of the weights that the run now predicts with."""
        weights = weights_name(self._run, self._predicting_step())
        if moved := results.set_aside_stale(self._folder, weights, self._unlisted):
            say(f"Results of earlier weights are now {', '.join(moved)}")

    def _choose_best_again(self) -> None:
        if not (self._best and self._folder.saved_step()):
            return
        before = self._folder.best_checkpoint()
        self._best.choose_again(lambda checkpoint: self._score(checkpoint)[0])
        with self._folder.editing() as description:  # a launch that takes no step has stored no settings
            for name in _BEST_FLAGS:
                if value := getattr(self._settings, name):
                    description["settings"][name] = value
                else:
                    description["settings"].pop(name, None)
        best = self._folder.best_checkpoint()
        if best and best != before and self._settings.export_after_eval:
            self._export(best)

    def _has_stalled(self) -> bool:
        patience = self._settings.early_stopping_patience
        return bool(patience and self._best and self._best.evaluations_since() >= patience)

    def _is_in(self, history: logs.StepLog, step: int) -> bool:
        assert self._evaluator
        is_comparable = not self._best or digest_in(history.last) == self._evaluator.scoring.digest
        return history.last.get("step") == step and is_comparable

    def _score(self, checkpoint: str | None) -> tuple[dict[str, float], list[str]]:
        """Returns the results, and the lines of predictions if anyone reads them."""
        assert self._evaluator
        measured, lines = self._evaluator.measure(checkpoint), []
        values = {name: float(value) for name, value in measured.results.items()}
        if self._settings.save_eval_predictions or self._run.scorer:
            lines = [json.dumps(record, default=_as_json) + "\n" for record in measured.records()]
        if self._run.scorer:
            values |= run_scorer(self._run.scorer, list(map(json.loads, lines)))
        return values, lines

    def _evaluate(self, history: logs.StepLog | None) -> dict[str, float]:
        if self._evaluator is None:
            self.set_aside_stale_results()
            return {}
        checkpoint, scoring = self._folder.latest_checkpoint(), self._evaluator.scoring  # a trainer may save a newer
        step, (values, lines) = step_of(checkpoint) if checkpoint else 0, self._score(checkpoint)
        self._record(scoring, values, step)
        if self._settings.save_eval_predictions:
            files.make_folder(predictions := self.results_folder(step).file(run_folder.EVAL_PREDICTIONS))
            files.write(files.join(predictions, f"{step}.jsonl"), "".join(lines))
        if history and checkpoint and not self._is_in(history, step):
            entry, exported = scoring.stamped(step, values), self._settings.export_after_eval
            is_best = self._best and self._best.offer(entry)
            if exported == "latest" or (is_best and exported):
                self._export(checkpoint)
            history.append(entry)
            assert self._runner.program.monitor
            self._runner.program.monitor.draw_now_and_then()
        self.set_aside_stale_results()
        return values

    def _record(self, scoring: Scoring, values: Mapping[str, float], step: int) -> None:
        folder, monitor = self.results_folder(step), self._runner.program.monitor
        assert monitor
        if not self._is_other_data:
            monitor.record_evaluation(values, step)
        with results.editing_origins(folder) as origins:
            folder.write_eval_results({**values, "global_step": step})
            origins[run_folder.EVAL_RESULTS] = scoring.origin(self._run, step)
        shown = ", ".join(f"{name} {value:.4f}" for name, value in sorted(values.items()))
        say(f"Evaluation at step {step} on {scoring.data} ({scoring.size}): {shown or 'the task gives no scores'}")
        if self._is_other_data:
            say(f"That is not the run's own evaluation data, so its results are in {folder.path}")

    def _export(self, checkpoint: str) -> None:
        path, started = self._folder.file(f"{run_folder.EXPORTS}/{step_of(checkpoint)}"), time.monotonic()
        if not files.names_in(path):
            with files.new_folder(path) as filling:
                write_saved_model(run_source(self._folder, checkpoint), filling)
            say(f"Exported {path} in {time.monotonic() - started:.0f} s.")
