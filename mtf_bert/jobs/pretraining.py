"""Pre-training, from text or records to a checkpoint."""

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mtf_bert.config.settings import PretrainSettings
from mtf_bert.data.records import RecordSet
from mtf_bert.jobs.pretraining_data import Input, PretrainingData, predictions_per_example, prepare_data
from mtf_bert.jobs.run import Run, RunResult
from mtf_bert.messages import UserError, say, warn

if TYPE_CHECKING:
    from mtf_bert.training.runner import Feed

_STEPS, _DEMO_STEPS, _MOST_WARMUP_STEPS = 10_000, 300, 10_000
_FEWEST_PAIRS = 0.02  # as a share of the examples


def pretrain(**settings: Any) -> RunResult:
    """Do what `run_pretraining` does. Settings have the flags' names; `config` names a YAML file of more.

    Raises `UserError` for what the command would report as an error.
    """
    run: Run[PretrainSettings] = Run(PretrainSettings, settings, "pretraining", inputs=("corpus", "input_train_files"))
    mode = run.settings.mode
    if mode == "eval" and run.source is None:
        raise UserError("--mode eval needs weights: a run in --output_dir, or --init_checkpoint.")
    data = prepare_data(run)
    if mode in ("eval", "train_and_eval") and data.evaluation is None:
        raise UserError(f"--mode {mode} needs data to evaluate on: --input_eval_files, or a --held_out_fraction.")
    data = replace(
        data, train=None if mode == "eval" else data.train, evaluation=None if mode == "train" else data.evaluation
    )

    run.claim_folder()
    records = {each: each.records(run) for each in (data.train, data.evaluation) if each}
    _settle_training(run, data, records.get(data.train) if data.train else None)
    steps = run.settings.num_train_steps or 0
    if data.train and steps <= run.saved_step:
        say(f"Nothing to do: {run.folder.path} is at step {run.saved_step:,}, and --num_train_steps is {steps:,}.")
        results = run.folder.eval_results()
        if not data.evaluation or not run.saved_step or results.pop("global_step", None) == run.saved_step:
            return RunResult(run.folder.path, run.saved_step, results)
    elif data.train:
        run.write_folder(data.config, data.vocabulary)
    results = _execute(run, data, records)
    return RunResult(run.folder.path, run.folder.saved_step(), results)


def _settle_training(run: Run[PretrainSettings], data: PretrainingData, records: RecordSet | None) -> None:
    settings = run.settings
    if records and settings.single_pass:
        one_pass = math.ceil(records.count / settings.train_batch_size)
        run.settings = replace(settings, num_train_steps=min(one_pass, settings.num_train_steps or one_pass))
    run.settle(num_train_steps=_STEPS if settings.corpus or settings.input_train_files else _DEMO_STEPS)
    run.settle(
        num_warmup_steps=min((run.settings.num_train_steps or 0) // 10, _MOST_WARMUP_STEPS),
        learning_rate=run.default_learning_rate(data.config),
    )
    if data.train and data.train.google and run.chosen.keys() & {"masking_strategy", "mask_prob"}:
        warn("records in Google's format are already masked, so --masking_strategy and --mask_prob do nothing.")
    if data.train and data.train.folder and settings.next_sentence:
        part = data.train.folder.parts[data.train.part]
        if part["pairs"] < max(2, _FEWEST_PAIRS * part["examples"]):
            warn(
                f"only {part['pairs']:,} of {part['examples']:,} examples hold two sentences of one document, so there "
                "can be no next-sentence labels, and this run learns masked LM alone. If blank lines in the corpus "
                "only separate sentences, pass --noblanks_separate_docs."
            )
            run.settings = replace(run.settings, next_sentence=False)


def _feed(run: Run[PretrainSettings], data: PretrainingData, source: Input, records: RecordSet, trains: bool) -> "Feed":
    from mtf_bert.data.masking import Masking
    from mtf_bert.data.pretraining import google_batches, own_batches
    from mtf_bert.data.stream import Order
    from mtf_bert.training.runner import Feed

    settings = run.settings
    # Every evaluation sees the same examples and masks, so that they compare.
    order = Order(
        settings.seed if trains else 0,
        settings.shuffle_size,
        settings.input_threads,
        settings.single_pass or not trains,
    )
    if source.google:
        make = functools.partial(google_batches, records, order, form=source.google, config=data.config)
    else:
        assert data.vocabulary
        masking = Masking(
            data.vocabulary, predictions_per_example(settings), settings.mask_prob, settings.masking_strategy
        )
        make = functools.partial(own_batches, records, order, length=source.length, masking=masking)
    dataset = functools.partial(make, next_sentence=settings.next_sentence)
    if trains:
        return Feed(settings.train_batch_size, dataset)
    return Feed(settings.eval_batch_size or settings.train_batch_size, dataset, settings.max_eval_steps or None)


def _execute(run: Run[PretrainSettings], data: PretrainingData, records: dict[Input, RecordSet]) -> dict[str, float]:
    from mtf_bert.jobs.execution import execute
    from mtf_bert.tasks.masked_lm import MaskedLM
    from mtf_bert.training.loop import train_and_evaluate

    settings = run.settings
    train = _feed(run, data, data.train, records[data.train], True) if data.train else None
    evaluation = _feed(run, data, data.evaluation, records[data.evaluation], False) if data.evaluation else None
    task = MaskedLM(settings.next_sentence)
    work = functools.partial(
        train_and_evaluate, train=train, evaluation=evaluation, steps_per_eval=settings.steps_per_eval
    )
    return execute(run, task, data.config, settings.num_train_steps or 0, settings.num_warmup_steps or 0, work)
