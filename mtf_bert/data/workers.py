"""The builder's processes, which split, digest and tokenize the text."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import loky

from mtf_bert.data.by_position import Run
from mtf_bert.data.examples import Encoded, ExampleMaker
from mtf_bert.data.holdout import Split
from mtf_bert.data.sections import Section, sections
from mtf_bert.data.seen import TRAIN, as_array
from mtf_bert.text.corpus import Passage
from mtf_bert.tokenization.vocabulary import Vocabulary

_JOB_CHARACTERS = 1 << 18


class Job(NamedTuple):
    part: str
    items: list[Any]


class Done(NamedTuple):
    encoded: Encoded
    digests: bytes
    """Those of the encoded text."""
    held_out: Sequence[Section] = ()


def in_jobs(items: Iterable[tuple[str, Any]], size_of: Callable[[Any], int]) -> Iterator[Job]:
    waiting: dict[str, list[Any]] = {}
    sizes: Counter[str] = Counter()
    for part, item in items:
        waiting.setdefault(part, []).append(item)
        sizes[part] += size_of(item) + 100  # a text costs memory even when short
        if sizes[part] >= _JOB_CHARACTERS:
            del sizes[part]
            yield Job(part, waiting.pop(part))
    yield from itertools.starmap(Job, waiting.items())


class Worker:
    def __init__(self, vocabulary: Vocabulary, length: int, pack: bool, split: Split, left_out: Sequence[Run]) -> None:
        self._maker, self._split = ExampleMaker(vocabulary, length, pack, left_out), split

    def split(self, passages: Sequence[Passage]) -> Done:
        """Encodes the text to train on, whose neighbouring sections stay joined, and returns the rest."""
        texts: list[list[str]] = []
        digests, held_out = set[int](), []
        for passage in passages:
            texts.append([])
            for whole in sections(passage, self._split.stretch):
                for part, section in self._split.sides(whole):
                    if part == TRAIN:
                        texts[-1] += section.sentences
                        digests.update((section.digest,), section.sentence_digests, section.marks)
                    else:
                        held_out.append(section)
                        texts.append([])
        return Done(self._maker.encode(filter(None, texts)), as_array(digests - {0}).tobytes(), held_out)

    def encode(self, own: Sequence[Section]) -> Done:
        digests = as_array(digest for section in own for digest in section.digests())
        return Done(self._maker.encode(section.sentences for section in own), digests.tobytes())


Method = Callable[[Worker, Any], Done]
_this_process: list[Worker] = []


def _start(*arguments: Any) -> None:
    _this_process.append(Worker(*arguments))


def _call(method: Method, items: list[Any]) -> Done:
    return method(_this_process[-1], items)


class Workers:
    def __init__(self, count: int, *arguments: Any) -> None:
        """The `arguments` are those of `Worker`."""
        self._count = count
        if count == 1:
            self._only = Worker(*arguments)
        else:  # loky needs neither a fork nor a __main__ guard. The timeout ends workers whose parent was killed.
            self._pool = loky.ProcessPoolExecutor(count, timeout=60, initializer=_start, initargs=arguments)

    def map(self, method: Method, jobs: Iterable[Job]) -> Iterator[tuple[Job, Done]]:
        """Yields the results in order, with few jobs in flight."""
        if self._count == 1:
            yield from ((job, method(self._only, job.items)) for job in jobs)
            return
        running: deque[tuple[Job, Any]] = deque()
        for job in jobs:
            running.append((job, self._pool.submit(_call, method, job.items)))
            if len(running) > 2 * self._count:
                job, future = running.popleft()
                yield job, future.result()
        yield from ((job, future.result()) for job, future in running)

    def close(self) -> None:
        if self._count > 1:
            self._pool.shutdown()
