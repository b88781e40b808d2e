"""Which texts some weights were trained on, and which were held out from them, as files of digests.

A file holds one little-endian uint64 for each text, in no order.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder

TRAIN, HELD_OUT = "train", "held_out"
DTYPE = np.dtype("<u8")
_READ_BYTES = 1 << 20
_SPACES = b" \t\r\f\v"


def plain_forms(texts: Sequence[str]) -> list[bytes]:
    """Returns the texts without what does not make a text new: spacing, case and Unicode form."""
    joined = "\n".join([text.replace("\n", "") for text in texts])  # one call for all is much quicker
    plain = unicodedata.normalize("NFKC", joined).casefold().encode(errors="surrogatepass")
    return plain.translate(None, _SPACES).split(b"\n") if texts else []


def digest_of(plain: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(plain, digest_size=DTYPE.itemsize).digest(), "little")


def text_digest(text: str) -> int:
    return digest_of(plain_forms([text])[0])


def as_array(digests: Iterable[int]) -> np.ndarray:
    return np.fromiter(digests, DTYPE)


def chunks_of(file: IO[bytes]) -> Iterator[np.ndarray]:
    file.seek(0)
    while chunk := file.read(_READ_BYTES):
        yield np.frombuffer(chunk, DTYPE, len(chunk) // DTYPE.itemsize)


def chunks_in(paths: Iterable[str]) -> Iterator[np.ndarray]:
    for path in paths:
        with files.open_read(path) as file:
            yield from chunks_of(file)


def read_digests(paths: Iterable[str]) -> np.ndarray:
    return np.concatenate([as_array(()), *chunks_in(paths)])


def found_in(chunks: Iterable[np.ndarray], digests: np.ndarray) -> set[int]:
    """Returns those of the digests that are in the chunks. Memory grows only with `digests`."""
    asked, found = np.sort(digests), set[int]()
    for chunk in map(np.sort, chunks if len(asked) else ()):
        nearest = asked[np.minimum(np.searchsorted(asked, chunk), len(asked) - 1)]
        found.update(chunk[nearest == chunk].tolist())
    return found


def _checksum(path: str) -> str:
    return path.removesuffix(".digests").rpartition("-")[2]


def _stored_path(folder: RunFolder, part: str, checksum: str) -> str:
    return folder.file(f"{part}-texts-{checksum}.digests")


@dataclass(frozen=True)
class SeenTexts:
    """Paths of the files of digests. Each name ends with a checksum of its content."""

    trained: Sequence[str] = ()
    held_out: Sequence[str] = ()

    @classmethod
    def of(cls, folder: RunFolder) -> "SeenTexts":
        names = files.names_in(folder.path)

        def paths(part: str) -> list[str]:
            return [folder.file(name) for name in names if re.fullmatch(rf"{part}-texts-[0-9a-f]+\.digests", name)]

        return cls(paths(TRAIN), paths(HELD_OUT))

    @classmethod
    def joined(cls, parts: Sequence["SeenTexts"]) -> "SeenTexts":
        return cls(
            [path for each in parts for path in each.trained], [path for each in parts for path in each.held_out]
        )

    def trained_among(self, digests: Iterable[int]) -> set[int]:
        return found_in(chunks_in(self.trained), as_array(digests))

    def held_out_among(self, digests: Iterable[int]) -> set[int]:
        return found_in(chunks_in(self.held_out), as_array(digests))

    def trained_beyond(self, other: "SeenTexts") -> list[str]:
        """Returns the files of trained texts that are no copies of the other's."""
        theirs = set(map(_checksum, other.trained))
        return [path for path in self.trained if _checksum(path) not in theirs]

    def copy_to(self, folder: RunFolder) -> None:
        for part, paths in ((TRAIN, self.trained), (HELD_OUT, self.held_out)):
            for path in paths:
                copy = _stored_path(folder, part, _checksum(path))
                if not files.exists(copy):
                    files.copy(path, copy)

    def remove(self) -> None:
        for path in (*self.trained, *self.held_out):
            files.remove(path)


def keep_digests(folder: RunFolder, part: str, digests: Collection[int]) -> None:
    content = np.sort(as_array(digests)).tobytes()
    path = _stored_path(folder, part, hashlib.sha256(content).hexdigest()[:10])
    if content and not files.exists(path):
        files.write(path, content)
