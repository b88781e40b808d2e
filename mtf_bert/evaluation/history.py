"""A run's evaluations: their history, early stopping, exports, and where results go."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtf_bert import world
from mtf_bert.evaluation.best import Best
from mtf_bert.evaluation.metrics import Metrics
from mtf_bert.evaluation.scoring import Scoring, digest_in, origin_of, weights_name
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.feed import Feed
from mtf_bert.export.saved_model import write_saved_model
from mtf_bert.messages import say
from mtf_bert.reporting.scores import shown_scores
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.run_setup.scorer import run_scorer
from mtf_bert.storage import files, logs, results, run_folder
from mtf_bert.storage.run_folder import RunFolder, step_of
from mtf_bert.trainer import loop
from mtf_bert.trainer.schedule import Schedule, schedule_of
from mtf_bert.weights.finding import open_run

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
    needs_files: bool = True
    """Whether `measure` looks for its checkpoint in the run folder."""


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Evaluations:
    """All processes compute an evaluation, and the first keeps its results.

    Its state is in the run folder, so a resumed run decides as an unbroken one.
    """

    def __init__(self, run: RunPlan[Any], executor: Executor, evaluator: Evaluator | None, trains: bool) -> None:
        self._run, self._folder, self._settings = run, run.folder, run.settings
        self._executor, self._monitor, self._evaluator = executor, executor.program.monitor, evaluator
        self._path = run.folder.file(run_folder.EVALUATIONS)
        takes_steps = trains and run.steps > run.saved_step
        self._is_other_data = bool(evaluator and not takes_steps and evaluator.scoring.is_other_data(run))
        self._best = None
        if evaluator and run.settings.keeps_best and not self._is_other_data:
            self._best = Best(run, evaluator.scoring, evaluator.metrics)
        unknown = origin_of(run, self._predicting_step(), "unknown", "unknown")
        self._unlisted = dict.fromkeys(world.on_first(results.unlisted_predictions)(run.folder), unknown)

    def results_folder(self, step: int) -> RunFolder:
        if self._evaluator and self._is_other_data:
            return self._evaluator.scoring.own_folder(self._run, step)
        return self._folder

    def _schedule(self, last_step: int, every: int) -> Schedule:
        needs_files = bool(self._evaluator and (self._evaluator.needs_files or self._run.scorer))
        return schedule_of(self._settings, last_step, every if self._evaluator else None, needs_files)

    def train(self, feed: Callable[[], Feed], last_step: int, every: int) -> dict[str, float]:
        """Returns the results of an evaluation at the step where training ends."""
        if self._is_other_data:
            return self.evaluate()
        executor, values = self._executor, None

        def evaluate(step: int) -> bool:
            nonlocal values
            values = self._evaluate(step, is_training=True)
            return self._has_stalled() or self._is_asked_to_stop()

        if checkpoint := self._resume(executor.step):
            assert self._evaluator
            self._choose_best_again(self._evaluator.measure(checkpoint))
        else:
            self._choose_best_again(None)
        if 0 < executor.step < last_step and self._lacks_evaluation(executor.step, every):
            evaluate(executor.step)
        if executor.step < last_step and not (self._has_stalled() or (executor.step and self._is_asked_to_stop())):
            loop.train(executor, feed(), self._schedule(last_step, every), evaluate)
        if executor.step < last_step and self._is_asked_to_stop():
            say(f"A callback stopped the run at step {executor.step:,}, which is saved.")
        elif executor.step < last_step:
            best_step = self._folder.best()["step"]
            say(f"Stopped early, at step {executor.step:,}: no evaluation has beaten that of step {best_step:,}.")
        return self._evaluate(executor.step, is_training=True) if values is None else values

    def evaluate(self) -> dict[str, float]:
        """Evaluates the latest checkpoint, outside the history of training."""
        return self._evaluate(self._folder.saved_step(), is_training=False)

    def record_start(self, measure: Callable[[], Measured]) -> None:
        """Records the results of the first weights. They have no checkpoint, and so can't be the best."""
        # Training's report of the source follows, and covers the whole objective.
        with self._monitor.without_warm_start_report() if self._monitor else contextlib.nullcontext():
            self._keep_start(measure().results)

    @world.on_first
    def _keep_start(self, values: Mapping[str, float]) -> None:
        assert self._evaluator and self._monitor
        self._record(self._evaluator.scoring, values, 0)
        logs.StepLog(self._path, -1).append(entry := self._evaluator.scoring.stamped(0, values))
        self._monitor.pass_on(entry)

    @world.on_first
    def _resume(self, step: int) -> str | None:
        """Drops the history of steps that were never saved. Returns the best checkpoint, if it must be scored again."""
        logs.StepLog(self._path, step)
        self._best_before = self._folder.best_checkpoint()
        return self._best.to_score_again() if self._best and step else None

    @world.on_first
    def _lacks_evaluation(self, step: int, every: int) -> bool:
        """Says whether a kill came before this step's evaluation, or the evaluation has changed since."""
        history = logs.StepLog(self._path)
        was_due = step % every == 0 or history.last.get("step") == step
        return bool(self._evaluator) and was_due and not self._is_in(history, step)

    def _predicting_step(self) -> int:
        best = self._folder.best() if self._settings.keeps_best else {}
        return best.get("step") or self._folder.saved_step()

    @world.on_first
    def set_aside_stale_results(self) -> None:
        """Leaves only the predictions and reports of the weights that the run now predicts with."""
        weights = weights_name(self._run, self._predicting_step())
        if moved := results.set_aside_stale(self._folder, weights, self._unlisted):
            say(f"Results of earlier weights are now {', '.join(moved)}")

    @world.on_first
    def _choose_best_again(self, measured: Measured | None) -> None:
        if self._best and self._executor.step:
            self._bring_up_to_date(self._best, measured)
        self.set_aside_stale_results()

    def _bring_up_to_date(self, kept: Best, measured: Measured | None) -> None:
        kept.choose_again(self._score(measured)[0] if measured else None)
        with self._folder.editing() as description:  # a launch that takes no step has stored no settings
            for name in _BEST_FLAGS:
                if value := getattr(self._settings, name):
                    description["settings"][name] = value
                else:
                    description["settings"].pop(name, None)
        best = self._folder.best_checkpoint()
        if best and best != self._best_before and self._settings.export_after_eval:
            self._export(best)

    @world.on_first
    def _has_stalled(self) -> bool:
        patience = self._settings.early_stopping_patience
        return bool(patience and self._best and self._best.evaluations_since() >= patience)

    @world.on_first
    def _is_asked_to_stop(self) -> bool:
        return bool(self._monitor and self._monitor.is_asked_to_stop)

    def _is_in(self, history: logs.StepLog, step: int) -> bool:
        assert self._evaluator
        is_comparable = not self._best or digest_in(history.last) == self._evaluator.scoring.digest
        return history.last.get("step") == step and is_comparable

    def _score(self, measured: Measured) -> tuple[dict[str, float], list[str]]:
        """Returns the results, and the lines of predictions if anyone reads them."""
        lines = []
        values = {name: float(value) for name, value in measured.results.items()}
        if self._settings.save_eval_predictions or self._run.scorer:
            lines = [json.dumps(record, default=_as_json) + "\n" for record in measured.records()]
        if self._run.scorer:
            values |= run_scorer(self._run.scorer, list(map(json.loads, lines)))
        return values, lines

    def _evaluate(self, step: int, is_training: bool) -> dict[str, float]:
        if self._evaluator is None:
            self.set_aside_stale_results()
            return {}
        return self._keep(self._evaluator.measure(self._folder.checkpoint(step) if step else None), step, is_training)

    @world.on_first
    def _keep(self, measured: Measured, step: int, is_training: bool) -> dict[str, float]:
        assert self._evaluator and self._monitor
        scoring, (values, lines) = self._evaluator.scoring, self._score(measured)
        self._record(scoring, values, step)
        if self._settings.save_eval_predictions:
            files.make_folder(predictions := self.results_folder(step).file(run_folder.EVAL_PREDICTIONS))
            files.write(files.join(predictions, f"{step}.jsonl"), "".join(lines))
        if is_training and step and not self._is_in(history := logs.StepLog(self._path), step):
            entry, exported = scoring.stamped(step, values), self._settings.export_after_eval
            is_best = self._best and self._best.offer(entry)
            if exported == "latest" or (is_best and exported):
                self._export(self._folder.checkpoint(step))
            history.append(entry)
            self._monitor.pass_on(entry)
            self._monitor.draw_now_and_then()
        self.set_aside_stale_results()
        return values

    def _record(self, scoring: Scoring, values: Mapping[str, float], step: int) -> None:
        folder, monitor = self.results_folder(step), self._monitor
        assert monitor
        if not self._is_other_data:
            monitor.record_evaluation(values, step)
        with results.editing_origins(folder) as origins:
            folder.write_eval_results({**values, "global_step": step})
            origins[run_folder.EVAL_RESULTS] = scoring.origin(self._run, step)
        say(f"Evaluation at step {step} on {scoring.data} ({scoring.size}):{shown_scores(values)}")
        if self._is_other_data:
            say(f"That is not the run's own evaluation data, so its results are in {folder.path}")

    def _export(self, checkpoint: str) -> None:
        path, started = self._folder.file(f"{run_folder.EXPORTS}/{step_of(checkpoint)}"), time.monotonic()
        if not files.names_in(path):
            with files.new_folder(path) as filling:
                write_saved_model(open_run(self._folder, checkpoint), filling)
            say(f"Exported {path} in {time.monotonic() - started:.0f} s.")
