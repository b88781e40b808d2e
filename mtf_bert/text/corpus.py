"""Streams a corpus as documents, in constant memory: lines, wrapped prose, a table's rows or wiki articles."""

import contextlib
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mtf_bert.config.text import CorpusSettings
from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.decoding import SURROGATES, TextFile
from mtf_bert.storage.structured import read_json
from mtf_bert.text.arrow import ArrowFile
from mtf_bert.text.corpus_tables import RowTexts, delimited_stream, json_stream, wanted_texts
from mtf_bert.text.rows import RowStream
from mtf_bert.text.sentences import ENDS_A_SENTENCE
from mtf_bert.text.tables import has_json_name, open_table
from mtf_bert.text.unsupported import naming_json_format, refuse_lookalikes
from mtf_bert.text.wiki import article_parts, is_wiki_output

PASSAGE_CHARACTERS = 1 << 20
MANIFEST = "manifest.json"
_BUILDERS_FILES = re.compile(
    r"manifest\.json|(train|held_out|vocab|tokenizer)-[0-9a-f]{10}(-\d+\.tfrecord|-\w+\.digests|\.(index|txt|json))"
)
_JSON_START = r'(\[\s*)?\{\s*"[^"\n]*"\s*:'
_SAMPLE_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class Passage:
    """A document, or a part of one that is too long to hold at once."""

    text: str
    is_first: bool
    is_last: bool
    is_wrapped: bool
    bytes_read: int = 0  # of the whole corpus, by its end


