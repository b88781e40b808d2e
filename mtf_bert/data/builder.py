"""Streams a corpus into record files, on several processes. The records don't depend on how many."""

import contextlib
import hashlib
import math
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any, BinaryIO, NamedTuple

import loky

from mtf_bert.config.declare import declared
from mtf_bert.config.text import RecordSettings
from mtf_bert.data import by_position, examples
from mtf_bert.data.holdout import Split, choose_split
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.records import Index, fingerprint
from mtf_bert.data.sections import Section, sentences_of, usual_stretch
from mtf_bert.data.seen import HELD_OUT, TRAIN, SeenTexts
from mtf_bert.data.tfrecord import encode_record
from mtf_bert.data.unseen import Candidates
from mtf_bert.data.workers import Worker, Workers, in_jobs
from mtf_bert.messages import UserError, progress_bar, say, warn
from mtf_bert.storage import files
from mtf_bert.storage.partial import remove_abandoned
from mtf_bert.text.corpus import Corpus, Passage
from mtf_bert.tokenization.tokenizer import warn_of_unknown_tokens
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import stored_form

_TEXT_BYTES_A_FILE = 256 << 20
_SMALLEST_PARALLEL_BYTES = 1 << 20  # below this, starting processes takes longer than the work


class ByPosition(NamedTuple):
    """The split of a run from before format version 4."""

    records: RecordFolder | None
    """Its records. If they are lost, the corpus is split as they were."""


Earlier = SeenTexts | ByPosition
"""What new records must agree with."""


class _PartWriter:
    """Writes one part's files in turn, so that only one is ever open."""

    def __init__(self, folder: str, stem: str, total_bytes: int, written: set[str]) -> None:
        self._folder, self._stem, self._written = folder, stem, written
        self._index = Index(total_bytes)
        self._sizes: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._file: BinaryIO
        self._name = ""
        self.open_file = contextlib.ExitStack()

    def add(self, encoded: examples.Encoded, start: float, end: float) -> None:
        """Writes records that cover the part from `start` to `end`, measured in files."""
        self._counts.update({name: count for name, count in vars(encoded).items() if name != "records"})
        for place, record in enumerate(encoded.records):
            if not self._sizes or start + (end - start) * (place + 0.5) / len(encoded.records) > len(self._sizes):
                self.open_file.close()
                self._name = f"{self._stem}-{len(self._sizes):05}.tfrecord"
                self._sizes[self._name] = 0
                self._written.add(self._name)
                self._file = self.open_file.enter_context(files.writing(files.join(self._folder, self._name)))
            self._index.add(len(self._sizes) - 1, self._sizes[self._name])
            self._file.write(record)
            self._sizes[self._name] += len(record)

    def finish(self) -> dict[str, Any] | None:
        if not self._sizes:
            return None
        self._written.add(f"{self._stem}.index")
        self._index.write(files.join(self._folder, f"{self._stem}.index"))
        return {"examples": self._index.count, **self._counts, "index": f"{self._stem}.index", "files": self._sizes}

    def keep_digests(self, digests: IO[bytes]) -> str:
        """Returns the file's name. It ends with a checksum, so that a run keeps one copy of the same text's."""
        digests.seek(0)
        name = f"{self._stem}-{hashlib.file_digest(digests, 'sha256').hexdigest()[:10]}.digests"  # type: ignore[call-overload]
        self._written.add(name)
        digests.seek(0)
        with files.writing(files.join(self._folder, name)) as file:
            shutil.copyfileobj(digests, file)
        return name


def _kept_rows(kept: RecordFolder, maker: examples.ExampleMaker, length: int) -> examples.Encoded:
    """Returns the held-out rows of other records: as they are, or cut again if they are too long."""
    rows = by_position.held_out_rows(kept)
    if length >= kept.max_seq_length:
        counts = {name: kept.parts[HELD_OUT].get(name, 0) for name in ("tokens", "unknown_tokens", "pairs", "packed")}
        return examples.Encoded(list(map(encode_record, rows)), **counts)
    runs = ((run, [] if n else [0, *row["split"]]) for row in rows for n, run in enumerate(by_position.runs_in(row)))
    return maker.rows(example for run, starts in runs for example in maker.cut(list(run), starts))


def _trained_by_position(passages: Iterable[Passage], fraction: float, held: Candidates) -> Iterator[Passage]:
    for part, passage in by_position.assign_parts(passages, fraction):
        if part == TRAIN:
            yield passage
        else:
            held.add([Section.of(sentences_of(passage), True)])


