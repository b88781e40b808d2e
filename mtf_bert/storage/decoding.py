"""Opens users' files: any common compression, Unicode encoding and line ending."""

import codecs
import collections
import contextlib
import io
import itertools
import json
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files

PARQUET, ARROW, WORKBOOK = "a Parquet file", "an Arrow file", "an Excel workbook or another Office file"
_TABLES = {
    rb"PAR1.*[\x00-\x08\x15]": PARQUET,
    rb"ARROW1\0|\xff{4}...\0": ARROW,
    rb"PK\x03\x04(.*PK\x03\x04)?.{26}(xl/|docProps/|_rels/|\[Content_Types\])": WORKBOOK,
}
_SAVE_THE_SHEET = "which mtf-bert does not read. Save the sheet as .xlsx or CSV."
_OTHER_FORMATS = {
    rb"PK\x03\x04.*opendocument\.spreadsheet": f"an OpenDocument workbook (.ods), {_SAVE_THE_SHEET}",
    rb"\xd0\xcf\x11\xe0": f"an Excel workbook (.xls, or one with a password), {_SAVE_THE_SHEET}",
    rb"PK\x03\x04": "a zip archive, and is not a text file. Unpack it.",
    rb"FEA1.*\0": "an Arrow file of Feather's first version, which mtf-bert does not read. Save it as Parquet.",
    rb"[\x50-\x5f]\x2a\x4d\x18": "compressed with Zstandard by pzstd. Decompress it, or compress it with zstd.",
}
_SAMPLE_BYTES = 4096
_SURELY_UTF_8 = 8  # letters beyond ASCII: only a few of an older encoding ever pass for UTF-8
_PIPE_BYTES = 1 << 16
_MAX_COPIED_BYTES = 2 << 30
_PART_CHARACTERS = 1 << 20
_HELD_CHARACTERS = 32 << 20  # a longer file is measured before it is held
MAX_PIPED = 256 << 20  # a pipe is held as it arrives, and may have no end
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_BAD_BYTE = "\udfff"  # no valid text has it
codecs.register_error("mtf_bert.mark", lambda error: (_BAD_BYTE, error.end))
SURROGATES = re.compile("[\ud800-\udfff]")
"""Halves of characters, which JSON's escapes can spell and `tokenizers` refuses."""
STANDARD_INPUT = "standard input"
"""Name that stands in for a path. Real paths are made absolute, so none is spelt like this."""


class _StandardInput(io.RawIOBase):
    """Gives what has arrived, without waiting for more. Closing it leaves the process's own stream open."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stream: Any = sys.stdin.buffer
        # A thread that waited in the buffered stream would hold its lock, and Python would abort at exit.
        data = (stream.raw.read if hasattr(stream, "raw") else stream.read1)(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class BinaryFile:
    """An open file, decompressed."""

    def __init__(self, path: str, raw: Any) -> None:
        from xopen import xopen

        self.path, self._raw, self.can_rewind = path, raw, raw.seekable()
        raw.raw.name = None  # xopen would trust a name over the content
        opened: Any = xopen(raw, "rb", threads=0)
        self.stream: io.BufferedReader = raw if opened is raw else io.BufferedReader(opened)
        self.start = self.stream.peek(_SAMPLE_BYTES)
        """First bytes of the content; for a pipe, those of the first read."""
        self.table_format = _format_of(self.start, _TABLES)

    @property
    def bytes_read(self) -> int:
        """Position in the file as stored, to within a buffer."""
        return self._raw.tell()

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Gives the content to a format that is read from its end. A pipe or a compressed file is copied to disk."""
        if self.can_rewind and self.stream is self._raw:
            yield self.stream
            return
        with tempfile.TemporaryFile() as copy:
            while part := self.stream.read(_PART_CHARACTERS):
                if copy.tell() + copy.write(part) > _MAX_COPIED_BYTES:
                    raise UserError(
                        f"{self.path} is over the limit of {_MAX_COPIED_BYTES:,} bytes for a file of its format "
                        "that is piped or compressed. Save it as a plain file first."
                    )
            copy.seek(0)
            yield copy


