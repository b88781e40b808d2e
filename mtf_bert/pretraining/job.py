"""Pre-training, from text or records to a checkpoint."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert import world
from mtf_bert.cluster.launch import Job
from mtf_bert.cluster.processes import run_job, without_functions
from mtf_bert.cluster.terms import require_same_files
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared
from mtf_bert.config.effects import Change, Facts
from mtf_bert.config.limits import MAX_STEPS
from mtf_bert.config.pretraining import DEFAULT_STEPS, PretrainSettings
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.ratios import ratios_text, read_ratios
from mtf_bert.layout.backend_choice import backend_name
from mtf_bert.messages import UserError, quote, say, suggest, warn
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS, objective_of, student_of
from mtf_bert.pretraining import mixing
from mtf_bert.pretraining.data import PretrainingData, RecordSource, learns_next_sentence, prepare_data
from mtf_bert.pretraining.given_texts import SendableIterator, with_texts
from mtf_bert.pretraining.own_records import commit_to
from mtf_bert.pretraining.source_weights import source_weights, with_sources
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.batch_changes import with_place_in_data
from mtf_bert.run_setup.callbacks import Callback
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.earlier import Difference
from mtf_bert.run_setup.idle_settings import check_needs, warn_of_repeats
from mtf_bert.run_setup.request import Request, RunResult
from mtf_bert.run_setup.resolution import Model, open_weights
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage import files, logs
from mtf_bert.storage.run_folder import EVALUATIONS

_DEMO_STEPS, _MOST_WARMUP_STEPS = 300, 10_000
_FEWEST_PAIRS = 0.02  # as a share of the examples
_LOCAL_START_WIDTHS = range(64, 257)
_RATIOS = "records/masking-ratios.txt"


def pretrain(*, texts: Iterable[Any] | None = None, callbacks: Sequence[Callback] = (), **settings: Any) -> RunResult:
    """Does what `run_pretraining` does. Settings have the flags' names; `config` names a YAML file of more.

    In place of a `corpus`, `texts` is any iterable of documents: texts, or the rows of a data frame or a
    `datasets.Dataset`. It is read once, and kept in the run folder.

    Each of the `callbacks` gets every new line of `metrics.jsonl` and `evaluations.jsonl`, as a dict. One that returns
    True stops the run.

    Raises `UserError` for what the command would report as an error.
    """
    work = functools.partial(_pretrain, SendableIterator(texts) if isinstance(texts, Iterator) else texts)
    job = Job("pretraining", lambda: ALL_PRETRAIN_SETTINGS, ("corpus", "input_train_files"), work)
    return run_job(job, *without_functions(settings, callbacks))


def _checked_recipe(run: Request[PretrainSettings]) -> Request[PretrainSettings]:
    settings, weights = run.settings, source_weights(run)
    names = list(with_sources(objective_of(settings).metric_directions(), weights))
    if settings.best_metric and settings.mode != "eval" and not settings.scorer and settings.best_metric not in names:
        raise UserError(
            f"--best_metric {quote(settings.best_metric)} is not a result of this run."
            f"{suggest(settings.best_metric, names)} Choose from {', '.join(names)}, or give its --scorer."
        )
    if settings.ratio_file:
        if not files.is_stream(settings.ratio_file):  # closing a named pipe would end its writer
            files.open_read(settings.ratio_file).close()
        if "masking_strategy" not in run.chosen:
            run = replace(
                run.with_settings(masking_strategy="ratio"), chosen={**run.chosen, "masking_strategy": "ratio"}
            )
    elif settings.masking_strategy == "ratio" and not files.exists(run.folder.file(_RATIOS)):
        raise UserError("--masking_strategy ratio needs --ratio_file, with a line such as `the 0.5` for each token.")
    has_that_task = "next_sentence" in declared(student_of(settings).settings_class)
    return run.with_settings(next_sentence=settings.next_sentence and has_that_task)


def _facts(run: Request[PretrainSettings], has_texts: bool) -> Facts:
    """Returns what is known before any records are built, which is slow and writes to the run folder."""
    settings, config = run.settings, run.asked_config or BertConfig.preset("starter")
    trains = settings.mode != "eval"
    builds = (has_texts or not settings.input_train_files) and (trains or not settings.input_eval_files)
    has_vocabulary = settings.vocab_file or settings.init_checkpoint or run.saved_step
    holds_out = not builds or not trains or settings.held_out_fraction != 0 or run.saved_step
    return Facts(
        settings,
        backend_name(settings),
        trains=trains,
        evaluates=settings.mode != "train" and bool(settings.input_eval_files or holds_out),
        predicts=False,
        builds_records=builds,
        learns_vocabulary=builds and not (has_vocabulary or any(map(RecordFolder.find, settings.input_eval_files))),
        can_start_locally=_can_start_locally(config),
    )


def _can_start_locally(config: BertConfig) -> bool:
    return bool(config.position_signal == "embedding" and config.normalize_embeddings and config.initializer_range)


def _ratios(run: Request[PretrainSettings], model: Model) -> list[float]:
    settings = run.settings
    if settings.masking_strategy != "ratio" or model.vocabulary is None:
        return []
    if settings.ratio_file:
        return read_ratios(settings.ratio_file, model.vocabulary, settings.encoding)
    return read_ratios(run.folder.file(_RATIOS), model.vocabulary, None)


@world.on_first
def _keep_ratios(run: RunPlan[PretrainSettings], ratios: list[float]) -> None:
    """The run keeps a copy, since a resume must mask alike."""
    if ratios and run.settings.ratio_file and run.model.vocabulary:
        files.make_folder(run.folder.file("records"))
        files.write(run.folder.file(_RATIOS), ratios_text(ratios, run.model.vocabulary))


def _with_new_texts(
    run: Request[PretrainSettings], texts: Iterable[Any], claim: FolderClaim
) -> Request[PretrainSettings]:
    """Only once the texts are written down is it known whether they are the run's own."""
    before = files.names_in(run.folder.file("records"))
    run = with_texts(run, texts, claim)
    try:
        if run.settings.mode != "eval" and run.saved_step:
            resuming.check_takes_effect(run, _last_step(run))
    except UserError:
        if os.path.basename(path := run.settings.corpus[0]) not in before and world.current().index == 0:
            files.remove(path)
        raise
    return run