def _write_parts(
    corpus: Corpus,
    vocabulary: Vocabulary,
    length: int,
    folder: str,
    settings: RecordSettings,
    earlier: Earlier,
    tag: str,
    written: set[str],
) -> dict[str, Any]:
    total, fraction, split = corpus.total_bytes, settings.held_out_fraction or 0, Split(usual_stretch(length))
    file_count = settings.num_out_files or math.ceil(total / _TEXT_BYTES_A_FILE)
    processes = settings.num_processes or (loky.cpu_count() if total > _SMALLEST_PARALLEL_BYTES else 1)
    writers = {part: _PartWriter(folder, f"{part}-{tag}", total, written) for part in (TRAIN, HELD_OUT)}
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress_bar("records", total, unit="B", unit_scale=True))
        for writer in writers.values():
            stack.enter_context(writer.open_file)
        scratch = None if files.is_remote(folder) else folder  # the system's own may be small, or in memory
        digests = {part: stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for part in writers}
        candidates = Candidates(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))

        passages, left_out = corpus.passages(), list[by_position.Run]()
        if isinstance(earlier, SeenTexts):
            split = choose_split(corpus, settings.corpus or corpus.paths, fraction, split.stretch, earlier)
        elif not earlier.records:
            passages = _trained_by_position(passages, fraction, candidates)
        elif HELD_OUT in earlier.records.parts:
            maker = examples.ExampleMaker(vocabulary, length, settings.pack)
            writers[HELD_OUT].add(_kept_rows(earlier.records, maker, length), 0, 0)
            left_out = [run for row in by_position.held_out_rows(earlier.records) for run in by_position.runs_in(row)]
        workers = Workers(processes, vocabulary, length, settings.pack, split, left_out)
        stack.callback(workers.close)

        reached = 0
        for job, done in workers.map(Worker.split, in_jobs(((TRAIN, x) for x in passages), lambda x: len(x.text))):
            reach = job.items[-1].bytes_read
            writers[TRAIN].add(done.encoded, reached / total * file_count, reach / total * file_count)
            digests[TRAIN].write(done.digests)
            candidates.add(done.held_out)
            bar.update(max(reach - bar.n, 0))
            reached = reach
        rest: Iterable[tuple[str, Section]] = ((HELD_OUT, each) for each in candidates)
        if isinstance(earlier, SeenTexts):
            rest = candidates.sorted_out(digests[TRAIN], earlier.trained)
        for job, done in workers.map(Worker.encode, in_jobs(rest, lambda section: section.size)):
            writers[job.part].add(done.encoded, 0, 0)
            digests[job.part].write(done.digests)
        bar.update(total - bar.n)

        parts = {part: described for part, writer in writers.items() if (described := writer.finish())}
        for part in parts if isinstance(earlier, SeenTexts) else ():
            parts[part]["digests"] = writers[part].keep_digests(digests[part])
    return parts


def build_records(
    corpus: Corpus,
    vocabulary: Vocabulary,
    length: int,
    folder: str,
    settings: RecordSettings,
    spare: str = "",
    earlier: Earlier | None = None,
) -> RecordFolder:
    """Builds the records, unless `folder` already holds the same ones.

    Records there are removed only once the new ones are complete. With a `spare` folder, they stay, and the new ones
    go there.
    """
    choices = {name: getattr(settings, name) for name in declared(RecordSettings) if name != "num_processes"}
    if not settings.pack:
        del choices["pack"]  # so that records of format version 1 stay valid
    tag = fingerprint(corpus.paths, vocabulary.own or vocabulary.tokens, vocabulary.casing, length, choices)
    there, earlier = RecordFolder.find(folder), SeenTexts() if earlier is None else earlier
    if there and there.manifest["fingerprint"] == tag and not there.first_damaged():
        say(f"The records in {folder} are up to date.")
        return there
    if there and spare:
        return build_records(corpus, vocabulary, length, spare, settings, earlier=earlier)

    started, is_new_folder = time.monotonic(), not files.exists(folder)
    files.make_folder(folder)
    remove_abandoned(folder)
    texts, keys = stored_form(vocabulary, f"-{tag}")
    written = set(texts)
    try:
        for name, text in texts.items():
            files.write(files.join(folder, name), text)
        parts = _write_parts(corpus, vocabulary, length, folder, settings, earlier, tag, written)
        if TRAIN not in parts:
            raise UserError("the corpus has no text left to train on. Check --text_field and --min_document_chars.")
    except BaseException:
        for name in written:
            files.remove(files.join(folder, name))
        if is_new_folder:
            files.remove_empty_folder(folder)
        raise
    built = RecordFolder.finish(
        folder,
        fingerprint=tag,
        max_seq_length=length,
        vocabulary=f"vocab-{tag}.txt",
        **keys,
        corpus={"files": len(corpus.paths), "bytes": corpus.total_bytes, **corpus.counts},
        held_out_fraction=settings.held_out_fraction or 0,
        split="content" if isinstance(earlier, SeenTexts) else "position",
        parts=parts,
    )
    for name in there.own_names() - written if there else ():
        files.remove(files.join(folder, name))
    _report(built, corpus, vocabulary, time.monotonic() - started)
    held = parts.get(HELD_OUT, {}).get("tokens", 0) / sum(part["tokens"] for part in parts.values())
    if held < (settings.held_out_fraction or 0) / 10:
        why = ", since the rest has been trained on" if isinstance(earlier, ByPosition) or earlier.trained else ""
        warn(f"only {held:.3%} of the text could be held out{why}. For sound metrics, give --input_eval_files.")
    return built


def _report(built: RecordFolder, corpus: Corpus, vocabulary: Vocabulary, seconds: float) -> None:
    kinds = ", ".join(f"{count} read as {kind}" for kind, count in Counter(corpus.kinds.values()).items())
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in corpus.counts.items())
    megabytes = corpus.total_bytes / 1e6
    say(f"Files: {kinds}. Found {counts}. {megabytes:,.1f} MB at {megabytes / seconds:.1f} MB/s.")
    for name, part in built.parts.items():
        say(f"{name}: {part['examples']:,} rows, {part['tokens']:,} tokens, in {built.path}")
    unknown_share = built.parts[TRAIN]["unknown_tokens"] / built.parts[TRAIN]["tokens"]
    if unknown_share > 0.02:
        warn_of_unknown_tokens(vocabulary, unknown_share, "of the corpus")
