"""Cuts documents into examples. This is what the builder's worker processes run.

A record holds `token_ids`, consecutive tokens of one document with no special tokens and no padding, and `split`, the
start of a sentence among them (0 if there is none). Masks and next-sentence pairs are drawn at training time.
A short one may also hold packed examples: other short ones, with their special tokens, that fill the rest of its row.
"""

import bisect
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mtf_bert.data.by_position import Run, TokenRuns
from mtf_bert.data.tfrecord import encode_record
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
    def __init__(
        self, vocabulary: Vocabulary, max_seq_length: int, pack: bool = False, left_out: Sequence[Run] = ()
    ) -> None:
        self._left_out = TokenRuns(left_out) if left_out else None
        self._pack, (self._cls, self._sep, separators) = pack, vocabulary.framing()
        self._encode, self._starts_word = sentence_encoder(vocabulary), vocabulary.starts_word
        self._unknown = -1 if vocabulary.unknown_id is None else vocabulary.unknown_id
        self._capacity = max_seq_length - 2 - separators

    def examples(self, sentences: Iterable[str]) -> Iterator[Example]:
        """Yields examples that cover every token once, in order. Each is as full as cutting between words allows."""
        ids: list[int] = []
        sentence_starts = []
        for sentence in sentences:
            if sentence_ids := self._encode(sentence):
                sentence_starts.append(len(ids))
                ids += sentence_ids
        if not self._left_out:
            yield from self.cut(ids, sentence_starts)
            return
        for start, end in self._left_out.around(ids):
            yield from self.cut(ids[start:end], [at - start for at in sentence_starts if start <= at < end])

    def cut(self, ids: list[int], sentence_starts: Sequence[int]) -> Iterator[Example]:
        if len(sentence_starts) < 3 and 0 < len(ids) <= self._capacity:  # no choice to make, and seeding is slow
            yield ids, max(sentence_starts, default=0)
            return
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

    def encode(self, texts: Iterable[Sequence[str]]) -> Encoded:
        """Each text is a run of sentences."""
        return self.rows(example for sentences in texts for example in self.examples(sentences))

    def rows(self, examples: Iterable[Example]) -> Encoded:
        encoded, examples = Encoded(), list(examples)
        rows = self._packed(examples) if self._pack else ((each, []) for each in examples)
        for (ids, split), packed_examples in rows:
            features = {"token_ids": ids, "split": [split]}
            if packed_examples:
                packed_ids, positions = list[int](), list[int]()
                for each in packed_examples:
                    packed_ids += each
                    positions += range(len(each))
                features |= zip(GUEST_FEATURES, (packed_ids, positions), strict=True)
            encoded.records.append(encode_record(features))
            encoded.pairs += split > 0
            encoded.packed += len(packed_examples)
        encoded.tokens = sum(len(ids) for ids, _ in examples)
        encoded.unknown_tokens = sum(ids.count(self._unknown) for ids, _ in examples)
        return encoded
