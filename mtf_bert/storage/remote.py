"""Remote files, through TensorFlow's file systems. It loads TensorFlow only when one is used."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from mtf_bert.messages import UserError

READ_BYTES = 1 << 19  # what a GFile fetches at a time
_BUILT_IN_SCHEMES = ("gs", "ram", "file")


def require_scheme(path: str) -> None:
    """Refuses a path that TensorFlow has no file system for. Only a program that has loaded it can have added one."""
    scheme = path.partition("://")[0]
    if scheme in _BUILT_IN_SCHEMES:
        return
    if "tensorflow" not in sys.modules or scheme not in sys.modules["tensorflow"].io.gfile.get_registered_schemes():
        fix = "Download it" if scheme in ("http", "https", "ftp", "hf") else "Copy the files here, or mount the store"
        raise UserError(
            f"{path}: TensorFlow has no file system for {scheme}://. {fix}, and give a local or gs:// path."
        )


@contextlib.contextmanager
def file_system(path: str) -> Iterator[Any]:
    """`tf.io.gfile`, raising what the local file system would."""
    require_scheme(path)
    from mtf_bert.compat import environment, tf

    if path.startswith("gs://"):
        environment.warn_of_read_ahead()
    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(2, "No such file or directory", path) from error
    except tf.errors.OpError as error:
        raise OSError(5, error.message, path) from error


class RemoteFile(io.RawIOBase):
    """A `GFile` to read, behind the interface that `io`, `gzip` and the like expect."""

    def __init__(self, path: str) -> None:
        self._path = path
        with file_system(path) as gfile:
            self._file = gfile.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        with file_system(self._path):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        with file_system(self._path):
            if (offset, whence) != (0, os.SEEK_CUR):
                self._file.seek(offset, whence)
            return self._file.tell()

    def close(self) -> None:
        with file_system(self._path):
            self._file.close()
        super().close()
