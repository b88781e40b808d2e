"""The folder of an ONNX export, as a source with no weights to train from."""

import os
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import heads_from_json
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_versioned
from mtf_bert.tasks.inspection import EMBED
from mtf_bert.tokenization.vocabulary_files import TOKEN_LIST, open_vocabulary
from mtf_bert.weights.finding import ONNX_DESCRIPTION as DESCRIPTION
from mtf_bert.weights.source import Source

FORMAT, FORMAT_VERSION = "mtf-bert onnx", 2
MAIN_GRAPH, WEIGHTS = "model.onnx", "model.onnx_data"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def is_onnx_export(name: str) -> bool:
    return files.exists(files.join(files.absolute(name), DESCRIPTION))


def read_description(folder: str) -> dict[str, Any]:
    if files.is_remote(folder):
        raise UserError(f"an ONNX export must be on this machine. Copy {folder} here.")
    return read_versioned(os.path.join(folder, DESCRIPTION), FORMAT, FORMAT_VERSION)


def onnx_source(folder: str) -> Source:
    described = read_description(folder)
    vocabulary = open_vocabulary(folder, described)
    if vocabulary is None or len(vocabulary) != described["token_count"]:
        raise UserError(f"{folder}: {TOKEN_LIST} is missing, or is not the file that was exported. Copy it again.")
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
