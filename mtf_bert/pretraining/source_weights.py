"""Reads --corpus_weights and --corpus_stages, and names the sources that they weigh."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mtf_bert.config.limits import MAX_STEPS
from mtf_bert.config.pretraining import NONE, PretrainSettings
from mtf_bert.messages import UserError, quote
from mtf_bert.reporting.scores import on_source
from mtf_bert.run_setup.request import Request

MAX_SOURCES = 256
SOURCES = "sources"
"""The key of run.json that has each source's `entry`, and the folder of its `records`."""
_FLAGS = ("corpus_weights", "corpus_stages")
_EXTENSION = re.compile(r"\.[A-Za-z]+(\.(gz|bz2|xz|zst))?$")


@dataclass(frozen=True)
class SourceWeights:
    sources: Mapping[str, str]
    """Each source's name in results, and its entry of --corpus or --input_train_files."""
    stages: Mapping[int, Mapping[str, float]]
    """The sources' shares of the tokens, after so many steps. The first stage is at 0."""

    def shares_at(self, step: int) -> Mapping[str, float]:
        return self.stages[max(start for start in self.stages if start <= step)]


def with_sources(directions: Mapping[str, str], weights: SourceWeights | None) -> dict[str, str]:
    """Adds each source's own metrics to an objective's."""
    names: Collection[str] = weights.sources if weights else ()
    return {**directions, **{on_source(metric, name): way for name in names for metric, way in directions.items()}}


def source_names(entries: Sequence[str], known: Mapping[str, str]) -> list[str]:
    """Names each by the end of its path, with as many folders as tell it from the others. `known` ones keep theirs."""

    def words(entry: str) -> list[str]:
        parts = _EXTENSION.sub("", entry.rstrip("/")).split("/")
        return [word for part in parts if (word := re.sub(r"\W+", "_", part, flags=re.ASCII).strip("_"))]

    paths, names = {entry: words(entry) for entry in entries}, {x: known[x] for x in entries if x in known}
    for entry in (entry for entry in entries if entry not in known):
        own, others = paths[entry], [path for other, path in paths.items() if other != entry]
        tails = (own[-count:] for count in range(1, len(own) + 1))
        tail = next((tail for tail in tails if all(other[-len(tail) :] != tail for other in others)), own[-1:])
        name = "_".join(tail) or "corpus"
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        names[entry] = next(each for each in itertools.chain([name], numbered) if each not in names.values())
    return [names[entry] for entry in entries]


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


def read_weights(settings: PretrainSettings, known: Mapping[str, str]) -> SourceWeights | None:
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
    names = source_names(entries, known)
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


def _check_changes(run: Request[PretrainSettings]) -> None:
    """Weights go by position, so remembered ones would pass to other sources."""
    remembered = [f"--{name}" for name in _FLAGS if _given(getattr(run.settings, name)) and name not in run.chosen]
    if remembered and _given(run.settings.corpus_weights) and run.new_values.keys() & {"corpus", "input_train_files"}:
        raise UserError(f"the run's sources have changed, so give {' and '.join(remembered)} again, or as none.")


def source_weights(run: Request[PretrainSettings]) -> SourceWeights | None:
    """Returns None for a run that is no mixture, and for a launch that only evaluates on other text."""
    if run.settings.mode == "eval" and run.new_values.keys() & {"corpus", "input_train_files"}:
        return None
    _check_changes(run)
    known = {each["entry"]: name for name, each in run.description.get(SOURCES, {}).items()}
    weights = read_weights(run.settings, known)
    passed = [step for step in weights.stages if 0 < step <= run.first_step] if weights else []
    if passed and run.new_values.keys() & _FLAGS == {"corpus_weights"}:
        raise UserError(
            f"changing --corpus_weights has no effect: --corpus_stages has decided since step {passed[-1]:,}. "
            "Change that stage, or pass --corpus_stages none."
        )
    return weights
