"""Gives each checkpoint of a run its decision threshold: the one asked for, or the best on the dev set."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mtf_bert.config.declare import parse_values, plain_key
from mtf_bert.config.finetuning import THRESHOLD_SCORES, ThresholdSettings
from mtf_bert.messages import UserError, quote, say, suggest
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.problem import Problem
from mtf_bert.text.cells import NUMBER

if TYPE_CHECKING:
    from mtf_bert.run_setup.request import Request
    from mtf_bert.run_setup.run_plan import RunPlan

_FLAG = "decision_threshold"


def as_we_spell(asked: str | None) -> str | None:
    """Checks --decision_threshold, and returns a score's name as we spell it."""
    if asked is None:
        return None
    if (score := plain_key(asked).removeprefix("eval_")) in THRESHOLD_SCORES:
        return score
    if not NUMBER.fullmatch(asked):
        raise UserError(
            f"--decision_threshold must be a probability or one of {', '.join(THRESHOLD_SCORES)}, "
            f"not {quote(asked)}.{suggest(asked, THRESHOLD_SCORES)}"
        )
    parse_values(ThresholdSettings, {"decision_threshold": asked})
    return asked


def require_dev_set(run: Request[Any], problem: Problem) -> None:
    asked = problem.settings.decision_threshold
    if asked in THRESHOLD_SCORES and (not run.saved_step or _FLAG in run.chosen) and not problem.evaluations:
        raise UserError(
            f"--decision_threshold {asked} is chosen on a dev set, and this run evaluates none. "
            "Give --eval_file or --held_out_fraction, or a number."
        )


def keep_fixed(run: RunPlan[Any], problem: Problem) -> None:
    """Stores a threshold that was given as a number, for all of the run's checkpoints."""
    asked, stored = getattr(problem.settings, _FLAG), run.folder.heads().get(problem.name)
    if stored and problem.head and problem.head.threshold and asked and asked not in THRESHOLD_SCORES:
        run.folder.keep_threshold(problem.name, problem.head.threshold)
        run.remember(_FLAG)


def at_step(run: RunPlan[Any], problem: Problem, step: int, evaluate: Callable[[], Breakdown | None]) -> float | None:
    """Returns the threshold for the weights of that step, and chooses it first if that is due.

    A stored one is chosen again only where this launch gives the flag, so that scoring a test set changes nothing.
    """
    assert problem.head
    folder, score = run.folder, getattr(problem.settings, _FLAG)
    is_due = _FLAG in run.chosen or problem.name not in folder.chosen_thresholds().get(str(step), {})
    if not (score in THRESHOLD_SCORES and is_due and problem.evaluations and (breakdown := evaluate())):
        return folder.heads(step).get(problem.name, {}).get("threshold") if step else problem.head.threshold
    threshold = breakdown.best_threshold(score)
    what = f"The decision threshold of {problem.name} with the best {score} is {threshold:.6g}"
    if step:
        folder.keep_threshold(problem.name, threshold, step)
        run.remember(_FLAG)
        say(f"{what}. It is stored with step {step:,}.")
    else:
        say(f"{what}. The source is unchanged, so give it to `mtf-bert predict` as --{_FLAG}.")
    return threshold
