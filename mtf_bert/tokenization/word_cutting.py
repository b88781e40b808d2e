"""A tagger's way of reading raw text, as a step of a tokenizer.json that other libraries run.

A tagger trained here reads each word as if a space came before it. WordPiece does that anyway. Byte-level BPE and
Unigram would give other tokens to a sentence's first word, and to any word or mark that follows no space.
"""

import json
from typing import Any

from tokenizers import Tokenizer

from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.words import splitter


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Returns the steps of a pre-tokenizer or a post-processor, which has several under `key`."""
    if step is None:
        return []
    return [inner for each in step[key] for inner in _steps(each, key)] if key in step else [step]


def _with_steps(vocabulary: Vocabulary, described: dict[str, Any], steps: list[dict[str, Any]]) -> Vocabulary:
    described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return vocabulary.with_rules(Tokenizer.from_str(json.dumps(described)))


def with_cutting(vocabulary: Vocabulary, whole_words: tuple[str, ...]) -> Vocabulary:
    """Returns a vocabulary whose tokenizer gives raw text the tokens that `Tokenizer.cut` does."""
    described = json.loads(vocabulary.own or "{}")
    steps = _steps(described.get("pre_tokenizer"), "pretokenizers")
    if not any(step["type"] in ("ByteLevel", "Metaspace") for step in steps):
        return vocabulary
    for step in steps:
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = True
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "always"
    for step in _steps(described["post_processor"], "processors"):
        if "trim_offsets" in step:  # an added space has no place in the text, so trimming it would lose a letter
            step["trim_offsets"] = False
    return _with_steps(vocabulary, described, [json.loads(splitter(whole_words).__getstate__()), *steps])


def without_cutting(vocabulary: Vocabulary) -> Vocabulary:
    """Takes that step out again, since it would also cut the words of a list."""
    described = json.loads(vocabulary.own or "{}")
    steps = _steps(described.get("pre_tokenizer"), "pretokenizers")
    if steps[1:] and steps[0]["type"] == "Split" and steps[0]["invert"]:
        return _with_steps(vocabulary, described, steps[1:])
    return vocabulary