@world.on_first
def _stored_results(run: RunPlan[PretrainSettings], data: PretrainingData) -> dict[str, float] | None:
    """Returns the results of a run that has no step to take, or None if it must be evaluated."""
    results = run.folder.eval_results()
    is_evaluated = results.pop("global_step", None) == run.saved_step
    if run.settings.keeps_best or run.settings.export_after_eval:  # which come between the two records
        is_evaluated &= any(each["step"] == run.saved_step for each in logs.entries(run.folder.file(EVALUATIONS)))
    if run.scorer or any(each.setting.change is Change.FREE for each in run.changes):
        is_evaluated = False
    return results if is_evaluated or not (data.evaluation and run.saved_step) else None


def _pretrain(texts: Iterable[Any] | None, run: Request[PretrainSettings], claim: FolderClaim) -> RunResult:
    run, mode = _checked_recipe(run), run.settings.mode
    facts = _facts(run, texts is not None)
    if not facts.trains:
        resuming.check_without_training(run)
    elif run.saved_step:
        resuming.check_for_training(run)
        resuming.check_takes_effect(run, _last_step(run), run.asked_config)
    check_needs(run, facts, warns=False)
    warn_of_repeats(run, "input_train_files", "input_eval_files")
    run.check_batch_sizes()
    source = open_weights(run)
    if facts.trains:
        claim.for_training(run, source)
    elif source is None:
        raise UserError("--mode eval needs weights: a run in --output_dir, or --init_checkpoint.")
    run = run if texts is None else _with_new_texts(run, texts, claim)
    model, data = prepare_data(run, source, claim)
    if mode in ("eval", "train_and_eval") and not data.evaluation:
        raise UserError(f"--mode {mode} needs data to evaluate on: --input_eval_files, or a --held_out_fraction.")
    data = replace(
        data, train=() if mode == "eval" else data.train, evaluation=() if mode == "train" else data.evaluation
    )

    inputs = [*data.train, *data.evaluation]
    facts = replace(facts, evaluates=bool(data.evaluation), draws_masks=not all(each.google for each in inputs))
    check_needs(run, replace(facts, steps=range(run.first_step + 1, _last_step(run) + 1)))
    ratios = _ratios(run, model)
    claim.make_folder(run)
    records = {each: each.records(run) for each in inputs}
    for flag in ("input_train_files", "input_eval_files"):
        if flag not in run.chosen:
            require_same_files(getattr(run.settings, flag), flag)
    run = _plan(run, model, data.train, sum(records[each].count for each in data.train))
    if data.train:
        resuming.check_takes_effect(run, run.steps)  # a single pass may end sooner
        run = run.resumed()
    mixture = None
    if data.train and data.weights:
        sources, tokens = (
            {x.in_mixture: records[x] for x in data.train},
            {x.in_mixture: x.count("tokens") for x in data.train},
        )
        run, mixture = mixing.planned_mixture(run, data.weights, sources, tokens)
        if run.steps > run.saved_step:
            mixing.report(run, data.weights, mixture, tokens)
    if data.train and run.steps <= run.saved_step:
        say(f"Nothing to do: {run.folder.path} is at step {run.saved_step:,}, and --num_train_steps is {run.steps:,}.")
        if (results := _stored_results(run, data)) is not None:
            return run.result(results)
    elif data.train:
        _keep_ratios(run, ratios)
        commit_to(run, [each.name for each in data.train], data.weights.sources if data.weights else {})

    from mtf_bert.pretraining.training import train_and_evaluate

    return run.result(train_and_evaluate(run, data, records, ratios, mixture))


