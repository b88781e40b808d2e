"""Which checkpoint of a run is the best. Only results of the same `Scoring` are compared."""

import math
from collections.abc import Mapping
from typing import Any

from mtf_bert.evaluation.metrics import LOWEST, Metrics
from mtf_bert.evaluation.scoring import EVALUATED_ON, Scoring, digest_in, values_in
from mtf_bert.messages import UserError, quote, say, suggest
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import checkpoints, logs, run_folder
from mtf_bert.storage.structured import write_json


class Best:
    def __init__(self, run: Request[Any], scoring: Scoring, metrics: Metrics) -> None:
        self._folder, self._settings, self._scoring, self._metrics = run.folder, run.settings, scoring, metrics
        self._history = run.folder.file(run_folder.EVALUATIONS)

    def _merit(self, entry: Mapping[str, Any]) -> float:
        """Higher is better. An evaluation with no finite value of the metric has the lowest."""
        values = values_in(entry)
        name = self._metrics.deciding(values)
        if not math.isfinite(values.get(name, math.nan)):
            return -math.inf
        return -values[name] if self._metrics.direction(name) == LOWEST else values[name]

    def offer(self, entry: Mapping[str, Any]) -> bool:
        """Keeps the checkpoint of a new evaluation if it is the best so far, and says whether it is."""
        values, best = values_in(entry), self._folder.best()
        name = self._metrics.deciding(values)
        if name not in values:
            raise UserError(
                f"--best_metric {quote(name)} is not among the results.{suggest(name, values)} Choose from "
                f"{', '.join(sorted(values))}, or give the --scorer. Then run it again: "
                f"step {entry['step']:,} is saved."
            )
        if not best and not self._settings.best_metric:
            say(f"Keeping the checkpoint with the best {name}. --best_metric chooses another result.")
        to_beat = -math.inf if best.get("step") == entry["step"] else self._merit(best)
        if is_best := self._merit(entry) > to_beat:
            checkpoints.keep_as_best(self._folder, entry)
        return is_best

    def evaluations_since(self) -> int:
        """Counts the later evaluations that did not beat it."""
        best = self._folder.best()
        if not best:
            return 0
        later = (each for each in logs.entries(self._history) if each["step"] > best["step"])
        name = self._metrics.deciding(values_in(best))
        comparable = (each for each in later if digest_in(each) == digest_in(best) and name in each)
        return sum(self._merit(each) <= self._merit(best) for each in comparable)

    def to_score_again(self) -> str | None:
        """Returns the best checkpoint, if it was scored on other data or with other settings than this launch's."""
        if not self._folder.best() and (history := list(logs.entries(self._history))):
            self._choose_among_saved(digest_in(history[-1]))
        return self._folder.best_checkpoint() if digest_in(self._folder.best()) != self._scoring.digest else None

    def choose_again(self, new_scores: Mapping[str, float] | None) -> None:
        """Brings the best up to date with this launch's data and metric, or with a return to an earlier step."""
        if new_scores is not None:
            best = self._folder.best()
            again = self._scoring.stamped(best["step"], new_scores)
            if _agree(values_in(best), values_in(again)):
                self._adopt_history(digest_in(best))
            else:
                name = self._metrics.deciding(values_in(again))
                say(
                    f"The evaluation has changed, so the best checkpoint, of step {best['step']:,}, was scored again "
                    f"on {self._scoring.data} ({self._scoring.size}): {name} {again.get(name, math.nan):.4f}"
                )
            write_json(self._folder.file(run_folder.BEST), again)
        self._choose_among_saved(self._scoring.digest)

    def _choose_among_saved(self, digest: str | None) -> None:
        best = self._folder.best()
        saved = set(checkpoints.steps_saved(self._folder)) - {best.get("step")}
        entries = [each for each in logs.entries(self._history) if each["step"] in saved and digest_in(each) == digest]
        if entries and self._merit(chosen := max(entries, key=self._merit)) > self._merit(best):
            checkpoints.keep_as_best(self._folder, chosen)

    def _adopt_history(self, digest: str | None) -> None:
        """Marks earlier evaluations as comparable, since what changed has no effect on the results."""
        stamp = {EVALUATED_ON: self._scoring.stamped(0, {})[EVALUATED_ON]}
        entries = [each | stamp if digest_in(each) == digest else each for each in logs.entries(self._history)]
        logs.rewrite(self._history, entries)


def _agree(before: Mapping[str, float], now: Mapping[str, float]) -> bool:
    shared = before.keys() & now.keys()
    return bool(shared) and all(math.isclose(before[name], now[name], rel_tol=1e-4) for name in shared)
