"""The vocabulary and casing of a Hugging Face model."""

import re
from collections.abc import Mapping
from typing import Any

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.decoding import SURROGATES
from mtf_bert.storage.structured import read_json
from mtf_bert.text.vocabulary import CONTINUATION, SPECIAL_TOKENS, Vocabulary, read_tokens
from mtf_bert.weights.hugging_face.finder import Finder, typed


def _word_pieces(model: Mapping[str, Any], path: str, name: str) -> list[str]:
    # Early releases of `tokenizers` wrote no type.
    kind = model.get("type", "WordPiece" if "max_input_chars_per_word" in model else None)
    ids = model.get("vocab")
    if kind != "WordPiece" or not isinstance(ids, dict):
        raise UserError(f"{name} has a {quote(kind)} tokenizer, and mtf-bert has only BERT's WordPiece.")
    if model.get("continuing_subword_prefix", CONTINUATION) != CONTINUATION or not set(SPECIAL_TOKENS[1:]) <= set(ids):
        raise UserError(f"{name} lacks BERT's {CONTINUATION} or its {', '.join(SPECIAL_TOKENS[1:])}, which we need.")
    for token, number in ids.items():
        if not isinstance(number, int) or not 0 <= number < 2 * len(ids) + 100_000 or SURROGATES.search(token):
            raise UserError(f"{path} is damaged: it gives {quote(token)} the id {quote(number)}. Fetch it again.")
    by_id = {number: token for token, number in ids.items()}
    if len(by_id) < len(ids):
        raise UserError(f"{path} is damaged: it gives two tokens one id. Fetch it again.")
    # No text gives a token that is empty or holds a space, and a vocab.txt could not list it.
    usable = {number: token for number, token in by_id.items() if re.fullmatch(r"[^ \t\r\n]+", token)}
    return [usable.get(number, f"[unused{number}]") for number in range(max(by_id) + 1)]


def _casing(keys: Mapping[str, Any], lower_case_key: str, file: str) -> dict[str, bool | None]:
    marks = {
        "lower_case": typed(keys, lower_case_key, int, file),
        "strip_accents": typed(keys, "strip_accents", int, file),
    }
    return {name: None if mark is None else bool(mark) for name, mark in marks.items()}


def _has_added_tokens(find: Finder, options: Mapping[str, Any], described: Mapping[str, Any], count: int) -> bool:
    """Each release of `transformers` lists them elsewhere. Special tokens are listed too, with ids below `count`."""
    by_id, listed = options.get("added_tokens_decoder"), described.get("added_tokens")
    ids = [*by_id] if isinstance(by_id, dict) else []
    ids += [each.get("id") for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    if any(re.fullmatch(r"\d{1,9}", str(each)) and int(each) >= count for each in ids):
        return True
    return bool((path := find("added_tokens.json")) and read_json(path))


def _lists_other_ids(path: str, tokens: list[str]) -> bool:
    """Whether a tokenizer.json gives some token another id than `tokens` do. One that can't be read does not."""
    try:
        ids = read_json(path)["model"]["vocab"]
    except (UserError, KeyError, TypeError):
        return False
    listed = {token: number for number, token in enumerate(tokens)}
    return isinstance(ids, dict) and any(listed.get(token) != number for token, number in ids.items())


def find_vocabulary(find: Finder, name: str, vocab_size: int) -> Vocabulary | None:
    options = read_json(path) if (path := find("tokenizer_config.json")) else {}
    casing = _casing(options, "do_lower_case", str(path))
    if "Japanese" in str(options.get("tokenizer_class")) or options.get("tokenize_chinese_chars") is False:
        raise UserError(f"{name} splits words in its own way, and mtf-bert has only BERT's standard tokenizer.")
    described: dict[str, Any] = {}
    listed, path = find("vocab.txt"), find("tokenizer.json")
    tokens = read_tokens(listed) if listed else []
    if listed and path and _lists_other_ids(path, tokens):
        warn(f"{name}: vocab.txt and tokenizer.json list different tokens. Using the second, as `transformers` does.")
        tokens = []
    if path and not tokens:
        described = read_json(path)
        tokens = _word_pieces(typed(described, "model", dict, path) or {}, path, name)
        if casing["lower_case"] is None:
            casing = _casing(typed(described, "normalizer", dict, path) or {}, "lowercase", path)
    if not tokens:
        return None
    if len(tokens) < vocab_size and _has_added_tokens(find, options, described, len(tokens)):
        warn(f"{name} has added tokens, which mtf-bert splits into word pieces like any other text.")
    if casing["strip_accents"] is None:  # as `transformers` has it
        casing["strip_accents"] = casing["lower_case"]
    return Vocabulary.of(tokens, **casing)
