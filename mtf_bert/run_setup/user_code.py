"""Loads the code that a flag names."""

import importlib
import runpy
from collections.abc import Callable
from typing import Any

from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError, quote, suggest


def load_callable(name: str, flag: str, noun: str) -> Callable[..., Any]:
    place, _, member = name.rpartition(":")
    if not place:
        raise UserError(f"{flag} is {quote(name)}. Write it as file.py:{noun} or module:{noun}.")
    try:
        defined = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        raise UserError(f"{flag}: can't load {place} ({type(error).__name__}: {error}).") from error
    if not callable(defined.get(member)):
        raise UserError(f"{flag}: {place} has no {noun.lower()} {quote(member)}.{suggest(member, defined)}")
    return defined[member]


def load_task(name: str) -> Task:
    """Calls a class, or a function that makes a task, with no arguments."""
    make = load_callable(name, "--task", "Class")
    try:
        task = make()
    except Exception as error:
        raise UserError(
            f"--task: {name}() failed ({type(error).__name__}: {error}). "
            "If it needs arguments, name a function that returns the task."
        ) from error
    if not isinstance(task, Task):
        raise UserError(f"--task: {name} gives {quote(task)}. Name a subclass of mtf_bert.Task.")
    return task
