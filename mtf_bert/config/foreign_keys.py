"""Keys that other libraries write into a model's folder. Each is followed, known to be harmless, or named.

A reader lists the keys that it knows. It refuses the others where the peer would act on them, and warns of them where
the peer ignores them too.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mtf_bert.messages import UserError, printable, quote, warn

_IGNORED = frozenset(
    """
    architectures attn_implementation bad_words_ids begin_suppress_tokens bos_token_id chunk_size_feed_forward
    classifier_dropout cross_attention_hidden_size decoder_start_token_id directionality diversity_penalty do_sample
    dtype early_stopping encoder_no_repeat_ngram_size eos_token_id eos_token_ids exponential_decay_length_penalty
    finetuning_task forced_bos_token_id forced_eos_token_id gradient_checkpointing id2label label2id length_penalty
    max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences
    output_attentions output_hidden_states output_past output_scores pad_token_id pooler_fc_size
    pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type prefix problem_type
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate sbert_ce_default_activation_function
    sentence_transformers sep_token_id suppress_tokens task_specific_params temperature tf_legacy_loss
    tie_encoder_decoder tokenizer_class top_k top_p torch_dtype torchscript transformers_version typical_p
    null_score_diff_threshold use_bfloat16 use_cache
    auto_map transformers.js_config cls_token_id experts_implementation mask_token_id name_or_path unk_token_id
    attention_num_key_heads attention_key_head_size attention_num_value_heads attention_value_head_size
    """.split()  # noqa: SIM905
)
# Any other value would describe a model that is not ours.
_ONLY_VALUE = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "is_causal": False,
    "pruned_heads": {},
    "per_layer_config": {},
    "transformers_weights": "model.safetensors",
}
# A converted model has these anew, or in another form.
_NOT_CARRIED = frozenset(
    """
    architectures auto_map decoder_bias dtype id2label label2id name_or_path num_labels problem_type
    sbert_ce_default_activation_function sentence_transformers tokenizer_class
    torch_dtype transformers_version transformers_weights
    """.split()  # noqa: SIM905
)
NEEDS_A_LAYER = "Such a model needs a new layer: see docs/extending.md."
_ACTIVATION_NAMES = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
}


def _others(keys: Mapping[str, Any], known: Collection[str]) -> str:
    """Lists the keys that are not known. One that is null or private says nothing."""
    others = [key for key, value in keys.items() if key not in known and value is not None and key[:1] != "_"]
    return ", ".join(map(printable, others[:20])) + (", ..." if others[20:] else "")


def warn_of_unknown_keys(keys: Mapping[str, Any], known: Collection[str], file: str) -> None:
    if others := _others(keys, known):
        warn(f"{file} has keys that mtf-bert does not know, and does not use: {others}.")


def refuse_other_keys(keys: Mapping[str, Any], known: Collection[str], file: str) -> None:
    if others := _others(keys, known):
        raise UserError(f"{file} sets {others}, which mtf-bert does not have.")


def require_values(keys: Mapping[str, Any], only: Mapping[str, Any], file: str) -> None:
    """Refuses a key that is given, but not at the only value that we have."""
    for key, value in only.items():
        if keys.get(key) not in (None, value):
            raise UserError(f"{file}: {key} is {quote(keys[key])}, and mtf-bert builds only {value!r}. {NEEDS_A_LAYER}")


def without_foreign_keys(keys: Mapping[str, Any], source: str) -> dict[str, Any]:
    require_values(keys, _ONLY_VALUE, source)
    kept = {}
    for key, value in keys.items():
        if key.endswith(("_act", "_activation")) and not is_common(key) and isinstance(value, str):
            kept[key] = _ACTIVATION_NAMES.get(value, value)
        elif not is_common(key):
            kept[key] = value
    return kept


def is_common(key: str) -> bool:
    """Says whether any family's config.json may have this key beside those that give the encoder's shape."""
    return key in _IGNORED or key in _ONLY_VALUE or key.startswith(("_", "mtf_bert_"))


def changes_the_model(key: str) -> bool:
    return key in _ONLY_VALUE


def keys_to_carry(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that a converted model keeps. None holds a path of the machine that wrote them."""
    kept = {key: x for key, x in keys.items() if key not in _NOT_CARRIED and not key.startswith(("_", "mtf_bert_"))}
    return {key: x for key, x in kept.items() if not (isinstance(x, str) and re.match(r"[/~]|[A-Za-z]:[/\\]", x))}
