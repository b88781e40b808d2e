"""The settings of a training recipe: the optimizer, evaluation and masking."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import EVAL_STAGE, EVALUATIONS, TRAINING, Change, FixedIf, Need, chosen
from mtf_bert.config.weight_record import Weight
from mtf_bert.messages import UserError, quote, suggest

LOWEST, HIGHEST = "lowest", "highest"
_DECAY = Need(
    "a learning rate that falls",
    lambda facts: facts.settings.lr_decay == "cosine" or facts.settings.lr_decay_power,
    ("lr_decay_power",),
)
_KEEPS_BEST = Need("--best_metric", lambda facts: facts.settings.keeps_best)
_UNMASKED = Need(
    "records other than Google's, which are already masked", lambda x: x.draws_masks, ("input_train_files",)
)
_TEACHER = chosen("masking_strategy", "adversarial", "mixed")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    learning_rate: float | None = setting(
        None,
        "Peak learning rate. Default: by the model's width, lower from trained weights, and 10 times that for lamb "
        "and adafactor, whose steps are relative to a weight's size, and for LoRA.",
        at_least=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    optimizer: str = setting(
        "adam",
        "adam is AdamW. muon trains the blocks' matrices, and leaves the rest to AdamW.",
        choices=("adam", "lamb", "adafactor", "muon"),
        change=Change.FIXED,
        needs=(TRAINING,),
    )
    muon_lr_ratio: float = setting(
        1.0,
        "With muon: the learning rate of the blocks' matrices, over AdamW's.",
        above=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING, chosen("optimizer", "muon")),
    )
    weight_decay_rate: float = setting(
        0.01,
        "Decoupled decay of all but biases and layer norms.",
        at_least=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    clip_gradients: bool = setting(
        True,
        "Scale gradients down to a global norm of 1, times the size of any class weights.",
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    skip_spikes: bool | None = setting(
        None,
        "Skip a step whose loss or gradient norm is far above those of recent steps. Default: in pre-training.",
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
        neutral=False,
        fixed_if=FixedIf("from off to on", lambda before, now: now.skip_spikes),
    )
    lr_decay: str = setting(
        "polynomial",
        "How the rate falls after warm-up.",
        choices=("polynomial", "cosine"),
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    lr_hold_proportion: float = setting(
        0.0,
        "Share of the steps after warm-up for which the rate stays at its peak, before it falls.",
        at_least=0,
        below=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, _DECAY),
    )
    lr_decay_power: float = setting(
        1.0,
        "Of polynomial decay: 1 is a line, and 0 keeps the peak.",
        at_least=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING, chosen("lr_decay", "polynomial")),
    )
    min_lr_ratio: float = setting(
        0.0,
        "The rate at the end, as a share of the peak.",
        at_least=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, _DECAY),
    )
    layerwise_lr_decay: float = setting(
        1.0,
        "Each block's rate, over that of the one above.",
        above=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    scale_lr: bool = setting(
        False,
        "Multiply the rate by the number of parts that the layout cuts the batch into.",
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    freeze: tuple[str, ...] = setting(
        (),
        "Leave variables untrained, by whole parts of their names, with wildcards: embeddings, block_[0-5]. "
        "Default: none, but word_embeddings where distill cuts a student from a teacher that is no embedder.",
        change=Change.FIXED,
        needs=(TRAINING,),
    )
    max_optimized_variable_size: int | None = setting(
        None, "Train only variables with no more values.", at_least=1, change=Change.FIXED, needs=(TRAINING,)
    )
    split_optimizer_state: bool = setting(
        False,
        "Split the state of Adam, LAMB or Muon over the batch's axis too, at the cost of a gather.",
        change=Change.LAUNCH,
        needs=(TRAINING, chosen("optimizer", "adam", "lamb", "muon")),
    )
    split_weights: bool | None = setting(
        None,
        "Split weights, gradients and optimizer state over the batch's axis, as FSDP does. Each block gathers its "
        "weights as it runs. Default: only if --layout auto chooses to.",
        change=Change.LAUNCH,
        neutral=False,
    )

    @property
    def rate_factor(self) -> float:
        return 10.0 if self.optimizer in ("lamb", "adafactor") else 1.0

    def trains(self, weight: Weight) -> bool:
        if any(map(weight.is_named_by, self.freeze)):
            return False
        return not self.max_optimized_variable_size or weight.size <= self.max_optimized_variable_size

    def check_frozen(self, weights: Collection[Weight]) -> None:
        for pattern in self.freeze:
            if pattern != "none" and not any(weight.is_named_by(pattern) for weight in weights):
                parts = {part for weight in weights for part in weight.name.split("/")}
                raise UserError(
                    f"--freeze {quote(pattern)} matches no variable.{suggest(pattern, parts)} "
                    "Names look like bert/encoder/block_0/attention/query/kernel."
                )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    steps_per_eval: int | None = setting(
        None,
        "Training steps between evaluations. Default: 1,000 in pre-training; in fine-tuning, an epoch if there is a "
        "best_metric, or else all.",
        at_least=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, EVAL_STAGE),
    )
    secs_per_eval: float | None = setting(
        None,
        "Also evaluate after this much training time.",
        above=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING, EVAL_STAGE),
    )
    best_metric: str | None = setting(
        None,
        "Keep the checkpoint that is best by this result, as RUN/best. Default: a loss, where one is needed.",
        change=Change.FREE,
        needs=(TRAINING, EVALUATIONS),
    )
    best_is: str | None = setting(
        None,
        "Which way --best_metric is better. A built-in metric knows; any other needs this.",
        choices=("lowest", "highest"),
        change=Change.FREE,
        needs=(TRAINING, EVALUATIONS, _KEEPS_BEST),
    )
    early_stopping_patience: int | None = setting(
        None,
        "Stop after this many evaluations in a row that are not the best.",
        at_least=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, EVALUATIONS),
    )
    export_after_eval: str | None = setting(
        None,
        "Write a SavedModel to RUN/exports after each evaluation, or each best.",
        choices=("latest", "best"),
        change=Change.NEXT_STEP,
        needs=(TRAINING, EVALUATIONS),
    )
    save_eval_predictions: bool = setting(
        False, "Keep each evaluation's predictions, in RUN/eval_predictions.", change=Change.FREE, needs=(EVALUATIONS,)
    )
    # Not stored, since opening someone's run folder must not run their code.
    scorer: str | None = setting(
        None,
        "file.py:function or module:function, which turns those predictions into more results. In Python, it may be "
        "the function.",
        change=Change.LAUNCH,
        needs=(EVALUATIONS,),
    )

    @property
    def keeps_best(self) -> bool:
        return bool(self.best_metric or self.early_stopping_patience or self.export_after_eval == "best")


@dataclass(frozen=True, kw_only=True)
class MaskingSettings:
    masking_strategy: str = setting(
        "uniform",
        "Which tokens are masked.",
        choices=("uniform", "whole_word", "span", "ratio", "adversarial", "mixed"),
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_UNMASKED,),
        fixed_if=FixedIf("to or from a teacher", lambda before, now: before.has_teacher != now.has_teacher),
    )
    mask_prob: float = setting(
        0.15,
        "Share of tokens to predict. Evaluations always use it.",
        above=0,
        at_most=1,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_UNMASKED,),
    )
    initial_mask_prob: float | None = setting(
        None,
        "That share at the first training step. It moves in a line to the final one. Default: mask_prob.",
        above=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, _UNMASKED),
    )
    final_mask_prob: float | None = setting(
        None,
        "That at the last step. Default: mask_prob.",
        above=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, _UNMASKED),
    )
    max_predictions_per_seq: int | None = setting(
        None,
        "Most tokens to predict in an example. Default: the highest share of max_seq_length.",
        at_least=1,
        change=Change.NEXT_STEP_OR_EVAL,
    )
    ratio_file: str | None = setting(
        None,
        "For ratio: lines of `token ratio`. Other tokens have a ratio of 1.",
        is_path=True,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_UNMASKED, chosen("masking_strategy", "ratio")),
        stored=False,
    )
    adversarial_share: float = setting(
        0.5,
        "For mixed: the share of rows that the teacher masks.",
        above=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING, chosen("masking_strategy", "mixed")),
    )
    teacher_hidden_size: float = setting(
        0.25,
        "The teacher, as a share of the model's width.",
        above=0,
        at_most=1,
        change=Change.FIXED,
        needs=(_TEACHER,),
    )
    teacher_learning_rate: float = setting(
        1e-3, "The teacher's peak learning rate.", at_least=0, change=Change.NEXT_STEP, needs=(TRAINING, _TEACHER)
    )

    @property
    def training_mask_probs(self) -> tuple[float, float]:
        return self.initial_mask_prob or self.mask_prob, self.final_mask_prob or self.mask_prob

    @property
    def has_teacher(self) -> bool:
        return self.masking_strategy in ("adversarial", "mixed")


def predictions_per_example(length: int, mask_prob: float, most: int | None) -> int:
    return min(most or math.ceil(round(length * mask_prob, 6)), length)
