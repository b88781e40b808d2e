"""Turns text into a model's rows, cutting what is too long into windows."""

import bisect
import copy
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.decoding import SURROGATES
from mtf_bert.tokenization.vocabulary import MASK, Vocabulary
from mtf_bert.tokenization.words import UNSPACED, word_spans

Row = dict[str, Any]
"""One row's features, unpadded. Keys that start with an underscore stay on the host."""
TOKEN_INPUTS = ("input_ids", "input_mask", "segment_ids")
_PART = 1 << 16  # characters at a time, since the library needs about 200 bytes for each
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 8, 1024
_MARGIN = 256  # more than the longest word that WordPiece spells
_MOST_UNKNOWN_IN_TRAINING, _MOST_UNKNOWN_IN_USE = 0.02, 0.2


class Tokens(NamedTuple):
    """The tokens of one text, without special tokens."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    word_ids: Sequence[int | None]


class Words(NamedTuple):
    """A text's token ids, and for each word the place of its first token and its characters."""

    ids: list[int]
    firsts: list[int]
    spans: list[tuple[int, int]]


def windows(length: int, room: int, stride: int | None) -> list[range]:
    """Returns ranges of at most `room` that start `stride` apart, by default half the room, and leave nothing out."""
    step = min(stride or max(room // 2, 1), room)
    return [range(start, min(start + room, length)) for start in range(0, max(length - room, 0) + step, step)]


class Tokenizer:
    """Turns text into rows of at most `max_seq_length` tokens. `Task.encode` is given one, and `Pretrained` has one.

    A row is a dict of unpadded features, with `input_ids` and `segment_ids`. `tokenize(text)` returns a text's `ids`,
    character `offsets` and `word_ids`, without special tokens.
    """

    def __init__(self, vocabulary: Vocabulary, max_seq_length: int) -> None:
        self.vocabulary, self.max_seq_length = vocabulary, max_seq_length
        self._tokenizer, self._template = vocabulary.tokenizer(), vocabulary.template
        self._includes_spaces = not vocabulary.is_word_piece  # the offsets of a token then start at its space
        self.tokenize = functools.lru_cache(maxsize=64)(self._tokenize)  # a passage comes with each of its questions

    def at_length(self, max_seq_length: int) -> "Tokenizer":
        """Returns a tokenizer like this one, for rows of another length."""
        other = copy.copy(self)
        other.max_seq_length = max_seq_length
        return other

    def _tokenize(self, text: str) -> Tokens:
        found = self._tokenizer.encode(SURROGATES.sub("\ufffd", text), add_special_tokens=False)
        offsets = found.offsets
        if self._includes_spaces:
            offsets = [(end - len(text[start:end].lstrip()), end) for start, end in offsets]
        return Tokens(found.ids, offsets, found.word_ids)

    def _ids(self, text: str, enough: float = math.inf) -> list[int]:
        """Returns a text's ids. A very long text is read in parts, and only until there are more than `enough`."""
        if len(text) <= _PART:
            return self.tokenize(text).ids
        if self.vocabulary.options.truncation_side == "left":
            enough = math.inf
        ids: list[int] = []
        start = 0
        while start < len(text) and len(ids) <= enough:
            found = self._tokenize(text[start : start + _PART])
            kept, step = self._settled(found) if start + _PART < len(text) else (len(found.ids), _PART)
            ids += found.ids[:kept]
            start += step
        return ids

    def _settled(self, part: Tokens) -> tuple[int, int]:
        """Returns how many of a part's tokens the text after it can't change, and where the next part starts."""
        near = bisect.bisect_right(part.offsets, _PART - _MARGIN, key=lambda offsets: offsets[1])
        kept = part.word_ids.index(part.word_ids[near]) if near < len(part.ids) else near
        if kept:
            return kept, part.offsets[kept - 1][1]
        if part.ids and part.offsets[0][0] > 1:  # only spaces come before its first word
            return 0, part.offsets[0][0] - 1
        if near:  # one word fills the part, and is spelt in pieces
            return near, part.offsets[near - 1][1]
        return 0, _PART - 2 * _MARGIN  # what is left of a word this long is unknown, as the whole is

    def word(self, word: str) -> list[int]:
        """Returns the ids of a word from a list of words. There is always at least one."""
        ids = self.tokenize(self.vocabulary.word_prefix + word).ids
        return ids or [self.vocabulary.pad_id if self.vocabulary.unknown_id is None else self.vocabulary.unknown_id]

    def words(self, text: str) -> tuple[list[list[int]], list[tuple[int, int]]]:
        """Returns the ids and the characters of each word of a text. A mark of punctuation is a word."""
        ids, firsts, spans = self.cut(text)
        return [ids[start:end] for start, end in itertools.pairwise([*firsts, len(ids)])], spans

    def cut(self, text: str, whole_words: tuple[str, ...] | None = ()) -> Words:
        """Cuts a text into words, each with the tokens that it has in a list of words. `whole_words` are not cut.

        With None, the tokens are those of the text as a whole, as in a `pipeline` of `transformers`.
        """
        text = SURROGATES.sub("\ufffd", text)
        if whole_words is None:
            return self._cut_in_place(text)
        words = Words([], [], [])
        for start, end in word_spans(text, whole_words + self.vocabulary.added_words):
            if ids := self.tokenize(self.vocabulary.word_prefix + text[start:end]).ids:
                words.firsts.append(len(words.ids))
                words.spans.append((start, end))
                words.ids.extend(ids)
        return words

    def _cut_in_place(self, text: str) -> Words:
        ids, offsets, word_ids = self.tokenize(text)
        if self._includes_spaces:  # such a tokenizer's own words may end in a comma, or be a sentence of Chinese
            numbers = {at: number for number, span in enumerate(word_spans(text)) for at in range(*span)}
            word_ids = [
                numbers.get(start) if self._is_in_word(number, text, start, end) else None
                for number, (start, end) in zip(ids, offsets, strict=True)
            ]
        words = Words(ids, [], [])
        in_words = (place for place, number in enumerate(word_ids) if number is not None)
        for _, group in itertools.groupby(in_words, word_ids.__getitem__):
            places = list(group)
            start = offsets[places[0]][0]
            if words.spans and words.spans[-1][1] > start:  # a token of bytes may reach into the next character
                words.spans[-1] = (words.spans[-1][0], start)
            words.firsts.append(places[0])
            words.spans.append((start, offsets[places[-1]][1]))
        return words

    def _is_in_word(self, token_id: int, text: str, start: int, end: int) -> bool:
        """Spaces are in none, but a lone mark of a word's start is that word's first token."""
        if self.vocabulary.tokens[token_id] in ("▁", "Ġ"):
            return not UNSPACED.match(text, start)
        return start < end

    def room(self, segments: int) -> int:
        """Returns how many tokens of text fit in a row of one text, or of two."""
        before, between, after, *_ = self._template
        return self.max_seq_length - len(before + after) - (segments - 1) * len(between)

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Row:
        """Returns the row of one or two lists of ids, with the special tokens around them."""
        before, between, after, second_type, second_before = self._template
        if second is None:
            ids, in_second = [*before, *first, *after], 0
        else:
            ids, in_second = [*before, *first, *between, *second, *after], second_before + len(second) + len(after)
        ids = ids or [self.vocabulary.pad_id]  # an empty text still needs a token to be read at
        return {"input_ids": ids, "segment_ids": [0] * (len(ids) - in_second) + [second_type] * in_second}

    def row(self, text: str, pair: str | None = None) -> Row:
        """Returns one row. As in `transformers`, the longer text is cut first, unless the source says otherwise."""
        room = self.room(1 if pair is None else 2)
        first = self._ids(text, room)
        return self._fitted(first, None if pair is None else self._ids(pair, max(room, len(first))))

    def rows(self, inputs: Sequence[tuple[str, str | None]]) -> list[Row]:
        """Returns the `row` of each text or pair. Many are tokenized at once, on all cores and without offsets."""
        texts = list({text: None for each in inputs for text in each if text is not None and len(text) <= _PART})
        if len(inputs) < _FEWEST_AT_ONCE:
            texts = []
        ids: dict[str | None, Any] = {None: None}
        for start in range(0, len(texts), _MOST_AT_ONCE):
            some = texts[start : start + _MOST_AT_ONCE]
            found = self._tokenizer.encode_batch_fast(
                [SURROGATES.sub("\ufffd", x) for x in some], add_special_tokens=False
            )
            ids.update(zip(some, (each.ids for each in found), strict=True))
        return [self._fitted(ids[a], ids[b]) if a in ids and b in ids else self.row(a, b) for a, b in inputs]

    def batch(self, inputs: Sequence[str | tuple[str, str]]) -> dict[str, np.ndarray]:
        """Returns `input_ids`, `input_mask` and `segment_ids` for texts or pairs, as int32 [inputs, max_seq_length]."""
        if isinstance(inputs, str):
            raise UserError("`batch` takes a list of texts. Put a single text in one: [text].")
        rows = self.rows([(each, None) if isinstance(each, str) else each for each in inputs])
        ids, mask, types = np.zeros((3, len(rows), self.max_seq_length), np.int32)
        ids += self.vocabulary.pad_id
        for number, row in enumerate(rows):
            used = (number, slice(len(row["input_ids"])))
            ids[used], mask[used], types[used] = row["input_ids"], 1, row["segment_ids"]
        return dict(zip(TOKEN_INPUTS, (ids, mask, types), strict=True))

    def _fitted(self, first: list[int], second: list[int] | None) -> Row:
        room = self.room(1 if second is None else 2)
        if second is None:
            return self.join(self._kept(first, room)) | {"_is_cut": len(first) > room}
        truncation = self.vocabulary.options.truncation
        if truncation == "only_first" and len(second) < room:
            count = room - len(second)
        elif truncation == "only_second" and len(first) < room:
            count = len(first)
        else:
            count = max(room - len(second), (room + (len(first) > len(second))) // 2)
        kept = self._kept(first, count)
        return self.join(kept, self._kept(second, room - len(kept))) | {"_is_cut": len(first) + len(second) > room}

    def _kept(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.vocabulary.options.truncation_side == "left" else ids[:count]

    def windowed_rows(self, text: str, pair: str | None, stride: int | None) -> list[Row]:
        """Returns windows over the longer text, each beside the shorter, which gets at most half a row."""
        first = self._ids(text)
        if pair is None:
            return [self.join(first[each.start : each.stop]) for each in windows(len(first), self.room(1), stride)]
        second, room = self._ids(pair), self.room(2)
        is_swapped = len(first) > len(second)
        short, long = (second, first) if is_swapped else (first, second)
        kept = self._kept(short, room // 2)
        parts = (long[each.start : each.stop] for each in windows(len(long), room - len(kept), stride))
        return [
            self.join(*((part, kept) if is_swapped else (kept, part))) | {"_is_cut": kept != short} for part in parts
        ]

    def masked_row(self, text: str, pair: str | None = None) -> tuple[Row, list[int]]:
        """Returns a row and the places of its masks, which are written as [MASK] or as the model's own token."""
        mask = self.vocabulary.mask_id
        row = self.row(*(each.replace(MASK, self.vocabulary.tokens[mask]) for each in (text, pair) if each is not None))
        if mask not in row["input_ids"]:
            raise UserError(f"{quote(text)} has no {MASK} in the {self.max_seq_length} tokens that fit. Write one in.")
        return row, [place for place, number in enumerate(row["input_ids"]) if number == mask]


class LostText:
    """Counts texts that were cut short, and unknown tokens, so that a stream of batches draws one warning."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._tokenizer: Tokenizer | None = None

    def add(self, rows: Sequence[Sequence[Row]], tokenizer: Tokenizer) -> None:
        """`rows` has each example's rows."""
        self._tokenizer, ids = tokenizer, [row["input_ids"] for own in rows for row in own]
        self._counts.update(
            texts=len(rows),
            cut=sum(bool(own and own[0].get("_is_cut")) for own in rows),
            cut_by_model=sum(bool(own and own[0].get("_is_cut_by_model")) for own in rows),
            tokens=sum(map(len, ids)) - len(ids) * (tokenizer.max_seq_length - tokenizer.room(1)),
            unknown=sum(list(x).count(tokenizer.vocabulary.unknown_id) for x in ids),
        )

    def warn(self, where: str, fix: str = "Raise max_seq_length") -> None:
        """`where` says what the texts are for. Those "to train ..." may have fewer unknown tokens."""
        counts, tokenizer = self._counts, self._tokenizer
        if tokenizer and counts["cut"]:
            warn(
                f"{counts['cut']:,} of {counts['texts']:,} texts {where} were cut short to fit "
                f"{tokenizer.max_seq_length} tokens. {fix} to read them whole."
            )
        if counts["cut_by_model"]:
            warn(
                f"{counts['cut_by_model']:,} of {counts['texts']:,} texts {where} were cut short to fit the length "
                "that the model gives such texts, such as its query_length."
            )
        share = counts["unknown"] / max(counts["tokens"], 1)
        if tokenizer and share > (_MOST_UNKNOWN_IN_TRAINING if where.startswith("to train ") else _MOST_UNKNOWN_IN_USE):
            warn_of_unknown_tokens(tokenizer.vocabulary, share, where)


def warn_of_lost_text(
    rows: Sequence[Sequence[Row]], tokenizer: Tokenizer, where: str, fix: str = "Raise max_seq_length"
) -> None:
    lost = LostText()
    lost.add(rows, tokenizer)
    lost.warn(where, fix)


def warn_of_unknown_tokens(vocabulary: Vocabulary, share: float, where: str) -> None:
    accents = " and --nostrip_accents" if vocabulary.strip_accents else ""
    fix = "Use" if vocabulary.has_fixed_casing else f"Check --do_lower_case{accents}, or use"
    warn(
        f"{share:.0%} of the tokens {where} are {vocabulary.roles.unk}, which tells the model nothing. "
        f"{fix} a model or a vocabulary that was made for this language."
    )
