"""The keys of tokenizer_config.json that say how a tokenizer is used, and those that need no reading."""

import re
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.foreign_keys import warn_of_unknown_keys
from mtf_bert.messages import UserError, quote
from mtf_bert.storage.structured import typed
from mtf_bert.tokenization.vocabulary import Options

OPTIONS = "tokenizer_config.json"
_FOLLOWED = """
    add_prefix_space added_tokens_decoder additional_special_tokens do_lower_case extra_special_tokens max_len
    model_input_names model_max_length model_specific_special_tokens padding_side split_special_tokens strip_accents
    tokenize_chinese_chars tokenizer_class truncation_side
""".split()  # noqa: SIM905
# These are about decoding, padding or where files lay, or repeat a last call's arguments. None changes a text's ids.
_HARMLESS = """
    backend chat_template clean_up_tokenization_spaces errors full_tokenizer_file is_local keep_accents legacy
    local_files_only max_length merges_file name_or_path pad_to_multiple_of pad_token_type_id processor_class
    sp_model_kwargs special_tokens_map_file stride tokenizer_file trim_offsets truncation_strategy unk_id use_fast
    use_default_system_prompt
    verbose vocab_file vocab_size
""".split()  # noqa: SIM905
# Only the tokenizers that `transformers` wrote in Python read these, so other values are named.
_USUAL_VALUES = {"do_basic_tokenize": True, "init_inputs": [], "never_split": []}
_USUAL_VALUES |= {"split_by_punct": False, "vocab_type": "spm"}
_WORD_PIECE_CLASS = re.compile(
    r"((Distil|Mobile|Squeeze|Conv|Retri)?Bert|Electra|MPNet|Funnel|LayoutLM|Lxmert|Realm|DPR\w+)Tokenizer(Fast)?"
)
_CLASS_WITHOUT_TYPES = re.compile(r"(DistilBert|(XLM)?Roberta|Camembert|MPNet)Tokenizer(Fast)?")


def is_generic(options: Mapping[str, Any]) -> bool:
    """Says whether the tokenizer's class takes its tokenizer.json as it is."""
    return bool(re.fullmatch("PreTrainedTokenizer(Fast)?|TokenizersBackend", str(options.get("tokenizer_class"))))


def check_options(options: Mapping[str, Any], has_only_list: bool, name: str) -> None:
    """Refuses a tokenizer that is code, and names the keys that are neither followed nor harmless."""
    class_name = str(options.get("tokenizer_class") or "BertTokenizer")
    is_plain = is_generic(options) or _WORD_PIECE_CLASS.fullmatch(class_name)
    if "Japanese" in class_name or (has_only_list and (options.get("auto_map") or not is_plain)):
        raise UserError(
            f"{name} splits words with code of its own, the tokenizer_class {quote(class_name)}, "
            "and mtf-bert runs only a tokenizer.json."
        )
    known = [*_FOLLOWED, *_HARMLESS, *(key for key in options if key.endswith("_token"))]
    known += [key for key, usual in _USUAL_VALUES.items() if options.get(key) == usual]
    warn_of_unknown_keys(options, known, f"the {OPTIONS} of {name}")


def _side(options: Mapping[str, Any], key: str, saved: Any) -> str:
    """`saved` is the setting of tokenizer.json, which counts if the key is absent."""
    side = typed(options, key, str, OPTIONS)
    if side is None and isinstance(saved, dict):
        side = str(saved.get("direction", "right")).lower()
    if side not in (None, "left", "right"):
        raise UserError(f"{OPTIONS} has {quote(side)} for {key}, which must be left or right. Correct it.")
    return side or "right"


def _gives_token_types(options: Mapping[str, Any]) -> bool:
    if names := typed(options, "model_input_names", list, OPTIONS):
        return "token_type_ids" in names
    if is_generic(options):  # its default lost them in `transformers` 5, which also began to write `backend`
        return "backend" not in options and options["tokenizer_class"] != "TokenizersBackend"
    return not _CLASS_WITHOUT_TYPES.fullmatch(str(options.get("tokenizer_class")))


def use_of(options: Mapping[str, Any], described: Mapping[str, Any]) -> Options:
    """`described` is the content of tokenizer.json."""
    return Options(
        truncation_side=_side(options, "truncation_side", described.get("truncation")),
        padding_side=_side(options, "padding_side", described.get("padding")),
        split_special_tokens=bool(typed(options, "split_special_tokens", int, OPTIONS)),
        token_types=_gives_token_types(options),
    )


def keys_of(use: Options, has_token_types: bool) -> dict[str, Any]:
    inputs = ["input_ids", "attention_mask"]
    if has_token_types and use.token_types:
        inputs.insert(1, "token_type_ids")
    keys: dict[str, Any] = {"model_input_names": inputs}
    for key in ("truncation_side", "padding_side", "split_special_tokens"):
        if getattr(use, key) != getattr(Options(), key):
            keys[key] = getattr(use, key)
    return keys
