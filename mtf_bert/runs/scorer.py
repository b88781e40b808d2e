"""The user's own scoring function."""

import importlib
import numbers
import runpy
from collections.abc import Callable, Mapping
from typing import Any

from mtf_bert.messages import UserError, quote, suggest

Scorer = Callable[[list[dict[str, Any]]], Mapping[str, float]]


def load_scorer(name: str) -> Scorer:
    place, _, function = name.rpartition(":")
    if not place:
        raise UserError(f"--scorer is {quote(name)}. Write it as file.py:function or module:function.")
    try:
        defined = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        raise UserError(f"--scorer: can't load {place} ({type(error).__name__}: {error}).") from error
    if not callable(defined.get(function)):
        raise UserError(f"--scorer: {place} has no function {quote(function)}.{suggest(function, defined)}")
    return defined[function]


def run_scorer(scorer: Scorer, records: list[dict[str, Any]]) -> dict[str, float]:
    again = "Correct it, and run the command again: this step is saved."
    try:
        results = scorer(records)
    except Exception as error:
        raise UserError(f"--scorer failed ({type(error).__name__}: {error}). {again}") from error
    if not isinstance(results, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and name != "step" and isinstance(value, numbers.Real)
        for name, value in results.items()
    ):
        raise UserError(f"--scorer must return a dict from plain names, such as my_score, to numbers. {again}")
    return {name: float(value) for name, value in results.items()}
