"""Remote files, through TensorFlow's file systems. It loads TensorFlow only when one is used."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def file_system(path: str) -> Iterator[Any]:
    """`tf.io.gfile`, raising what the local file system would."""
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
