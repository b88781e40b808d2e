"""Files at URLs, through `fsspec`. Many of its calls take a path for a pattern, and none of those is used here."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any

from mtf_bert.messages import UserError

READ_BYTES = 1 << 22
_NUMBERS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def is_object_store(url: str) -> bool:
    return url.partition("://")[0] in _EXTRAS


def _open(url: str) -> tuple[Any, str]:
    import fsspec

    scheme = url.partition("://")[0]
    try:
        # Other processes write here too, so no listing may be remembered.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        fix = f"Run pip install '.[{_EXTRAS[scheme]}]' in the clone" if scheme in _EXTRAS else str(error).rstrip(".")
        raise UserError(f"{url}: the package for {scheme}:// is not installed. {fix}.") from None
    except ValueError as error:
        raise UserError(f"fsspec can't open {url} ({error}). Give a local path, or a URL such as s3://.") from None


@contextlib.contextmanager
def _as_os_errors(url: str) -> Iterator[None]:
    """Turns the errors of each store's client into `OSError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if type(error) is FileNotFoundError and cause in url:
            cause = os.strerror(errno.ENOENT)
        raise OSError(_NUMBERS.get(type(error), errno.EIO), cause, url) from error


@contextlib.contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """Yields the file system and the path in it, and raises what the local file system would."""
    with _as_os_errors(url):
        yield _open(url)


def kind_of(url: str) -> str | None:
    """Returns "file", "directory" or None. fsspec's own `exists` would take a store that is down for an empty one."""
    try:
        with file_system(url) as (system, path):
            return system.info(path)["type"]
    except FileNotFoundError:
        return None


class RemoteFile(io.RawIOBase):
    """A file to read, behind the interface that `io`, `gzip` and the like expect."""

    def __init__(self, url: str) -> None:
        self._url = url
        with file_system(url) as (system, path):
            self._file = system.open(path, "rb", cache_type="none")

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        with _as_os_errors(self._url):
            return self._file.readinto(buffer)

    def readall(self) -> bytes:
        with _as_os_errors(self._url):
            return self._file.read()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)
