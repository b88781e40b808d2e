"""The part of pre-training that needs TensorFlow: its task, its batches and its evaluation."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.pretraining import NextSentenceSettings, PretrainSettings
from mtf_bert.config.training import predictions_per_example
from mtf_bert.config.variable_names import POOLER, WORD_BIAS
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import google_batches, own_batches
from mtf_bert.data.records import RecordSet
from mtf_bert.data.stream import Order, Share, rebatched
from mtf_bert.evaluation.history import Evaluations, Evaluator, Measured
from mtf_bert.evaluation.metrics import Metrics
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.feed import Feed
from mtf_bert.graph.task import Task
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.objectives.registry import objective_of, student_of
from mtf_bert.pretraining.data import PretrainingData, RecordSource
from mtf_bert.pretraining.scoring import most_rows, rows_masked_together, scoring_of
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.trainer.execution import execute

_STEPS_PER_EVAL = 1000


def _task(settings: PretrainSettings, *sources: RecordSource | None) -> Task:
    return objective_of(settings, draws_masks=not any(source and source.google for source in sources))


def _masking(run: RunPlan[PretrainSettings], ratios: Sequence[float], trains: bool) -> Masking:
    settings, (_, _, vocabulary, length) = run.settings, run.model
    assert vocabulary
    first, last = settings.training_mask_probs if trains else (settings.mask_prob, settings.mask_prob)
    most = predictions_per_example(length, max(first, last), settings.max_predictions_per_seq)
    share = 0.0  # of the rows that the teacher masks
    if settings.has_teacher:
        share = settings.adversarial_share if settings.masking_strategy == "mixed" and trains else 1.0
    return Masking(vocabulary, most, first, settings.masking_strategy, ratios, share, last, run.steps)


def _has_next_sentence_head(run: RunPlan[PretrainSettings]) -> bool:
    stored = run.model.source.tensors() if run.model.source else {}
    return "cls/seq_relationship/kernel" in stored and (run.model.config.head_transform or f"{POOLER}/kernel" in stored)


def _first_task(run: RunPlan[PretrainSettings]) -> Task | None:
    """Returns the part of the objective that a new run's first weights can already be scored on."""
    source, settings = run.model.source, run.settings
    if not source or run.saved_step or not student_of(settings).fills_masks or WORD_BIAS not in source.tensors():
        return None
    return MaskedLM(NextSentenceSettings(next_sentence=settings.next_sentence and _has_next_sentence_head(run)))


def train_and_evaluate(
    run: RunPlan[PretrainSettings],
    data: PretrainingData,
    records: Mapping[RecordSource, RecordSet],
    ratios: Sequence[float],
) -> dict[str, float]:
    if not (data.train or run.saved_step or _has_next_sentence_head(run)):
        run = run.with_settings(next_sentence=False)  # a random head's score would mean nothing
    settings = run.settings

    def feed(source: RecordSource, trains: bool) -> Feed:
        # Every evaluation sees the same examples and masks, so that they compare.
        seed, single_pass = (settings.seed, settings.single_pass) if trains else (0, True)
        order = Order(seed, settings.shuffle_size, settings.input_threads, single_pass)
        options: dict[str, Any] = {"form": source.google, "config": run.model.config}
        if not source.google:
            masking = _masking(run, ratios, trains)
            options = {"length": source.length, "masking": masking, "is_packed": source.is_packed}
        make: Any = google_batches if source.google else own_batches
        dataset = functools.partial(make, records[source], order, next_sentence=settings.next_sentence, **options)
        if trains:
            return Feed(settings.train_batch_size, dataset, skipped_batches=run.skipped_batches)
        whole, size = rows_masked_together(run, source), settings.evaluation_batch_size

        def in_parts(size: int, first_step: int, share: Share) -> Any:
            """Masks are drawn for whole batches, so that accumulation changes no result."""
            return rebatched(dataset(whole, first_step, share), whole, size)

        most = (most_rows(run, source) or 0) // size or None
        return Feed(size, in_parts, most, _task(settings, source, data.train))

    train = feed(data.train, True) if data.train else None
    evaluation = feed(data.evaluation, False) if data.evaluation else None

    def work(executor: Executor) -> dict[str, float]:
        def measure(checkpoint: str | None, batches: Feed | None = evaluation) -> Measured:
            assert batches and batches.task
            found = list(executor.real_outputs(batches, None, checkpoint))
            outputs = {name: np.concatenate([batch[name] for batch in found]) for name in found[0]}
            rows = zip(*outputs.values(), strict=True)
            return Measured(batches.task.metrics(outputs), lambda: [dict(zip(outputs, x, strict=True)) for x in rows])

        evaluator = None
        if data.evaluation:
            scoring = scoring_of(run, data.evaluation, records[data.evaluation])
            metrics = Metrics(run, objective_of(settings).metric_directions())
            evaluator = Evaluator(scoring, metrics, measure, needs_files=False)
        evaluations = Evaluations(run, executor, evaluator, trains=train is not None)
        if train is None:
            return evaluations.evaluate()
        if evaluation and not run.folder.saved_step() and (task := _first_task(run)):
            evaluations.record_start(lambda: measure(None, replace(evaluation, task=task)))
            executor.close()
        return evaluations.train(lambda: train, run.steps, settings.steps_per_eval or _STEPS_PER_EVAL)

    paths = [path for each in records.values() for path in each.paths]
    return execute(run, _task(settings, data.train), work, paths)
