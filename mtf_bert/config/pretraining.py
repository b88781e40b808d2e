"""The settings of pre-training. Each objective adds its own, in `objectives/`."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import (
    EVAL_STAGE,
    IN_SINGLE_PASS,
    NEW_VOCABULARY,
    TRAINING,
    TRAINING_TEXT,
    Change,
    FixedIf,
    Need,
    chosen,
    given,
)
from mtf_bert.config.limits import MAX_STEPS
from mtf_bert.config.run import RunSettings
from mtf_bert.config.text import RecordSettings, VocabularyKindSettings
from mtf_bert.config.training import MaskingSettings

DEFAULT_STEPS = 10_000
NONE = "none"
"""Clears a list that a run remembers."""

_RANDOM_START = Need("a run without --init_checkpoint", lambda x: not x.settings.init_checkpoint, ("init_checkpoint",))
_POSITION_TABLE = Need(
    "normalized position embeddings and an initializer_range", lambda x: x.can_start_locally, ("bert_config_file",)
)


@dataclass(frozen=True, kw_only=True)
class NextSentenceSettings:
    next_sentence: bool = setting(
        True,
        "With mlm: also learn whether the second segment follows the first. Later families do so only if asked.",
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(chosen("objective", "mlm"),),
        neutral=False,
        fixed_if=FixedIf("from off to on", lambda before, now: now.next_sentence),
    )


@dataclass(frozen=True, kw_only=True)
class MixtureSettings:
    corpus_weights: tuple[str, ...] = setting(
        (),
        "Mix the entries of --corpus, or of --input_train_files, in these shares of the tokens, such as 70,30. "
        "Default: none, which reads them as one corpus.",
        takes_numbers=True,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
        neutral=(NONE,),
    )
    corpus_stages: tuple[str, ...] = setting(
        (),
        "Other shares after some steps, such as 8000=20/80,9500=0/100. Default: none.",
        takes_numbers=True,
        change=Change.NEXT_STEP,
        needs=(TRAINING, given("corpus_weights")),
        neutral=(NONE,),
    )


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(
    MixtureSettings, NextSentenceSettings, MaskingSettings, VocabularyKindSettings, RecordSettings, RunSettings
):
    input_train_files: tuple[str, ...] = setting(
        (),
        "A folder from build_pretraining_dataset, or records in Google's format.",
        is_path=True,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(TRAINING_TEXT,),
    )
    input_eval_files: tuple[str, ...] = setting(
        (), "The same, for evaluation.", is_path=True, change=Change.FREE, needs=(EVAL_STAGE,)
    )
    vocab_size: int | None = setting(
        None,
        "Size of the vocabulary trained on --corpus when there is none. Default: the config file's, or 8,192.",
        at_least=16,
        at_most=1 << 24,
        change=Change.FIXED,
        needs=(NEW_VOCABULARY,),
        of_config="vocab_size",
    )
    mode: str | None = setting(
        None,
        "Default: train_and_eval when there is data for evaluation.",
        choices=("train", "eval", "train_and_eval"),
        change=Change.LAUNCH,
    )
    local_start: bool | None = setting(
        None,
        "Without --init_checkpoint: start with some heads looking at a token's neighbours, which saves a small model "
        "thousands of steps. Default: at widths from 64 to 256.",
        change=Change.FIXED,
        needs=(_RANDOM_START, _POSITION_TABLE),
        neutral=False,
    )
    num_train_steps: int | None = setting(
        None,
        "The step at which training ends. Default: 10,000; 300 with no input.",
        at_least=0,
        at_most=MAX_STEPS,
        change=Change.LENGTH,
        needs=(TRAINING,),
    )
    num_warmup_steps: int | None = setting(
        None,
        "Steps over which the learning rate rises. Default: a tenth of the run, up to 10,000.",
        at_least=0,
        at_most=MAX_STEPS,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    max_eval_steps: int = setting(
        100,
        "Most batches in an evaluation; 0 takes all, as --mode eval does by default.",
        at_least=0,
        change=Change.FREE,
        needs=(EVAL_STAGE,),
    )
    shuffle_size: int = setting(
        65536,
        "Examples mixed at once, drawn in short runs from the whole corpus.",
        at_least=1,
        change=Change.NEXT_STEP_OR_EVAL,
        fixed_if=IN_SINGLE_PASS,
    )
    input_threads: int = setting(4, "Parallel reads of record files.", at_least=1, at_most=1024, change=Change.LAUNCH)
    single_pass: bool = setting(
        False, "Stop when every example has been seen once.", change=Change.NEXT_STEP, needs=(TRAINING,)
    )
