"""The settings of using a trained model: loading, predicting, converting and exporting."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.finetuning import ColumnSettings
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.text import TextSettings


@dataclass(frozen=True, kw_only=True)
class SourceSettings(TextSettings):
    bert_config_file: str | None = setting(None, "For a checkpoint that comes without its config.")
    vocab_file: str | None = setting(None, "For a source that comes without its vocabulary.", is_path=True)


@dataclass(frozen=True, kw_only=True)
class LoadSettings(LayoutSettings, SourceSettings):
    max_seq_length: int | None = setting(
        None,
        "Most tokens in a row. Default: what the model was fine-tuned at, or up to 512.",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ColumnSettings, LoadSettings):
    predict_file: str | None = setting(
        None,
        "A table, a file in the task's own format, or one text a line. Default: standard input.",
        is_path=True,
        aliases=("input",),
    )
    output: str | None = setting(
        None,
        "A new file for the JSON Lines; for coreference, CoNLL-2012 if it ends in conll. Default: standard output.",
        is_path=True,
    )
    head: str | None = setting(None, "Which head of a multi-task model.")


@dataclass(frozen=True, kw_only=True)
class FillMaskSettings(LoadSettings):
    top_k: int = setting(5, "Tokens to list for each [MASK].", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(SourceSettings):
    to: str | None = setting(None, "The format to write.", choices=("huggingface", "google"))
    head: str | None = setting(None, "Which head of a multi-task model.")
