"""Puts together the tokenizer of a Hugging Face model, from the files that each release of `transformers` writes."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_json, typed, write_json
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Roles, Vocabulary, listable
from mtf_bert.tokenization.vocabulary_files import MAX_CHARACTERS, TOKEN_LIST, TOKENIZER, parse_tokenizer, read_tokens

OPTIONS = "tokenizer_config.json"
_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
FILES = (OPTIONS, TOKEN_LIST, TOKENIZER, *_OLDER_FILES)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Finder = Callable[[str], str | None]
"""Gives the local path of one of a model's files, if it has that file."""


def read_options(find: Finder) -> dict[str, Any]:
    return read_json(path, MAX_CHARACTERS) if (path := find(OPTIONS)) else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _standard(tokens: list[str]) -> dict[str, Any]:
    return json.loads(Vocabulary.of(tokens).tokenizer().to_str())


def _described(find: Finder, name: str) -> dict[str, Any] | None:
    """Returns the content of tokenizer.json, with BERT's standard rules for all that it does not give."""
    listed, path = find(TOKEN_LIST), find(TOKENIZER)
    if not path:
        return _standard(read_tokens(listed, True)) if listed else None
    described = read_json(path, MAX_CHARACTERS)
    model = typed(described, "model", dict, path) or {}
    # Early releases of `tokenizers` wrote no type.
    if model.get("type", "WordPiece" if "max_input_chars_per_word" in model else None) != "WordPiece":
        return described
    model = _standard(list(SPECIAL_TOKENS))["model"] | model
    by_id = {number: token for token, number in parse_tokenizer({"model": model}, path).get_vocab().items()}
    tokens = listable([by_id.get(number, "") for number in range(max(by_id) + 1)])
    if not set(SPECIAL_TOKENS[1:]) <= set(tokens):
        return described
    if listed:
        more = read_tokens(listed, True)
        if all(more[number : number + 1] == [tokens[number]] for number in by_id):
            tokens = more
        else:
            warn(
                f"{name}: {TOKEN_LIST} and {TOKENIZER} list different tokens. Using the second, as `transformers` does."
            )
    standard = _standard(tokens)
    given = {key: value for key, value in described.items() if value or key != "post_processor"}
    return standard | given | {"model": model | {"vocab": standard["model"]["vocab"]}}


def _added_tokens(find: Finder, options: Mapping[str, Any], described: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the tokens that are matched before a text is split, in the order of their ids."""
    named, listed = options, [*(typed(described, "added_tokens", list, TOKENIZER) or ())]
    if by_id := typed(options, "added_tokens_decoder", dict, OPTIONS):
        listed += [each | {"id": int(n)} for n, each in by_id.items() if isinstance(each, dict) and n.isdecimal()]
    else:
        older, numbered = (read_json(path) if (path := find(each)) else {} for each in _OLDER_FILES)
        named, listed = {**options, **older}, [{"content": text, "id": n} for text, n in numbered.items()] + listed
    special = [value for key, value in named.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = named.get(key)
        special += more.values() if isinstance(more, dict) else more if isinstance(more, list) else ()
    names = dict.fromkeys(text for text in map(_content, special) if text and isinstance(text, str))
    tokens = {text: {"content": text, "special": True} for text in names}
    for each in listed:
        if not isinstance(_content(each), str) or not isinstance(each, dict) or not isinstance(each.get("id"), int):
            raise UserError("the model's tokenizer lists an added token without a text or an id. Fetch it again.")
        tokens[each["content"]] = each | {"special": each["content"] in names or bool(each.get("special"))}
    return sorted(tokens.values(), key=lambda each: each.get("id", 1 << 60))


def _apply_options(tokenizer: Tokenizer, options: Mapping[str, Any], has_own_file: bool) -> None:
    """As in `transformers`, the options of a BERT tokenizer overrule its tokenizer.json."""
    lower_case, accents, chinese = (
        None if (mark := typed(options, key, int, OPTIONS)) is None else bool(mark)
        for key in ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
    )
    is_generic = re.fullmatch("PreTrainedTokenizer(Fast)?|TokenizersBackend", str(options.get("tokenizer_class")))
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer) and not (is_generic and has_own_file):
        if lower_case is not None or accents is not None:
            normalizer.lowercase = normalizer.lowercase if lower_case is None else lower_case
            normalizer.strip_accents = accents
        if chinese is not None:
            normalizer.handle_chinese_chars = chinese


def find_vocabulary(find: Finder, name: str, vocab_size: int) -> Vocabulary | None:
    options = read_options(find)
    if "Japanese" in str(options.get("tokenizer_class")) or options.get("do_basic_tokenize") is False:
        raise UserError(f"{name} splits words with code of its own, and mtf-bert runs only a {TOKENIZER}.")
    if (described := _described(find, name)) is None:
        return None
    added = _added_tokens(find, options, described)
    tokenizer = parse_tokenizer({**described, "added_tokens": []}, find(TOKENIZER) or name)
    _apply_options(tokenizer, options, bool(find(TOKENIZER)))
    for token in added:
        if tokenizer.token_to_id(token["content"]) is None and tokenizer.get_vocab_size() >= vocab_size:
            if token["content"] not in SPECIAL_TOKENS:
                warn(f"{name} has no weights for its added token {quote(token['content'])}, so it is read as text.")
            continue
        flags = {"normalized": not token["special"]} | {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
        tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    roles = {role: text for role in Roles._fields if isinstance(text := _content(options.get(f"{role}_token")), str)}
    return Vocabulary.wrapping(tokenizer, roles, name)


def write_pretrained(vocabulary: Vocabulary, folder: str, has_token_types: bool, max_length: int) -> None:
    """Writes the files from which `AutoTokenizer` gives the same ids."""
    options: dict[str, Any] = {"model_max_length": max_length}
    if vocabulary.own:  # any other class would rebuild parts of it
        cls, sep = (vocabulary.tokens[number] for number in vocabulary.template[:2])
        roles = {"cls": cls, "sep": sep, **vocabulary.roles._asdict()}
        options |= {"tokenizer_class": "PreTrainedTokenizerFast"} | {f"{k}_token": v for k, v in roles.items() if v}
        options["model_input_names"] = ["input_ids", *["token_type_ids"] * has_token_types, "attention_mask"]
    else:
        options["tokenizer_class"] = "BertTokenizer" if has_token_types else "DistilBertTokenizer"
        options |= {"do_lower_case": vocabulary.lower_case, "strip_accents": vocabulary.strip_accents}
    if vocabulary.is_word_piece:
        files.write(files.join(folder, TOKEN_LIST), vocabulary.to_text())
    files.write(files.join(folder, TOKENIZER), vocabulary.own or vocabulary.tokenizer().to_str())
    write_json(files.join(folder, OPTIONS), options)
