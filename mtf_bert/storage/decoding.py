"""The one reader of text files: any common compression, Unicode encoding and line ending."""

import bz2
import codecs
import collections
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files

_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d(1AY|\x17rE)": bz2.open, rb"\xfd7zXZ": lzma.open}
_BYTE_ORDER_MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_AS_JSON_LINES = 'which mtf-bert does not read. Save it as JSON Lines, as with to_json(orient="records", lines=True).'
_AS_CSV = "which is not a text file. Save the sheet as CSV, in UTF-8."
_BINARY_FORMATS = {
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "compressed with Zstandard. Decompress it, or use gzip, bzip2 or xz.",
    rb"PAR1.*[\x00-\x08\x15]": f"a Parquet file, {_AS_JSON_LINES}",
    rb"ARROW1\0|FEA1.*\0|\xff{4}...\0": f"an Arrow file, {_AS_JSON_LINES}",
    rb"PK\x03\x04(.*PK\x03\x04)?.{26}xl/": f"an Excel workbook (.xlsx), {_AS_CSV}",
    rb"PK\x03\x04.*opendocument\.spreadsheet": f"an OpenDocument workbook (.ods), {_AS_CSV}",
    rb"\xd0\xcf\x11\xe0": f"an Excel workbook (.xls) or another Office file, {_AS_CSV}",
    rb"PK\x03\x04": "a zip archive or a workbook, and is not a text file. Unpack it, or save the sheet as CSV.",
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, OSError)
_SAMPLE_BYTES = 4096
_PART_CHARACTERS = 1 << 20
_HELD_CHARACTERS = 32 << 20  # a longer file is measured before it is held
MAX_PIPED = 256 << 20  # a pipe is held as it arrives, and may have no end
_SURELY_UTF_8 = 8  # letters beyond ASCII
_BAD_BYTE = "\udfff"  # no valid text has it
codecs.register_error("mtf_bert.mark", lambda error: (_BAD_BYTE, error.end))
SURROGATES = re.compile("[\ud800-\udfff]")
"""Halves of characters, which JSON's escapes can spell and `tokenizers` refuses."""
STANDARD_INPUT = "standard input"
"""In place of a path. Real paths are made absolute, so none is spelt like this."""


class TextFile:
    """An open text file. Line ends read as `\\n`."""

    def __init__(self, path: str, raw: io.BufferedReader, encoding: str | None, is_settled: bool) -> None:
        self.path = path
        self._raw = raw
        self.can_rewind = raw.seekable()
        opener = next((o for magic, o in _DECOMPRESSORS.items() if re.match(magic, raw.peek(8))), None)
        binary = io.BufferedReader(opener(raw)) if opener else raw
        self.encoding = _choose_encoding(path, binary.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES], encoding)
        if self.can_rewind and not is_settled and not _is_unicode(self.encoding):
            self.encoding = _asked_or_utf_8(path, binary, self.encoding)
        self.stream = io.TextIOWrapper(binary, self.encoding)

    @property
    def bytes_read(self) -> int:
        """Of the file as stored, to within a buffer."""
        return self._raw.tell()

    def first_bad_line(self) -> int | None:
        """Found by reading again, since the decoder runs ahead of the lines that it has given."""
        with contextlib.suppress(*_DAMAGE, UnicodeError):  # a pipe can't be read again
            self.stream.seek(0)
            self.stream.reconfigure(errors="mtf_bert.mark")
            line = 1
            while part := self.stream.read(_SAMPLE_BYTES):
                before, mark, _ = part.partition(_BAD_BYTE)
                line += before.count("\n")
                if mark:
                    return line
        return None


def _is_unicode(encoding: str, forms: str | tuple[str, ...] = "utf") -> bool:
    return codecs.lookup(encoding).name.startswith(forms)


def _letters_in_utf_8(binary: io.BufferedReader) -> str:
    """The first few beyond ASCII, if the whole file is sound UTF-8."""
    decoder, letters = codecs.getincrementaldecoder("utf-8")(), ""
    try:
        while part := binary.read(_PART_CHARACTERS):
            text = decoder.decode(part)
            if len(letters) < _SURELY_UTF_8 and not text.isascii():
                letters += re.sub("[\0-\x7f]+", "", text)[:_SURELY_UTF_8]
        decoder.decode(b"", final=True)
    except UnicodeError:
        return ""
    finally:
        binary.seek(0)
    return letters


