"""What a fine-tuning evaluation reads, in the words of its results."""

import json
from collections.abc import Sequence
from typing import Any

from mtf_bert.config.declare import declared
from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.evaluation.metrics import FINETUNING_DIRECTIONS, Metrics
from mtf_bert.evaluation.scoring import Scoring, digest_of, names_stored_data, scorer_digest
from mtf_bert.run_setup.request import Request
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.text.memory import InMemory

_DATA_FLAGS = ("eval_file", "train_file", "data_dir", "language", "tasks", "task_name")


def own_prefix(problem: Problem, problems: Sequence[Problem]) -> str:
    """Returns what the names of a task's results and files start with."""
    return f"{problem.name}_" if problems[1:] else ""


def metrics_of(run: Request[Any], problems: Sequence[Problem]) -> Metrics:
    return Metrics(
        run,
        FINETUNING_DIRECTIONS,
        [own_prefix(each, problems) + prefix for each in problems for prefix in each.evaluations],
    )


def evaluation_named(problem: Problem, prefix: str) -> tuple[str, str]:
    """Returns the name and the size of one set of examples to evaluate."""
    names, examples = problem.data_names, problem.evaluations[prefix]
    size = kind_of_head(problem.head).training.counted(examples) if problem.head else f"{len(examples):,}"
    name = names.evaluations.get(prefix) or names.tests.get(prefix, "eval_examples")
    return name, f"{size} examples" if size[-1].isdigit() else size


def _content(value: Any) -> Any:
    """An object's `repr` may hold its address, and an example's place in a file is no part of it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dict__"):
        return {name: each for name, each in vars(value).items() if name not in ("path", "place")}
    return str(value)


def _is_in_a_file(problem: Problem) -> bool:
    return bool(problem.head) and not isinstance(problem.settings.eval_file, InMemory)


def scoring_of(run: Request[FinetuneSettings], problems: Sequence[Problem]) -> Scoring:
    names, sizes = zip(*(evaluation_named(x, prefix) for x in problems for prefix in x.evaluations), strict=True)
    examples = (example for problem in problems for each in problem.evaluations.values() for example in each)
    digest = digest_of(map(json.JSONEncoder(default=_content, skipkeys=True).encode, examples))
    settings = {"max_seq_length": run.settings.max_seq_length, "precision": run.settings.precision}
    settings["scorer"] = scorer_digest(run)
    for problem in problems:
        for name, each in declared(type(problem.settings)).items():
            if not each.is_path and (value := getattr(problem.settings, name)) != each.default:
                settings[own_prefix(problem, problems) + name] = value
    is_stored = names_stored_data(run, _DATA_FLAGS) and all(map(_is_in_a_file, problems))
    if any(problem.evaluations and problem.evaluations is problem.tests for problem in problems):
        is_stored = False  # a file to predict is not remembered
    return Scoring("; ".join(names), "; ".join(sizes), digest, settings, is_stored)
