"""Tokenizes a corpus quickly. There, the mask token and its like stay text."""

import json
import re
import string
from collections.abc import Callable

from tokenizers import Tokenizer

from mtf_bert.tokenization.vocabulary import Vocabulary

_MAX_CACHED_WORDS = 200_000
_MAX_CACHED_LENGTH = 40
_PUNCTUATION = re.compile(f"([{re.escape(string.punctuation)}\u2014\u2018\u2019\u201c\u201d])")


def corpus_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Returns a tokenizer that knows the tokens that a source added, but not those that frame, hide or pad a text."""
    described = json.loads(vocabulary.tokenizer().to_str())
    structural = {*vocabulary.roles, *(vocabulary.tokens[number] for number in vocabulary.template.ids)}
    for token in described["added_tokens"]:
        token["special"] = token["content"] in structural
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.encode_special_tokens = True
    return tokenizer


class _WordCache(dict[str, list[int]]):
    """Holds ids by word. BERT never looks across a space, and most words of a corpus are repeats."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._encode = tokenizer.encode

    def __missing__(self, word: str) -> list[int]:
        pieces = _PUNCTUATION.split(word)
        if len(word) > 1 and len(pieces) > 1:  # nor across punctuation, and most new words are known ones beside some
            ids = [number for piece in pieces for number in self[piece]]
        else:
            ids = self._encode(word, add_special_tokens=False).ids
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        if len(word) <= _MAX_CACHED_LENGTH:
            self[word] = ids
        return ids

    def encode(self, text: str) -> list[int]:
        return [number for word in text.replace("\n", " ").split(" ") for number in self[word]]


def sentence_encoder(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    """Returns a function from a sentence to the ids that it has in running text, where a line break is a space."""
    tokenizer = corpus_tokenizer(vocabulary)
    if not vocabulary.own:
        return _WordCache(tokenizer).encode

    def encode(sentence: str) -> list[int]:
        text = sentence.replace("\n", " ").strip()
        return tokenizer.encode(vocabulary.word_prefix + text, add_special_tokens=False).ids if text else []

    return encode
