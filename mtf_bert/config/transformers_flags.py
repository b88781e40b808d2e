"""What to use in place of the flags of `transformers`' Trainer and example scripts. Many look like the wrong one."""

from collections.abc import Collection
from typing import NamedTuple

from mtf_bert.messages import suggest


class Counterpart(NamedTuple):
    ours: tuple[str, ...]
    """Settings, each with any value that it needs. A command offers the first that it has."""
    remark: str = ""


def _use(*ours: str, remark: str = "") -> Counterpart:
    return Counterpart(ours, remark)


def _none(remark: str) -> Counterpart:
    return Counterpart((), remark)


_WHOLE_BATCH = "It counts the examples of a whole step, over all devices and micro-batches."
# Flags with the same counterpart stand together, with spaces between.
COUNTERPARTS = {
    "model_name_or_path model_name": _use("init_checkpoint"),
    "model_revision": _use("init_checkpoint NAME@REVISION"),
    "config_name": _use("bert_config_file"),
    "tokenizer_name": _use("vocab_file"),
    "train_file": _use("corpus"),
    "validation_file": _use("eval_file", "input_eval_files", remark="Pre-training takes records there, and not text."),
    "do_train do_eval": _use("mode"),
    "line_by_line": _none("The form of a corpus is recognised."),
    "run_name": _use("output_dir", remark="A run has its folder's name."),
    "use_cpu no_cuda": _use("platform cpu"),
    "test_file": _use("predict_file"),
    "dataset_name dataset_config_name": _use(
        "train_file", "corpus", "eval_file", remark="Save the data set as Parquet, or pass it from Python."
    ),
    "validation_split_percentage": _use("held_out_fraction", remark="It is a share of 1."),
    "text_column_name text_column_names": _use("text_column", "text_field"),
    "label_column_name": _use("label_column"),
    "max_length block_size": _use("max_seq_length"),
    "mlm_probability": _use("mask_prob"),
    "per_device_train_batch_size per_gpu_train_batch_size": _use("train_batch_size", remark=_WHOLE_BATCH),
    "per_device_eval_batch_size per_gpu_eval_batch_size": _use("eval_batch_size", remark="It counts all devices."),
    "gradient_accumulation_steps": _use(
        "num_accumulation_steps", remark="It cuts the batch into parts, so multiply the batch size by it too."
    ),
    "max_steps": _use("num_train_steps"),
    "warmup_ratio": _use("warmup_proportion", "num_warmup_steps", remark="Pre-training counts steps."),
    "warmup_steps": _use("num_warmup_steps", "warmup_proportion", remark="Fine-tuning takes a share of the steps."),
    "lr_scheduler_type": _use("lr_decay", remark="The default is linear."),
    "optim": _use("optimizer"),
    "weight_decay": _use("weight_decay_rate"),
    "max_grad_norm": _use("clip_gradients", remark="It is on by default, at a norm of 1."),
    "lora_r use_peft": _use("lora_rank"),
    "lora_target_modules target_modules": _use("lora_targets"),
    "bf16": _use("precision bfloat16"),
    "fp16": _use("precision float16"),
    "gradient_checkpointing activation_checkpointing": _use("recompute"),
    "torch_compile": _use("xla"),
    "fsdp deepspeed": _use("split_weights"),
    "full_determinism": _use("deterministic", remark="A run on CPUs always repeats."),
    "data_seed": _use("seed"),
    "eval_steps": _use("steps_per_eval"),
    "eval_strategy evaluation_strategy": _use("steps_per_eval", remark="A run that keeps a best evaluates each epoch."),
    "logging_steps logging_strategy": _use("log_every_steps"),
    "save_steps save_strategy": _use("save_checkpoints_steps"),
    "save_total_limit": _use("keep_checkpoint_max"),
    "load_best_model_at_end metric_for_best_model": _use("best_metric", remark="The best is kept as RUN/best."),
    "greater_is_better": _use("best_is", remark="A built-in metric does not need it."),
    "preprocessing_num_workers": _use("num_processes"),
    "dataloader_num_workers": _use("input_threads"),
    "resume_from_checkpoint": _none("The same command resumes the run in its output_dir."),
    "overwrite_output_dir": _none("A run is never overwritten. Remove its folder, or name another."),
    "logging_dir": _none("TensorBoard's files and metrics.jsonl are in the run folder."),
    "pad_to_max_length group_by_length": _none("Short examples share a row, so little goes into padding."),
    "adam_beta1 adam_beta2 adam_epsilon": _none("Adam's constants are fixed."),
    "label_smoothing_factor": _none("There is no label smoothing."),
    "max_train_samples max_eval_samples": _none("Give a shorter file."),
    "push_to_hub hub_model_id": _none("Write a folder to upload with `mtf-bert convert RUN DEST --to huggingface`."),
}
_BY_FLAG = {flag: each for flags, each in COUNTERPARTS.items() for flag in flags.split()}


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """Returns advice for a setting that is not among the `known` ones, with a leading space, or nothing."""
    if not (found := _BY_FLAG.get(name)):
        return suggest(name, known, prefix)
    if not found.ours:
        return f" {found.remark}"
    if ours := next((each for each in found.ours if each.split()[0] in known), None):
        return f" Did you mean '{prefix}{ours}'? {found.remark}".rstrip()
    return ""
