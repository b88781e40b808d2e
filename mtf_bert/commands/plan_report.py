"""`mtf-bert plan`: what a job would cost, and the best meshes and layouts for it."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mtf_bert.commands.plan_settings import ALL_PLAN_SETTINGS, PlanSettings
from mtf_bert.config.bert_config import check_length
from mtf_bert.config.declare import parse_values, plain_key, spellings
from mtf_bert.config.lora import LoraSettings
from mtf_bert.families.registry import learns_next_sentence_unasked
from mtf_bert.hardware.machines import Machine, find_machine, shared_by
from mtf_bert.layout.notation import parse_mesh, processor_count
from mtf_bert.layout.plan import Plan, make_plan
from mtf_bert.layout.topology import check_fits
from mtf_bert.messages import UserError, say, warn
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS, OBJECTIVES
from mtf_bert.plain.weights import encoder_weights
from mtf_bert.planner.estimate import Estimate, estimate
from mtf_bert.planner.search import ranked
from mtf_bert.planner.workload import Workload
from mtf_bert.process import QUIET_LOG, default_variables, held_stderr
from mtf_bert.storage.structured import read_yaml
from mtf_bert.trainer.auto_layout import in_bytes, shortfall
from mtf_bert.trainer.workloads import workload_of
from mtf_bert.weights.finding import find_config
from mtf_bert.xla.extras import require_jax

_COSTLY_AND_NOT_READ = ("init_checkpoint", "freeze", "max_optimized_variable_size", "masking_strategy")


def _chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the user gave. `config` may be the YAML file of a pre-training run."""
    path = given.pop("config", None)
    in_file = read_yaml(path) if path else {}
    only_for_training = set(map(plain_key, in_file)) & spellings(ALL_PRETRAIN_SETTINGS).keys()
    only_for_training -= spellings(ALL_PLAN_SETTINGS).keys()
    if left_out := [name for name in _COSTLY_AND_NOT_READ if name in only_for_training]:
        warn(f"the plan takes no account of {', '.join(left_out)} in {path}, which may change the costs.")
    planned = {key: value for key, value in in_file.items() if plain_key(key) not in only_for_training}
    own = parse_values(ALL_PLAN_SETTINGS, planned, source=path) | parse_values(ALL_PLAN_SETTINGS, given)
    if only_for_training and "bert_config_file" not in own:
        warn(f"{path} names no model, so this plan is for base, unlike the run. Name one with --model.")
    return own


def _workload(settings: Any, chosen: Collection[str]) -> Workload:
    config = find_config(settings.bert_config_file)
    config = config.replace(vocab_size=settings.vocab_size or config.vocab_size)
    check_length(config, settings.max_seq_length, "Use a shorter --max_seq_length, or raise it in the config")
    if "next_sentence" not in chosen:
        settings = replace(settings, next_sentence=learns_next_sentence_unasked(config))
    lora = LoraSettings(lora_rank=settings.lora_rank, lora_targets=settings.lora_targets).lora
    if lora is None and "lora_targets" in chosen:
        raise UserError("--lora_targets has no effect: it needs --lora_rank.")
    if lora and settings.objective in OBJECTIVES:
        raise UserError("LoRA is for fine-tuning. Add --objective classification, or --objective tagging.")
    if lora:
        lora.check_targets(encoder_weights(config))
    return replace(workload_of(settings, config), lora=lora)


