"""Reads and writes PEFT's folder of a LoRA adapter."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.foreign_keys import require_values, warn_of_unknown_keys
from mtf_bert.config.heads import Head
from mtf_bert.config.lora import Lora, adapter_names
from mtf_bert.config.variable_names import POOLER, head_scope
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.family import Family, read_key
from mtf_bert.families.registry import family_for
from mtf_bert.families.stored import Stored, renamed
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_json, read_versioned, typed, write_json
from mtf_bert.tokenization.pretrained import Finder, find_vocabulary
from mtf_bert.tokenization.word_cutting import without_cutting
from mtf_bert.weights.adapters import Opener, Tensors, with_adapter
from mtf_bert.weights.hugging_face import head_keys
from mtf_bert.weights.hugging_face.sentence_model import open_folder, with_sentence_model, write_sentence_model
from mtf_bert.weights.hugging_face.tensor_files import in_safetensors, write_weights
from mtf_bert.weights.hugging_face.write_model import checked_family, write_tokenizer
from mtf_bert.weights.source import Source, summarise

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "mtf_bert_adapter.json"
"""What PEFT's files have no place for: the labels, and the length."""
_NOTES_FORMAT, _NOTES_VERSION = "mtf-bert adapter", 1
_START = "base_model.model."
_KINDS = {"SEQ_CLS": "classification", "TOKEN_CLS": "tagging", "QUESTION_ANS": "squad"}
_ONLY_VALUES = {"peft_type": "LORA", "use_dora": False, "lora_bias": False, "fan_in_fan_out": False}
_FOLLOWED = """
    alpha_pattern base_model_name_or_path init_lora_weights lora_alpha r rank_pattern revision task_type use_rslora
""".split()  # noqa: SIM905
# The tensors show what most of these chose. The rest are about training.
_HARMLESS = """
    auto_mapping bias ensure_weight_tying exclude_modules inference_mode layers_pattern layers_to_transform
    lora_dropout megatron_core modules_to_save peft_version qalora_group_size target_modules
""".split()  # noqa: SIM905