def _asked_or_utf_8(path: str, binary: io.BufferedReader, asked: str) -> str:
    """One --encoding serves all of a run's files. Only a few letters of an older encoding ever pass for UTF-8."""
    letters = _letters_in_utf_8(binary)
    if not 0 < len(letters) < _SURELY_UTF_8:
        return "utf-8" if letters else asked
    chosen = "utf-8" if letters.encode(asked, "ignore").decode(asked) == letters else asked
    warn(f"{path} may be {asked} or UTF-8, and is read as {chosen}. A byte order mark would settle it.")
    return chosen


def refuse_binary_formats(path: str, start: bytes) -> None:
    for magic, message in _BINARY_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            raise UserError(f"{path} is {message}")


def _choose_encoding(path: str, sample: bytes, asked: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return encoding
    refuse_binary_formats(path, sample)
    if asked:
        try:
            "".encode(asked)
        except (LookupError, ValueError):
            raise UserError(f"--encoding {quote(asked)} is not an encoding. Try utf-8, cp1252 or latin-1.") from None
        if _is_unicode(asked, ("utf-16", "utf-32")):
            return asked
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > max(len(sample) / 100, 1) or sample.startswith(b"%PDF"):
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text, or leave it out.")
    return asked or "utf-8"


def _too_long_for_a_pipe(path: str, unit: str) -> UserError:
    return UserError(
        f"{path} is over the limit of {MAX_PIPED:,} {unit} for a pipe. If it has an end, save it as a file first."
    )


def _standard_input() -> io.BufferedReader:
    held: Any = io.BytesIO()
    while part := sys.stdin.buffer.read(_PART_CHARACTERS):
        if held.tell() + held.write(part) > MAX_PIPED:
            raise _too_long_for_a_pipe(STANDARD_INPUT, "bytes")
    held.seek(0)
    return io.BufferedReader(held)


@contextlib.contextmanager
def open_text(
    path: str, encoding: str | None = None, *, has_encoding_flag: bool = False, is_settled: bool = False
) -> Iterator[TextFile]:
    """An `encoding` that `is_settled` is the one that an earlier opening found, which may have read the whole file."""
    with _standard_input() if path == STANDARD_INPUT else files.open_read(path) as raw:
        try:
            file = TextFile(path, raw, encoding, is_settled)
            yield file
        except UnicodeDecodeError as error:
            name, line = file.encoding.removesuffix("-sig"), file.first_bad_line()
            before = error.object[max(error.start - 32, 0) : error.start].decode(error.encoding, "ignore")
            flag = ", or name its encoding, such as --encoding cp1252" if has_encoding_flag else ""
            raise UserError(
                f"{path}{f', line {line},' if line else ''} is not {name.upper()}: byte "
                f"0x{error.object[error.start]:02x} follows {quote(before)}. Save it as UTF-8{flag}."
            ) from None
        except UnicodeError as error:  # as from utf-16, without a byte order mark
            raise UserError(f"{path} is not {file.encoding.upper()} ({error}). Check --encoding.") from None
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # the system's own, not a decompressor's
                raise
            raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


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
            raise _too_long_for_a_pipe(file.path, "characters")
        if line_limit:
            if column + len(part.partition("\n")[0]) > line_limit:
                raise UserError(f"{file.path}, line {line}, is over the limit of {line_limit:,} characters. Split it.")
            line += part.count("\n")
            column = len(part.rpartition("\n")[2]) + (0 if "\n" in part else column)
        yield part


def read_text(
    path: str,
    limit: int,
    encoding: str | None = None,
    *,
    has_encoding_flag: bool = False,
    line_limit: int | None = None,
) -> str:
    """The whole of a file of at most `limit` characters. `line_limit` is a million or more."""
    with open_text(path, encoding, has_encoding_flag=has_encoding_flag) as file:
        parts = _parts(file, limit, line_limit)
        start = "".join(itertools.islice(parts, _HELD_CHARACTERS // _PART_CHARACTERS))
        if len(start) < _HELD_CHARACTERS or not file.can_rewind:
            text = "".join([start, *parts])
        else:
            del start
            collections.deque(parts, maxlen=0)
            file.stream.seek(0)
            text = file.stream.read()
        if line_limit and isinstance(endings := file.stream.newlines, tuple) and "\r" in endings:
            warn(f"{path} has a carriage return inside a line, which reads as a line break. If it is none, remove it.")
        return text
