"""The folder of an ONNX export, as a source with no weights to train from."""

import hashlib
import os
from collections.abc import Mapping
from typing import IO, Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import heads_from_json
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.decoding import read_text
from mtf_bert.storage.structured import read_json, read_versioned
from mtf_bert.tasks.inspection import EMBED
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import (
    MAX_CHARACTERS,
    TOKEN_LIST,
    TOKENIZER,
    open_vocabulary,
    parse_tokenizer,
)
from mtf_bert.weights.finding import ONNX_DESCRIPTION as DESCRIPTION
from mtf_bert.weights.source import Source

FORMAT, FORMAT_VERSION = "mtf-bert onnx", 2
MAIN_GRAPH, WEIGHTS = "model.onnx", "model.onnx_data"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_PIECES, _PIECE_BYTES = 256, 1024


def is_onnx_export(name: str) -> bool:
    return files.exists(files.join(files.absolute(name), DESCRIPTION))


def read_description(folder: str) -> dict[str, Any]:
    return read_versioned(os.path.join(folder, DESCRIPTION), FORMAT, FORMAT_VERSION)


def weights_digest(file: IO[bytes]) -> str:
    """Hashes evenly spaced pieces, which tells one model from another of its size without reading either whole."""
    digest, size = hashlib.sha256(), file.seek(0, os.SEEK_END)
    for piece in range(_PIECES):
        file.seek(size * piece // _PIECES)
        digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def _vocabulary_file(described: Mapping[str, Any]) -> str:
    return described["tokenizer"]["file"] if described.get("tokenizer") else TOKEN_LIST


def vocabulary_digests(folder: str, vocabulary: Vocabulary, described: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest for each file that the vocabulary is read from. No change of line ends alters it."""
    if not vocabulary.own:
        return {TOKEN_LIST: vocabulary.digest()}
    file = _vocabulary_file(described)
    text = read_text(os.path.join(folder, file), MAX_CHARACTERS)
    return {file: hashlib.sha256(text.strip().encode()).hexdigest()}


def _is_exported(vocabulary: Vocabulary, folder: str, described: Mapping[str, Any]) -> bool:
    if "vocabulary_digests" in described:
        return described["vocabulary_digests"] == vocabulary_digests(folder, vocabulary, described)
    if len(vocabulary) != described["token_count"]:
        return False
    # Version 1 has no digest, but its tokenizer.json repeats the list.
    if vocabulary.own or not os.path.exists(path := os.path.join(folder, TOKENIZER)):
        return True
    return vocabulary.ids == parse_tokenizer(read_json(path, MAX_CHARACTERS), path).get_vocab()


def onnx_source(folder: str) -> Source:
    described = read_description(folder)
    vocabulary = open_vocabulary(folder, described)
    if vocabulary is None or not _is_exported(vocabulary, folder, described):
        file = _vocabulary_file(described)
        raise UserError(f"{folder}: {file} is missing, or is not the file that was exported. Copy it again.")
    length = described["max_seq_length"]
    if described["format_version"] == 1 and not described["heads"]:  # it kept a folder's length with its embedder
        length = described.get("embedder", {}).get("max_seq_length") or length
    return Source(
        folder,
        BertConfig.from_dict(described["model"], folder),
        vocabulary,
        dict,
        heads_from_json(described["heads"]),
        length,
        embedder=described.get("embedder") and Embedder.from_json(described["embedder"]),
        embedder_fault="" if EMBED in described["graphs"] else f"{folder} was exported without its model's embeddings.",
    )
