"""The records that a run builds from a corpus, in its own folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert import world
from mtf_bert.config.declare import declared, parse_values
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.config.text import RecordSettings
from mtf_bert.data.builder import ByPosition, Earlier, build_records
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.seen import HELD_OUT, SeenTexts
from mtf_bert.evaluation.scoring import digest_of
from mtf_bert.messages import UserError, say, warn
from mtf_bert.pretraining.given_texts import remove_earlier_texts
from mtf_bert.pretraining.source_weights import SOURCES
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.lineage import BY_CONTENT, BY_POSITION, Lineage
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import Model, resolve_config
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage import files
from mtf_bert.text.corpus import Corpus
from mtf_bert.tokenization.train_vocabulary import train_vocabulary
from mtf_bert.tokenization.vocabulary import Vocabulary

_DEFAULT_VOCAB_SIZE = 8192
_DEMO_VOCAB_SIZE = 2048
_HELD_OUT_FRACTION, _MOST_HELD_OUT_BYTES = 0.05, 10e6
# Other records than the first go in a folder that is not in use. They count only once run.json names it.
_FIRST, _SPARES = "records", ("records/2", "records/3", "records/4")
_OTHER_TEXT, _FOR_EVALUATION, _MIXTURE = "records/evaluation", "records/for-evaluation", "records/mixture"


def _embedded_corpus(run: Request[PretrainSettings], claim: FolderClaim) -> str:
    """Python's own language reference: English that is on every machine."""
    from pydoc_data.topics import topics

    path = run.folder.file("records/python-reference.jsonl")
    if not files.exists(path):
        say("No input was given, so this run learns from Python's language reference.")
        claim.make_folder(run)
        files.make_folder(run.folder.file("records"))
        paragraphs = (text.split("\n\n") for text in dict.fromkeys(topics.values()))
        documents = ("\n".join(" ".join(paragraph.split()) for paragraph in each) for each in paragraphs)
        files.write(path, "".join(json.dumps({"text": document}) + "\n" for document in documents))
    return path


def _in_use(described: Mapping[str, Any]) -> str | None:
    """The folder of the records that a run itself built, and last trained on."""
    built_some = "settings" in described and "input_train_files" not in described["settings"]
    return described.get("records", _FIRST if built_some else None)


def _trained_on(lineage: Lineage) -> RecordFolder | None:
    name = _in_use(lineage.description)
    return RecordFolder.find(lineage.folder.file(name)) if lineage.folder and name else None


def _is_free(run: Request[PretrainSettings], name: str, in_use: str | None) -> bool:
    return name != in_use and run.folder.file(name) not in run.settings.input_eval_files


def _is_gone(corpus: tuple[str, ...]) -> bool:
    try:
        return not files.match(corpus, "corpus")
    except UserError:
        return True


@world.on_first
def scores_other_corpus(run: Request[PretrainSettings], lineage: Lineage) -> bool:
    """Says whether the launch only evaluates, on a corpus that has no part which was held out from the weights."""
    if run.settings.mode != "eval":
        return False
    if not _in_use(lineage.description) or run.settings.corpus != lineage.settings.get("corpus", ()):
        return True
    records = _trained_on(lineage)
    return bool("corpus" in run.chosen and records and HELD_OUT not in records.parts)


@world.on_first
def build_other_corpus(run: Request[PretrainSettings], model: Model, claim: FolderClaim) -> str:
    """Builds records of the same text whatever the run has stored, so that any two models compare on it."""
    assert model.source
    filters = ("held_out_fraction", "drop_duplicates", "min_document_chars")
    asked = {name: run.chosen.get(name, declared(RecordSettings)[name].default) for name in filters}
    settings, corpus = _corpus(run.with_settings(**asked), claim)
    vocabulary = model.vocabulary or model.source.required_vocabulary()
    claim.make_folder(run)
    place = run.folder.file(f"{_OTHER_TEXT}/{digest_of([settings.corpus, model.max_seq_length])}")
    return build_records(corpus, vocabulary, model.max_seq_length, place, settings).path


def _corpus(run: Request[PretrainSettings], claim: FolderClaim) -> tuple[PretrainSettings, Corpus]:
    settings = replace(run.settings, corpus=run.settings.corpus or (_embedded_corpus(run, claim),))
    return settings, Corpus(settings, without=[settings.vocab_file])


def _default_fraction(corpus: Corpus) -> float:
    return min(_HELD_OUT_FRACTION, _MOST_HELD_OUT_BYTES / max(corpus.total_bytes, 1))