def _last_step(run: Request[PretrainSettings]) -> int:
    """Returns the step at which training ends, unless a single pass ends sooner."""
    settings = run.settings
    if settings.single_pass:
        return settings.num_train_steps or MAX_STEPS
    has_input = settings.corpus or settings.input_train_files
    return run.given.get("num_train_steps", DEFAULT_STEPS if has_input else _DEMO_STEPS)


def _plan(
    run: Request[PretrainSettings], model: Model, train: Sequence[RecordSource], examples: int
) -> RunPlan[PretrainSettings]:
    settings, config = run.settings, model.config
    steps = _last_step(run)
    if train:
        run = with_place_in_data(run, lambda batch_size: examples / batch_size)
    if train and settings.single_pass:
        steps = min(steps, math.ceil(examples / settings.train_batch_size) - run.skipped_batches)
    warmup = run.given.get("num_warmup_steps", min(steps // 10, _MOST_WARMUP_STEPS))
    rates = () if model.source else student_of(settings).learning_rates
    rate = next((rate for width, rate in rates if config.d_model <= width), 1e-4)
    next_sentence = learns_next_sentence(run, config) and (not train or _has_pairs(train))
    if train and next_sentence and run.remembered.get("next_sentence") is False:
        raise resuming.refusal(Difference(declared(PretrainSettings)["next_sentence"], False, True), run.folder.path)
    local_start = _can_start_locally(config) and run.given.get("local_start", config.d_model in _LOCAL_START_WIDTHS)
    run = run.with_defaults(learning_rate=rate * settings.rate_factor)
    run = run.with_settings(
        num_train_steps=steps, num_warmup_steps=warmup, local_start=local_start, next_sentence=next_sentence
    )
    run = run.with_defaults(skip_spikes=not run.saved_step)  # the checkpoints of release 0.4.0 lack its state
    return RunPlan.of(run, model, steps, warmup)


def _has_pairs(train: Sequence[RecordSource]) -> bool:
    pairs, examples = (sum(each.count(name) for each in train) for name in ("pairs", "examples"))
    if train[0].google or pairs >= max(2, _FEWEST_PAIRS * examples):
        return True
    warn(
        f"only {pairs:,} of {examples:,} examples hold two sentences of one document, so there can be "
        "no next-sentence labels, and this run learns masked LM alone. If blank lines in the corpus only separate "
        "sentences, pass --noblanks_separate_docs."
    )
    return False
