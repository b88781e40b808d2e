"""The objectives of pre-training, by name."""

from dataclasses import dataclass
from typing import Any

from mtf_bert.config.declare import combined, setting
from mtf_bert.config.effects import Change
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.objectives.adversarial import Adversarial, TeacherSettings
from mtf_bert.objectives.electra import Electra
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {each.name: each for each in (MaskedLM, Electra)}


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    objective: str = setting(
        MaskedLM.name,
        "What is learned: mlm predicts masked tokens, and electra detects replaced ones.",
        choices=tuple(OBJECTIVES),
        change=Change.FIXED,
    )


ALL_PRETRAIN_SETTINGS = combined(
    *(each.settings_class for each in reversed(OBJECTIVES.values())), ObjectiveSettings, PretrainSettings
)


def student_of(settings: Any) -> Objective:
    """Returns the objective that --objective names."""
    return OBJECTIVES[settings.objective].of(vars(settings))


def objective_of(settings: Any, draws_masks: bool = True) -> Objective:
    """Returns the objective of a run, with the teacher that picks its masks, if it has one."""
    student = student_of(settings)
    if not (settings.has_teacher and draws_masks):
        return student
    return Adversarial(TeacherSettings(settings.teacher_hidden_size, settings.teacher_learning_rate), student)