def _by_pattern(keys: Mapping[str, Any], key: str, module: str, default: float) -> float:
    for pattern, value in (typed(keys, key, dict, CONFIG) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return read_key({key: value}, key, 1.0, above=0)
        except re.error:
            raise UserError(f"{CONFIG} has {quote(pattern)} in {key}, which is no pattern. Correct it.") from None
    return default


def _part_of_b(part: int, parts: int, shape: tuple[int, ...], factor: float, values: np.ndarray) -> np.ndarray:
    return np.split(values.astype(np.float32).T, parts, 1)[part].reshape(shape) * np.float32(factor)


def _a_as_ours(shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).T.reshape(shape)


def _take_adapters(stored: dict[str, Stored], keys: Mapping[str, Any], base: Source, lora: Lora) -> dict[str, Stored]:
    """Removes each pair of matrices from `stored`, and returns them under our names, all for the scale of `lora`."""
    family, weights, found = family_for(base.config), weight_records(base.config, {}), dict[str, Stored]()
    modules = family.naming({}, False).fused(weights) | family.naming({}, False, in_memory=True).fused(weights)
    for name in [name for name in stored if name.endswith(".lora_A.weight")]:
        module = name.removesuffix(".lora_A.weight")
        kernels = [weights[each] for each in modules.get(f"{module.removeprefix(family.prefix)}.weight", ())]
        if not kernels or not kernels[0].inputs or f"{module}.lora_B.weight" not in stored:
            continue
        a, b = stored.pop(name), stored.pop(f"{module}.lora_B.weight")
        rank, inputs = a.shape[0], tuple(size for _, size in kernels[0].inputs)
        width = sum(each.size for each in kernels) // math.prod(inputs)
        if (a.shape, b.shape) != ((rank, math.prod(inputs)), (width, rank)):
            raise UserError(f"the adapter of {module} does not fit {base.name}. Correct base_model_name_or_path.")
        alpha = _by_pattern(keys, "alpha_pattern", module, lora.alpha)
        factor = alpha / (math.sqrt(rank) if keys.get("use_rslora") else rank) / lora.scale
        for part, kernel in enumerate(kernels):
            down, up = (each.shape for each in replace(lora, rank=rank).matrices(kernel))
            ours_a = a.changed(down, functools.partial(_a_as_ours, down))
            ours_b = b.changed(up, functools.partial(_part_of_b, part, len(kernels), up, factor))
            found |= zip(adapter_names(kernel.name), (ours_a, ours_b), strict=True)
    return found


def _checked_keys(path: str) -> dict[str, Any]:
    keys = read_json(path)
    require_values(keys, _ONLY_VALUES, path)
    if str(keys.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        raise UserError(f"{path} has an init_lora_weights that changes the base. Merge it in PEFT: merge_and_unload().")
    for key in ("layer_replication", "alora_invocation_tokens"):
        if keys.get(key):
            raise UserError(f"{path} has {key}, which is more than plain LoRA. Use PEFT for this adapter.")
    unset = [key for key, value in keys.items() if not value]
    warn_of_unknown_keys(keys, [*_ONLY_VALUES, *_FOLLOWED, *_HARMLESS, *unset], path)
    return keys


def _open_base(keys: Mapping[str, Any], path: str, open_source: Opener) -> Source:
    name, revision = (typed(keys, key, str, path) for key in ("base_model_name_or_path", "revision"))
    if not name:
        raise UserError(f"{path} names no base_model_name_or_path. Write there the model that it was trained on.")
    try:
        return open_source(f"{name}@{revision}" if revision and not files.exists(name) else name)
    except UserError as error:
        raise UserError(
            f"this adapter's base can't be opened: {error}\nCorrect base_model_name_or_path in {path}."
        ) from None


def _with_head(base: Source, kind: str, whole: Tensors, notes: Mapping[str, Any], name: str) -> Source:
    """The weights say how many outputs there are. Their names are in our notes, or else in the base."""
    layer = family_for(base.config).naming({kind: Head(kind, ())}, False).their_name(f"{head_scope(kind)}/kernel")
    if layer is None or layer not in whole:
        raise UserError(f"{name} lacks {layer}, the head that its task_type calls for. Save it with modules_to_save.")
    count, own = whole[layer].shape[0], base.heads.get(kind)
    head = head_keys.read_head(notes, kind, count, NOTES)
    if own and not notes and len(own.labels) == count:
        head = own
    has_bias = layer.replace(".weight", ".bias") in whole
    config = base.config if has_bias == base.config.heads_have_bias else base.config.replace(head_bias=has_bias)
    return replace(base, config=config, heads={head.kind: head}, head_fault="", embedder=None, embedder_fault="")


def adapter_source(name: str, find: Finder, open_source: Opener) -> Source:
    path, weights = find(CONFIG), find(WEIGHTS)
    if not (path and weights):
        raise UserError(f"{name} has no {WEIGHTS}. Save the adapter again in PEFT, with safe_serialization=True.")
    keys, notes = _checked_keys(path), read_versioned(x, _NOTES_FORMAT, _NOTES_VERSION) if (x := find(NOTES)) else {}
    base = _open_base(keys, path, open_source)
    if base.adapter:
        raise UserError(
            f"the base of {name} is a run with LoRA. Merge it: mtf-bert convert BASE DEST --to huggingface."
        )
    lora = Lora(read_key(keys, "r", 8, at_least=1), read_key(keys, "lora_alpha", 8.0, above=0))
    stored = renamed(in_safetensors(weights), rf"^{re.escape(_START)}|(?<=\.)base_layer\.", "")
    own, family = _take_adapters(stored, keys, base, lora), family_for(base.config)
    whole, source = renamed(stored, f"^{re.escape(family.prefix)}", ""), base
    if kind := _KINDS.get(str(keys.get("task_type"))):
        source = _with_head(base, kind, whole, notes, name)
    records = weight_records(source.config, source.heads)
    own |= family.naming(source.heads, False).to_ours(whole, records, name)
    if unknown := own.keys() & whole.keys():
        raise UserError(f"{name} holds {summarise(unknown)}, which mtf-bert can't apply. Merge the adapter in PEFT.")
    if vocabulary := find_vocabulary(find, name, base.config.vocab_size, None, family.model_type):
        is_cut = notes.get(head_keys.WHOLE_WORDS) is not None
        source = replace(source, vocabulary=without_cutting(vocabulary) if is_cut else vocabulary)
    length = notes.get(head_keys.TRAINED_LENGTH) or source.max_seq_length
    source = replace(source, name=name, tensors=lambda: own, max_seq_length=length, commit=None)
    source = with_sentence_model(source, open_folder(name, find), notes)
    return with_adapter(source, lora, base.pinned_name, base.tensors)


def _joined_adapter(own: Tensors, kernels: list[str], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns A and B of a layer that holds the `kernels` side by side. Each part's adapter has ranks of its own."""
    downs, ups = [], []
    for part, (a, b) in enumerate(map(adapter_names, kernels)):
        if a in own:
            rank = own[a].shape[-1]
            downs.append(own[a].read().reshape(-1, rank).T)
            around = [(part * width, (len(kernels) - 1 - part) * width), (0, 0)]
            ups.append(np.pad(own[b].read().reshape(rank, width).T, around))
    return np.ascontiguousarray(np.concatenate(downs)), np.ascontiguousarray(np.concatenate(ups, 1))


def _whole_tensors(source: Source, family: Family, heads: Mapping[str, Head]) -> dict[str, Stored]:
    """Returns what PEFT saves whole. It takes a pooler outside the encoder for a part of the head, even if frozen."""
    assert source.adapter
    naming, own = family.naming(heads, bool(heads)), source.adapter.own()
    if not heads:
        return {}
    reads_pooler = any(ARCHITECTURES[head.kind].problem_type for head in heads.values())
    kept = {}
    for name, each in source.tensors().items():
        theirs = naming.their_name(name)
        is_read = theirs and (reads_pooler or not name.startswith(POOLER))
        if theirs and is_read and (name in own or not theirs.startswith(family.prefix)):
            kept[name] = each
    tensors = naming.to_theirs(kept, weight_records(source.config, heads))
    for name, head in heads.items():
        if head.kind == "tagging" and (kernel := naming.their_name(f"{head_scope(name)}/kernel")):
            zeros = np.zeros(len(head.labels), np.float32)  # PEFT's tagger has a bias, even where Llama's had none
            tensors.setdefault(kernel.removesuffix("weight") + "bias", Stored(zeros.shape, zeros.copy))
    return tensors


def write_adapter(source: Source, folder: str) -> list[str]:
    """Writes a source with an adapter, and at most one head. Returns the names of the weights that were left out."""
    assert source.adapter
    (lora, base_name, _, read_own), family = source.adapter, checked_family(source)
    own, heads = read_own(), {name: each for name, each in source.heads.items() if not each.modules}
    naming, weights = family.naming(heads, bool(heads), in_memory=True), weight_records(source.config, heads)
    tensors, ranks = _whole_tensors(source, family, heads), {}
    modules_to_save = {x.rpartition(".")[0] if x.startswith(family.prefix) else x.partition(".")[0] for x in tensors}
    written = {name for name in own if naming.their_name(name) in tensors}
    for theirs, kernels in naming.fused(weights).items():
        if adapted := {name for kernel in kernels for name in adapter_names(kernel) if name in own}:
            module, width = theirs.removesuffix(".weight"), math.prod(n for _, n in weights[kernels[0]].outputs)
            for letter, values in zip("AB", _joined_adapter(own, kernels, width), strict=True):
                tensors[f"{module}.lora_{letter}.weight"] = Stored(values.shape, values.copy)
            ranks[module] = tensors[f"{module}.lora_A.weight"].shape[0]
            written |= adapted
    write_weights(renamed(tensors, "^", _START), folder, WEIGHTS)
    head = next(iter(heads.values()), None)
    endings = {ARCHITECTURES[kind].ending: task for task, kind in _KINDS.items()}
    is_local = files.is_remote(base_name) or base_name == files.absolute(base_name)
    repository, _, commit = (base_name, "", "") if is_local else base_name.partition("@")
    if is_local and not files.exists(files.join(base_name, "config.json")):
        warn(f"PEFT can't open the base, {base_name}. Convert it --to huggingface, and name that in {CONFIG}.")
    elif is_local:
        warn(f"{CONFIG} names your folder {base_name}. Before you publish it, write the base's name on the hub there.")
    other_ranks = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    keys = {
        "peft_type": "LORA",
        "task_type": endings[ARCHITECTURES[head.kind].ending] if head else "FEATURE_EXTRACTION",
        "base_model_name_or_path": repository,
        "revision": commit or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: rank * lora.scale for module, rank in other_ranks.items()},
        "target_modules": sorted(ranks),
        "modules_to_save": sorted(modules_to_save) or None,
    }
    write_json(files.join(folder, CONFIG), keys)
    notes = {"format": _NOTES_FORMAT, "format_version": _NOTES_VERSION, head_keys.TRAINED_LENGTH: source.max_seq_length}
    write_json(files.join(folder, NOTES), notes | (head_keys.head_keys(head) if head else {}))
    if source.vocabulary:
        write_tokenizer(source, head, folder)
    written |= {*write_sentence_model(source, folder)}
    return [name for name in own if name not in written]
