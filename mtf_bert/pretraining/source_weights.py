"""Reads --corpus_weights and --corpus_stages, and names the sources that they weigh."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mtf_bert.config.limits import MAX_STEPS
from mtf_bert.config.pretraining import NONE, PretrainSettings
from mtf_bert.messages import UserError, quote

MAX_SOURCES = 256
_ON = "_on_"


@dataclass(frozen=True)
class SourceWeights:
    sources: Mapping[str, str]
    """Each source's name in results, and its entry of --corpus or --input_train_files."""
    stages: Mapping[int, Mapping[str, float]]
    """The sources' shares of the tokens, after so many steps. The first stage is at 0."""

    def shares_at(self, step: int) -> Mapping[str, float]:
        return self.stages[max(start for start in self.stages if start <= step)]


def on_source(metric: str, source: str) -> str:
    return f"{metric}{_ON}{source}"


def with_sources(directions: Mapping[str, str], weights: SourceWeights | None) -> dict[str, str]:
    """Adds each source's own metrics to an objective's."""
    names: Collection[str] = weights.sources if weights else ()
    return {**directions, **{on_source(metric, name): way for name in names for metric, way in directions.items()}}


def source_names(entries: Sequence[str]) -> list[str]:
    """Names each by the end of its path, with as many folders as tell it from the others."""

    def words(entry: str) -> list[str]:
        *folders, last = entry.rstrip("/").split("/")
        parts = (re.sub(r"\W+", "_", part, flags=re.ASCII).strip("_") for part in (*folders, last.partition(".")[0]))
        return [part for part in parts if part]

    paths, names = list(map(words, entries)), []
    for number, own in enumerate(paths):
        others = paths[:number] + paths[number + 1 :]
        tails = (own[-count:] for count in range(1, len(own) + 1))
        tail = next((tail for tail in tails if all(other[-len(tail) :] != tail for other in others)), own[-1:])
        names.append("_".join(tail) or "corpus")
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


def _shares(texts: Sequence[str], names: Sequence[str], flag: str, sources_flag: str) -> dict[str, float]:
    if len(texts) != len(names):
        raise UserError(
            f"{flag} has {len(texts)} weights, and {sources_flag} names {len(names):,} sources. Give one weight for "
            "each, in order. A source of many files is a folder, or a pattern in quotes."
        )
    weights = []
    for text in texts:
        try:
            weights.append(float(text.removesuffix("%")))
        except ValueError:
            weights.append(math.nan)
        if not 0 <= weights[-1] < 1e30:
            raise UserError(f"{flag} has {quote(text)} for a weight. Give a number that is 0 or more.")
    if not any(weights):
        raise UserError(f"{flag} gives every source a weight of 0. Raise one.")
    return {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}


def _given(values: tuple[str, ...]) -> tuple[str, ...]:
    return () if [each.lower() for each in values] == [NONE] else values


def source_weights(settings: PretrainSettings) -> SourceWeights | None:
    """Returns None for a run that is no mixture."""
    if not _given(settings.corpus_weights):
        return None
    entries = settings.corpus or settings.input_train_files
    flag = "--corpus" if settings.corpus else "--input_train_files"
    if not entries:
        raise UserError("--corpus_weights needs sources to weigh: --corpus, or --input_train_files.")
    if len(entries) > MAX_SOURCES:
        raise UserError(f"a mixture has at most {MAX_SOURCES} sources. Put files that share a weight in one folder.")
    if repeated := [entry for entry, count in Counter(entries).items() if count > 1]:
        raise UserError(f"{flag} names {repeated[0]} twice. Name it once, with the sum of its weights.")
    if settings.single_pass:
        raise UserError("a --single_pass reads every example once, so it can't follow --corpus_weights. Leave one out.")
    names = source_names(entries)
    stages = {0: _shares(settings.corpus_weights, names, "--corpus_weights", flag)}
    for text in _given(settings.corpus_stages):
        found = re.fullmatch(r"([0-9_]{1,15})\s*=(.+)", text)
        step = int("0" + found[1].replace("_", "")) if found else 0
        if not (found and 0 < step <= MAX_STEPS):
            raise UserError(f"--corpus_stages has {quote(text)}. Write a step and its weights, as in 8000=20/80.")
        if step in stages:
            raise UserError(f"--corpus_stages has two stages at step {step:,}. Keep one.")
        stages[step] = _shares(found[2].split("/"), names, f"the stage {quote(text)} of --corpus_stages", flag)
    return SourceWeights(dict(zip(names, entries, strict=True)), dict(sorted(stages.items())))
