"""The settings of question answering."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import Change, Need
from mtf_bert.config.finetuning import WindowSettings

_MAY_DECLINE = Need("--version_2_with_negative", lambda facts: facts.settings.version_2_with_negative is not False)


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(WindowSettings):
    max_query_length: int = setting(64, "Most tokens of a question.", at_least=1, change=Change.NEXT_STEP_OR_EVAL)
    n_best_size: int = setting(20, "Answers to list for a question.", at_least=1, change=Change.FREE)
    max_answer_length: int = setting(30, "Most tokens of an answer.", at_least=1, change=Change.FREE)
    version_2_with_negative: bool | None = setting(
        None,
        "A question may have no answer. Default: as the model was trained, or as the file is.",
        change=Change.NEXT_STEP_OR_EVAL,
        of_head=lambda head: head.null_threshold is not None,
    )
    null_score_diff_threshold: float | None = setting(
        None,
        "Give no answer when its score beats the best span's by more than this. Default: 0.",
        change=Change.FREE,
        needs=(_MAY_DECLINE,),
        neutral=0.0,
    )
