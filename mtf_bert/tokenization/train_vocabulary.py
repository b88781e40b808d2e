"""Learns a WordPiece, byte-level BPE or Unigram vocabulary from a corpus."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mtf_bert.config.text import VocabularyKindSettings
from mtf_bert.messages import UserError
from mtf_bert.text.corpus import Corpus, last_word_break
from mtf_bert.tokenization.vocabulary import (
    CLS,
    CONTINUATION,
    MASK,
    SEP,
    SPECIAL_TOKENS,
    UNK,
    Vocabulary,
    bert_tokenizer,
)

MAX_SAMPLE_BYTES = 200 << 20  # the trainer holds every distinct word
_PART_CHARACTERS = 1 << 13  # and needs hundreds of bytes for each character that it is working on
_NO_TEXT = "the corpus has no text left to learn from. Check --text_field and --min_document_chars."


def _sample(corpus: Corpus) -> Iterator[str]:
    """Parts spread evenly over the corpus."""
    share, owed = MAX_SAMPLE_BYTES / corpus.total_bytes, 1.0
    for passage in corpus.passages():
        text, start = passage.text, 0
        while start < len(text):
            end = start + _PART_CHARACTERS
            if end < len(text) and (cut := last_word_break(text, end)) > start:
                end = cut
            if owed >= 1:
                owed -= 1
                yield text[start:end]
            owed, start = owed + share, end


def _alphabet(corpus: Corpus, tokenizer: Tokenizer, room: int) -> list[str]:
    """The commonest characters and, for those that can continue a word, their continuing forms."""
    raw = np.zeros(0x110000, np.int64)
    for text in _sample(corpus):
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
        raw[: len(found)] += found
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(raw):
        for character in "".join(tokenizer.normalizer.normalize_str(chr(code)).split()):
            counts[character] += int(raw[code])
    tokens: list[str] = []
    for character in sorted(counts, key=lambda each: (-counts[each], each)):
        words = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{character}"))
        forms = [character, CONTINUATION + character] if len(words) == 1 else [character]
        if len(tokens) + len(forms) > room:
            break
        tokens += forms
    return sorted(tokens, key=lambda token: (len(token), token))


def train_vocabulary(corpus: Corpus, size: int, settings: VocabularyKindSettings) -> Vocabulary:
    if settings.vocab_type == "wordpiece":
        return _word_piece(corpus, size, settings.do_lower_case, settings.strip_accents)
    special = [AddedToken(token, lstrip=token == MASK, special=True) for token in SPECIAL_TOKENS]
    trainer: Any
    options: dict[str, Any] = {"vocab_size": size, "special_tokens": special, "show_progress": False}
    steps = [normalizers.NFD(), normalizers.StripAccents()] if settings.strip_accents else []
    steps.append(normalizers.NFC())
    if settings.do_lower_case:
        steps.append(normalizers.Lowercase())
    if settings.vocab_type == "bpe":
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if size < len(alphabet) + len(special):
            raise UserError(
                f"byte-level BPE has a token for each byte. Raise --vocab_size past {len(alphabet) + len(special)}."
            )
        tokenizer, trainer = (
            Tokenizer(models.BPE()),
            trainers.BpeTrainer(min_frequency=2, initial_alphabet=alphabet, **options),
        )
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    else:
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token=UNK, **options)
        marks = pre_tokenizers.Punctuation()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), marks]
        )
        tokenizer.decoder = decoders.Metaspace()
    tokenizer.normalizer = normalizers.Sequence(steps)
    if not any(text.strip() for text in _sample(corpus)):
        raise UserError(_NO_TEXT)
    try:
        tokenizer.train_from_iterator((text.replace("\n", " ") for text in _sample(corpus)), trainer)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"no vocabulary of {size:,} tokens fits this corpus ({error}). Raise --vocab_size.") from None
    tokenizer.post_processor = processors.BertProcessing(
        (SEP, SPECIAL_TOKENS.index(SEP)), (CLS, SPECIAL_TOKENS.index(CLS))
    )
    return Vocabulary.wrapping(tokenizer, {}, "the new tokenizer")


def _word_piece(corpus: Corpus, size: int, lower_case: bool | None, strip_accents: bool | None) -> Vocabulary:
    casing = Vocabulary.of([], lower_case, strip_accents).casing
    tokenizer = bert_tokenizer(models.WordPiece(unk_token=UNK), **casing)
    room = size - len(SPECIAL_TOKENS)
    alphabet = _alphabet(corpus, tokenizer, max(room // 2, min(room, 200)))
    if not alphabet:
        raise UserError(_NO_TEXT)
    characters = [token for token in alphabet if len(token) == 1]
    # The trainer breaks ties by token id, and numbers its alphabet in hash order. Listing the alphabet with the
    # special tokens fixes the ids, and with them the result.
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[*SPECIAL_TOKENS, *alphabet],
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_sample(corpus), trainer)
    ids = tokenizer.get_vocab(with_added_tokens=False)
    return Vocabulary.of(sorted(ids, key=ids.__getitem__), **casing)
