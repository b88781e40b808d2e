"""Reads users' vocab.txt and tokenizer.json, and keeps a vocabulary beside a run, records or an export."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer, models

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files
from mtf_bert.storage.decoding import SURROGATES, read_text
from mtf_bert.storage.structured import parse_json_object, read_json
from mtf_bert.tokenization.vocabulary import CLS, MASK, SEP, UNK, Options, Vocabulary, listable, looks_cased

MAX_CHARACTERS = 128 << 20
TOKEN_LIST, TOKENIZER = "vocab.txt", "tokenizer.json"
_REQUIRED = (UNK, CLS, SEP, MASK)


def read_tokens(path: str, has_weights: bool = False, required: Sequence[str] = _REQUIRED) -> list[str]:
    """Reads a vocab.txt. Weights fix each token's id, so beside them a blank line is known to take one."""
    return _parse_tokens(read_text(path, MAX_CHARACTERS), path, has_weights, required)


def _parse_tokens(text: str, path: str, has_weights: bool, required: Sequence[str] = _REQUIRED) -> list[str]:
    # Not splitlines() or strip(): released vocabularies hold tokens such as U+2028.
    tokens = [line.strip(" \t") for line in text.rstrip("\n \t").split("\n")]
    if missing := [token for token in required if token not in tokens]:
        raise UserError(
            f"{path} lacks {', '.join(missing)}. A WordPiece vocabulary has one token a line, with these among them; "
            "`mtf-bert vocab` makes one."
        )
    if '""""' in tokens and '"' not in tokens:
        raise UserError(f"{path} has its tokens quoted, as a spreadsheet saves them. Use the original file.")
    for number, token in enumerate(() if has_weights else tokens, 1):
        if not token or " " in token or "\t" in token:
            raise UserError(
                f"{path}, line {number}, holds {quote(token)}, which is not one token. "
                "A token's id is its line number, so remove the line only if the model was not trained with it."
            )
    return listable(tokens)


def parse_tokenizer(described: Mapping[str, Any], path: str) -> Tokenizer:
    """Returns the tokenizer that the content of a tokenizer.json describes."""
    if not isinstance(model := described.get("model"), dict):
        raise UserError(
            f"{path} is no tokenizer, since it has no model. "
            f"Use the model's {TOKENIZER}, which a tokenizer's `save_pretrained` writes in `transformers`."
        )
    ids = model.get("vocab")
    for token, number in ids.items() if isinstance(ids, dict) else ():
        if not isinstance(number, int) or not 0 <= number < 2 * len(ids or ()) + 100_000 or SURROGATES.search(token):
            raise UserError(f"{path} is damaged: it gives {quote(token)} the id {quote(number)}. Fetch it again.")
    if isinstance(ids, dict) and len(set(ids.values())) < len(ids):
        raise UserError(f"{path} is damaged: it gives two tokens one id. Fetch it again.")
    try:
        tokenizer = Tokenizer.from_str(json.dumps(described))
        tokenizer.encode("a \U0010fffd")  # a model that lacks its unknown token fails only when it needs it
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"{path} is damaged, or is no tokenizer ({str(error)[:200]}). Fetch it again.") from None
    if isinstance(tokenizer.model, models.BPE) and tokenizer.model.dropout:
        warn(f"{path} drops merges at random. That is turned off here, so that a text always has the same ids.")
        tokenizer.model.dropout = None
    return tokenizer


def read_vocabulary(
    path: str, lower_case: bool | None, strip_accents: bool | None, has_weights: bool = False
) -> Vocabulary:
    """Reads --vocab_file, which is a list of tokens or a tokenizer.json."""
    text = read_text(path, MAX_CHARACTERS)
    is_list = re.search(f"^[ \t]*{re.escape(CLS)}[ \t]*$", text, re.MULTILINE)
    if re.match(r'\s*\{\s*"', text) or (path.endswith(".json") and not is_list):
        tokenizer = parse_tokenizer(parse_json_object(text, path), path)
        vocabulary = Vocabulary.wrapping(tokenizer, {}, path).with_casing(lower_case, strip_accents)
        if not has_weights:
            vocabulary.framing(path)
        return vocabulary
    vocabulary = Vocabulary.of(_parse_tokens(text, path, has_weights), lower_case, strip_accents)
    if vocabulary.lower_case == looks_cased(vocabulary.tokens):
        looks = "cased" if vocabulary.lower_case else "lower-cased"
        warn(f"{path} looks {looks}, but do_lower_case is {vocabulary.lower_case}.")
    return vocabulary


def stored_form(vocabulary: Vocabulary | None, tag: str = "") -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the text of each file that keeps a vocabulary, and the keys that go in their folder's description."""
    if vocabulary is None:
        return {}, {"casing": None}
    texts, keys = {f"vocab{tag}.txt": vocabulary.to_text()}, dict[str, Any](casing=vocabulary.casing)
    if vocabulary.options != Options():
        keys["tokenizer_options"] = vocabulary.options._asdict()
    if vocabulary.own:
        texts[f"tokenizer{tag}.json"] = vocabulary.own
        keys["tokenizer"] = {"file": f"tokenizer{tag}.json", **vocabulary.roles._asdict()}
    return texts, keys


def save_vocabulary(vocabulary: Vocabulary | None, folder: str) -> dict[str, Any]:
    """Writes its files, and returns the keys that `open_vocabulary` needs."""
    texts, keys = stored_form(vocabulary)
    for name, text in texts.items():
        files.write(files.join(folder, name), text)
    return keys


def open_vocabulary(folder: str, described: Mapping[str, Any]) -> Vocabulary | None:
    """Returns the vocabulary that was kept in a folder, if any."""
    if own := described.get("tokenizer"):
        path = files.join(folder, own["file"])
        vocabulary = Vocabulary.wrapping(parse_tokenizer(read_json(path, MAX_CHARACTERS), path), own, path)
    elif files.exists(path := files.join(folder, described.get("vocabulary", TOKEN_LIST))):
        vocabulary = Vocabulary.of(read_tokens(path, True), **described.get("casing") or {})
    else:
        return None
    return replace(vocabulary, options=Options(**described.get("tokenizer_options", {})))
