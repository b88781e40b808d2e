"""The part of pre-training that needs TensorFlow: its task, its batches and its evaluation."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.pretraining import NextSentenceSettings, PretrainSettings
from mtf_bert.config.training import predictions_per_example
from mtf_bert.config.variable_names import POOLER, WORD_BIAS
from mtf_bert.data.masking import Masking
from mtf_bert.data.mixture import Mixture
from mtf_bert.data.pretraining_batches import google_batches, own_batches
from mtf_bert.data.records import RecordSet
from mtf_bert.data.stream import Order, Share, rebatched
from mtf_bert.evaluation.history import Evaluations, Evaluator, Measured
from mtf_bert.evaluation.metrics import Metrics
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.feed import Feed
from mtf_bert.graph.task import Outputs, Task
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.objectives.registry import objective_of, student_of
from mtf_bert.pretraining.data import PretrainingData, RecordSource
from mtf_bert.pretraining.mixing import row_at
from mtf_bert.pretraining.scoring import most_rows, rows_masked_together, rows_scored, scoring_of
from mtf_bert.pretraining.source_weights import with_sources
from mtf_bert.reporting.scores import on_source
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.trainer.execution import execute

_STEPS_PER_EVAL = 1000

Records = Mapping[RecordSource, RecordSet]


def _task(settings: PretrainSettings, *sources: RecordSource) -> Task:
    return objective_of(settings, draws_masks=not any(source.google for source in sources))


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


def _dataset(
    run: RunPlan[PretrainSettings],
    sources: Sequence[RecordSource],
    records: RecordSet | Mixture,
    ratios: Sequence[float],
    trains: bool,
) -> Callable[[int, int, Share], Any]:
    """Returns what makes batches of the `records`, in a form that suits all the `sources`."""
    settings, first = run.settings, sources[0]
    # Every evaluation sees the same examples and masks, so that they compare.
    seed, single_pass = (settings.seed, settings.single_pass) if trains else (0, True)
    order = Order(seed, settings.shuffle_size, settings.input_threads, single_pass)
    options: dict[str, Any] = {"form": first.google, "config": run.model.config}
    if not first.google:
        is_packed = any(each.is_packed for each in sources)
        options = {"length": first.length, "masking": _masking(run, ratios, trains), "is_packed": is_packed}
    make: Any = google_batches if first.google else own_batches
    return functools.partial(make, records, order, next_sentence=settings.next_sentence, **options)


def _evaluation_feed(
    run: RunPlan[PretrainSettings], data: PretrainingData, records: Records, ratios: Sequence[float]
) -> Feed:
    """The sources follow one another in one feed, so that they share a graph."""
    sources, size = data.evaluation, run.settings.evaluation_batch_size
    whole, most = rows_masked_together(run, sources[0]), (most_rows(run, sources[0]) or 0) // size or -1

    def in_parts(size: int, first_step: int, share: Share) -> Any:
        """Masks are drawn for whole batches, so that accumulation changes no result."""
        datasets = (_dataset(run, sources, records[each], ratios, False)(whole, first_step, share) for each in sources)
        parts = (rebatched(each, whole, size).take(most) for each in datasets)
        return functools.reduce(lambda earlier, later: earlier.concatenate(later), parts)

    most_batches = most * len(sources) if most > 0 else None
    return Feed(size, in_parts, most_batches, _task(run.settings, *sources, *data.train))


def _measured(
    run: RunPlan[PretrainSettings], data: PretrainingData, records: Records, task: Task, outputs: Outputs
) -> Measured:
    """A mixture's own results are the means of its sources', by the weights of --corpus_weights."""

    def rows() -> list[dict[str, Any]]:
        return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]

    if not (data.weights and data.evaluation[0].in_mixture):
        return Measured(task.metrics(outputs), rows)
    by_metric, names = defaultdict[str, dict[str, float]](dict), list[str]()
    for source in data.evaluation:
        start = len(names)
        names += [source.in_mixture] * rows_scored(run, source, records[source])
        for metric, value in task.metrics({name: x[start : len(names)] for name, x in outputs.items()}).items():
            by_metric[metric][source.in_mixture] = value
    results = {}
    for metric, values in by_metric.items():
        shares = [data.weights.stages[0][name] for name in values]
        results[metric] = float(np.average(list(values.values()), weights=shares if any(shares) else None))
        results |= {on_source(metric, name): value for name, value in values.items()}
    return Measured(results, lambda: [row | {"source": name} for row, name in zip(rows(), names, strict=True)])


def train_and_evaluate(
    run: RunPlan[PretrainSettings],
    data: PretrainingData,
    records: Records,
    ratios: Sequence[float],
    mixture: Mixture | None,
) -> dict[str, float]:
    if not (data.train or run.saved_step or _has_next_sentence_head(run)):
        run = run.with_settings(next_sentence=False)  # a random head's score would mean nothing
    settings, train = run.settings, None
    if data.train:
        dataset = _dataset(run, data.train, mixture or records[data.train[0]], ratios, True)
        train = Feed(settings.train_batch_size, dataset, skipped_batches=run.skipped_batches)
    evaluation = _evaluation_feed(run, data, records, ratios) if data.evaluation else None

    def epochs(step: int) -> dict[str, float]:
        counts = mixture.epochs(row_at(run, step)) if mixture else {}
        return {f"epochs_of_{name}": round(count, 6) for name, count in counts.items()}

    def work(executor: Executor) -> dict[str, float]:
        def measure(checkpoint: str | None, batches: Feed | None = evaluation) -> Measured:
            assert batches and batches.task
            found = list(executor.real_outputs(batches, None, checkpoint))
            outputs = {name: np.concatenate([batch[name] for batch in found]) for name in found[0]}
            return _measured(run, data, records, batches.task, outputs)

        evaluator = None
        if data.evaluation:
            metrics = Metrics(run, with_sources(objective_of(settings).metric_directions(), data.weights))
            evaluator = Evaluator(scoring_of(run, data, records), metrics, measure, needs_files=False)
        evaluations = Evaluations(run, executor, evaluator, trains=train is not None)
        if train is None:
            return evaluations.evaluate()
        if executor.program.monitor:
            executor.program.monitor.counts_at = epochs
        if evaluation and not run.folder.saved_step() and (task := _first_task(run)):
            evaluations.record_start(lambda: measure(None, replace(evaluation, task=task)))
            executor.close()
        return evaluations.train(lambda: train, run.steps, settings.steps_per_eval or _STEPS_PER_EVAL)

    paths = [path for each in records.values() for path in each.paths]
    return execute(run, _task(settings, *data.train), work, paths)
