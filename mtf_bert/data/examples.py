"""Cuts documents into examples. This is what the builder's worker processes run.

A record holds `token_ids`, consecutive tokens of one document with no special tokens and no padding, and `split`, the
start of a sentence among them (0 if there is none). Masks and next-sentence pairs are drawn at training time.
A short one may also hold packed examples: other short ones, with their special tokens, that fill the rest of its row.
"""

import bisect
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mtf_bert.data.tfrecord import encode_record
from mtf_bert.text.corpus import Passage
from mtf_bert.text.sentences import split_sentences
from mtf_bert.tokenization.corpus_encoder import sentence_encoder
from mtf_bert.tokenization.vocabulary import Vocabulary

GUEST_FEATURES = ("guest_ids", "guest_positions")
_SPECIALS_IN_A_PACKED_EXAMPLE = 2
_SHORTEST_PIECE = 4

Example = tuple[list[int], int]


@dataclass
class Encoded:
    records: list[bytes] = field(default_factory=list)
    tokens: int = 0
    unknown_tokens: int = 0
    pairs: int = 0
    packed: int = 0


class ExampleMaker:
    def __init__(self, vocabulary: Vocabulary, max_seq_length: int, pack: bool = False) -> None:
        self._pack, (self._cls, self._sep, separators, _) = pack, vocabulary.template
        self._encode, self._starts_word = sentence_encoder(vocabulary), vocabulary.starts_word
        self._unknown = -1 if vocabulary.unknown_id is None else vocabulary.unknown_id
        self._capacity = max_seq_length - 2 - separators

    def examples(self, passage: Passage) -> Iterator[Example]:
        """Yields examples that cover every token once, in order. Each is as full as cutting between words allows."""
        ids: list[int] = []
        sentence_starts = []
        for sentence in split_sentences(passage.text, lines_are_sentences=not passage.is_wrapped):
            if sentence_ids := self._encode(sentence):
                sentence_starts.append(len(ids))
                ids += sentence_ids
        chooser = random.Random(hash(tuple(ids[:64])))  # integers hash alike in every process
        start = 0
        while start < len(ids):
            end = self._end_of_example(ids, start, self._capacity)
            inside = sentence_starts[
                bisect.bisect_right(sentence_starts, start) : bisect.bisect_left(sentence_starts, end)
            ]
            yield ids[start:end], inside[int(chooser.random() * len(inside))] - start if inside else 0
            start = end

    def _end_of_example(self, ids: list[int], start: int, capacity: int) -> int:
        limit = start + capacity
        if limit >= len(ids):
            return len(ids)
        return next((end for end in range(limit, start, -1) if self._starts_word[ids[end]]), limit)

    def _packed(self, examples: list[Example]) -> Iterator[tuple[Example, list[list[int]]]]:
        """Fills each row with the longest example left, then the longest that fit. It cuts one only for a wide gap."""

        def size(example: Example) -> int:
            return len(example[0])

        waiting = sorted(examples, key=size, reverse=True)[::-1]  # full rows come off its end in their own order
        while waiting:
            first, packed_examples = waiting.pop(), []
            free = self._capacity - size(first) - _SPECIALS_IN_A_PACKED_EXAMPLE
            while waiting and (free >= size(waiting[0]) or free >= max(self._capacity // 24, _SHORTEST_PIECE)):
                ids, split = waiting.pop(max(bisect.bisect_right(waiting, free, key=size) - 1, 0))
                cut = self._end_of_example(ids, 0, free)
                if ids[cut:]:
                    bisect.insort(waiting, (ids[cut:], max(split - cut, 0)), key=size)
                packed_examples.append([self._cls, *ids[:cut], self._sep])
                free = -1 if ids[cut:] else free - len(packed_examples[-1])
            yield first, packed_examples

    def encode(self, passages: Sequence[Passage]) -> Encoded:
        encoded, examples = Encoded(), [example for passage in passages for example in self.examples(passage)]
        rows = self._packed(examples) if self._pack else ((each, []) for each in examples)
        for (ids, split), packed_examples in rows:
            features = {"token_ids": ids, "split": [split]}
            if packed_examples:
                packed_ids, positions = zip(
                    *((n, at) for each in packed_examples for at, n in enumerate(each)), strict=True
                )
                features |= dict(zip(GUEST_FEATURES, (list(packed_ids), list(positions)), strict=True))
            encoded.records.append(encode_record(features))
            encoded.pairs += split > 0
            encoded.packed += len(packed_examples)
        encoded.tokens = sum(len(ids) for ids, _ in examples)
        encoded.unknown_tokens = sum(ids.count(self._unknown) for ids, _ in examples)
        return encoded


_worker: list[ExampleMaker] = []


def start_worker(vocabulary: Vocabulary, max_seq_length: int, pack: bool) -> None:
    _worker.append(ExampleMaker(vocabulary, max_seq_length, pack))


def encode_in_worker(passages: Sequence[Passage]) -> Encoded:
    return _worker[-1].encode(passages)
