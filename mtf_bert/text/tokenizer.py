"""BERT's WordPiece tokenizer, from the `tokenizers` library."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mtf_bert.text.vocabulary import CLS, SEP, SPECIAL_TOKENS, UNK, Vocabulary

_MAX_CACHED_WORDS = 200_000
_MAX_CACHED_LENGTH = 40


def bert_tokenizer(model: Any, lower_case: bool, strip_accents: bool) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def word_piece_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """It knows no special tokens, so `[MASK]` in a user's text stays text."""
    model = models.WordPiece(vocabulary.ids, unk_token=UNK)
    return bert_tokenizer(model, vocabulary.lower_case, vocabulary.strip_accents)


def model_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """As `transformers` sets it up: `[MASK]` and the like in a text are those tokens."""
    tokenizer = word_piece_tokenizer(vocabulary)
    tokenizer.add_special_tokens([token for token in SPECIAL_TOKENS if token in vocabulary.ids])
    tokenizer.post_processor = processors.BertProcessing((SEP, vocabulary.ids[SEP]), (CLS, vocabulary.ids[CLS]))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


class WordCache(dict[str, list[int]]):
    """Ids by word. BERT never looks across a space, and most words of a corpus are repeats."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._encode = word_piece_tokenizer(vocabulary).encode

    def __missing__(self, word: str) -> list[int]:
        ids = self._encode(word).ids
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        if len(word) <= _MAX_CACHED_LENGTH:
            self[word] = ids
        return ids

    def encode(self, text: str) -> list[int]:
        return [number for word in text.replace("\n", " ").split(" ") for number in self[word]]
