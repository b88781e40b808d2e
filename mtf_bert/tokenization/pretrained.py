"""Puts together the tokenizer of a Hugging Face model, from the files that each release of `transformers` writes."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from mtf_bert.config.declare import Setting
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_json, typed, write_json
from mtf_bert.tokenization import sentence_piece
from mtf_bert.tokenization.options import OPTIONS, check_options, is_generic, keys_of, use_of
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary, listable
from mtf_bert.tokenization.vocabulary_files import MAX_CHARACTERS, TOKEN_LIST, TOKENIZER, parse_tokenizer, read_tokens

_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
FILES = (OPTIONS, TOKEN_LIST, TOKENIZER, *_OLDER_FILES, *sentence_piece.FILES)
_ROLES = ("pad", "unk", "cls", "sep", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Finder = Callable[[str], str | None]
"""Gives the local path of one of a model's files, if it has that file."""


def read_options(find: Finder, overruling: Mapping[str, Any] | None = None) -> dict[str, Any]:
    options = read_json(path, MAX_CHARACTERS) if (path := find(OPTIONS)) else {}
    options |= overruling or {}
    options.setdefault("model_max_length", options.get("max_len"))
    # A tokenizer with no limit gives 1e30, as a whole number or not.
    if isinstance(limit := options.get("model_max_length"), str | float) and limit != math.inf:
        options["model_max_length"] = int(Setting("", kind=float).parse(limit, f"{path}: model_max_length"))
    return options


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _described(find: Finder, name: str, names: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the content of tokenizer.json. For WordPiece, BERT's standard rules fill in what it does not give."""
    listed, path = find(TOKEN_LIST), find(TOKENIZER)
    if not (listed or path):
        return None
    described = read_json(path, MAX_CHARACTERS) if path else {"model": {"type": "WordPiece"}}
    model = typed(described, "model", dict, str(path)) or {}
    # Early releases of `tokenizers` wrote no type.
    if model.get("type", "WordPiece" if "max_input_chars_per_word" in model else None) != "WordPiece":
        return described
    standard = json.loads(Vocabulary.of(SPECIAL_TOKENS).tokenizer().to_str()) | {"added_tokens": []}
    model = standard["model"] | ({} if path else {"unk_token": names["unk"]}) | model
    by_id = {n: token for token, n in parse_tokenizer({"model": model}, path).get_vocab().items()} if path else {}
    tokens = listable([by_id.get(number, "") for number in range(max(by_id, default=-1) + 1)])
    more = read_tokens(listed, True, () if path else [names[role] for role in ("unk", "cls", "sep")]) if listed else []
    if all(more[number : number + 1] == [tokens[number]] for number in by_id):
        tokens = more
    elif listed:
        warn(f"{name}: {TOKEN_LIST} and {TOKENIZER} list different tokens. Using the second, as `transformers` does.")
    guessed = Vocabulary.of(tokens)
    standard["normalizer"] |= {"lowercase": guessed.lower_case, "strip_accents": guessed.strip_accents}
    return standard | {"post_processor": None} | described | {"model": model | {"vocab": guessed.ids}}


def _added_tokens(
    options: Mapping[str, Any], older: Mapping[str, Any], described: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the tokens that are matched before a text is split, in the order of their ids."""
    listed = [{"content": text, "id": number} for text, number in older.items()]
    listed += typed(described, "added_tokens", list, TOKENIZER) or ()
    by_id = typed(options, "added_tokens_decoder", dict, OPTIONS) or {}
    listed += [each | {"id": int(n)} for n, each in by_id.items() if isinstance(each, dict) and n.isdecimal()]
    special = [value for key, value in options.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        more = options.get(key)
        special += more.values() if isinstance(more, dict) else more if isinstance(more, list) else ()
    special = [each if isinstance(each, dict) else {"content": each} for each in special]
    named = {text: x | {"special": True} for x in special if isinstance(text := x.get("content"), str) and text}
    tokens = dict(named)
    for each in listed:
        if not isinstance(_content(each), str) or not isinstance(each, dict) or not isinstance(each.get("id"), int):
            raise UserError("the model's tokenizer lists an added token without a text or an id. Fetch it again.")
        tokens[each["content"]] = each | {"special": each["content"] in named or bool(each.get("special"))}
    return sorted(tokens.values(), key=lambda each: each.get("id", 1 << 60))


def _apply_options(tokenizer: Tokenizer, options: Mapping[str, Any], names: Mapping[str, str]) -> None:
    """As in `transformers`, the options of a BERT tokenizer overrule its tokenizer.json."""
    lower_case, accents, chinese = (
        None if (mark := typed(options, key, int, OPTIONS)) is None else bool(mark)
        for key in ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
    )
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        if lower_case is not None or accents is not None:
            normalizer.lowercase = normalizer.lowercase if lower_case is None else lower_case
            normalizer.strip_accents = accents
        if chinese is not None:
            normalizer.handle_chinese_chars = chinese
    ids: dict[str, Any] = {role: tokenizer.token_to_id(text) for role, text in names.items()}
    if "unk_token" in options and ids["unk"] is not None:
        tokenizer.model.unk_token = names["unk"]
    framed = tokenizer.encode("").ids
    is_renamed = "cls_token" in options or "sep_token" in options or not framed
    if is_renamed and None not in (ids["cls"], ids["sep"]) and framed != [ids["cls"], ids["sep"]]:
        tokenizer.post_processor = processors.BertProcessing((names["sep"], ids["sep"]), (names["cls"], ids["cls"]))


def _apply_prefix_space(tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
    """As in `transformers`, the add_prefix_space of a family's own tokenizer class overrules its tokenizer.json."""
    wanted = typed(options, "add_prefix_space", int, OPTIONS)
    if wanted is None and not str(options.get("tokenizer_class")).startswith("Roberta"):  # whose default is false
        return
    whole: Any = tokenizer.pre_tokenizer
    for step in whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]:  # type: ignore[union-attr]
        if isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = bool(wanted)
        elif isinstance(step, pre_tokenizers.Metaspace) and bool(wanted) != (step.prepend_scheme != "never"):
            step.prepend_scheme = "always" if wanted else "never"


def find_vocabulary(
    find: Finder, name: str, vocab_size: int, options: Mapping[str, Any] | None = None, model_type: str = "bert"
) -> Vocabulary | None:
    """`options` stands in for the content of tokenizer_config.json."""
    options, older = read_options(find) if options is None else dict(options), dict[str, Any]()
    check_options(options, bool(find(TOKEN_LIST) and not find(TOKENIZER)), name)
    if not options.get("added_tokens_decoder"):
        renamed, older = (read_json(path) if (path := find(each)) else {} for each in _OLDER_FILES)
        options |= renamed
    given = {role: text for role in _ROLES if isinstance(text := _content(options.get(f"{role}_token")), str)}
    names = dict(zip(_ROLES, SPECIAL_TOKENS, strict=True)) | given
    described = _described(find, name, names) or sentence_piece.described(find, options, model_type)
    if described is None:
        return None
    tokenizer = parse_tokenizer({**described, "added_tokens": []}, find(TOKENIZER) or name)
    is_berts = isinstance(tokenizer.model, models.WordPiece) and not (is_generic(options) and find(TOKENIZER))
    usual = {f"{role}_token": text for role, text in names.items() if tokenizer.token_to_id(text) is not None}
    for token in _added_tokens((usual if is_berts else {}) | options, older, described):
        if tokenizer.token_to_id(token["content"]) is None and tokenizer.get_vocab_size() >= vocab_size:
            if token["content"] not in SPECIAL_TOKENS:
                warn(f"{name} has no weights for its added token {quote(token['content'])}, so it is read as text.")
            continue
        flags = {"normalized": not token["special"]} | {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
        tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    if is_berts:
        _apply_options(tokenizer, options, names)
    elif not is_generic(options):
        _apply_prefix_space(tokenizer, options)
    return replace(Vocabulary.wrapping(tokenizer, given, name), options=use_of(options, described))


def write_pretrained(vocabulary: Vocabulary, folder: str, has_token_types: bool, max_length: int) -> None:
    """Writes the files from which `AutoTokenizer` gives the same ids."""
    options: dict[str, Any] = {"model_max_length": max_length, **keys_of(vocabulary.options, has_token_types)}
    if vocabulary.own:  # any other class would rebuild parts of it
        roles = vocabulary.roles._asdict()
        if vocabulary.template.is_berts:
            roles["cls"], roles["sep"] = (vocabulary.tokens[number] for number in vocabulary.framing()[:2])
        options |= {"tokenizer_class": "PreTrainedTokenizerFast"} | {f"{k}_token": v for k, v in roles.items() if v}
    else:
        options["tokenizer_class"] = "BertTokenizer" if has_token_types else "DistilBertTokenizer"
        options |= {"do_lower_case": vocabulary.lower_case, "strip_accents": vocabulary.strip_accents}
        options |= {f"{k}_token": v for k, v in zip(_ROLES, SPECIAL_TOKENS, strict=True) if v in vocabulary.ids}
    if vocabulary.is_word_piece:
        files.write(files.join(folder, TOKEN_LIST), vocabulary.to_text())
    files.write(files.join(folder, TOKENIZER), vocabulary.own or vocabulary.tokenizer().to_str())
    write_json(files.join(folder, OPTIONS), options)
