"""What each command does. Imports wait until a command runs, so that --help and mistakes are answered at once."""

import importlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mtf_bert.cli import hints
from mtf_bert.cli.streams import outliving_its_reader
from mtf_bert.commands.plan_settings import ALL_PLAN_SETTINGS
from mtf_bert.config import distillation, finetuning, text, using
from mtf_bert.config.declare import NoSettings, combined, parsed_apart
from mtf_bert.messages import UserError, quote, say
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks import registry


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type
    run: Callable[..., object]
    words: tuple[str, ...] = ()
    """Names of the arguments that come without a flag. The last may be in brackets, for any number."""
    example: str = ""
    first: str = ""
    """The flags that lead its --help, with spaces between."""
    topic: str = "Use a model"
    """Its heading in `mtf-bert --help`."""


_CLASSIFIER_SETTINGS = combined(
    finetuning.ClassSettings,
    finetuning.HeldOutSettings,
    finetuning.TableSettings,
    finetuning.BenchmarkSettings,
    finetuning.EpochSettings,
)
_SQUAD_SETTINGS = combined(
    registry.kind_named("squad")[1].settings, finetuning.HeldOutSettings, finetuning.EpochSettings
)
_TUNING = "init_checkpoint output_dir num_train_epochs train_batch_size learning_rate max_seq_length"
_TRAIN, _SHIP, _SCALE = "Train", "Ship a model", "Scale up"


def _close(result: Any, hints_for: Callable[[RunFolder], Iterable[str]]) -> None:
    if not result.process_index:
        lines = [f"  {hint}" for hint in hints_for(RunFolder(result.output_dir))]
        step = f", at step {result.step:,}" if result.step else ""
        say("\n".join([f"\nThe run is in {result.output_dir}{step}.{' To try next:' if lines else ''}", *lines]))


@outliving_its_reader()
def _run_pretraining(**given: Any) -> None:
    from mtf_bert.pretraining.job import pretrain

    _close(pretrain(**given), hints.after_pretraining)


@outliving_its_reader()
def _build_dataset(**given: Any) -> None:
    from mtf_bert.commands.preparation import build_dataset

    say(f"Train on them with: run_pretraining --input_train_files {hints.shown(build_dataset(**given).path)}")


def _job(module: str, name: str) -> Callable[..., object]:
    return lambda *words, **given: getattr(importlib.import_module(f"mtf_bert.commands.{module}"), name)(
        *words, **given
    )


@outliving_its_reader()
def _finetune(**given: Any) -> None:
    from mtf_bert.finetuning.job import finetune

    _close(finetune(**given), hints.after_finetuning)


@outliving_its_reader()
def _distill(*teachers: str, **given: Any) -> None:
    from mtf_bert.distillation.job import distill

    if "teacher" in given:
        teachers = (given.pop("teacher"), *teachers)
    if teachers[1:]:
        raise UserError(f"unexpected {quote(teachers[1])}. Give one TEACHER, and a student with --init_checkpoint.")
    _close(distill(*teachers, **given), hints.after_finetuning)


def _run_classifier(**given: Any) -> None:
    from_file, flags = parsed_apart(_CLASSIFIER_SETTINGS, given)
    names = from_file.keys() | flags.keys()
    if names & {"train_file", "eval_file"} and not names & {"data_dir", "task_name"}:
        flags["task_name"] = "classification"
    _finetune(config=from_file, **flags)


def _run_squad(**given: Any) -> None:
    from_file, flags = parsed_apart(_SQUAD_SETTINGS, given)
    _finetune(config=from_file, task_name="squad", **flags)


def _score(*words: str) -> None:
    print(json.dumps(registry.score(*words)))


def _layouts() -> None:
    from mtf_bert.layout.notation import spell
    from mtf_bert.layout.registry import PATH_VARIABLE, named_layouts

    for layout in named_layouts().values():
        say(f"{layout.name:<17} {spell(layout.rules)}\n{'':<17} {layout.description}")
    say(f"\nUse one with --layout NAME. Add your own with --layout FILE.toml, or a folder of them in ${PATH_VARIABLE}.")


