"""Reads Hugging Face models, from a folder or the hub."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import keys_to_carry
from mtf_bert.config.heads import Head
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.config.variable_names import DECODER, TRANSFORM, WORD_BIAS, WORDS, head_scope
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.family import Family
from mtf_bert.families.naming import Naming
from mtf_bert.families.registry import config_of
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, warn
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage.structured import read_json
from mtf_bert.tokenization.pretrained import Finder, find_vocabulary, read_options
from mtf_bert.tokenization.word_cutting import without_cutting
from mtf_bert.weights.hugging_face import head_keys
from mtf_bert.weights.hugging_face.sentence_model import open_folder, with_sentence_model
from mtf_bert.weights.hugging_face.sentence_settings import UnknownActivation
from mtf_bert.weights.hugging_face.tensor_files import TIED_OR_DERIVED, read_weights
from mtf_bert.weights.length import SHORTEST
from mtf_bert.weights.source import Source


def _heads(keys: Mapping[str, Any], family: Family, stored: Mapping[str, Stored], file: str) -> dict[str, Head]:
    count = head_keys.stated_count(keys, file)
    if not (kind := head_keys.head_kind(keys)) or ARCHITECTURES[kind].ending in family.lacked_heads:
        return {}
    # Where num_labels and id2label disagree, the weights tell which is stale.
    kernel = stored.get(family.naming({kind: Head(kind, ())}).their_name(f"{head_scope(kind)}/kernel") or "")
    if kernel and isinstance(named := keys.get("id2label"), dict) and kernel.shape[:1] == (len(named),):
        count = None
    head = head_keys.read_head(keys, kind, count, file)
    return {head.kind: head}


def _with_ties(stored: Mapping[str, Stored], naming: Naming, is_tied: bool) -> tuple[dict[str, Stored], bool]:
    """Returns one of each pair of tied tensors, and whether the tables are tied. Two that differ are not."""
    words, decoder, bias = (naming.whole_names.get(name, "") for name in (WORDS, DECODER, WORD_BIAS))
    kept = {key: each for key, each in stored.items() if not TIED_OR_DERIVED.search(key)}
    if own_bias := stored.get(decoder.removesuffix(".weight") + ".bias"):
        kept[bias] = own_bias
    if decoder in stored:
        kept.setdefault(words, stored[decoder])
        is_tied &= words not in stored or np.array_equal(stored[words].read(), stored[decoder].read(), equal_nan=True)
        kept |= {} if is_tied else {decoder: stored[decoder]}
    return kept, is_tied or decoder not in stored


def _own_length(trained: Any, limit: Any, config: BertConfig) -> int | None:
    """The peers go by the tokenizer's limit. One that is the model's whole room says nothing of training."""
    trained, limit = (x if isinstance(x, int) and SHORTEST <= x <= MAX_SEQ_LENGTH else None for x in (trained, limit))
    if limit in (None, trained):
        return trained
    return limit if limit < config.max_position_embeddings else None


def hugging_face_source(name: str, find_anywhere: Finder) -> Source:
    folder = open_folder(name, find_anywhere)
    find = folder.find_in_encoder
    path = find("config.json")
    if path is None:
        raise UserError(f"{name} has no config.json, which a Hugging Face model needs beside its weights.")
    keys = read_json(path) | dict(folder.settings.config_keys)
    family, config = config_of(keys, name)
    options = read_options(find, folder.settings.tokenizer_keys)
    options.setdefault("tokenizer_class", keys.get("tokenizer_class"))
    vocabulary = find_vocabulary(find, name, config.vocab_size, options, family.model_type)
    if vocabulary and keys.get(head_keys.WHOLE_WORDS) is not None:
        vocabulary = without_cutting(vocabulary)
    if vocabulary and config.pooling == "last" and config.pooling_skips_id is None and vocabulary.roles.pad:
        config = config.replace(pooling_skips_id=vocabulary.pad_id)  # `transformers` needs one to classify a batch
    stored = family.as_named(read_weights(find, name), keys)
    try:
        heads, head_fault = _heads(keys, family, stored, path), ""
    except UnknownActivation as error:
        heads, head_fault = {}, f"{error}\nRemove that key to get the head's raw outputs."
    naming = family.naming(heads, any(key.startswith(family.prefix) for key in stored))
    stored, is_tied = _with_ties(stored, naming, config.tie_word_embeddings)
    config = config.replace(tie_word_embeddings=is_tied)
    tensors = naming.to_ours(stored, weight_records(config, heads), name)
    if keys.get("decoder_bias") is False and f"{TRANSFORM}dense/kernel" in tensors and not heads:
        tensors.setdefault(WORD_BIAS, Stored((config.vocab_size,), lambda: np.zeros(config.vocab_size, np.float32)))
    if not (heads or head_fault):
        has_classifier = any(key.startswith(("classifier.", "qa_outputs.")) for key in tensors)
        head_fault = head_keys.unknown_head(keys, has_classifier, name)
    source = Source(
        name,
        config,
        vocabulary,
        lambda: tensors,
        heads,
        _own_length(keys.get(head_keys.TRAINED_LENGTH), options.get("model_max_length"), config),
        head_fault=head_fault,
        carried_keys=keys_to_carry(keys),
    )
    if heads and folder.fault and not folder.modules:
        warn(f"any prompt or activation of this head is unknown: {folder.fault.splitlines()[0]}")
    return with_sentence_model(source, folder, keys)
