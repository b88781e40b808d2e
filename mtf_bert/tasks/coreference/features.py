"""Each mention's candidate antecedents, and the features of words, mentions and pairs.

Several small categories travel as the digits of one integer. Trained weights depend on their order and sizes.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mtf_bert.tasks.coreference.cues import DETERMINERS, KINDS, NAME, NOUN, Cues, quotations
from mtf_bert.tasks.coreference.document import Document

CANDIDATES, PAIR_STATE_SIZE = 32, 32
_NEAREST, _FURTHEST = 20, 1000

WORD_FEATURES = {"shape": 4, "starts_sentence": 2, "is_quoted": 2}
MENTION_FEATURES = {
    "kind": KINDS,
    "determiner": DETERMINERS,
    "length": 7,
    "is_quoted": 2,
    "speaks": 2,
    "is_nested": 2,
    "text_was_seen": 2,
    "head_was_seen": 2,
    "number": 4,
}
PAIR_FEATURES = {
    "mentions_apart": 10,
    "sentences_apart": 7,
    "words_apart": 7,
    "nesting": 3,
    "same_text": 2,
    "same_head": 2,
    "shared_words": 3,
    "quotes": 7,
    "speaker": 5,
    "agreement": 3,
    "nearer_alike": 3,
    "nearer_matches": 2,
}
PAIR_KINDS = KINDS * KINDS * 3


def _packed(sizes: Mapping[str, int], **values: np.ndarray) -> np.ndarray:
    digits = np.broadcast_arrays(*(np.asarray(values[name], np.int64) for name in sizes))
    return np.ravel_multi_index(digits, tuple(sizes.values()))


def _bucket(values: np.ndarray, *starts: int) -> np.ndarray:
    return np.searchsorted(starts, values, "right")


def word_features(document: Document) -> np.ndarray:
    def shape(word: str) -> int:
        return 0 if word.islower() else 1 if word.isupper() and word[1:] else 2 if word[:1].isupper() else 3

    return _packed(
        WORD_FEATURES,
        shape=np.array([shape(word) for word in document.words]),
        starts_sentence=np.array([place == 0 for sentence in document.sentences for place in range(len(sentence))]),
        is_quoted=np.array(quotations(document.sentences)) > 0,
    )


def _shared_words(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first[..., :, None] == second[..., None, :]).any(-1) & (first > 0)).sum(-1)


def candidates(cues: Cues) -> np.ndarray:
    """Returns how many mentions back each candidate antecedent lies, nearest first, padded to [mention, CANDIDATES].

    After the nearest come those most alike, so that the work grows with a document's length, not with its square.
    """
    found = np.zeros((len(cues.start), CANDIDATES), np.int64)
    for place in range(1, len(found)):
        back = np.arange(1, min(place, _FURTHEST) + 1)
        own, earlier = cues.at(np.array([place])), cues.at(place - back)
        if own.kind[0] < NAME:
            likeness = (earlier.kind == own.kind) + 1.0 * ((earlier.gender == own.gender) & (earlier.kind >= NAME))
        else:
            likeness = 2.0 * (earlier.head_id == own.head_id) + (earlier.text_id == own.text_id)
            likeness += 2.0 * (_shared_words(own.content_ids, earlier.content_ids) > 0) + (earlier.kind >= NAME)
        likeness[:_NEAREST] = np.inf
        kept = np.sort(back[np.argsort(-likeness, kind="stable")[:CANDIDATES]])
        found[place, : len(kept)] = kept
    return found


def _was_seen(ids: np.ndarray) -> np.ndarray:
    _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
    return firsts[groups] < np.arange(len(ids))


def mention_features(cues: Cues) -> np.ndarray:
    inside_an_earlier = np.maximum.accumulate(np.r_[0, cues.end])[:-1] >= cues.end
    return _packed(
        MENTION_FEATURES,
        kind=cues.kind,
        determiner=cues.determiner,
        length=_bucket(cues.end - cues.start, 2, 3, 4, 5, 8, 16),
        is_quoted=cues.quote > 0,
        speaks=cues.speaks > 0,
        is_nested=inside_an_earlier | (np.r_[cues.start[1:], -1] == cues.start),
        text_was_seen=_was_seen(cues.text_id),
        head_was_seen=_was_seen(cues.head_id),
        number=_bucket(np.arange(len(cues.start)), 3, 10, 40),
    )


def _first_true(*conditions: np.ndarray) -> np.ndarray:
    """Returns the number of the first condition that holds, counted from 1, or 0 if none does."""
    return np.select(np.broadcast_arrays(*conditions), range(1, len(conditions) + 1))


def _speaker(cues: Cues, own: Cues, other: Cues) -> np.ndarray:
    by_quote = np.zeros(max(cues.quote.max(initial=0), cues.speaks.max(initial=0)) + 1, np.int64)
    by_quote[cues.speaks] = cues.head_id
    by_quote[0] = 0
    ours, theirs = by_quote[own.quote], by_quote[other.quote]
    return _first_true(
        (ours == other.head_id) & (other.quote == 0),
        (theirs == own.head_id) & (own.quote == 0),
        (ours > 0) & (ours == theirs),
        (ours > 0) & (theirs > 0),
    )


def _nearer(holds: np.ndarray) -> np.ndarray:
    """Counts, for each candidate, the nearer candidates for which the condition holds."""
    return np.cumsum(holds, 1) - holds


def pair_features(cues: Cues, back: np.ndarray) -> Sequence[np.ndarray]:
    """Returns each candidate pair's packed features, and its two kinds crossed with whether they share a speaker."""
    places = np.arange(len(back))[:, None]
    own, other = cues.at(places), cues.at(places - back)
    quotes_apart, both_quoted = own.quote - other.quote, (own.quote > 0) & (other.quote > 0)
    agree, same_head = (own.gender == other.gender) & (own.gender > 0), own.head_id == other.head_id
    is_alike = agree | (own.kind == other.kind) | ((other.kind == NAME) & (own.gender > 0) & (own.kind < NOUN))
    packed = _packed(
        PAIR_FEATURES,
        mentions_apart=_bucket(back, 2, 3, 4, 5, 8, 12, 20, 40, 100),
        sentences_apart=_bucket(own.sentence - other.sentence, 1, 2, 3, 5, 9, 20),
        words_apart=_bucket(own.start - other.end, 1, 2, 3, 6, 12, 30),
        nesting=_first_true(other.end >= own.end, other.start == own.start),
        same_text=own.text_id == other.text_id,
        same_head=same_head,
        shared_words=np.minimum(_shared_words(own.content_ids, other.content_ids), 2),
        quotes=_first_true(
            *(both_quoted & (quotes_apart == count) for count in range(3)), both_quoted, own.quote > 0, other.quote > 0
        ),
        speaker=_speaker(cues, own, other),
        agreement=_first_true(agree, (own.gender > 0) & (other.gender > 0)),
        nearer_alike=np.minimum(_nearer(is_alike), 2),
        nearer_matches=_nearer(same_head) > 0,
    )
    voices = _first_true(quotes_apart == 0, both_quoted)
    return packed, (own.kind * KINDS + other.kind) * 3 + voices
