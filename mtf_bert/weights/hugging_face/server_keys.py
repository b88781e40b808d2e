"""Keys of config.json that `transformers` has defaults for, but that Text Embeddings Inference must be given."""

from typing import Any

from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.heads import Head
from mtf_bert.tokenization.vocabulary import Vocabulary


def server_keys(model_type: str, vocabulary: Vocabulary | None, head: Head | None) -> dict[str, Any]:
    """Returns those that the family does not write itself. None of them changes a result."""
    keys: dict[str, Any] = {}
    if model_type == "mpnet":
        keys["relative_attention_num_buckets"] = DISTANCE_BUCKETS
    if model_type == "qwen3" and vocabulary:
        keys["eos_token_id"] = (*vocabulary.template.after, vocabulary.pad_id)[0]
    if model_type == "modernbert":
        keys["initializer_cutoff_factor"] = 2.0
        if vocabulary and vocabulary.template.is_berts:
            first, last, _ = vocabulary.framing()
            keys |= {"bos_token_id": first, "cls_token_id": first, "eos_token_id": last, "sep_token_id": last}
        if head:
            keys["num_labels"] = len(head.labels)
    return keys
