"""From a path or a hub name to a source."""

import functools
import os
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.presets import PRESETS
from mtf_bert.families.registry import as_preset_name, config_of, read_config
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, suggest, warn
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.storage.structured import read_json
from mtf_bert.tokenization.vocabulary_files import read_vocabulary
from mtf_bert.weights.adapters import with_base
from mtf_bert.weights.hugging_face import peft
from mtf_bert.weights.hugging_face.finder import WEIGHTS, WEIGHTS_INDEX, Hub, in_folder
from mtf_bert.weights.hugging_face.read_model import hugging_face_source
from mtf_bert.weights.hugging_face.sentence_modules import MODULES
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import foreign_source, run_source

ONNX_DESCRIPTION = "mtf_bert_onnx.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_WEIGHT_FILES = (WEIGHTS, WEIGHTS_INDEX)
_PART_OF_A_CHECKPOINT = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def _only_or_latest_checkpoint(folder: str) -> str | None:
    prefixes = [name.removesuffix(".index") for name in files.names_in(folder) if name.endswith(".index")]
    if len(prefixes) > 1 and not files.exists(files.join(folder, run_folder.CHECKPOINT_LIST)):
        raise UserError(f"{folder} holds several checkpoints. Name one, such as {files.join(folder, prefixes[-1])}.")
    if len(prefixes) == 1:
        return files.join(folder, prefixes[0])
    return RunFolder(folder).latest_checkpoint()


def open_run(folder: RunFolder, prefix: str, with_state: bool = False) -> Source:
    """Returns a run's checkpoint as a whole model, with any adapters merged into their base."""
    source, lora = run_source(folder, prefix, with_state), (folder.description() or {}).get("lora")
    return with_base(source, lora, folder.file(run_folder.DESCRIPTION), open_source) if lora else source


def _open_base(name: str) -> Source:
    """An adapter that named itself, or a ring of them, would be opened for ever."""
    if files.is_folder(name) and _is_adapter(files.names_in(name)):
        raise UserError(f"{name} is an adapter too. Merge it: mtf-bert convert BASE DEST --to huggingface.")
    return _find(name, None, may_be_adapter=False)


def _is_adapter(names: Collection[str]) -> bool:
    return peft.CONFIG in names and not {*_WEIGHT_FILES} & set(names)


def _in_folder(folder: str, config: BertConfig | None) -> Source:
    run, names = RunFolder(folder), files.names_in(folder)
    if run.description():
        if prefix := run.latest_checkpoint():
            return open_run(run, prefix)
        raise UserError(f"the run in {folder} has saved no checkpoint yet.")
    if ONNX_DESCRIPTION in names:
        raise UserError(f"{folder} is an ONNX export, which can only be run. Name the model that it was made from.")
    if _is_adapter(names):
        return peft.adapter_source(folder, in_folder(folder), _open_base)
    if ("config.json" in names and run_folder.CONFIG not in names) or {*_WEIGHT_FILES, MODULES} & set(names):
        return hugging_face_source(folder, in_folder(folder))
    if prefix := _only_or_latest_checkpoint(folder):
        return foreign_source(folder, prefix, config)
    raise UserError(f"{folder} holds no model: no run.json, no config.json and no checkpoint. Check the path.")


def open_source(name: str, config: BertConfig | None = None) -> Source:
    """`config` is used only for a checkpoint that comes without one."""
    source = _find(name, config)

    def finite(tensor: str, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise UserError(f"{tensor} in {source.name} holds NaN or infinity. Use an earlier checkpoint.")
        return values

    def tensors() -> dict[str, Stored]:
        return {key: x.changed(x.shape, functools.partial(finite, key)) for key, x in source.tensors().items()}

    return replace(source, tensors=tensors)


def _find(name: str, config: BertConfig | None, may_be_adapter: bool = True) -> Source:
    path = files.absolute(name)
    folder, last = os.path.split(path)
    if files.is_folder(path):
        return _in_folder(path, config)
    if files.is_folder(folder) and (last == "latest" or (last in _WEIGHT_FILES and files.exists(path))):
        return _in_folder(folder, config)
    prefix = _PART_OF_A_CHECKPOINT.sub("", path)
    if files.exists(f"{prefix}.index"):
        run = RunFolder(folder)
        return open_run(run, prefix) if run.description() else foreign_source(folder, prefix, config)
    if last == "best" and (run := RunFolder(folder)).description():
        if best := run.best_checkpoint():
            return open_run(run, best)
        raise UserError(f"the run in {folder} keeps no best checkpoint. Train with --best_metric, or name {folder}.")
    if files.exists(path):
        raise UserError(
            f"{name} is not a model that mtf-bert reads. Name the folder that holds the weights and config."
        )
    if _HUB_NAME.fullmatch(name) and ".ckpt" not in name and last != "latest":
        hub = Hub(name)
        is_adapter = may_be_adapter and hub.has_only(peft.CONFIG, "config.json")
        source = peft.adapter_source(name, hub, _open_base) if is_adapter else hugging_face_source(name, hub)
        return replace(source, commit=hub.commit)
    raise UserError(f"there is no run folder, model folder or checkpoint at {name}. Check the path.")


def find_config(name: str) -> BertConfig:
    """Returns the config of a preset, a config file, a folder or a model on the hub, whose weights are not fetched."""
    if files.is_folder(name) and name not in PRESETS:
        return open_source(name).config
    is_file = files.exists(name) or name.endswith(".json")
    if is_file or as_preset_name(name) in PRESETS or not _HUB_NAME.fullmatch(name):
        return read_config(name)[0]
    try:
        path = Hub(name)("config.json")
    except UserError as error:
        raise UserError(f"{error}{suggest(name, PRESETS)}") from None
    if path is None:
        raise UserError(f"{name} has no config.json on the Hugging Face hub. Name a model that has one, or a preset.")
    return config_of(read_json(path), name)[1]


def with_vocabulary(source: Source, path: str | None, lower_case: bool | None, strip_accents: bool | None) -> Source:
    """A vocabulary or a casing that the user gives replaces the source's."""
    vocabulary = source.vocabulary and source.vocabulary.with_casing(lower_case, strip_accents)
    if path:
        if vocabulary and lower_case is None:
            lower_case, strip_accents = vocabulary.casing.values()
        given = read_vocabulary(path, lower_case, strip_accents, has_weights=True)
        if vocabulary is None:
            vocabulary = given
        elif not vocabulary.is_listed_by(given):
            vocabulary = replace(given, options=vocabulary.options)
    if vocabulary and source.vocabulary and not path and vocabulary.casing != source.vocabulary.casing:
        warn(f"{source.name} seems to expect {source.vocabulary.casing}, and the flags give {vocabulary.casing}.")
    if vocabulary and len(vocabulary) > source.config.vocab_size:
        raise UserError(
            f"the vocabulary has {len(vocabulary)} tokens, but {source.name} has a vocab_size of "
            f"{source.config.vocab_size}. Use the model's own vocabulary."
        )
    return replace(source, vocabulary=vocabulary)
