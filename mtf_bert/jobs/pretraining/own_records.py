"""The records that a run builds from a corpus, in its own folder."""

import json
from dataclasses import replace

from mtf_bert.config.declare import declared, parse_values
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.config.text import RecordSettings
from mtf_bert.data.builder import build_records
from mtf_bert.data.holdout import HELD_OUT
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.jobs.pretraining.given_texts import remove_earlier_texts
from mtf_bert.messages import UserError, say
from mtf_bert.runs.claim import FolderClaim
from mtf_bert.runs.request import Request
from mtf_bert.runs.resolution import Model, resolve_config
from mtf_bert.runs.run_plan import RunPlan
from mtf_bert.storage import files
from mtf_bert.text.corpus import Corpus
from mtf_bert.tokenization.train_vocabulary import train_vocabulary
from mtf_bert.tokenization.vocabulary import Vocabulary

_DEFAULT_VOCAB_SIZE = 8192
_DEMO_VOCAB_SIZE = 2048
_HELD_OUT_FRACTION, _MOST_HELD_OUT_BYTES = 0.05, 10e6
# Other records than the first go in a folder that is not in use. They count only once run.json names it.
_FIRST, _SPARES = "records", ("records/2", "records/3", "records/4")
OTHER_TEXT = "records/evaluation"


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


def _in_use(run: Request[PretrainSettings]) -> str | None:
    """The folder of the records that the run itself built, and last trained on."""
    described = run.folder.description() or {}
    built_some = "settings" in described and "input_train_files" not in described["settings"]
    return described.get("records", _FIRST if built_some else None)


def _is_free(run: Request[PretrainSettings], name: str, in_use: str | None) -> bool:
    return name != in_use and run.folder.file(name) not in run.settings.input_eval_files


def _is_gone(corpus: tuple[str, ...]) -> bool:
    try:
        return not files.match(corpus, "corpus")
    except UserError:
        return True


def build(
    run: Request[PretrainSettings], model: Model, claim: FolderClaim, has_evaluation: bool
) -> tuple[RecordFolder, Vocabulary]:
    source, _, vocabulary, length = model
    settings, before = run.settings, parse_values(PretrainSettings, run.description.get("settings", {}))
    in_use = _in_use(run)
    place = run.folder.file(in_use or _FIRST)
    spare = run.folder.file(next(name for name in _SPARES if _is_free(run, name, in_use)))
    earlier = RecordFolder.find(place) if run.saved_step and in_use else None
    given = run.chosen.keys() & declared(RecordSettings).keys() - {"num_processes"}
    if earlier and all(run.chosen[name] == before.get(name) for name in given):
        is_usable = earlier.max_seq_length == length and not earlier.first_damaged()
        if vocabulary and is_usable and ("corpus" not in given or _is_gone(settings.corpus)):
            return earlier, vocabulary
        has_evaluation &= HELD_OUT not in earlier.parts  # what was held out stays so
    if settings.mode == "eval" and run.saved_step:
        spare = run.folder.file("records/for-evaluation")
        if settings.corpus != before.get("corpus", ()):
            place, spare, has_evaluation = run.folder.file(OTHER_TEXT), "", True
            settings = replace(settings, held_out_fraction=None)
    corpus = Corpus(
        replace(settings, corpus=settings.corpus or (_embedded_corpus(run, claim),)), without=[settings.vocab_file]
    )
    if vocabulary is None and source:
        vocabulary = source.required_vocabulary()
    if vocabulary is None:
        size = run.asked_config.vocab_size if run.asked_config and run.config_fixes_vocabulary else None
        size = settings.vocab_size or size or (_DEFAULT_VOCAB_SIZE if settings.corpus else _DEMO_VOCAB_SIZE)
        resolve_config(run, None, size)
        say(f"Learning a vocabulary of up to {size:,} tokens.")
        vocabulary = train_vocabulary(corpus, size, settings)
    if settings.held_out_fraction is None and not has_evaluation:
        settings = replace(
            settings, held_out_fraction=min(_HELD_OUT_FRACTION, _MOST_HELD_OUT_BYTES / corpus.total_bytes)
        )
    claim.make_folder(run)
    if not run.saved_step and (in_use or not RecordFolder.find(place)):  # nothing has been trained on what is there
        with run.folder.editing() as description:
            description["records"] = in_use or _FIRST
        spare = ""
    folder = build_records(corpus, vocabulary, length, place, settings, spare)
    return folder, vocabulary


def commit_to(run: RunPlan[PretrainSettings], trained_on: str) -> None:
    """Describes the run, and only then removes the records that it built for an earlier start."""
    earlier, own = _in_use(run), trained_on.removeprefix(run.folder.file(""))
    if run.settings.input_train_files:
        run.write()
        return
    run.write(records=own)
    remove_earlier_texts(run)
    for name in {earlier or own, *_SPARES}:
        if _is_free(run, name, own) and (outdated := RecordFolder.find(run.folder.file(name))):
            outdated.remove()
