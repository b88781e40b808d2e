"""`mtf-bert plan`: what a job would cost, and the best meshes and layouts for it."""

import json
import math
from dataclasses import replace
from typing import Any

from mtf_bert.config.bert_config import check_length
from mtf_bert.config.declare import parse_values, plain_key, spellings
from mtf_bert.config.planning import PlanSettings
from mtf_bert.config.presets import PRESETS
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.families.registry import read_config
from mtf_bert.layout.notation import parse_mesh, processor_count
from mtf_bert.layout.plan import Plan, make_plan
from mtf_bert.layout.topology import check_fits
from mtf_bert.messages import UserError, say, warn
from mtf_bert.planner.estimate import Estimate, estimate
from mtf_bert.planner.machines import Machine, find_machine
from mtf_bert.planner.search import ranked
from mtf_bert.planner.workload import Workload
from mtf_bert.runs.auto_layout import in_bytes, shortfall, workload_of
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_yaml
from mtf_bert.weights.finding import open_source

_COSTLY_AND_NOT_READ = ("init_checkpoint", "freeze", "max_optimized_variable_size", "masking_strategy")


def _settings(given: dict[str, Any]) -> PlanSettings:
    """Returns the settings of `plan`. `config` may be the YAML file of a pre-training run."""
    path = given.pop("config", None)
    in_file = read_yaml(path) if path else {}
    only_for_training = set(map(plain_key, in_file)) & spellings(PretrainSettings).keys()
    only_for_training -= spellings(PlanSettings).keys()
    if left_out := [name for name in _COSTLY_AND_NOT_READ if name in only_for_training]:
        warn(f"the plan takes no account of {', '.join(left_out)} in {path}, which may change the costs.")
    planned = {key: value for key, value in in_file.items() if plain_key(key) not in only_for_training}
    own = parse_values(PlanSettings, planned, source=path) | parse_values(PlanSettings, given)
    if only_for_training and "bert_config_file" not in own:
        warn(f"{path} names no model, so this plan is for base, unlike the run. Name one with --model.")
    return PlanSettings(**own)


def _workload(settings: PlanSettings) -> Workload:
    name = settings.bert_config_file
    is_folder = files.is_folder(name) and name not in PRESETS
    config = open_source(name).config if is_folder else read_config(name)[0]
    config = config.replace(vocab_size=settings.vocab_size or config.vocab_size)
    check_length(config, settings.max_seq_length, "Use a shorter --max_seq_length, or raise it in the config")
    return workload_of(settings, config)


def _machine(settings: PlanSettings) -> Machine:
    machine, count = find_machine(settings.accelerator)
    if count and settings.num_devices not in (None, count):
        raise UserError(f"{settings.accelerator} has {count} devices, not {settings.num_devices}. Drop --num_devices.")
    by_mesh = 1 if machine.kind == "cpu" else processor_count(parse_mesh(settings.mesh_shape or ""))
    memory = settings.memory_gb * 1e9 if settings.memory_gb else machine.memory
    return replace(machine, devices=count or settings.num_devices or by_mesh, memory=memory)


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


def _as_json(result: Estimate) -> dict[str, Any]:
    return {
        "mesh_shape": result.plan.mesh_shape,
        "layout": result.plan.layout,
        "fits": result.fits,
        "memory_bytes": round(result.bytes_held),
        "memory": {part: round(size) for part, size in result.memory._asdict().items()},
        "bytes_sent": result.bytes_sent,
        "step_seconds": result.seconds,
        "sending_seconds": result.sending_seconds,
    }


def _describe(result: Estimate, workload: Workload, machine: Machine) -> list[str]:
    plan, tokens = result.plan, workload.train_batch_size * workload.max_seq_length
    parts = ", ".join(f"{part} {in_bytes(size)}" for part, size in result.memory._asdict().items())
    room = f", with room for {in_bytes(result.room)}" if math.isfinite(result.room) else ""
    sent = f"{in_bytes(result.bytes_sent)} by each processor" if result.bytes_sent else "nothing"
    if result.bytes_sent and plan.size > machine.devices:
        sent += ", if each had a device of its own"
    rows = {
        "Parameters": f"{result.parameters:,} ({result.encoder_parameters:,} in the encoder)",
        "Devices": f"{machine.devices} x {machine.name}",
        "Plan": f"--mesh_shape {plan.mesh_shape} --layout '{plan.layout}'",
        "Memory a device": f"{in_bytes(result.bytes_held)}{room}",
        "": parts,
        "Sent a step": sent,
        "Step time": f"about {_in_seconds(result.seconds)} ({result.sending_seconds / result.seconds:.0%} sending), "
        f"or {float(f'{tokens / result.seconds:.2g}'):,.0f} tokens a second",
    }
    return [f"{name:<17}{text}" for name, text in rows.items()]


def _table(results: list[Estimate]) -> list[str]:
    rows = [("Mesh", "Step", "Memory", "Sent", "Fits", "Layout")]
    for each in results:
        sizes = in_bytes(each.bytes_held), in_bytes(each.bytes_sent)
        fits = "yes" if each.fits else "no"
        rows.append(
            (each.plan.mesh_shape, _in_seconds(each.seconds), *sizes, fits, each.plan.layout or "nothing split")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def report_plan(**given: Any) -> None:
    settings = _settings(given)
    workload, machine = _workload(settings), _machine(settings)
    asked = make_plan(settings.mesh_shape, settings.layout, machine.devices)
    _check(asked, workload, machine)
    best = ranked(workload, machine, asked.mesh if settings.mesh_shape else None)
    result = best[0] if asked.is_provisional else estimate(workload, asked, machine)
    result.plan.warn_of_idle_axes()
    if not settings.mesh_shape:  # each mesh once, with its best layout
        best = [each for place, each in enumerate(best) if all(each.plan.mesh != b.plan.mesh for b in best[:place])]
    best = best[: settings.top]
    if settings.json:
        counts = {"parameters": result.parameters, "encoder_parameters": result.encoder_parameters}
        devices = {"device": machine.name, "devices": machine.devices}
        print(json.dumps(counts | devices | _as_json(result) | {"best": list(map(_as_json, best))}))
    else:
        say("\n".join(_describe(result, workload, machine)))
        if len(best) > 1 or best[0].plan != result.plan:
            say("\n".join(["", "The best meshes and layouts:", *_table(best)]))
        if machine.kind != "cpu":
            say("\nMemory and time on an accelerator are estimates on paper, never checked on real hardware.")
    if not result.fits:
        warn(shortfall(workload, result, machine))
