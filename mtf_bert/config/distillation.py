"""The settings of distillation."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import TRAINING, Change, Need
from mtf_bert.config.finetuning import FinetuneSettings

_NO_OTHER_STUDENT = Need("a run without --init_checkpoint", lambda facts: not facts.settings.init_checkpoint)


@dataclass(frozen=True, kw_only=True)
class DistillationSettings:
    teacher: str | None = setting(
        None,
        "TEACHER: a run, a model folder or a hub name. It may be left out on a resume, or with --teacher_column.",
        change=Change.SAME_MODEL,
    )
    keep_blocks: int | None = setting(
        None,
        "The student is the teacher with this many of its blocks, spread over its depth. Default: half of them.",
        at_least=1,
        change=Change.FIXED,
        needs=(_NO_OTHER_STUDENT, Need("a TEACHER", lambda facts: facts.settings.teacher)),
        of_config="num_blocks",
    )
    teacher_column: str | None = setting(
        None,
        "A column of --train_file that already holds a teacher's scores.",
        change=Change.SAME_EXAMPLES,
        needs=(TRAINING,),
    )
    temperature: float = setting(
        2.0,
        "Divides the logits, so that the student also learns the teacher's unlikely answers.",
        above=0,
        at_most=1000,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    label_weight: float = setting(
        1.0,
        "The weight of the labels' loss, where the teacher's has 1.",
        at_least=0,
        at_most=1e6,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )


@dataclass(frozen=True, kw_only=True)
class DistillSettings(DistillationSettings, FinetuneSettings):
    pass
