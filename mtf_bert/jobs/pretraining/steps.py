"""The part of pre-training that needs TensorFlow: its task, its batches and its evaluation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.config.training import predictions_per_example
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import google_batches, own_batches
from mtf_bert.data.records import RecordSet
from mtf_bert.data.stream import Order
from mtf_bert.jobs.pretraining.data import Input, PretrainingData
from mtf_bert.runs.evaluation import Evaluations, Measured
from mtf_bert.runs.execution import execute
from mtf_bert.runs.resolution import Model
from mtf_bert.runs.run_plan import RunPlan
from mtf_bert.tasks.self_supervised.adversarial import Adversarial
from mtf_bert.tasks.self_supervised.electra import Electra
from mtf_bert.tasks.self_supervised.masked_lm import MaskedLM
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.training.task import Task

_STEPS_PER_EVAL = 1000


def _task(settings: PretrainSettings, *sources: Input | None) -> Task:
    student: Task = MaskedLM(settings.next_sentence)
    if settings.objective == "electra":
        weights = (settings.gen_weight, settings.disc_weight)
        student = Electra(settings.generator_hidden_size, *weights, settings.temperature)
    has_teacher = settings.has_teacher and not any(source and source.google for source in sources)
    return Adversarial(student, settings.teacher_hidden_size) if has_teacher else student


def _masking(settings: PretrainSettings, model: Model, ratios: Sequence[float], trains: bool) -> Masking:
    assert model.vocabulary
    share = settings.adversarial_share if settings.masking_strategy == "mixed" and trains else 1.0
    return Masking(
        model.vocabulary,
        predictions_per_example(model.max_seq_length, settings.mask_prob, settings.max_predictions_per_seq),
        settings.mask_prob,
        settings.masking_strategy,
        ratios,
        share * settings.has_teacher,
    )


def train_and_evaluate(
    run: RunPlan[PretrainSettings], data: PretrainingData, records: Mapping[Input, RecordSet], ratios: Sequence[float]
) -> dict[str, float]:
    settings = run.settings

    def feed(source: Input, trains: bool) -> Feed:
        # Every evaluation sees the same examples and masks, so that they compare.
        seed, single_pass = (settings.seed, settings.single_pass) if trains else (0, True)
        order = Order(seed, settings.shuffle_size, settings.input_threads, single_pass)
        options: dict[str, Any] = {"form": source.google, "config": run.model.config}
        if not source.google:
            masking = _masking(settings, run.model, ratios, trains)
            options = {"length": source.length, "masking": masking, "is_packed": source.is_packed}
        make: Any = google_batches if source.google else own_batches
        dataset = functools.partial(make, records[source], order, next_sentence=settings.next_sentence, **options)
        if trains:
            return Feed(settings.train_batch_size, dataset, skipped_batches=run.skipped_batches)
        whole, size = settings.eval_batch_size or settings.train_batch_size, settings.evaluation_batch_size

        def in_parts(size: int, first_step: int) -> Any:
            """Masks are drawn for whole batches, so that accumulation changes no result."""
            return dataset(whole, first_step).unbatch().batch(size, drop_remainder=True)

        most = settings.max_eval_steps * whole // size or None
        return Feed(size, in_parts, most, _task(settings, source, data.train))

    train = feed(data.train, True) if data.train else None
    evaluation = feed(data.evaluation, False) if data.evaluation else None

    def work(runner: Runner) -> dict[str, float]:
        def measure() -> Measured:
            assert evaluation and evaluation.task
            outputs = runner.all_outputs(evaluation)
            rows = zip(*outputs.values(), strict=True)
            return Measured(
                evaluation.task.metrics(outputs), lambda: [dict(zip(outputs, x, strict=True)) for x in rows]
            )

        evaluations = Evaluations(run, runner, measure if evaluation else None)
        if train is None:
            return evaluations.evaluate()
        return evaluations.train(lambda: train, run.steps, settings.steps_per_eval or _STEPS_PER_EVAL)

    paths = [path for each in records.values() for path in each.paths]
    return execute(run, _task(settings, data.train), work, paths)
