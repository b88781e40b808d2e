"""Keys that other libraries write into a config: those that don't matter here, and those that we must refuse."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.messages import UserError, quote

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
    use_bfloat16 use_cache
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
    "pruned_heads": {},
}
_ACTIVATION_NAMES = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}


def without_foreign_keys(keys: Mapping[str, Any], source: str) -> dict[str, Any]:
    kept = {}
    for key, value in keys.items():
        if key in _ONLY_VALUE:
            if value is not None and value != _ONLY_VALUE[key]:
                raise UserError(f"{source}: {key} is {quote(value)}, and mtf-bert builds only {_ONLY_VALUE[key]!r}.")
        elif key in ("hidden_act", "feedforward_intermediate_act", "transform_activation") and isinstance(value, str):
            kept[key] = _ACTIVATION_NAMES.get(value, value)
        elif key not in _IGNORED and not key.startswith(("_", "mtf_bert_")):
            kept[key] = value
    return kept


def changes_the_model(key: str) -> bool:
    return key in _ONLY_VALUE
