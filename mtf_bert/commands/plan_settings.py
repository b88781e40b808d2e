"""The settings of `mtf-bert plan`."""

import dataclasses
from typing import Any

from mtf_bert.config.declare import combined, declared, setting
from mtf_bert.config.limits import MAX_SEQ_LENGTH, MAX_STEPS
from mtf_bert.config.lora import LoraSettings
from mtf_bert.config.pretraining import DEFAULT_STEPS
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS, OBJECTIVES


def _as_in_training(name: str) -> Any:
    each = (declared(ALL_PRETRAIN_SETTINGS) | declared(LoraSettings))[name]
    return dataclasses.field(default=each.default, metadata={"setting": each})


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings:
    bert_config_file: str = setting(
        "base", "A preset, a model config, a folder with a model or a run, or a hub name.", aliases=("model",)
    )
    vocab_size: int | None = setting(None, "Default: the config's, or 30,522.", at_least=1, at_most=1 << 24)
    max_seq_length: int = setting(128, "Tokens in an example.", at_least=5, at_most=MAX_SEQ_LENGTH)
    train_batch_size: int = _as_in_training("train_batch_size")
    num_train_steps: int = setting(
        DEFAULT_STEPS, "Steps in the run, for its total time.", at_least=0, at_most=MAX_STEPS
    )
    objective: str = setting(
        "mlm",
        "What is trained. Question answering costs what tagging does.",
        choices=(*OBJECTIVES, "classification", "tagging"),
    )
    max_predictions_per_seq: int | None = _as_in_training("max_predictions_per_seq")
    mask_prob: float = _as_in_training("mask_prob")
    num_labels: int = setting(2, "Outputs of the head, in classification and tagging.", at_least=1, at_most=1 << 24)
    precision: str = _as_in_training("precision")
    optimizer: str = _as_in_training("optimizer")
    num_accumulation_steps: int = _as_in_training("num_accumulation_steps")
    recompute: bool = _as_in_training("recompute")
    split_optimizer_state: bool = _as_in_training("split_optimizer_state")
    split_weights: bool | None = _as_in_training("split_weights")
    lora_rank: int | None = _as_in_training("lora_rank")
    lora_targets: tuple[str, ...] = _as_in_training("lora_targets")
    platform: str | None = setting(
        None,
        "Plan for PJRT, as training with this flag uses. Default: on GPUs, on TPUs after v4, and with --compile.",
        choices=("cpu", "gpu", "tpu"),
    )
    deterministic: bool = _as_in_training("deterministic")
    accelerator: str = setting(
        "cpu",
        "cpu (this machine's), v3, v4, v5e, v5p, v6e, a100, a100-40gb, a100-pcie, a100-pcie-40gb, h100, h100-pcie, "
        "h100-nvl, h200, b200, l40s, l4 or t4; perhaps with a size, as in v6e-32 or h200-8.",
        aliases=("tpu_topology",),
    )
    num_devices: int | None = setting(
        None,
        "Default: the accelerator's size, or else the mesh's. On cpu, 1; more are machines like this one.",
        at_least=1,
        at_most=16384,
        aliases=("devices",),
    )
    memory_gb: float | None = setting(None, "A device's memory. Default: the accelerator's.", above=0, at_most=1e6)
    mesh_shape: str | None = setting(None, "Consider only this mesh. Default: all of one or two axes.")
    layout: str = setting("auto", "The layout to describe; auto is the best that fits.")
    top: int = setting(5, "How many meshes and layouts to list.", at_least=1)
    compile: bool = setting(
        False,
        "Also compile the step with XLA, and report its memory; for a GPU, also the bytes that it moves and whether "
        "attention is fused. No such device need be here.",
    )
    json: bool = setting(False, "Print one JSON object, in bytes and seconds.")


_OF_OBJECTIVES = [
    (name, own.kind, _as_in_training(name))
    for each in OBJECTIVES.values()
    for name, own in declared(each.settings_class).items()
    if name not in each.costless_settings
]
ALL_PLAN_SETTINGS = combined(
    dataclasses.make_dataclass("ObjectiveSettings", _OF_OBJECTIVES, frozen=True, kw_only=True), PlanSettings
)
