"""Joins LoRA's adapters with their base: merged for use, or side by side for training."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import google_crc32c
import numpy as np

from mtf_bert.config.lora import Lora, adapter_names
from mtf_bert.config.weight_record import Part
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.plain.weights import served_weights
from mtf_bert.weights.source import Adapter, Source, summarise

Tensors = Mapping[str, Stored]
Opener = Callable[..., Source]
"""Takes a source's name, and perhaps a config for one that has none."""
_MERGE_FIRST = "To start a new one, merge it first: mtf-bert convert SOURCE DEST --to huggingface."


def _merged_kernel(kernel: Stored, a: Stored, b: Stored, scale: float) -> np.ndarray:
    return kernel.read() + np.tensordot(a.read(), b.read() * np.float32(scale), 1)


def with_adapter(source: Source, lora: Lora, base_name: str, base: Callable[[], Tensors]) -> Source:
    """Returns the whole model of a `source` that holds only what LoRA trained."""

    @functools.cache
    def merged() -> Tensors:
        tensors = {**base(), **source.tensors()}
        for name in [name for name in tensors if adapter_names(name)[0] in tensors]:
            a, b = map(tensors.pop, adapter_names(name))
            tensors[name] = Stored(
                tensors[name].shape, functools.partial(_merged_kernel, tensors[name], a, b, lora.scale)
            )
        return tensors

    return replace(source, tensors=merged, adapter=Adapter(lora, base_name, base, source.tensors))


def _continued(source: Source, adapter: Adapter, lora: Lora) -> Tensors:
    """Returns what a run with `lora` takes over from an adapter. Its change to the model stays as it is."""
    own, weights = dict(adapter.own()), served_weights(source.config, {})
    if trained_whole := [name for name in own if name in weights and weights[name].place.is_in_encoder]:
        raise UserError(f"the adapter {source.name} also replaces {summarise(trained_whole)}. {_MERGE_FIRST}")
    for name, kernel in weights.items():
        a, b = adapter_names(name)
        if a in own and not lora.adapts(kernel):
            raise UserError(f"{source.name} has an adapter on {name}. Add that to --lora_targets. {_MERGE_FIRST}")
        if a in own and own[a].shape[-1] != lora.rank:
            raise UserError(
                f"{source.name} has adapters of rank {own[a].shape[-1]}. Use that --lora_rank. {_MERGE_FIRST}"
            )
        if b in own:
            own[b] = own[b].changed(own[b].shape, lambda x: x * np.float32(adapter.lora.scale / lora.scale))
    return own


def for_lora(source: Source, lora: Lora) -> Source:
    """Returns the first weights of a new run, with nothing merged. A source that is an adapter is trained on."""
    weights = served_weights(source.config, {})
    lora.check_targets(weights.values())
    if source.adapter:
        name, own, whole = source.adapter.base_name, _continued(source, source.adapter, lora), source.adapter.base()
    else:
        name, own, whole = source.pinned_name, {}, source.tensors()
    pooler = {name for name, each in weights.items() if each.place.part is Part.POOLER}
    lora = replace(lora, freezes_pooler=pooler <= whole.keys() - own.keys())
    base = {name: whole[name] for name, each in weights.items() if lora.freezes(each) and name in whole}
    return replace(source, tensors=lambda: {**whole, **own}, adapter=Adapter(lora, name, lambda: base, lambda: own))


def _checksum(values: np.ndarray) -> int:
    return google_crc32c.value(np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8))


def described(adapter: Adapter) -> dict[str, Any]:
    """Returns what a run keeps, so that it can find its base again, and tell that it is the same."""
    checksums = {name: _checksum(each.read()) for name, each in adapter.base().items()}
    return asdict(adapter.lora) | {"base": adapter.base_name, "checksums": checksums}


def with_base(source: Source, kept: Mapping[str, Any], description_path: str, open_source: Opener) -> Source:
    """Returns the whole model of a run's checkpoint. `kept` is what `described` gave."""
    name, checksums = kept["base"], kept["checksums"]
    fix = f'Put it back, or name a copy of it as "base" in {description_path}.'

    def changed(tensor: str) -> UserError:
        return UserError(f"this run holds only LoRA's adapters, and its base {name} has changed ({tensor}). {fix}")

    def checked(tensor: str, values: np.ndarray) -> np.ndarray:
        if _checksum(values) != checksums[tensor]:
            raise changed(tensor)
        return values

    @functools.cache
    def base() -> Tensors:
        try:
            tensors = open_source(name, source.config).tensors()
        except UserError as error:
            raise UserError(f"this run holds only LoRA's adapters, and its base has gone: {error}\n{fix}") from None
        if missing := [tensor for tensor in checksums if tensor not in tensors]:
            raise changed(missing[0])
        return {x: tensors[x].changed(tensors[x].shape, functools.partial(checked, x)) for x in checksums}

    lora = Lora(kept["rank"], kept["alpha"], tuple(kept["targets"]), kept["freezes_pooler"])
    return with_adapter(source, lora, name, base)