def _earlier(settings: PretrainSettings, lineage: Lineage, vocabulary: Vocabulary, corpus: Corpus) -> Earlier:
    """Returns what the weights have seen, which decides what may be held out."""
    before, fraction = lineage.settings, settings.held_out_fraction
    was = before.get("held_out_fraction", _HELD_OUT_FRACTION)
    shares_a_corpus = not set(settings.corpus).isdisjoint(before.get("corpus", ()))
    if not (lineage.is_by_position and _in_use(lineage.description) and (lineage.is_resumed or shares_a_corpus)):
        seen = lineage.seen()
        usual = 0 if before.get("input_eval_files") else _default_fraction(corpus)
        if seen.trained and shares_a_corpus and (fraction or 0) > before.get("held_out_fraction", usual):
            warn(
                f"--held_out_fraction {fraction:g} applies only to new text, since what these weights were trained on "
                "can't be held out. To evaluate on more, give --input_eval_files."
            )
        return SeenTexts(seen.trained) if fraction is not None and fraction < was else seen
    if fraction == 0:
        return ByPosition(None)
    assert lineage.folder
    if fraction not in (None, was):
        raise UserError(
            f"--held_out_fraction can't change to {fraction:g}: the run in {lineage.folder.path} is from an earlier "
            "release, which kept no record of the text that it trained on. Leave it out, or give --input_eval_files."
        )
    records = _trained_on(lineage)
    if records and not records.first_damaged() and records.vocabulary().tokens == vocabulary.tokens:
        if records.manifest.get("corpus", {}).get("bytes") != corpus.total_bytes:
            say(f"The run in {lineage.folder.path} keeps the held-out text that it began with.")
        return ByPosition(records)
    say(f"The records of {lineage.folder.path} can't be used, so its corpus is split again by position, as it was.")
    return ByPosition(None)


def _asks_for_the_same(run: Request[PretrainSettings]) -> bool:
    """Says whether the launch leaves the settings of the run's records as they are."""
    before = parse_values(type(run.settings), run.description.get("settings", {}))
    given = run.chosen.keys() & declared(RecordSettings).keys() - {"num_processes"}
    return all(run.chosen[name] == before.get(name) for name in given)


def _needs_no_corpus(
    run: Request[PretrainSettings], model: Model, there: RecordFolder, corpus: tuple[str, ...]
) -> bool:
    is_usable = model.vocabulary and there.max_seq_length == model.max_seq_length and not there.first_damaged()
    return bool(is_usable) and ("corpus" not in run.chosen or _is_gone(corpus))


def _vocabulary(run: Request[PretrainSettings], model: Model, corpus: Corpus) -> Vocabulary:
    if model.vocabulary:
        return model.vocabulary
    if model.source:
        return model.source.required_vocabulary()
    settings = run.settings
    size = run.asked_config.vocab_size if run.asked_config and run.config_fixes_vocabulary else None
    size = settings.vocab_size or size or (_DEFAULT_VOCAB_SIZE if settings.corpus else _DEMO_VOCAB_SIZE)
    resolve_config(run, None, size)
    say(f"Learning a vocabulary of up to {size:,} tokens.")
    return train_vocabulary(corpus, size, settings)


def _with_fraction(settings: PretrainSettings, corpus: Corpus, has_evaluation: bool) -> PretrainSettings:
    if settings.held_out_fraction is not None or has_evaluation:
        return settings
    return replace(settings, held_out_fraction=_default_fraction(corpus))


@world.on_first
def build(run: Request[PretrainSettings], model: Model, claim: FolderClaim, has_evaluation: bool) -> str:
    """Returns the folder of the run's records, which it builds unless they are there."""
    lineage, in_use = Lineage.of(run, model.source), _in_use(run.folder.description() or {})
    place = run.folder.file(in_use or _FIRST)
    spare = run.folder.file(next(name for name in _SPARES if _is_free(run, name, in_use)))
    there = RecordFolder.find(place) if run.saved_step and in_use else None
    if there and _asks_for_the_same(run):
        if _needs_no_corpus(run, model, there, run.settings.corpus):
            return there.path
        has_evaluation &= HELD_OUT not in there.parts  # what was held out stays so
    if run.settings.mode == "eval" and run.saved_step:
        spare = run.folder.file(_FOR_EVALUATION)
    elif run.settings.mode == "eval" and "held_out_fraction" not in run.chosen:
        run = run.with_settings(held_out_fraction=lineage.settings.get("held_out_fraction"))
    settings, corpus = _corpus(run, claim)
    vocabulary = _vocabulary(run, model, corpus)
    earlier = _earlier(settings, lineage, vocabulary, corpus)
    settings = _with_fraction(settings, corpus, has_evaluation)
    claim.make_folder(run)
    if not run.saved_step and (in_use or not RecordFolder.find(place)):  # nothing has been trained on what is there
        with run.folder.editing() as description:
            description["records"] = in_use or _FIRST
        spare = ""
    settings = replace(settings, corpus=run.settings.corpus)
    return build_records(corpus, vocabulary, model.max_seq_length, place, settings, spare, earlier).path