def _machine(settings: PlanSettings) -> tuple[Machine, str | None]:
    """Returns the devices, and their platform if PJRT is to run on them."""
    machine, count = find_machine(settings.accelerator)
    if count and settings.num_devices not in (None, count):
        raise UserError(f"{settings.accelerator} has {count} devices, not {settings.num_devices}. Drop --num_devices.")
    if settings.platform not in (None, machine.kind):
        example = {"cpu": "cpu", "gpu": "h200-8", "tpu": "v6e-8"}[settings.platform]
        raise UserError(
            f"--platform {settings.platform} does not run on {settings.accelerator}. Say which devices to plan for, "
            f"as in --accelerator {example}."
        )
    size = processor_count(parse_mesh(settings.mesh_shape or ""))
    devices = count or settings.num_devices or (1 if machine.kind == "cpu" else size)
    memory = settings.memory_gb * 1e9 if settings.memory_gb else machine.memory
    machine = replace(machine, devices=devices, memory=memory)
    if not (settings.platform or settings.compile or (machine.prefers_pjrt and size <= devices)):
        return machine, None
    if size > devices and (machine.kind != "cpu" or size % devices):
        raise UserError(
            f"PJRT can't share {devices} devices among the {size} processors of {settings.mesh_shape}. "
            f"Use a mesh whose sizes multiply to {devices}."
        )
    return shared_by(machine, max(size // devices, 1)), machine.kind


def _check(plan: Plan, workload: Workload, machine: Machine) -> None:
    if machine.kind == "tpu":
        check_fits(plan, machine.devices)
        if workload.precision == "float16":
            warn("a TPU does not compute in float16, so training would refuse this. Use --precision bfloat16.")
        if "v3" in machine.name and machine.devices.bit_count() > 1:
            warn(f"no v3 has {machine.devices} cores: it comes in powers of two.")
    plan.check_train_batch(workload.train_batch_size, workload.num_accumulation_steps)
    plan.check_model(workload.config, workload.max_seq_length)


def _in_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 100 else 0}f} s"


def _in_hours(seconds: float) -> str:
    hours = float(f"{seconds / 3600:.2g}")
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.6f}".rstrip("0").rstrip(".")


