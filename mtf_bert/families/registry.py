"""The model families, by their model_type in `transformers`."""

import re
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import warn_of_unknown_keys
from mtf_bert.config.presets import PRESETS
from mtf_bert.families.deberta import DebertaV2
from mtf_bert.families.distilbert import DistilBert
from mtf_bert.families.electra import ElectraFamily
from mtf_bert.families.eurobert import EuroBert
from mtf_bert.families.family import Family
from mtf_bert.families.gte import Gte
from mtf_bert.families.llama import Llama
from mtf_bert.families.megatron_bert import MegatronBert
from mtf_bert.families.modernbert import ModernBert
from mtf_bert.families.mpnet import MPNet
from mtf_bert.families.nomic_bert import NomicBert
from mtf_bert.families.qwen3 import Qwen3
from mtf_bert.families.roberta import Camembert, Roberta, XlmRoberta
from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.plain.weights import check_size
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_json, typed

FAMILIES = [
    Family(),
    DebertaV2(),
    ModernBert(),
    MPNet(),
    Roberta(),
    XlmRoberta(),
    Camembert(),
    MegatronBert(),
    DistilBert(),
    ElectraFamily(),
    NomicBert(),
    Gte(),
    EuroBert(),
    Llama(),
    Qwen3(),
]


def family_named(model_type: object, source: str) -> Family:
    for each in FAMILIES:
        if model_type in (each.model_type, *each.older_names):
            return each
    raise UserError(
        f"{source} is a {quote(model_type)} model. mtf-bert reads {', '.join(each.model_type for each in FAMILIES)}.\n"
        "Another needs a family of its own, and any layers that those lack: see docs/extending.md."
    )


def family_for(config: BertConfig, has_discriminator: bool = False) -> Family:
    """Returns the family that a model names, or else the first that claims it, or else BERT."""
    if config.family:
        return family_named(config.family, "this")
    return next((each for each in FAMILIES if each.claims(config, has_discriminator)), FAMILIES[0])


def as_preset_name(text: str) -> str:
    return text.lower().removeprefix("bert-").replace("-", "_")


def _checked_config(keys: Mapping[str, Any], source: str) -> BertConfig:
    config = BertConfig.from_dict(keys, source)
    check_size(config, source)
    return config


def read_config(name_or_path: str) -> tuple[BertConfig, bool]:
    """Returns the config in a file or preset, and whether it fixes the size of the vocabulary."""
    if files.exists(name_or_path) and not files.is_folder(name_or_path):
        keys = read_json(name_or_path)
        if keys.get("model_type") not in (None, "bert"):
            return config_of(keys, name_or_path)[1], True
        has_size = any(key.strip().lower() == "vocab_size" and value is not None for key, value in keys.items())
        return _checked_config(keys, name_or_path), has_size
    name = as_preset_name(name_or_path)
    if name not in PRESETS:
        raise UserError(
            f"--bert_config_file {name_or_path} is neither a file nor a preset.{suggest(name, PRESETS)}\n"
            f"Presets: {', '.join(PRESETS)}."
        )
    return BertConfig.preset(name), False


def _refuse_other_code(family: Family, keys: Mapping[str, Any], source: str) -> None:
    """No remote code ever runs. An auto_map is passed over only if it names the family's own classes."""
    starts = "|".join([family.class_name, *map(str.capitalize, family.older_names)])
    for auto, path in (typed(keys, "auto_map", dict, source) or {}).items():
        name = str(path).rpartition(".")[2]
        if auto.startswith("AutoModel") and not re.fullmatch(f"({starts})(Model|For[A-Z]\\w+)", name):
            raise UserError(
                f"{source} runs code of its own, {quote(name)} in its auto_map, which may not compute what "
                f"{family.class_name}Model does. If it does, remove auto_map from a copy of its config.json."
            )


def config_of(keys: Mapping[str, Any], source: str) -> tuple[Family, BertConfig]:
    """Reads the keys of a config.json of `transformers`."""
    family = family_named(keys.get("model_type", "bert"), source)
    _refuse_other_code(family, keys, source)
    if keys.get("quantization_config"):
        raise UserError(f"{source} has quantized weights (quantization_config). Use the model's float weights.")
    try:
        ours = family.to_config(keys)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    config = _checked_config(ours, source)
    warn_of_unknown_keys(keys, list(filter(family.knows, keys)), f"the config of {source}")
    return family, config if family_for(config) is family else config.replace(family=family.model_type)


def learns_next_sentence_unasked(config: BertConfig) -> bool:
    """The families that came after BERT dropped this task, so they take it up only when asked."""
    return family_for(config).has_next_sentence and not (config.position_offset or config.head_transform)