def corpus_files(patterns: Sequence[str], without: Sequence[str | None] = ()) -> list[str]:
    """Lists a corpus's files. In folders it skips hidden files, those in `without`, and our own runs and records."""

    def is_ours(folder: str, name: str) -> bool:
        try:
            return str(read_json(files.join(folder, name)).get("format")).startswith("mtf-bert ")
        except UserError:
            return False

    def inside(folder: str, entered: set[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in entered:  # a link may lead back
            return
        entered.add(real)
        has_records = is_ours(folder, MANIFEST)
        for name in files.names_in(folder):
            path = files.join(folder, name)
            if name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini") or path in without:
                continue
            if files.is_folder(path):
                if not is_ours(path, run_folder.DESCRIPTION):
                    yield from inside(path, entered)
            elif not (has_records and _BUILDERS_FILES.fullmatch(name)):
                yield path

    def by_real_path(matched: Iterable[str]) -> dict[str, str]:
        entered = set[str]()
        found = (file for path in matched for file in (inside(path, entered) if files.is_folder(path) else [path]))
        return {file if files.is_remote(file) else os.path.realpath(file): file for file in found}

    paths = list(by_real_path(files.match(patterns, "corpus")).values())
    counts = Counter(file for each in patterns for file in by_real_path(files.match([each], "corpus")))
    if repeated := [file for file, count in counts.items() if count > 1]:
        warn(f"--corpus names {repeated[0]} more than once, and it is read once.")
    files.require_rereadable(paths, "a corpus is")
    if not any(map(files.size, paths)):
        raise UserError(f"--corpus: there is no text in {', '.join(patterns)}. Check the path.")
    return paths


class Corpus:
    def __init__(self, settings: CorpusSettings, without: Sequence[str | None] = ()) -> None:
        self.paths = corpus_files(settings.corpus, without)
        self.total_bytes = sum(map(files.size, self.paths))
        self.counts: Counter[str] = Counter()
        self._settings = settings
        self._texts = RowTexts(settings.text_field)
        # Reading the start of every file now reports a wrong one before any slow work.
        self.kinds = {path: self._kind_of(path) for path in self.paths}

    def _open(self, path: str) -> contextlib.AbstractContextManager[TextFile | ArrowFile | RowStream]:
        return open_table(path, self._settings.encoding, wanted_texts(self._settings.text_field))

    def _kind_of(self, path: str) -> str:
        with self._open(path) as file:
            if isinstance(file, RowStream):
                next(self._texts.of(file), None)
                return "a workbook"
            if isinstance(file, ArrowFile):
                next(self._texts.of_arrow(file), None)
                return "Parquet" if file.is_parquet else "Arrow"
            sample = file.stream.read(_SAMPLE_CHARACTERS).lstrip()
            if is_wiki_output(sample):
                return "WikiExtractor's output"
            refuse_lookalikes(sample, path)
            if has_json_name(path) or re.match(_JSON_START, sample):
                file.stream.seek(0)
                with naming_json_format(sample, path):
                    next(self._texts.of(json_stream(file)), None)
                return "JSON Lines"
            file.stream.seek(0)
            if table := delimited_stream(file, self._settings.text_field):
                next(self._texts.of(table), None)
                return "a table"
        return "wrapped prose" if is_hard_wrapped(sample.split("\n")) else "lines"

    def passages(self) -> Iterator[Passage]:
        self.counts.clear()
        seen: set[bytes] = set()
        for passage in self._all_passages():
            is_whole = passage.is_first and passage.is_last
            if is_whole and len(passage.text.strip()) < self._settings.min_document_chars:
                self.counts["short_documents"] += 1
                continue
            if self._settings.drop_duplicates:
                digest = hashlib.blake2b(" ".join(passage.text.split()).encode(), digest_size=12).digest()
                if digest in seen:
                    self.counts["duplicate_documents"] += passage.is_first
                    continue
                seen.add(digest)
            self.counts["documents"] += passage.is_first
            yield passage

    def _parts(self, file: TextFile | ArrowFile | RowStream, kind: str) -> Iterator[str | None]:
        blanks_separate = self._settings.blanks_separate_docs
        if isinstance(file, RowStream):
            return _document_parts(self._texts.of(file))
        if isinstance(file, ArrowFile):
            return _document_parts(self._texts.of_arrow(file))
        if kind == "JSON Lines":
            return _document_parts(self._texts.of(json_stream(file)))
        if kind == "a table" and (table := delimited_stream(file, self._settings.text_field)):
            return _document_parts(self._texts.of(table))
        if kind == "WikiExtractor's output":
            return article_parts(iter(lambda: file.stream.readline(PASSAGE_CHARACTERS // 4), ""))
        return _text_parts(file, kind != "wrapped prose" if blanks_separate is None else blanks_separate)

    def _all_passages(self) -> Iterator[Passage]:
        bytes_before = 0
        for path, kind in self.kinds.items():
            size = files.size(path)
            with self._open(path) as file:
                for passage in _gather(self._parts(file, kind), kind == "wrapped prose"):
                    yield replace(passage, bytes_read=bytes_before + _bytes_read(file, size))
            bytes_before += size


def _bytes_read(file: TextFile | ArrowFile | RowStream, size: int) -> int:
    if isinstance(file, RowStream):  # a workbook is not read in order
        return size
    return int(size * file.share_read) if isinstance(file, ArrowFile) else file.binary.bytes_read


def is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Says whether lines mostly break in mid-sentence, because the next word would not have fitted."""
    stripped = [line.strip() for line in lines]
    breaks = [(line, after) for line, after in itertools.pairwise(stripped) if line and after]
    if len(breaks) < 3:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 8 // 10]
    forced = sum(
        len(line) + 1 + len(after.split(maxsplit=1)[0]) > 0.85 * width and not ENDS_A_SENTENCE.search(line[-8:])
        for line, after in breaks
    )
    has_sentences = sum(bool(re.search(r"[.!?。]", line)) for line, _ in breaks) > len(breaks) / 10
    return width <= 200 and has_sentences and forced > len(breaks) / 2


def _text_parts(file: TextFile, blanks_separate: bool) -> Iterator[str | None]:
    """Yields the text in parts of bounded size, with None between documents."""
    at_line_start = True
    while part := file.stream.readline(PASSAGE_CHARACTERS // 4):
        is_blank_line = at_line_start and part.endswith("\n") and not part.strip("\ufeff").strip()
        at_line_start = part.endswith("\n")
        if is_blank_line:
            yield None if blanks_separate else "\n"
        else:
            yield part


def _document_parts(texts: Iterable[str]) -> Iterator[str | None]:
    for text in texts:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        for start in range(0, len(text), PASSAGE_CHARACTERS // 4):
            yield SURROGATES.sub("", text[start : start + PASSAGE_CHARACTERS // 4])
        yield None


def _gather(parts: Iterable[str | None], is_wrapped: bool) -> Iterator[Passage]:
    held: list[str] = []
    length, is_first = 0, True
    for part in itertools.chain(parts, [None]):
        if part is not None:
            held.append(part)
            length += len(part)
            if length < PASSAGE_CHARACTERS:
                continue
        text = "".join(held)
        cut = len(text) if part is None else last_word_break(text, len(text))
        if text[:cut].strip():
            yield Passage(text[:cut], is_first, part is None, is_wrapped)
            is_first = False
        held, length, is_first = [text[cut:]], len(text) - cut, is_first or part is None


def last_word_break(text: str, end: int) -> int:
    """Returns the last place up to `end` where a cut changes no token, or `end` itself if none is near."""
    return max(text.rfind(mark, max(end - 10_000, 0), end) for mark in " \n\t。") + 1 or end
