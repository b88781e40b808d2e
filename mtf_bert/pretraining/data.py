"""Finds the records that a pre-training run reads, and checks them against its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mtf_bert import world
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.data.google_records import GoogleFormat, inspect_google_records
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.records import RecordSet, index_files
from mtf_bert.data.seen import HELD_OUT, TRAIN, chunks_in, found_in
from mtf_bert.evaluation.metrics import Metrics
from mtf_bert.families.registry import learns_next_sentence_unasked
from mtf_bert.messages import UserError, warn
from mtf_bert.objectives.registry import objective_of, student_of
from mtf_bert.plain.trace import Trace
from mtf_bert.plain.weights import weight_records
from mtf_bert.pretraining import own_records
from mtf_bert.pretraining.source_weights import SourceWeights, source_weights, with_sources
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import Model, check_model, resolve_config, resolve_vocabulary
from mtf_bert.storage import files
from mtf_bert.storage.literal import require_utf_8
from mtf_bert.weights.length import max_length
from mtf_bert.weights.source import Source

_USUAL_LENGTH = 128
_HARMLESS_OVERLAP = 0.01


@dataclass(frozen=True)
class RecordSource:
    """A builder's folder, or files in Google's format."""

    name: str
    folder: RecordFolder | None = None
    part: str = TRAIN
    paths: tuple[str, ...] = ()
    google: GoogleFormat | None = None
    corpus: str = ""
    """What the run built it from, if it did."""
    is_other_corpus: bool = False
    """Whether it was built only to be scored."""
    in_mixture: str = ""
    """Its name among the sources of a mixture."""

    @property
    def label(self) -> str:
        name = self.corpus or _listed(self.paths) or self.name
        return f"the held-out part of {name}" if self.part == HELD_OUT else name

    @property
    def length(self) -> int:
        return self.folder.max_seq_length if self.folder else self.google.max_seq_length if self.google else 0

    @property
    def is_packed(self) -> bool:
        return bool(self.folder and self.folder.parts[self.part].get("packed"))

    def count(self, name: str) -> int:
        """Returns one of the manifest's counts, such as that of the tokens. Google's format has none."""
        return self.folder.parts[self.part][name] if self.folder else 0

    def held_out(self) -> "RecordSource | None":
        return replace(self, part=HELD_OUT) if self.folder and HELD_OUT in self.folder.parts else None

    def records(self, run: Request[PretrainSettings]) -> RecordSet:
        return self.folder.records(self.part) if self.folder else index_files(self.paths, run.folder.file("records"))


@dataclass(frozen=True)
class PretrainingData:
    """Each stage has one source or none, unless they are those of a mixture."""

    train: Sequence[RecordSource]
    evaluation: Sequence[RecordSource]
    weights: SourceWeights | None = None


def _listed(paths: tuple[str, ...]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if paths[3:] else "")


@world.on_first
def _warn_of_seen_text(evaluation: RecordSource, train: Sequence[RecordSource], lineage: Lineage) -> None:
    """The builder keeps a run's own held-out text unseen. Of any other text, a sample is looked up."""
    if not evaluation.folder:
        return
    is_own_part = evaluation.part == HELD_OUT and any(each.name == evaluation.name for each in train)
    has_no_record = lineage.is_resumed and lineage.is_by_position and not (evaluation.in_mixture and evaluation.corpus)
    if is_own_part and has_no_record and evaluation.folder.is_split_by_content:
        warn(
            f"this run has no record of the text that it has trained on, which may include {evaluation.label}. "
            "For sound metrics, give --input_eval_files."
        )
    if is_own_part and evaluation.corpus and not evaluation.is_other_corpus:
        return
    paths = lineage.seen().trained_beyond(evaluation.folder.texts()) if is_own_part else list(lineage.seen().trained)
    for each in train:
        if each.folder and not (is_own_part and each.name == evaluation.name):
            paths += each.folder.texts().trained
    sample = next(chunks_in(evaluation.folder.digests(evaluation.part)), None)
    if sample is None:
        return
    share = len(found_in(chunks_in(paths), sample)) / len(set(sample.tolist()))
    if share > _HARMLESS_OVERLAP:
        warn(f"about {share:.0%} of {evaluation.label} is also in the training text, so its scores are too good.")


def _find(patterns: tuple[str, ...], flag: str) -> RecordSource | None:
    if not patterns:
        return None
    paths = []
    matched = files.match(patterns, flag)
    for path in matched:
        require_utf_8(path)
        if not files.is_folder(path):
            paths.append(path)
        elif folder := RecordFolder.find(path):
            if len(matched) > 1:
                fix = "Build the corpora together" + (", or mix them with --corpus_weights" if "train" in flag else "")
                raise UserError(f"--{flag} takes one build_pretraining_dataset folder. {fix}.")
            return RecordSource(path, folder)
        else:
            inside = [name for name in files.names_in(path) if "record" in name.lower() and name[0] != "."]
            if not inside:
                raise UserError(f"--{flag}: {path} has no manifest.json and no record files. For text, use --corpus.")
            paths += [files.join(path, name) for name in inside]
    for path in paths:
        require_utf_8(path)
    return RecordSource(paths[0], paths=tuple(paths), google=inspect_google_records(paths))


def _find_training(settings: PretrainSettings, weights: SourceWeights | None) -> list[RecordSource]:
    if not (weights and settings.input_train_files):
        return list(filter(None, [_find(settings.input_train_files, "input_train_files")]))
    sources = []
    for name, entry in weights.sources.items():
        found = _find((entry,), "input_train_files")
        if not (found and found.folder):
            raise UserError(
                f"--corpus_weights goes by counts of tokens, and {entry} is in Google's format, which has none. "
                "Give its text as --corpus, or build it with build_pretraining_dataset."
            )
        sources.append(replace(found, in_mixture=name))
    return sources


