"""The user's own scoring function."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from mtf_bert.messages import UserError

Scorer = Callable[[list[dict[str, Any]]], Mapping[str, float]]
_TAKEN = ("step", "global_step", "evaluated_on")


def run_scorer(scorer: Scorer, records: list[dict[str, Any]]) -> dict[str, float]:
    again = "Correct it, and run the command again: this step is saved."
    try:
        results = scorer(records)
    except Exception as error:
        raise UserError(f"--scorer failed ({type(error).__name__}: {error}). {again}") from error
    if not isinstance(results, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and name not in _TAKEN and isinstance(value, numbers.Real)
        for name, value in results.items()
    ):
        raise UserError(f"--scorer must return a dict from plain names, such as my_score, to numbers. {again}")
    return {name: float(value) for name, value in results.items()}
