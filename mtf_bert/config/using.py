"""The settings of using a trained model: loading, predicting, converting and exporting."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.finetuning import BenchmarkSettings, ColumnSettings, IgnoreSettings, TableSettings
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.text import TextSettings


@dataclass(frozen=True, kw_only=True)
class SourceSettings(TextSettings):
    bert_config_file: str | None = setting(None, "For a checkpoint that comes without its config.")
    vocab_file: str | None = setting(None, "For a source that comes without its vocabulary.", is_path=True)


@dataclass(frozen=True, kw_only=True)
class PretrainedSettings(SourceSettings):
    max_seq_length: int | None = setting(
        None,
        "Most tokens in a row. Default: what the model was trained at, or else all that it has room for.",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
    )


@dataclass(frozen=True, kw_only=True)
class LoadSettings(LayoutSettings, PretrainedSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class KeepSettings:
    keep_columns: tuple[str, ...] = setting(
        (), "Columns of the input to copy into each line of JSON, such as id. gold=label copies label as gold."
    )


@dataclass(frozen=True, kw_only=True)
class OwnTaskSettings:
    task: str | None = setting(None, "For a run of your own Task: its class, as file.py:Class or module:Class.")


@dataclass(frozen=True, kw_only=True)
class ZeroShotSettings:
    candidate_labels: tuple[str, ...] = setting(
        (), "Labels to choose from by their names alone, with an entailment model or an embedding model."
    )
    hypothesis_template: str | None = setting(
        None, "The text for a label, which goes in the {}. Default: This example is {}. To embed, the label alone."
    )
    multi_label: bool = setting(False, "With an entailment model: judge each of those labels by itself.")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ZeroShotSettings, OwnTaskSettings, KeepSettings, ColumnSettings, LoadSettings):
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
class EvalDataSettings(TableSettings, BenchmarkSettings):
    """`Encoder.evaluate` takes these, and each kind of task's own."""

    eval_file: str | None = setting(
        None, "Labelled examples, in any form that fine-tuning reads.", is_path=True, aliases=("dev_file", "input")
    )
    task_name: tuple[str, ...] = setting(
        (),
        "A GLUE task or xnli; or classification, tagging, squad, coreference, embedding or reranking. "
        "Default: as the file and the source look.",
    )
    head: str | None = setting(None, "Which head of a multi-task model. Default: the one that suits the data.")
    rerank_top: int = setting(
        20, "How many of each query's first results a reranker puts in order.", at_least=2, at_most=100
    )
    encoding: str | None = setting(None, "Encoding of text files that are not Unicode, such as cp1252.")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(OwnTaskSettings, EvalDataSettings, LoadSettings):
    output: str | None = setting(None, "A new file, for the scores and their intervals as JSON.", is_path=True)


@dataclass(frozen=True, kw_only=True)
class VectorSettings:
    prompt: str | None = setting(None, "Text to put before each text. Default: the model's default prompt, if any.")
    prompt_name: str | None = setting(None, "One of the model's own prompts, such as query or document.")
    dimensions: int | None = setting(None, "Keep only the first so many of each vector. Default: all.", at_least=1)
    normalize: bool | None = setting(None, "Scale each vector to a length of 1. Default: as the model does.")


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(IgnoreSettings, KeepSettings, LoadSettings, VectorSettings):
    input: str | None = setting(None, "A table, or one text a line. Default: standard input.", is_path=True)
    text_column: str = setting("text", "The column that holds the text.")
    output: str | None = setting(
        None, "A new .npy file, or else one of JSON Lines. Default: JSON Lines on standard output.", is_path=True
    )


@dataclass(frozen=True, kw_only=True)
class MiningSettings(IgnoreSettings, LoadSettings):
    input: str | None = setting(None, "A table of anchors and positives, or a file of qrels.", is_path=True)
    output: str | None = setting(None, "A new file of JSON Lines, with each row's negatives.", is_path=True)
    text_column: str = setting("text", "The column of anchors, if it has no usual name.")
    text_pair_column: str | None = setting(None, "That of positives, if it has no usual name.")
    label_column: str | None = setting(None, "That of labels of 0 and 1, if it has no usual name.")
    passages: str | None = setting(None, "More passages to choose from: a table, or one a line.", is_path=True)
    negatives: int = setting(3, "How many to find for each row.", at_least=1, at_most=256)
    skip_top: int = setting(0, "Leave out so many of the nearest, which may be unlabelled answers.", at_least=0)
    margin: float | None = setting(
        None, "Leave out any that is not at least this much less similar than the positive, such as 0.05."
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(IgnoreSettings, OwnTaskSettings, SourceSettings):
    to: str = setting("saved_model", "The format to write.", choices=("saved_model", "onnx"))
    max_seq_length: int | None = setting(
        None, "For --task: the most tokens in a row. Default: as it was trained.", at_least=5, at_most=MAX_SEQ_LENGTH
    )
    int8: bool = setting(False, "For ONNX: quantize the blocks and the word table, at some cost in accuracy.")
    check_file: str | None = setting(
        None, "For ONNX: texts of your own, on whose first 1,000 the export is compared with the model.", is_path=True
    )
    text_column: str = setting("text", "That file's column of texts.")
    text_pair_column: str | None = setting(None, "That of a second text. Default: text_pair, if there is one.")


@dataclass(frozen=True, kw_only=True)
class FillMaskSettings(LoadSettings):
    top_k: int = setting(5, "Tokens to list for each [MASK].", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(SourceSettings):
    to: str | None = setting(
        None, "The format to write. peft is a LoRA adapter alone.", choices=("huggingface", "google", "peft")
    )
    head: str | None = setting(None, "Which head of a multi-task model.")
