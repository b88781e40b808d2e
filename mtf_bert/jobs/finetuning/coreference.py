"""Coreference's checks and defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.finetuning import FinetuneSettings, TaskSettings
from mtf_bert.jobs.finetuning.problem import Problem
from mtf_bert.jobs.training.run import Run
from mtf_bert.layout.hardware import plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError

_EPOCHS, RATE_FACTOR = 8.0, 2


def check_data(problem: Problem, *paths: Mapping[str, str]) -> None:
    problem.settings.stages()
    sets = (problem.train, problem.evaluations.get("", ()), problem.tests.get("", ()))
    needs_marks = (True, True, problem.settings.mentions == "given")
    for path, documents, is_needed in zip(paths, sets, needs_marks, strict=True):
        if path and is_needed and not any(each.clusters for each in documents):
            raise UserError(f"{path['']} marks no mentions. Its last column must hold clusters, such as (7).")


def _by_default(run: Run[FinetuneSettings], **defaults: Any) -> None:
    given = run.chosen | run.remembered
    run.settings = replace(run.settings, **{name: value for name, value in defaults.items() if name not in given})


def settle_batches(run: Run[FinetuneSettings], tasks: Sequence[TaskSettings]) -> None:
    """A row is a whole document, so a batch is as few as the layout allows. Other tasks are left as they are."""
    if all(each.task_name != ("coreference",) for each in tasks):
        return
    if tasks[1:]:
        raise UserError("coreference reads whole documents, and can't share batches with other tasks. Train it alone.")
    _fewest_documents(run, plan_for(run.settings))


def fit_batches_to_devices(run: Run[FinetuneSettings]) -> None:
    """Without a mesh, the layout spreads over all that are found. Looking is slow, so this follows every check."""
    if not run.settings.mesh_shape and "train_batch_size" not in run.chosen | run.remembered:
        from mtf_bert.jobs.training.execution import plan_on_devices

        _fewest_documents(run, plan_on_devices(run))


def _fewest_documents(run: Run[FinetuneSettings], plan: Plan) -> None:
    _by_default(run, train_batch_size=plan.parts("batch") * run.settings.num_accumulation_steps, pack=False)


def settle(run: Run[FinetuneSettings], problem: Problem) -> None:
    settings = run.settings
    if "cluster_epochs" in run.chosen and settings.cluster_epochs and not problem.train:
        raise UserError("--cluster_epochs needs documents to learn from. Give --train_file.")
    if problem.train and problem.settings.cluster_ranking and not problem.settings.cluster_epochs:
        raise UserError("--cluster_ranking needs a cluster ranker. Train one too, with --cluster_epochs.")
    _by_default(
        run,
        num_train_epochs=_EPOCHS,
        best_metric="eval_conll_f1" if problem.train and problem.evaluations else None,
    )
