"""Where raw text is cut into words, and how a tagger's training data changes that.

By default a word ends at a space or a mark of punctuation. Each mark is a word, and so is each character of a script
that is written without spaces. A list of *whole words* names the exceptions, as words such as `Mr.` or as shapes such
as `@<word>`.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from tokenizers import Regex, pre_tokenizers

WORD, NUMBER = "<word>", "<number>"
# Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
UNSPACED = re.compile(f"[{_UNSPACED}]")
_LETTER = rf"[^\s\p{{P}}!-/:-@\[-`{{-~{_UNSPACED}]"
_RUNS = {WORD: rf"(?![0-9]++(?!{_LETTER})){_LETTER}++", NUMBER: rf"[0-9]++(?!{_LETTER})"}
_PLACEHOLDER = re.compile(f"({WORD}|{NUMBER})")
_MOST_SHAPES, _MOST_WORDS, _LONGEST_SHAPE, _LONGEST_WORD = 500, 20_000, 100, 8


def _pattern(whole: str) -> str:
    return "".join(_RUNS.get(part) or re.escape(part) for part in _PLACEHOLDER.split(whole))


@functools.lru_cache(maxsize=8)
def splitter(whole_words: tuple[str, ...] = ()) -> pre_tokenizers.Split:
    """Returns a pre-tokenizer that gives the words of a text. Of the whole words that match, the longest counts."""
    longest_first = sorted(whole_words, key=lambda each: -len(_PLACEHOLDER.sub("a", each)))
    by_first: dict[str, list[str]] = {}  # so that few of a long list are tried at each place
    others = []
    for whole in longest_first:
        if UNSPACED.match(whole):
            by_first.setdefault(whole[0], []).append(_pattern(whole[1:]))
        else:
            others.append(_pattern(whole))
    listed = [*others, *(f"{first}(?:{'|'.join(rests)})" for first, rests in by_first.items())]
    choices = [f"{_LETTER}++", r"\S\p{M}*"]
    if listed:  # none may end inside a run of letters
        choices.insert(0, rf"(?:{'|'.join(listed)})(?:(?<!{_LETTER})|(?!{_LETTER}))")
    pattern = f"(?:{'|'.join(choices)})"
    if joints := [found[1] for each in longest_first if (found := re.fullmatch(f"{WORD}([^<]+){WORD}", each))]:
        pattern += rf"(?:(?<={_LETTER})(?:{'|'.join(map(re.escape, joints))}){_LETTER}++)*"
    return pre_tokenizers.Split(Regex(pattern), "removed", invert=True)


def word_spans(text: str, whole_words: tuple[str, ...] = ()) -> list[tuple[int, int]]:
    return [span for _, span in splitter(whole_words).pre_tokenize_str(text)]


def _shape(parts: Sequence[str]) -> str:
    def shape(part: str) -> str:
        if part.isascii() and part.isdecimal():
            return NUMBER
        is_mark = len(word_spans(f"a{part}a")) > 1
        return part if is_mark else WORD

    return "".join(map(shape, parts))


def _mostly_whole(sentences: Iterable[Sequence[str]], candidates: Counter[str], most: int) -> list[str]:
    """Returns the commonest of the candidates that are one word more often than they are several in a row."""
    counts = dict(candidates.most_common(most))
    starts = {whole[:end] for whole in counts for end in range(1, len(whole))}
    for words in sentences:
        for first, joined in enumerate(words):
            for place in range(first + 1, len(words)):
                if joined not in starts:
                    break
                joined += words[place]
                if joined in counts:
                    counts[joined] -= 1
    return [whole for whole, lead in counts.items() if lead > 0]


def learn_whole_words(sentences: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Returns the whole words with which raw text is cut as these sentences were."""
    counts = Counter(itertools.chain.from_iterable(sentences))
    shapes, compound = {}, {}
    for word, count in counts.items():
        parts = [word] if word.isascii() and word.isalnum() else _parts(word)
        shapes[word] = _shape(parts)
        if len(parts) > 1 and "".join(parts) == word:
            compound[word] = count
    candidates: Counter[str] = Counter()
    for word, count in compound.items():
        if not UNSPACED.search(word) and len(shapes[word]) <= _LONGEST_SHAPE:
            candidates[shapes[word]] += count
    kept = set(_mostly_whole(([shapes[word] for word in words] for words in sentences), candidates, _MOST_SHAPES))
    # A word that its shape does not settle is listed itself, if it is as short and common as an abbreviation.
    exceptions = {
        word: count
        for word, count in compound.items()
        if shapes[word] not in kept and len(word) <= _LONGEST_WORD and (count > 1 or UNSPACED.search(word))
    }
    return tuple(sorted([*kept, *_mostly_whole(sentences, Counter(exceptions), _MOST_WORDS)]))


def _parts(word: str) -> list[str]:
    text = word.encode(errors="replace").decode()
    return [text[start:end] for start, end in word_spans(text)]