SCRIPTS = {
    "run_pretraining": Command(
        "Pre-train BERT on a mesh. With no input, it trains a small model on an embedded corpus.",
        ALL_PRETRAIN_SETTINGS,
        _run_pretraining,
        example="run_pretraining --corpus my_text/ --bert_config_file mini --output_dir my_run",
        first="corpus bert_config_file init_checkpoint output_dir num_train_steps train_batch_size mesh_shape layout",
    ),
    "run_classifier": Command(
        "Fine-tune on a GLUE task, on XNLI, or on your own table.",
        _CLASSIFIER_SETTINGS,
        _run_classifier,
        example="run_classifier --train_file train.csv --eval_file dev.csv "
        "--init_checkpoint google-bert/bert-base-uncased",
        first=f"train_file eval_file predict_file {_TUNING} text_column label_column class_weights",
    ),
    "run_squad": Command(
        "Fine-tune on SQuAD 1.1 or 2.0, and answer its questions.",
        _SQUAD_SETTINGS,
        _run_squad,
        example="run_squad --train_file train.json --predict_file dev.json "
        "--init_checkpoint google-bert/bert-base-uncased",
        first=f"train_file predict_file {_TUNING}",
    ),
    "build_pretraining_dataset": Command(
        "Turn a corpus into records for run_pretraining.",
        text.BuildSettings,
        _build_dataset,
        example="build_pretraining_dataset --corpus my_text/ --vocab_file vocab.txt --output_dir records",
        first="corpus vocab_file output_dir max_seq_length",
    ),
}
SUBCOMMANDS = {
    "finetune": Command(
        "Fine-tune on any task, or on several at once.",
        registry.with_task_settings(finetuning.FinetuneSettings),
        _finetune,
        example="mtf-bert finetune --train_file train.csv --eval_file dev.csv "
        "--init_checkpoint google-bert/bert-base-uncased",
        first=f"train_file eval_file predict_file task_name {_TUNING} class_weights",
        topic=_TRAIN,
    ),
    "distill": Command(
        "Teach a smaller model what a trained one knows, on your texts, labelled or not.",
        registry.with_task_settings(distillation.DistillSettings),
        _distill,
        ("[TEACHER]",),
        example="mtf-bert distill my_run --train_file texts.txt --eval_file dev.csv --keep_blocks 3 --output_dir small",
        first=f"train_file eval_file keep_blocks {_TUNING}",
        topic=_TRAIN,
    ),
    "vocab": Command(
        "Learn a WordPiece, BPE or Unigram vocabulary from a corpus.",
        text.VocabSettings,
        _job("preparation", "make_vocabulary"),
        example="mtf-bert vocab --corpus my_text/ --vocab_size 30522 --output vocab.txt",
        first="corpus vocab_size output",
        topic=_TRAIN,
    ),
    "mine-negatives": Command(
        "Find hard negatives for pairs of anchors and positives, with an embedding model.",
        using.MiningSettings,
        _job("embedding", "mine_negatives"),
        ("SOURCE",),
        example="mtf-bert mine-negatives sentence-transformers/all-MiniLM-L6-v2 --input pairs.csv "
        "--output triplets.jsonl",
        first="input output negatives",
        topic=_TRAIN,
    ),
    "predict": Command(
        "Print a line of JSON for each input.",
        registry.with_task_options(using.PredictSettings),
        _job("inference", "predict"),
        ("SOURCE",),
        example="mtf-bert predict my_run --predict_file new.csv --output predictions.jsonl",
        first="predict_file output text_column",
    ),
    "fill-mask": Command(
        "List the likeliest tokens for each [MASK] in the texts, or in standard input.",
        using.FillMaskSettings,
        _job("inference", "fill_mask"),
        ("SOURCE", "[TEXT ...]"),
        example="mtf-bert fill-mask google-bert/bert-base-uncased 'the cat [MASK] on the mat'",
        first="top_k",
    ),
    "embed": Command(
        "Write a vector for each text.",
        using.EmbedSettings,
        _job("embedding", "embed"),
        ("SOURCE",),
        example="mtf-bert embed sentence-transformers/all-MiniLM-L6-v2 --input texts.txt --output vectors.npy",
        first="input output text_column prompt_name",
    ),
    "evaluate": Command(
        "Score sources on labelled data, and compare each with the first.",
        registry.with_evaluation_settings(using.EvaluateSettings),
        _job("comparing", "evaluate"),
        ("SOURCE", "[SOURCE ...]"),
        example="mtf-bert evaluate my_run my_export --eval_file dev.csv",
        first="eval_file output task_name text_column label_column labels",
    ),
    "score": Command(
        "Score predictions, in percent: squad DATA PREDICTIONS, or coref KEY RESPONSE.",
        NoSettings,
        _score,
        ("squad|coref", "GOLD", "PREDICTIONS"),
        example="mtf-bert score squad dev.json my_run/predictions.json",
    ),
    "export": Command(
        "Write a SavedModel that plain TensorFlow loads, or ONNX graphs.",
        using.ExportSettings,
        _job("shipping", "export"),
        ("SOURCE", "DEST"),
        example="mtf-bert export my_run my_export --to onnx",
        first="to int8",
        topic=_SHIP,
    ),
    "convert": Command(
        "Write the weights in Hugging Face's or Google's format.",
        using.ConvertSettings,
        _job("shipping", "convert"),
        ("SOURCE", "DEST"),
        example="mtf-bert convert my_run for_transformers --to huggingface",
        first="to head",
        topic=_SHIP,
    ),
    "plan": Command(
        "Estimate a job's memory, traffic and step time, and find its best meshes and layouts.",
        ALL_PLAN_SETTINGS,
        _job("plan_report", "report_plan"),
        example="mtf-bert plan --model large --accelerator h100-8 --precision bfloat16",
        first="bert_config_file accelerator train_batch_size max_seq_length precision",
        topic=_SCALE,
    ),
    "layouts": Command("List the named layouts.", NoSettings, _layouts, example="mtf-bert layouts", topic=_SCALE),
}