def _corpora(run: Request[PretrainSettings], entries: Mapping[str, str]) -> dict[str, Corpus]:
    """Opens each source, so that a fault of any is found before the first is built."""
    corpora, owners = {}, dict[str, str]()
    for name, entry in entries.items():
        corpora[name] = Corpus(replace(run.settings, corpus=(entry,)), without=[run.settings.vocab_file])
        for path in corpora[name].paths:
            if owners.setdefault(path, entry) != entry:
                raise UserError(f"{path} is in both {owners[path]} and {entry}, so it has two weights. Part them.")
    return corpora


def _spare_for(run: Request[PretrainSettings], name: str, place: str) -> str:
    """Returns where a source's new records go, while those at `place` are still the run's."""
    if not run.saved_step:
        return ""
    if run.settings.mode == "eval":
        return run.folder.file(f"{_FOR_EVALUATION}/{name}")
    return place.removesuffix("-2") if place.endswith("-2") else f"{place}-2"


@world.on_first
def build_sources(
    run: Request[PretrainSettings], model: Model, claim: FolderClaim, has_evaluation: bool, entries: Mapping[str, str]
) -> list[str]:
    """Returns a folder of records for each source of a mixture. None holds out a text that another trains on."""
    lineage, stored = Lineage.of(run, model.source), run.description.get(SOURCES, {})
    places = {name: run.folder.file(stored.get(name, {}).get("records", f"{_MIXTURE}/{name}")) for name in entries}
    built = {name: there for name, place in places.items() if (there := RecordFolder.find(place))}
    lacking = dict(entries)
    if run.saved_step and _asks_for_the_same(run):
        has_evaluation &= not any(HELD_OUT in there.parts for there in built.values())  # what was held out stays so
        for name, there in built.items():
            if _needs_no_corpus(run, model, there, (entries[name],)):
                del lacking[name]
    if not lacking:
        return list(places.values())
    corpora = _corpora(run, lacking)
    vocabulary = _vocabulary(
        run, model, Corpus(replace(run.settings, corpus=tuple(lacking.values())), [run.settings.vocab_file])
    )
    is_from_a_mixture = _in_use(lineage.description) == _MIXTURE
    shared = set(entries.values()).intersection(lineage.settings.get("corpus", ()))
    if lineage.is_by_position and not is_from_a_mixture and len(shared) > 1:
        raise UserError(
            "these weights are from an earlier release, which held out one text for all of its corpora and kept no "
            "record of the rest. To mix them, build each with build_pretraining_dataset, and give --input_eval_files."
        )
    claim.make_folder(run)
    for name, corpus in corpora.items():
        settings = replace(run.settings, corpus=(entries[name],))
        if not (is_from_a_mixture and lineage.is_by_position):
            earlier = _earlier(settings, replace(lineage, is_resumed=False), vocabulary, corpus)
        else:  # only the source that an earlier release began with is split so
            earlier = (
                ByPosition(built[name]) if name in built and not built[name].is_split_by_content else lineage.seen()
            )
        if isinstance(earlier, SeenTexts):
            earlier = SeenTexts.joined([earlier, *(each.texts() for other, each in built.items() if other != name)])
        spare = _spare_for(run, name, places[name])
        settings = _with_fraction(settings, corpus, has_evaluation)
        built[name] = build_records(corpus, vocabulary, model.max_seq_length, places[name], settings, spare, earlier)
    return [built[name].path for name in entries]


@world.on_first
def commit_to(run: RunPlan[PretrainSettings], trained_on: Sequence[str], entries: Mapping[str, str]) -> None:
    """Describes the run, and only then removes the records that it built for an earlier launch."""
    earlier, own = _in_use(run.folder.description() or {}), trained_on[0].removeprefix(run.folder.file(""))
    own = _MIXTURE if own.startswith(f"{_MIXTURE}/") else own
    folders = list(filter(None, map(RecordFolder.find, trained_on)))
    Lineage.of(run, run.model.source).pass_on(run.folder)
    for records in folders:
        records.texts().copy_to(run.folder)
    split = BY_CONTENT if folders and all(records.is_split_by_content for records in folders) else BY_POSITION
    sources = {name: {"entry": entry} for name, entry in entries.items()}
    more = {SOURCES: sources} if sources else {}
    if run.settings.input_train_files:
        run.write(split=split, **more)
        return
    for source, place in zip(sources.values(), trained_on, strict=False):
        source["records"] = place.removeprefix(run.folder.file(""))
    run.write(records=own, split=split, **more)
    remove_earlier_texts(run)
    for name in {earlier or own, *_SPARES}:
        if _is_free(run, name, own) and (outdated := RecordFolder.find(run.folder.file(name))):
            outdated.remove()
    for name in files.names_in(run.folder.file(_MIXTURE)):
        place = run.folder.file(f"{_MIXTURE}/{name}")
        if place not in (*trained_on, *run.settings.input_eval_files) and (outdated := RecordFolder.find(place)):
            outdated.remove()