class TextFile:
    """An open text file. Line ends read as `\\n`."""

    def __init__(self, binary: BinaryFile, declared: str | None) -> None:
        self.path, self.can_rewind, self.binary = binary.path, binary.can_rewind, binary
        self.encoding: str = json.detect_encoding(binary.start)  # UTF-8, -16 or -32, by the first four bytes
        try:
            if declared and codecs.lookup(declared).name.startswith("utf"):
                self.encoding = self.encoding if self.encoding in _WITH_BYTE_ORDER_MARK else declared
            elif declared and self.encoding == "utf-8":
                self.encoding = _declared_or_utf_8(binary, declared)
            self.stream = io.TextIOWrapper(binary.stream, self.encoding)
        except (LookupError, ValueError):
            raise UserError(f"--encoding {quote(declared)} is not an encoding. Try utf-8, cp1252 or latin-1.") from None

    @property
    def arrived(self) -> str:
        """Text of the first bytes, which can be read without waiting."""
        return self.binary.start.decode(self.encoding, "ignore")

    def lines(self, limit: int) -> Iterator[str]:
        """Yields each line without its end, as soon as it has arrived."""
        for number, line in enumerate(iter(lambda: self.stream.readline(limit + 1), ""), 1):
            if len(line := line.removesuffix("\n")) > limit:
                raise _long_line(self.path, number, limit)
            yield line.removeprefix("\ufeff")  # where files were joined

    def lines_again(self, limit: int) -> Iterator[str]:
        """Yields the lines from the start, without moving this stream."""
        with open_text(self.path, self.encoding, has_encoding_flag=True) as again:
            yield from again.lines(limit)

    def warn_of_stray_returns(self) -> None:
        if isinstance(endings := self.stream.newlines, tuple) and "\r" in endings:
            warn(
                f"{self.path} has a carriage return inside a line, which reads as a line break. "
                "If it is none, remove it."
            )

    def first_bad_line(self) -> int | None:
        """Reads the file again to find the line that does not decode, since the decoder reads ahead."""
        with contextlib.suppress(*_decompression_errors(), UnicodeError):  # a pipe can't be read again
            self.stream.seek(0)
            self.stream.reconfigure(errors="mtf_bert.mark")
            line = 1
            while part := self.stream.read(_SAMPLE_BYTES):
                before, mark, _ = part.partition(_BAD_BYTE)
                line += before.count("\n")
                if mark:
                    return line
        return None


def _format_of(start: bytes, formats: dict[bytes, str]) -> str | None:
    return next((name for magic, name in formats.items() if re.match(magic, start[:_SAMPLE_BYTES], re.DOTALL)), None)


def refuse_binary_formats(path: str, start: bytes) -> None:
    if table := _format_of(start, _TABLES):
        raise UserError(
            f"{path} is {table}, which can't be used here. Check the path and the task, or save it as text."
        )
    if message := _format_of(start, _OTHER_FORMATS):
        raise UserError(f"{path} is {message}")


def _refuse_non_text(file: TextFile, declared: str | None) -> None:
    start = file.binary.start[:_SAMPLE_BYTES]
    refuse_binary_formats(file.path, start)
    text = start.decode(file.encoding, "ignore")
    is_binary = text.count("\0") > max(len(text) / 100, 1) or text.startswith("%PDF")
    if declared != file.encoding and file.encoding.endswith(("-le", "-be")):  # almost any bytes decode as UTF-16
        is_binary |= len(text.encode("ascii", "ignore")) <= len(text) / 2
    if is_binary:
        raise UserError(
            f"{file.path} is not a text file, or is UTF-16 without a byte order mark. Save it as UTF-8 text, or leave "
            "it out."
        )


def _letters_in_utf_8(binary: io.BufferedReader) -> str:
    """Returns the first few letters beyond ASCII, if the whole file is sound UTF-8."""
    letters = ""
    try:
        for text in codecs.iterdecode(iter(lambda: binary.read(_PART_CHARACTERS), b""), "utf-8"):
            if len(letters) < _SURELY_UTF_8 and not text.isascii():
                letters += re.sub("[\0-\x7f]+", "", text)[:_SURELY_UTF_8]
    except UnicodeDecodeError:
        letters = ""
    binary.seek(0)
    return letters


def _declared_or_utf_8(binary: BinaryFile, declared: str) -> str:
    """One --encoding serves all of a run's files, and an older encoding would garble UTF-8 without an error."""
    letters = _letters_in_utf_8(binary.stream) if binary.can_rewind else ""
    if not 0 < len(letters) < _SURELY_UTF_8:
        return "utf-8" if letters else declared
    chosen = "utf-8" if letters.encode(declared, "ignore").decode(declared) == letters else declared
    warn(f"{binary.path} may be {declared} or UTF-8, and is read as {chosen}. A byte order mark would settle it.")
    return chosen


