"""The settings of question answering."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.finetuning import WindowSettings


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(WindowSettings):
    max_query_length: int = setting(64, "Most tokens of a question.", at_least=1)
    n_best_size: int = setting(20, "Answers to list for a question.", at_least=1)
    max_answer_length: int = setting(30, "Most tokens of an answer.", at_least=1)
    version_2_with_negative: bool | None = setting(
        None, "A question may have no answer. Default: as the model was trained, or as the file is."
    )
    null_score_diff_threshold: float | None = setting(
        None, "Give no answer when its score beats the best span's by more than this. Default: 0."
    )