def _parts(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{part.replace('_', ' ')} {in_bytes(size)}" for part, size in sizes.items())


def _as_json(result: Estimate, steps: int) -> dict[str, Any]:
    return {
        "mesh_shape": result.plan.mesh_shape,
        "layout": result.plan.layout,
        "split_weights": result.split_weights,
        "fits": result.fits,
        "memory_bytes": round(result.bytes_held),
        "memory": {part: round(size) for part, size in result.memory._asdict().items()},
        "bytes_moved": round(result.bytes_moved),
        "bytes_sent": result.bytes_sent,
        "step_seconds": result.seconds,
        "sending_seconds": result.sending_seconds,
        "run_seconds": steps * result.seconds,
    }


def _describe(
    result: Estimate, workload: Workload, machine: Machine, steps: int, compiled: dict[str, Any]
) -> list[str]:
    plan, tokens = result.plan, workload.train_batch_size * workload.max_seq_length
    room = f", with room for {in_bytes(result.room)}" if math.isfinite(result.room) else ""
    sent = f"{in_bytes(result.bytes_sent)} by each processor" if result.bytes_sent else "nothing"
    if result.bytes_sent and plan.size > machine.devices:
        sent += ", if each had a device of its own"
    trained = f", of which {result.trained_parameters:,} train" if workload.lora else ""
    rows = {
        "Parameters": f"{result.parameters:,} ({result.encoder_parameters:,} in the encoder){trained}",
        "Devices": f"{machine.devices} x {machine.name}",
        "Plan": f"{f'--platform {workload.platform} ' if workload.platform else ''}{result.flags}",
        "Memory a device": f"{in_bytes(result.bytes_held)}{room}",
        "": _parts(result.memory._asdict()),
        "Sent a step": sent,
        "Step time": f"about {_in_seconds(result.seconds)} ({result.sending_seconds / result.seconds:.0%} sending), "
        f"or {float(f'{tokens / result.seconds:.2g}'):,.0f} tokens a second",
        "Run time": f"about {_in_hours(steps * result.seconds)} hours for {steps:,} steps",
    }
    if machine.kind != "cpu":
        rows["Run time"] += f" ({_in_hours(steps * result.seconds * machine.devices)} device-hours)"
    lines = [f"{name:<17}{text}" for name, text in rows.items()]
    if compiled:
        lines += ["", "By the compiler, for one device:", *(f"{a:<17}{b}" for a, b in _compiled_rows(compiled).items())]
    return lines


def _compiled_rows(compiled: dict[str, Any]) -> dict[str, str]:
    rows = {"Memory": f"{in_bytes(compiled['compiled_memory_bytes'])} ({_parts(compiled['compiled_memory'])})"}
    if "compiled_moved" in compiled:
        rows["Moved a step"] = f"{in_bytes(compiled['compiled_moved_bytes'])} ({_parts(compiled['compiled_moved'])})"
        rows["Attention"] = "fused, by cuDNN" if compiled["fused_attention"] else f"not fused, {compiled['unfused']}"
        if (share := compiled["overlapped_share"]) is not None:
            rows["Exchanges"] = f"{share:.0%} of their bytes travel beside matmuls"
    return rows


def _table(results: list[Estimate]) -> list[str]:
    rows = [("Mesh", "Step", "Memory", "Sent", "Fits", "Layout")]
    for each in results:
        sizes = in_bytes(each.bytes_held), in_bytes(each.bytes_sent)
        fits = "yes" if each.fits else "no"
        layout = (each.plan.layout or "nothing split") + (" --split_weights" if each.split_weights else "")
        rows.append((each.plan.mesh_shape, _in_seconds(each.seconds), *sizes, fits, layout))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _why_unfused(workload: Workload) -> str:
    if workload.precision == "float32":
        return "since cuDNN needs --precision bfloat16 or float16"
    return "because of --deterministic" if workload.deterministic else "since cuDNN does not take these shapes"


def _compiled(workload: Workload, result: Estimate, machine: Machine) -> dict[str, Any]:
    """Returns the compiler's figures for one device. The devices come first, since a step is slow to write."""
    require_jax(machine.kind, "--compile")
    with default_variables(QUIET_LOG), held_stderr():  # CUDA's plugin tells of the missing driver at any log level
        from mtf_bert.xla.ahead_of_time import compile_ahead, target_devices
        from mtf_bert.xla.traffic import ATTENTION

        devices = target_devices(machine, result.plan.size)
    from mtf_bert.trainer.dry_run import portable_step

    step = portable_step(replace(workload, split_weights=result.split_weights), result.plan)
    with held_stderr():
        compiled = compile_ahead(step.written.program.text, devices, machine.kind, workload.deterministic)
    memory = {"arguments": compiled.arguments, "temporaries": compiled.temporaries}
    report: dict[str, Any] = {"compiled_memory_bytes": sum(memory.values()), "compiled_memory": memory}
    if compiled.traffic:
        moved, report["overlapped_share"] = compiled.traffic
        report |= {"compiled_moved_bytes": sum(moved.values()), "compiled_moved": moved}
        report["fused_attention"] = ATTENTION in moved
        if ATTENTION not in moved:
            report["unfused"] = _why_unfused(workload)
    return report


def report_plan(**given: Any) -> None:
    chosen = _chosen(given)
    settings = ALL_PLAN_SETTINGS(**chosen)
    (machine, platform), steps = _machine(settings), settings.num_train_steps
    workload = replace(_workload(settings, chosen), platform=platform)
    asked = make_plan(settings.mesh_shape, settings.layout, machine.devices)
    _check(asked, workload, machine)
    best = ranked(workload, machine, asked.mesh if settings.mesh_shape else None)
    result = best[0] if asked.is_provisional else estimate(workload, asked, machine)
    result.plan.warn_of_idle_axes()
    if not settings.mesh_shape:  # each mesh once, with its best layout
        best = [each for place, each in enumerate(best) if all(each.plan.mesh != b.plan.mesh for b in best[:place])]
    best, compiled = best[: settings.top], _compiled(workload, result, machine) if settings.compile else {}
    if settings.json:
        report: dict[str, Any] = {"parameters": result.parameters, "encoder_parameters": result.encoder_parameters}
        report["trained_parameters"] = result.trained_parameters
        report |= {"device": machine.name, "devices": machine.devices, "platform": platform, **_as_json(result, steps)}
        print(json.dumps(report | compiled | {"best": [_as_json(each, steps) for each in best]}))
    else:
        say("\n".join(_describe(result, workload, machine, steps, compiled)))
        if len(best) > 1 or best[0].flags != result.flags:
            say("\n".join(["", "The best meshes and layouts:", *_table(best)]))
        if machine.kind != "cpu":
            say("\nNo figure for an accelerator has been checked on real hardware.")
    if not result.fits:
        warn(shortfall(workload, result, machine))
    elif compiled and compiled["compiled_memory_bytes"] > (room := machine.usable_bytes(platform)):
        warn(f"by the compiler's count this does not fit in {in_bytes(room)}. Try --recompute or a smaller batch.")