def too_long_for_a_pipe(path: str) -> UserError:
    return UserError(
        f"{path} is over the limit of {MAX_PIPED:,} characters for a pipe. If it has an end, save it as a file first."
    )


def _long_line(path: str, line: int, limit: int) -> UserError:
    return UserError(f"{path}, line {line}, is over the limit of {limit:,} characters. Split it.")


def _decompression_errors() -> tuple[type[Exception], ...]:
    """Returns what the decompressors raise. Which of them xopen uses depends on the machine."""
    import xopen

    modules: Any = xopen
    optional = (each.error for each in (modules.isal_zlib, modules.zlib_ng) if each)
    return EOFError, OSError, zlib.error, lzma.LZMAError, modules.zstd.ZstdError, *optional


@contextlib.contextmanager
def reporting_damage(path: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a library's errors of these kinds into a message. The operating system's own errors pass through."""
    try:
        yield
    except kinds as error:
        if isinstance(error, UserError) or getattr(error, "errno", None):
            raise
        cause = re.sub(r"[^ -~]+", " ", str(error)).strip()[:150] or type(error).__name__
        raise UserError(f"{path} is damaged or cut short ({cause}). Copy it again.") from None


@contextlib.contextmanager
def open_binary(path: str) -> Iterator[BinaryFile]:
    raw = io.BufferedReader(_StandardInput(), _PIPE_BYTES) if path == STANDARD_INPUT else files.open_read(path)
    with raw, reporting_damage(path, *_decompression_errors()):
        yield BinaryFile(path, raw)


@contextlib.contextmanager
def decoded(binary: BinaryFile, encoding: str | None, *, has_encoding_flag: bool = False) -> Iterator[TextFile]:
    """Reads an open file as text. A byte order mark overrules `encoding`."""
    file = TextFile(binary, encoding)
    try:
        _refuse_non_text(file, encoding)
        yield file
    except UnicodeDecodeError as error:
        name, line = file.encoding.removesuffix("-sig"), file.first_bad_line()
        place = f"{file.path}, line {line}," if line else file.path
        before = error.object[max(error.start - 32, 0) : error.start].decode(error.encoding, "ignore")
        flag = ", or name its encoding, such as --encoding cp1252" if has_encoding_flag else ""
        raise UserError(
            f"{place} is not {name.upper()}: byte 0x{error.object[error.start]:02x} follows {quote(before)}. "
            f"Save it as UTF-8{flag}."
        ) from None
    except UnicodeError as error:  # as from utf-16, without a byte order mark
        raise UserError(f"{file.path} is not {file.encoding.upper()} ({error}). Check --encoding.") from None


@contextlib.contextmanager
def open_text(path: str, encoding: str | None = None, *, has_encoding_flag: bool = False) -> Iterator[TextFile]:
    with open_binary(path) as binary, decoded(binary, encoding, has_encoding_flag=has_encoding_flag) as file:
        yield file


def _parts(file: TextFile, limit: int, line_limit: int | None) -> Iterator[str]:
    length, line, column = 0, 1, 0
    while part := file.stream.read(_PART_CHARACTERS):
        if not length and re.match(r"\s*\[\s*\{", part):  # a JSON list is often one line
            line_limit = None
        length += len(part)
        if length > limit:
            raise UserError(
                f"{file.path} is over the limit of {limit:,} characters for such a file. Is it the right one?"
            )
        if length > MAX_PIPED and not file.can_rewind:
            raise too_long_for_a_pipe(file.path)
        if line_limit:
            if column + len(part.partition("\n")[0]) > line_limit:
                raise _long_line(file.path, line, line_limit)
            line += part.count("\n")
            column = len(part.rpartition("\n")[2]) + (0 if "\n" in part else column)
        yield part


def whole_text(file: TextFile, limit: int, line_limit: int | None = None) -> str:
    """Returns all of a file of at most `limit` characters. `line_limit` is a million or more."""
    parts = _parts(file, limit, line_limit)
    start = "".join(itertools.islice(parts, _HELD_CHARACTERS // _PART_CHARACTERS))
    if len(start) < _HELD_CHARACTERS or not file.can_rewind:
        text = "".join([start, *parts])
    else:
        del start
        collections.deque(parts, maxlen=0)
        file.stream.seek(0)
        text = file.stream.read()
    if line_limit:
        file.warn_of_stray_returns()
    return text


def read_text(path: str, limit: int, encoding: str | None = None, *, has_encoding_flag: bool = False) -> str:
    with open_text(path, encoding, has_encoding_flag=has_encoding_flag) as file:
        return whole_text(file, limit)
