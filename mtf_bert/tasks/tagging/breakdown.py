"""An evaluation of tagging, by entity type."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from mtf_bert.tasks.breakdown import Breakdown, Confusion, confusion_of
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.tasks.tagging.tags import entities, scheme_of

_WORDS_OF_CONTEXT = 20


class EntityBreakdown(Breakdown):
    """Its scores count whole entities. Its confusions and mistakes are of words."""

    unit, f1_meaning = "entities", "pooled over whole entities"
    mistake_columns = ("label", "predicted", "word", "text", "place")

    def __init__(self, tags: Sequence[str], sentences: Sequence[Sentence]) -> None:
        types = {name: tag.type for name, tag in scheme_of(tags).items()}
        self._numbers = {name: number for number, name in enumerate(sorted(set(types.values())))}
        super().__init__([name or "entity" for name in self._numbers])
        self._type_of = {name: self._numbers[types[name]] if name in types else len(self.names) for name in tags}
        self._tags, self._sentences, self._pairs = tags, sentences, Counter[tuple[int, int]]()

    def add(self, number: int, prediction: Any) -> None:
        sentence, guesses = self._sentences[number], prediction["tags"]
        real, found = (set(entities(each, self._tags)) for each in (sentence.tags, guesses))
        for counts, marked in ((self.real, real), (self.found, found), (self.right, real & found)):
            for name, _, _ in marked:
                counts[self._numbers[name]] += 1
        pairs = list(zip(sentence.tags, guesses, strict=True))
        self._pairs.update((self._type_of[tag], self._type_of[guess]) for tag, guess in pairs)
        wrong = [at for at, (tag, guess) in enumerate(pairs) if tag != guess]
        if wrong:  # one for each sentence, so that a long entity does not fill the list
            at, words = max(wrong, key=prediction["scores"].__getitem__), sentence.words
            around = " ".join(words[max(at - _WORDS_OF_CONTEXT, 0) : at + _WORDS_OF_CONTEXT + 1])
            place = list(sentence.placed_tags())[at][1].rstrip(",")
            self.note_mistake(prediction["scores"][at], number, *pairs[at], words[at], around, place)

    def confusion(self) -> Confusion:
        has_outside = len(self.names) in self._type_of.values()
        return confusion_of(self._pairs, [*self.names, "O"] if has_outside else self.names, "words")
