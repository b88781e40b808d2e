"""Small Hugging Face folders, written without `transformers`."""

import json
from pathlib import Path

import numpy as np

from mtf_bert import BertConfig
from mtf_bert.config.presets import MODERN_BLOCK
from mtf_bert.families.llama import LLAMA_BLOCK
from mtf_bert.families.stored import Stored
from mtf_bert.plain.weights import weight_records
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from mtf_bert.weights.source import Source

TOKENS = [*SPECIAL_TOKENS, "[unused1]", "[", "]", "unused", "##1", "the", "cat", "sat", "on", "mat"]
MODERN = MODERN_BLOCK | {
    "attention_pattern": "global,local,local",
    "attention_window": 2,
    "rope_theta": 50,
    "local_rope_theta": 7,
    "use_bias": False,
    "norm_type": "layer_norm",
    "pooling": "mean",
}
DEBERTA = {"position_signal": "disentangled", "position_buckets": 6, "farthest_distance": 14, "type_vocab_size": 0}
DEBERTA |= {"pooler_activation": "gelu"}
QWEN = LLAMA_BLOCK | {"hidden_act": "silu", "use_pooler": False, "pooling": "last", "causal_attention": True}
QWEN |= {"attention_num_heads": 4, "num_key_value_heads": 2, "attention_head_size": 4, "normalize_queries_keys": True}
QWEN |= {"rope_type": "yarn", "rope_factor": 2, "rope_original_length": 16, "rope_amplitude": 1.1, "family": "qwen3"}


def random_source(heads=None, seed=0, vocabulary=None, **changes):
    vocabulary, draw = vocabulary or Vocabulary.of(TOKENS), np.random.default_rng(seed)
    sizes = {"d_model": 8, "num_blocks": 1, "attention_num_heads": 2, "feedforward_intermediate_size": 12}
    config = BertConfig(len(vocabulary), max_position_embeddings=64, type_vocab_size=2, **sizes).replace(**changes)
    tensors = {
        name: Stored(weight.shape, draw.normal(name.endswith("scale"), 0.5, weight.shape).astype(np.float32).copy)
        for name, weight in weight_records(config, heads or {}).items()
        if not name.startswith("discriminator")
    }
    return Source("random", config, vocabulary, lambda: tensors, heads or {})


def write_model(folder, heads=None, seed=0, vocabulary=None, **changes):
    Path(folder).mkdir()
    write_hugging_face(random_source(heads, seed, vocabulary, **changes), str(folder))
    return folder


def change_json(path, **keys):
    Path(path).write_text(json.dumps((json.loads(Path(path).read_text()) if Path(path).exists() else {}) | keys))


def add_modules(folder, *kinds, **options):
    """Makes a folder one of sentence-transformers, with these modules after its encoder."""
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    listed = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(zip(["Transformer", *kinds], paths, strict=True))
    ]
    for path in paths[1:]:
        Path(folder, path).mkdir()
    if "Pooling" in kinds:
        change_json(Path(folder, "1_Pooling/config.json"), embedding_dimension=8, pooling_mode="mean")
    Path(folder, "modules.json").write_text(json.dumps(listed))
    change_json(Path(folder, "config_sentence_transformers.json"), **options)
    return folder


def remove_keys(path, *keys):
    Path(path).write_text(json.dumps({k: v for k, v in json.loads(Path(path).read_text()).items() if k not in keys}))


def exported_model(folder, source):
    """Writes a source as ONNX, which loads far sooner than a model on a mesh."""
    from mtf_bert.export.onnx_model import write_onnx

    Path(folder).mkdir()
    write_onnx(source, folder, False)
    return folder
