"""Pre-training, from text or records to a checkpoint."""

import math
from dataclasses import replace
from typing import Any

from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.data.ratios import ratios_text, read_ratios
from mtf_bert.data.records import RecordSet
from mtf_bert.jobs.pretraining.data import PretrainingData, prepare_data
from mtf_bert.jobs.pretraining.own_records import commit_to
from mtf_bert.jobs.training import resuming
from mtf_bert.jobs.training.processes import run_job
from mtf_bert.jobs.training.run import Run, RunResult
from mtf_bert.messages import UserError, quote, say, suggest, warn
from mtf_bert.storage import files, logs
from mtf_bert.storage.run_folder import EVALUATIONS

_STEPS, _DEMO_STEPS, _MOST_WARMUP_STEPS = 10_000, 300, 10_000
_FEWEST_PAIRS = 0.02  # as a share of the examples
_RATES_BY_WIDTH = {"mlm": ((128, 2e-3), (256, 1e-3), (512, 3e-4)), "electra": ((128, 1e-3), (256, 5e-4), (1024, 2e-4))}
_LOCAL_START_WIDTHS = range(64, 257)
_RATIOS = "records/masking-ratios.txt"


def pretrain(**settings: Any) -> RunResult:
    """Do what `run_pretraining` does. Settings have the flags' names; `config` names a YAML file of more.

    Raises `UserError` for what the command would report as an error.
    """
    return run_job(PretrainSettings, settings, "pretraining", ("corpus", "input_train_files"), _pretrain)


def _result_names(settings: PretrainSettings) -> list[str]:
    names = ["masked_lm_loss", "masked_lm_accuracy", *["teacher_masked_lm_loss"] * settings.has_teacher]
    if settings.objective == "mlm":
        return names + ["next_sentence_loss", "next_sentence_accuracy"] * settings.next_sentence
    scores = ("loss", "accuracy", "precision", "recall", "auc")
    return [*names, "sampled_masked_lm_accuracy", *(f"disc_{score}" for score in scores)]


def _check_recipe(run: Run[PretrainSettings]) -> None:
    settings, names = run.settings, _result_names(run.settings)
    if settings.best_metric and settings.mode != "eval" and not settings.scorer and settings.best_metric not in names:
        raise UserError(
            f"--best_metric {quote(settings.best_metric)} is not a result of this run."
            f"{suggest(settings.best_metric, names)} Choose from {', '.join(names)}, or give its --scorer."
        )
    if settings.ratio_file:
        if not files.is_stream(settings.ratio_file):  # closing a named pipe would end its writer
            files.open_read(settings.ratio_file).close()
        if "masking_strategy" not in run.chosen:
            run.settings = replace(settings, masking_strategy="ratio")
        elif settings.masking_strategy != "ratio":
            warn(f"--ratio_file has no effect with --masking_strategy {settings.masking_strategy}.")
    elif settings.masking_strategy == "ratio" and not files.exists(run.folder.file(_RATIOS)):
        raise UserError("--masking_strategy ratio needs --ratio_file, with a line such as `the 0.5` for each token.")
    if settings.objective == "electra":
        if run.chosen.get("next_sentence"):
            warn("--next_sentence has no effect with --objective electra.")
        run.settings = replace(run.settings, next_sentence=False)


def _ratios(run: Run[PretrainSettings], data: PretrainingData) -> list[float]:
    """The run keeps a copy, since a resume must mask alike."""
    settings, kept = run.settings, run.folder.file(_RATIOS)
    if settings.masking_strategy != "ratio" or data.vocabulary is None:
        return []
    if not settings.ratio_file:
        return read_ratios(kept, data.vocabulary, None)
    ratios = read_ratios(settings.ratio_file, data.vocabulary, settings.encoding)
    if data.train:
        files.make_folder(run.folder.file("records"))
        files.write(kept, ratios_text(ratios, data.vocabulary))
    return ratios


def _pretrain(run: Run[PretrainSettings]) -> RunResult:
    mode = run.settings.mode
    _check_recipe(run)
    run.check_batch_sizes()
    run.open_source()
    if mode != "eval":
        run.will_train()
    if mode == "eval" and run.source is None:
        raise UserError("--mode eval needs weights: a run in --output_dir, or --init_checkpoint.")
    data = prepare_data(run)
    if mode in ("eval", "train_and_eval") and data.evaluation is None:
        raise UserError(f"--mode {mode} needs data to evaluate on: --input_eval_files, or a --held_out_fraction.")
    data = replace(
        data, train=None if mode == "eval" else data.train, evaluation=None if mode == "train" else data.evaluation
    )

    run.check_evaluates(data.evaluation is not None)
    run.claim_folder()
    ratios = _ratios(run, data)
    records = {each: each.records(run) for each in (data.train, data.evaluation) if each}
    _settle_training(run, data, records.get(data.train) if data.train else None)
    steps = run.settings.num_train_steps or 0
    if data.train:
        run.find_checkpoint()
    if data.train and steps <= run.saved_step:
        say(f"Nothing to do: {run.folder.path} is at step {run.saved_step:,}, and --num_train_steps is {steps:,}.")
        results = run.folder.eval_results()
        is_evaluated = results.pop("global_step", None) == run.saved_step
        if run.settings.keeps_best or run.settings.export_after_eval:  # which come between the two records
            is_evaluated &= any(each["step"] == run.saved_step for each in logs.entries(run.folder.file(EVALUATIONS)))
        if not data.evaluation or not run.saved_step or is_evaluated:
            return run.result(results)
    elif data.train:
        commit_to(run, data.train.name, data.config, data.vocabulary)

    from mtf_bert.jobs.pretraining.steps import train_and_evaluate

    return run.result(train_and_evaluate(run, data, records, ratios))


def _settle_training(run: Run[PretrainSettings], data: PretrainingData, records: RecordSet | None) -> None:
    settings = run.settings
    if records and settings.single_pass:
        one_pass = math.ceil(records.count / settings.train_batch_size) - run.skipped_batches
        run.settings = replace(settings, num_train_steps=min(one_pass, settings.num_train_steps or one_pass))
    run.settle(num_train_steps=_STEPS if settings.corpus or settings.input_train_files else _DEMO_STEPS)
    rates = _RATES_BY_WIDTH[settings.objective]
    rate = next((rate for width, rate in rates if data.config.d_model <= width and not run.source), 1e-4)
    run.settle(
        num_warmup_steps=min((run.settings.num_train_steps or 0) // 10, _MOST_WARMUP_STEPS),
        learning_rate=rate * settings.rate_factor,
        local_start=data.config.d_model in _LOCAL_START_WIDTHS,
    )
    config = data.config
    if config.position_signal != "embedding" or not (config.normalize_embeddings and config.initializer_range):
        if run.chosen.get("local_start"):
            warn("--local_start has no effect without normalized position embeddings and an initializer_range.")
        run.settings = replace(run.settings, local_start=False)
    if data.train and data.train.google and run.chosen.keys() & {"masking_strategy", "mask_prob", "ratio_file"}:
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
    if data.train and run.settings.next_sentence and run.remembered.get("next_sentence") is False:
        raise resuming.refusal("next_sentence", False, True, run.folder.path)