def _check_records(run: Request[PretrainSettings], found: RecordSource, config: BertConfig, length: int) -> None:
    settings, google = run.settings, found.google
    if found.length != length:
        raise UserError(
            f"the records in {found.name} have length {found.length}, but max_seq_length is {length}. "
            "Leave out --max_seq_length, or build all records at one length."
        )
    if google is None:
        return
    if run.chosen.get("max_predictions_per_seq", google.max_predictions) != google.max_predictions:
        raise UserError(
            f"the records in {found.name} have {google.max_predictions} masked positions, but "
            f"--max_predictions_per_seq is {settings.max_predictions_per_seq}. Leave the flag out."
        )
    if google.highest_id >= config.vocab_size:
        raise UserError(
            f"{found.name} holds the token id {google.highest_id}, but vocab_size is {config.vocab_size}. "
            "Give the records' own --vocab_file, or a config with its size."
        )


def learns_next_sentence(run: Request[PretrainSettings], config: BertConfig) -> bool:
    return run.settings.next_sentence and ("next_sentence" in run.given or learns_next_sentence_unasked(config))


def prepare_data(
    run: Request[PretrainSettings], source: Source | None, claim: FolderClaim
) -> tuple[Model, PretrainingData]:
    settings, lineage, weights = run.settings, Lineage.of(run, source), source_weights(run)
    if settings.mode not in ("eval", "train"):
        Metrics(run, with_sources(objective_of(settings).metric_directions(), weights)).check()
    if settings.corpus and settings.input_train_files:
        raise UserError("give --corpus or --input_train_files, not both.")
    asks_for_a_corpus = settings.mode == "eval" and "corpus" in run.chosen and "input_eval_files" not in run.chosen
    is_new = asks_for_a_corpus and settings.corpus != lineage.settings.get("corpus")
    evaluation = None if is_new else _find(settings.input_eval_files, "input_eval_files")
    only_evaluates = settings.mode == "eval" and evaluation is not None
    train = [] if only_evaluates else _find_training(settings, weights)
    if evaluation and not (train or only_evaluates or settings.corpus):
        raise UserError("--input_eval_files needs --corpus or --input_train_files to train on, or --mode eval.")
    found = [each for each in (*train, evaluation) if each]
    source, vocabulary = resolve_vocabulary(run, source, *((x.name, x.folder.vocabulary()) for x in found if x.folder))
    if vocabulary:
        vocabulary.framing(f"the tokenizer of {source.name}" if source else "this tokenizer")
    # The records' own length goes before the one that a resumed run had.
    length = run.chosen.get("max_seq_length", found[0].length if found else settings.max_seq_length)
    source, config = resolve_config(
        run.with_settings(max_seq_length=length), source, len(vocabulary) if vocabulary else None
    )
    is_scored_as_trained = settings.mode == "eval" and lineage.folder
    length = max_length(config, source if is_scored_as_trained else None, length, _USUAL_LENGTH)
    for each in found:
        _check_records(run, each, config, length)
    model, extra_encoders = Model(source, config, vocabulary, length), objective_of(settings).extra_encoders(config)
    check_model(run, model, extra_encoders)
    trace = Trace(config, extra_encoders)
    objective_of(settings).outline(trace)
    settings.check_frozen((weight_records(config, {}) | trace.weights).values())
    if (settings.max_predictions_per_seq or 0) > length and "max_predictions_per_seq" in run.chosen:
        raise UserError(
            f"--max_predictions_per_seq is {settings.max_predictions_per_seq}, more than the length, {length}."
        )
    has_second_type = vocabulary is None or vocabulary.template.second_type
    if learns_next_sentence(run, config) and config.type_vocab_size == 1 and has_second_type:
        raise UserError("next-sentence prediction needs a type_vocab_size of 2. Raise it, or pass --nonext_sentence.")

    corpus = _listed(settings.corpus) or "Python's language reference"
    if not train and not only_evaluates and own_records.scores_other_corpus(run, lineage):
        folder = RecordFolder(own_records.build_other_corpus(run, model, claim))
        evaluation, vocabulary = (
            RecordSource(folder.path, folder, corpus=corpus, is_other_corpus=True),
            folder.vocabulary(),
        )
    elif not train and not only_evaluates:
        if evaluation and evaluation.google and vocabulary is None:
            raise UserError("--input_eval_files are in Google's format: give their vocabulary with --vocab_file.")
        if weights:
            places = own_records.build_sources(run, model, claim, evaluation is not None, weights.sources)
            for (name, entry), place in zip(weights.sources.items(), places, strict=True):
                train.append(RecordSource(place, folder := RecordFolder(place), corpus=entry, in_mixture=name))
        else:
            folder = RecordFolder(own_records.build(run, model, claim, evaluation is not None))
            train = [RecordSource(folder.path, folder, corpus=corpus)]
        vocabulary = vocabulary or (source.required_vocabulary() if source else folder.vocabulary())
        source, config = resolve_config(run, source, len(vocabulary))
    if not source:
        config = student_of(settings).for_new_model(config)
    if evaluation:
        scored = [evaluation.held_out() or evaluation]
    else:
        scored = [held_out for each in train if (held_out := each.held_out())]
    if settings.mode != "train":
        for each in scored:
            _warn_of_seen_text(each, train, lineage)
        if not evaluation and scored and (lacking := [each.in_mixture for each in train if not each.held_out()]):
            warn(f"nothing is held out of {', '.join(lacking)}, so evaluations leave that out.")
    return Model(source, config, vocabulary, length), PretrainingData(train, scored, weights)
