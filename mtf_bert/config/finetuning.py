"""The settings of fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import EVAL_STAGE, PREDICT_STAGE, TRAINING, Change, Need, given
from mtf_bert.config.heads import TEXT_KINDS, Head
from mtf_bert.config.limits import MAX_BATCH_SIZE, MAX_STEPS
from mtf_bert.config.lora import LoraSettings
from mtf_bert.config.run import RunSettings

THRESHOLD_SCORES = ("f1", "macro_f1", "mcc", "accuracy")


def _head(words: str, holds: Callable[[Head], bool]) -> Need:
    return Need(words, lambda facts: facts.head is None or holds(facts.head))


def _column(name: str) -> Need:
    return Need("a task that reads such a column", lambda facts: facts.columns is None or name in facts.columns)


_WHOLE_TEXTS = _head("classification or regression", lambda head: head.kind in TEXT_KINDS)
_WINDOWS = _head("--long_texts windows, tagging or squad", lambda x: x.windowed or x.kind in ("tagging", "squad"))
_CLASSES = _head("a task with labels", lambda head: bool(head.labels) and head.kind not in ("squad", "reranking"))
_WEIGHTED = _head("classes or tags", lambda head: head.kind in ("classification", "multilabel", "tagging"))
_THRESHOLD = _head("two classes, or several labels a text", lambda head: head.can_have_threshold)
_READS_TRAINING_DATA = replace(TRAINING, holds=lambda facts: facts.trains or facts.settings.held_out_fraction)
_COUNTS_EPOCHS = Need("a run without --num_train_steps", lambda x: not x.settings.num_train_steps, only_warns=True)


@dataclass(frozen=True, kw_only=True)
class WindowSettings:
    doc_stride: int | None = setting(
        None,
        "Tokens between the starts of a long text's windows. Default: 128 for SQuAD; else half a window.",
        at_least=1,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_WINDOWS,),
    )


@dataclass(frozen=True, kw_only=True)
class LongTextSettings(WindowSettings):
    long_texts: str | None = setting(
        None,
        "Cut a long text short, or average over windows of it. Default: as the model was trained, or truncate.",
        choices=("truncate", "windows"),
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_WHOLE_TEXTS,),
        of_head=lambda head: "windows" if head.windowed else "truncate",
    )


@dataclass(frozen=True, kw_only=True)
class IgnoreSettings:
    ignore_columns: tuple[str, ...] = setting(
        (),
        "Columns of a table to leave out, such as one that would otherwise stop the reading.",
        change=Change.SAME_EXAMPLES,
    )


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(IgnoreSettings, LongTextSettings):
    text_column: str = setting(
        "text", "The column that holds the text.", change=Change.SAME_EXAMPLES, needs=(_column("text_column"),)
    )
    text_pair_column: str | None = setting(
        None,
        "That of a second text. Default: text_pair, if there is one.",
        change=Change.SAME_EXAMPLES,
        needs=(_column("text_pair_column"),),
    )


@dataclass(frozen=True, kw_only=True)
class TableSettings(ColumnSettings):
    label_column: tuple[str, ...] = setting(
        ("label",),
        "The column of labels; or several of 0 and 1, one a label. In a CoNLL file, its number.",
        change=Change.SAME_EXAMPLES,
        needs=(_column("label_column"),),
    )
    labels: tuple[str, ...] = setting(
        (),
        "The labels, in the order of the head's outputs. Default: the source's, or sorted.",
        change=Change.FIXED,
        needs=(_CLASSES,),
        of_head=lambda head: head.labels,
    )
    label_type: str | None = setting(
        None,
        "Default: as the labels look.",
        choices=TEXT_KINDS,
        change=Change.FIXED,
        needs=(_column("label_type"),),
        of_head=lambda head: head.kind,
    )
    label_separator: str | None = setting(
        None,
        "What stands between several labels in one cell, such as ;",
        change=Change.SAME_EXAMPLES,
        needs=(_column("label_type"),),
    )


@dataclass(frozen=True, kw_only=True)
class ClassSettings:
    class_weights: tuple[str, ...] = setting(
        (),
        "For uneven classes or tags: balanced; a weight for each label, in order; or some by name, as in spam=5.",
        takes_numbers=True,
        change=Change.NEXT_STEP,
        needs=(TRAINING, replace(_WEIGHTED, in_every_task=True)),
    )
    decision_threshold: str | None = setting(
        None,
        "The probability above which the second of two classes, or each of several labels, is predicted; or the score "
        f"by which to choose it on the dev set: {', '.join(THRESHOLD_SCORES)}. It is stored with the model. "
        "Default: 0.5.",
        takes_numbers=True,
        change=Change.FREE,
        needs=(replace(_THRESHOLD, in_every_task=True),),
    )


@dataclass(frozen=True, kw_only=True)
class ThresholdSettings:
    decision_threshold: float | None = setting(
        None,
        "The probability above which the second of two classes, or each of several labels, is predicted. "
        "Default: the model's, or 0.5.",
        above=0,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class HeldOutSettings:
    held_out_fraction: float = setting(
        0.0,
        "With no --eval_file: the share of each label's training examples to evaluate on.",
        at_least=0,
        at_most=0.5,
        change=Change.FIXED,
        needs=(Need("a task without a dev set", lambda facts: not facts.has_dev_set, ("eval_file",)),),
    )
    held_out_seed: int = setting(
        0,
        "Chooses that share, which is the same whatever the --seed.",
        at_least=0,
        change=Change.FIXED,
        needs=(given("held_out_fraction"),),
    )


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    train_file: str | None = setting(
        None,
        "Labelled examples to learn from.",
        is_path=True,
        change=Change.SAME_EXAMPLES,
        needs=(_READS_TRAINING_DATA,),
    )
    eval_file: str | None = setting(
        None,
        "Labelled examples to score.",
        is_path=True,
        aliases=("dev_file",),
        change=Change.FREE,
        needs=(EVAL_STAGE,),
    )
    predict_file: str | None = setting(
        None, "Examples to predict.", is_path=True, change=Change.LAUNCH, needs=(PREDICT_STAGE,)
    )


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings:
    task_name: tuple[str, ...] = setting(
        (),
        "A GLUE task or xnli, with --data_dir; or classification, tagging, squad, coreference, embedding or "
        "reranking. Several train together. Default: as the files look.",
        change=Change.SAME_EXAMPLES,
    )
    data_dir: str | None = setting(
        None,
        "The task's folder, or one that holds a folder for each task.",
        is_path=True,
        change=Change.SAME_EXAMPLES,
        needs=(Need("a GLUE task or xnli in --task_name", lambda facts: facts.is_benchmark),),
    )
    language: str = setting(
        "en",
        "XNLI's language.",
        change=Change.SAME_EXAMPLES,
        needs=(Need("--task_name xnli", lambda facts: not facts.kind or "xnli" in facts.settings.task_name),),
    )


@dataclass(frozen=True, kw_only=True)
class TaskSettings(ClassSettings, HeldOutSettings, TableSettings, FileSettings, BenchmarkSettings):
    """A file in `--tasks` holds these, and the settings of its kind of task."""

    name: str | None = setting(
        None,
        "What the task's head and results are called. Default: task_name, or its file's.",
        change=Change.SAME_EXAMPLES,
    )
    loss_weight: float = setting(
        1.0,
        "The weight of this task's loss among several.",
        at_least=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING, Need("several tasks", lambda facts: facts.has_several_tasks, ("tasks",))),
    )


@dataclass(frozen=True, kw_only=True)
class EpochSettings(FileSettings, RunSettings):
    do_train: bool | None = setting(None, "Default: if there is data, and no other do_ flag.", change=Change.LAUNCH)
    do_eval: bool | None = setting(None, "Default: with --eval_file, or as for do_train.", change=Change.LAUNCH)
    do_predict: bool | None = setting(None, "Default: with --predict_file.", change=Change.LAUNCH)
    predict_batch_size: int | None = setting(
        None,
        "Rows a prediction step. Default: eval_batch_size.",
        at_least=1,
        at_most=MAX_BATCH_SIZE,
        change=Change.FREE,
        needs=(PREDICT_STAGE,),
    )
    num_train_epochs: float = setting(
        3.0,
        "Passes over the training data. Unless it is given, a new head on a small set gets more.",
        above=0,
        at_most=1e6,
        change=Change.LENGTH,
        needs=(TRAINING, _COUNTS_EPOCHS),
    )
    num_train_steps: int | None = setting(
        None,
        "The step at which to end, in place of that.",
        at_least=1,
        at_most=MAX_STEPS,
        change=Change.LENGTH,
        needs=(TRAINING,),
    )
    warmup_proportion: float = setting(
        0.1,
        "Share of the steps over which the rate rises.",
        at_least=0,
        at_most=1,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    cached_train_file: str | None = setting(
        None,
        "Does nothing: records are kept in the run folder.",
        change=Change.LAUNCH,
        needs=(Need("the scripts of mesh_tensorflow.bert", lambda facts: False, only_warns=True),),
    )


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(LoraSettings, TaskSettings, EpochSettings):
    from_vectors: bool | None = setting(
        None,
        "Start a classifier as logistic regression on an embedding model's vectors. `transformers` has no class for "
        "that head. Default: with up to 64 examples a label.",
        change=Change.FIXED,
        neutral=False,
        of_head=lambda head: bool(head.modules),
    )
    tasks: tuple[str, ...] = setting(
        (),
        "YAML files, each with the settings of one task, to train together on one encoder.",
        is_path=True,
        change=Change.SAME_EXAMPLES,
    )
