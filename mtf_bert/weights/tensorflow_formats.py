"""Sources that are TensorFlow checkpoints: our runs, Google's BERT and `mesh_tensorflow.bert`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.heads import Head, heads_from_json, heads_to_json
from mtf_bert.config.variable_names import WORD_BIAS, WORDS
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.family import Family
from mtf_bert.families.google import google_naming, upstream_naming
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, warn
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.storage.structured import read_versioned, write_json
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import open_vocabulary, save_vocabulary
from mtf_bert.weights.source import OwnTask, Source

NOTES = "mtf_bert.json"
"""Beside a checkpoint in Google's format: what that format has no place for."""
_NOTES_FORMAT, _NOTES_VERSION = "mtf-bert google", 3
_UPSTREAM_VOCABULARY_MULTIPLE = 128


def _weights(prefix: str, with_state: bool = False) -> dict[str, Stored]:
    from mtf_bert.weights.checkpoint import checkpoint_weights

    return checkpoint_weights(prefix, with_state)


def is_other_vocabulary(vocabulary: Vocabulary | None, described: Mapping[str, Any]) -> bool:
    """Says whether vocab.txt differs from the vocabulary that the run was trained with."""
    return vocabulary is not None and described.get("vocabulary_digest") not in (None, vocabulary.digest())


def run_source(folder: RunFolder, prefix: str, with_state: bool = False) -> Source:
    described = folder.description() or {}
    vocabulary = open_vocabulary(folder.path, described) if described["casing"] else None
    if is_other_vocabulary(vocabulary, described):
        path = folder.file(run_folder.VOCABULARY)  # no error, since people do rename [unused] tokens
        warn(f"{path} has changed since the run trained with it. Tokens that have moved get others' weights.")
    heads = heads_from_json(folder.heads(prefix.rpartition("-")[2]))
    length, is_own = described["settings"].get("max_seq_length"), described.get("task") == "finetuning" and not heads
    return Source(
        prefix,
        BertConfig.from_dict(described["model"], folder.path),
        vocabulary,
        functools.cache(lambda: _weights(prefix, with_state)),
        heads,
        length,
        with_state,
        next((head.embedder for head in heads.values() if head.embedder), None),
        own_task=OwnTask(**described.get("own_task", {})) if is_own else None,
    )


def foreign_source(folder: str, prefix: str, config: BertConfig | None) -> Source:
    """`config` stands in where the folder has none."""
    if files.exists(files.join(folder, run_folder.CONFIG)):
        config = BertConfig.from_json_file(files.join(folder, run_folder.CONFIG))
    if config is None:
        raise UserError(f"there is no {run_folder.CONFIG} beside {prefix}. Give its config with --bert_config_file.")
    index = files.read(f"{prefix}.index")  # names are not compressed there, so a look needs no TensorFlow
    if b"block_0/" not in index:
        return _google_source(folder, prefix, config, index)
    if b"dense_1/" not in index:  # one of ours, away from its run folder
        return Source(prefix, config, open_vocabulary(folder, {}), lambda: _weights(prefix))
    return _upstream_source(folder, prefix, config)


def _google_source(folder: str, prefix: str, config: BertConfig, index: bytes) -> Source:
    heads: dict[str, Head] = {}
    notes = {}
    if files.exists(files.join(folder, NOTES)):
        notes = read_versioned(files.join(folder, NOTES), _NOTES_FORMAT, _NOTES_VERSION)
        config, heads = config.replace(**notes["model"]), heads_from_json(notes["heads"])
    elif own := [kind for kind, x in ARCHITECTURES.items() if x.google_scope and f"{kind}/output_".encode() in index]:
        heads = {own[0]: Head(own[0], ARCHITECTURES[own[0]].labels)}
    elif re.search(rb"\x00\x0b.output_bias", index, re.S):  # a name of 11 letters that shares none with the last
        (count,) = _weights(prefix)["output_bias"].shape
        kind = "classification" if count > 1 else "regression"
        heads = {kind: Head(kind, tuple(map(str, range(count))))}

    @functools.cache
    def tensors() -> Mapping[str, Stored]:
        return google_naming(heads).to_ours(_weights(prefix), weight_records(config, heads), prefix)

    return Source(prefix, config, open_vocabulary(folder, notes), tensors, heads, notes.get("max_seq_length"))


def _upstream_source(folder: str, prefix: str, config: BertConfig) -> Source:
    is_gelu = config.feedforward_intermediate_act == "gelu"
    config = config.replace(layer_norm_eps=1e-6, **({"hidden_act": "gelu_tanh"} if is_gelu else {}))

    @functools.cache
    def tensors() -> Mapping[str, Stored]:
        stored, size = _weights(prefix), config.vocab_size
        for name in stored.keys() & {WORDS, WORD_BIAS}:
            rows, *rest = stored[name].shape
            if rows == size + -size % _UPSTREAM_VOCABULARY_MULTIPLE:
                stored[name] = stored[name].changed((size, *rest), lambda values: values[:size])
        return upstream_naming(config).to_ours(stored, weight_records(config, {}), prefix)

    return Source(prefix, config, open_vocabulary(folder, {}), tensors)


def check_google(source: Source) -> None:
    Family().check(source.config, "Google's format")
    if any(head.modules for head in source.heads.values()):
        raise UserError(
            "Google's format can't hold a head that is made of pooling and dense modules. Hugging Face's can."
        )
    if not source.config.tie_word_embeddings and not source.heads:
        raise UserError("Google's format can't hold a model with tie_word_embeddings = False. Hugging Face's can.")


def write_google(source: Source, folder: str) -> list[str]:
    """Returns the names of the weights that the format has no place for."""
    from mtf_bert.weights.bundle import write_checkpoint

    config, tensors, naming = source.config, source.tensors(), google_naming(source.heads)
    write_checkpoint(
        files.join(folder, "bert_model.ckpt"), naming.to_theirs(tensors, weight_records(config, source.heads))
    )
    keys = config.in_googles_spelling()
    write_json(files.join(folder, run_folder.CONFIG), keys | {"hidden_act": keys["hidden_act"].removesuffix("_tanh")})
    stored = save_vocabulary(source.vocabulary, folder)
    notes = {
        "format": _NOTES_FORMAT,
        "format_version": _NOTES_VERSION,
        "model": {name: getattr(config, name) for name in ("hidden_act", "layer_norm_eps")},
        **stored,
        "casing": stored["casing"] or {},
        "max_seq_length": source.max_seq_length,
        "heads": heads_to_json(source.heads),
    }
    write_json(files.join(folder, NOTES), notes)
    return [name for name in tensors if not naming.their_name(name)]
