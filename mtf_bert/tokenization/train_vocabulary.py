"""Learns a WordPiece vocabulary from a corpus: the same one every time."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer, models, trainers

from mtf_bert.messages import UserError
from mtf_bert.text.corpus import Corpus, last_word_break
from mtf_bert.tokenization.vocabulary import CONTINUATION, SPECIAL_TOKENS, UNK, Vocabulary, bert_tokenizer

MAX_SAMPLE_BYTES = 200 << 20  # the trainer holds every distinct word
_PART_CHARACTERS = 1 << 13  # and needs hundreds of bytes for each character that it is working on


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


def train_vocabulary(corpus: Corpus, size: int, lower_case: bool | None, strip_accents: bool | None) -> Vocabulary:
    casing = Vocabulary.of([], lower_case, strip_accents).casing
    tokenizer = bert_tokenizer(models.WordPiece(unk_token=UNK), **casing)
    room = size - len(SPECIAL_TOKENS)
    alphabet = _alphabet(corpus, tokenizer, max(room // 2, min(room, 200)))
    if not alphabet:
        raise UserError("the corpus has no text left to learn from. Check --text_field and --min_document_chars.")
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
