"""Cuts documents into examples. This is what the builder's worker processes run.

A record holds `token_ids`, consecutive tokens of one document with no special tokens and no padding, and `split`, the
start of a sentence among them (0 if there is none). Masks and next-sentence pairs are drawn at training time.
"""

import bisect
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mtf_bert.data.tfrecord import encode_record
from mtf_bert.text.corpus import Passage
from mtf_bert.text.sentences import split_sentences
from mtf_bert.text.tokenizer import WordCache
from mtf_bert.text.vocabulary import CONTINUATION, UNK, Vocabulary

SPECIALS_IN_A_PAIR = 3  # [CLS] a [SEP] b [SEP]


@dataclass
class Encoded:
    records: list[bytes] = field(default_factory=list)
    tokens: int = 0
    unknown_tokens: int = 0
    pairs: int = 0


class ExampleMaker:
    def __init__(self, vocabulary: Vocabulary, max_seq_length: int) -> None:
        self._words = WordCache(vocabulary)
        self._continues = [token.startswith(CONTINUATION) for token in vocabulary.tokens]
        self._unknown = vocabulary.ids[UNK]
        self._room = max_seq_length - SPECIALS_IN_A_PAIR

    def examples(self, passage: Passage) -> Iterator[tuple[list[int], int]]:
        """Every token once, in order. Examples are as full as cutting between words allows."""
        ids: list[int] = []
        sentence_starts = []
        for sentence in split_sentences(passage.text, lines_are_sentences=not passage.is_wrapped):
            if sentence_ids := self._words.encode(sentence):
                sentence_starts.append(len(ids))
                ids += sentence_ids
        chooser = random.Random(hash(tuple(ids[:64])))  # integers hash alike in every process
        start = 0
        while start < len(ids):
            end = self._end_of_example(ids, start)
            inside = sentence_starts[
                bisect.bisect_right(sentence_starts, start) : bisect.bisect_left(sentence_starts, end)
            ]
            yield ids[start:end], inside[int(chooser.random() * len(inside))] - start if inside else 0
            start = end

    def _end_of_example(self, ids: list[int], start: int) -> int:
        limit = start + self._room
        if limit >= len(ids):
            return len(ids)
        return next((end for end in range(limit, start, -1) if not self._continues[ids[end]]), limit)

    def encode(self, passages: Sequence[Passage]) -> Encoded:
        encoded = Encoded()
        for passage in passages:
            for ids, split in self.examples(passage):
                encoded.records.append(encode_record({"token_ids": ids, "split": [split]}))
                encoded.tokens += len(ids)
                encoded.unknown_tokens += ids.count(self._unknown)
                encoded.pairs += split > 0
        return encoded


_worker: list[ExampleMaker] = []


def start_worker(vocabulary: Vocabulary, max_seq_length: int) -> None:
    _worker.append(ExampleMaker(vocabulary, max_seq_length))


def encode_in_worker(passages: Sequence[Passage]) -> Encoded:
    return _worker[-1].encode(passages)
