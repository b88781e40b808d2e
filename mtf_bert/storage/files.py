"""One set of file operations for local paths and for remote ones, such as `gs://bucket/run`."""

import contextlib
import glob
import io
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from mtf_bert.messages import UserError
from mtf_bert.storage.partial import partial_file, partial_folder
from mtf_bert.storage.remote import READ_BYTES, RemoteFile, file_system, require_scheme


def is_remote(path: str) -> bool:
    return "://" in path


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_remote(folder) else os.path.join(folder, *names)


def absolute(path: str) -> str:
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path))
    require_scheme(path)
    return path.rstrip("/")


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with file_system(path) as gfile:
        return gfile.exists(path)


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with file_system(path) as gfile:
        return gfile.isdir(path)


def is_stream(path: str) -> bool:
    """Says whether it is a pipe or a device, which can be read only once."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def require_rereadable(paths: Sequence[str], what: str) -> None:
    if stream := next(filter(is_stream, paths), None):
        raise UserError(f"{stream} is a pipe or a device, and {what} read more than once. Save it as a file first.")


def names_in(folder: str) -> list[str]:
    if not is_folder(folder):
        return []
    if not is_remote(folder):
        return sorted(os.listdir(folder))
    with file_system(folder) as gfile:
        return sorted({name.strip("/").split("/")[0] for name in gfile.listdir(folder)})


def size_and_time(path: str) -> tuple[int, int]:
    if not is_remote(path):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    with file_system(path) as gfile:
        remote = gfile.stat(path)
        return remote.length, remote.mtime_nsec


def size(path: str) -> int:
    return size_and_time(path)[0]


def make_folder(path: str) -> None:
    if exists(path) and not is_folder(path):
        raise UserError(f"{path} is a file, and a folder is needed there. Choose another path.")
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    with file_system(path) as gfile:
        gfile.makedirs(path)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            os.remove(path)
            return
        with file_system(path) as gfile:
            gfile.remove(path)


def move(path: str, destination: str) -> None:
    if not is_remote(path):
        os.replace(path, destination)
        return
    with file_system(path) as gfile:
        gfile.rename(path, destination, overwrite=True)


def copy(path: str, destination: str) -> None:
    """For files that never change: where it can, the copy shares the original's blocks."""
    remove(destination)
    with contextlib.suppress(OSError):
        return os.link(path, destination)
    with open_read(path) as original, writing(destination) as file:
        shutil.copyfileobj(original, file, 1 << 24)


def remove_empty_folder(path: str) -> None:
    with contextlib.suppress(OSError):  # object stores have no empty folders
        os.rmdir(path)


def match(patterns: Sequence[str], flag: str) -> list[str]:
    """The files and folders that the patterns name, each once. A pattern that names nothing is an error."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if exists(pattern):
            paths = [pattern]
        elif is_remote(pattern):
            with file_system(pattern) as gfile:
                paths = gfile.glob(pattern)
        else:  # the folders that exist as they are named, such as the current one, are no part of the pattern
            folder = next((each for each in Path(pattern).parents if each.is_dir()), Path())
            paths = glob.glob(os.path.join(glob.escape(str(folder)), Path(pattern).relative_to(folder)), recursive=True)
        if not paths:
            raise UserError(f"--{flag}: nothing matches {pattern}. Check the path.")
        found.update(dict.fromkeys(sorted(map(absolute, paths))))
    return list(found)


def open_read(path: str) -> io.BufferedReader:
    if is_folder(path):
        raise UserError(f"{path} is a folder, and a file is needed there.")
    if not exists(path):
        raise UserError(f"{path} does not exist. Check the path.")
    return io.BufferedReader(RemoteFile(path), READ_BYTES) if is_remote(path) else open(path, "rb")


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. If it fails, the old one stays."""
    path = path.removeprefix("file://")  # there, unlike on a store, TensorFlow's copy would overwrite in place
    if is_remote(path):
        # An open remote file is published however it is closed, so nothing is sent until all is written.
        with tempfile.NamedTemporaryFile() as local:
            yield local  # type: ignore[misc]
            local.flush()
            if path.startswith("ram://"):  # in TensorFlow 2.15, writing there appends
                remove(path)
            with file_system(path) as gfile:
                gfile.copy(local.name, path, overwrite=True)
        return
    with partial_file(path) as file:
        yield file


def write(path: str, content: str | bytes) -> None:
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read(path: str) -> bytes:
    with open_read(path) as file:
        return file.read()


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """A local folder to fill, which takes the place of `path`, absent or empty, only when it is whole."""
    if names_in(path) or (exists(path) and not is_folder(path)):
        raise UserError(f"{path} already exists, and is not an empty folder. Remove it, or choose another.")
    if not is_remote(path):
        path = os.path.abspath(path)
        make_folder(os.path.dirname(path))
    with tempfile.TemporaryDirectory() if is_remote(path) else partial_folder(path) as filling:
        yield filling
        if not is_remote(path):
            os.replace(filling, path)
            return
        # Deepest first, so that the descriptions at the top, by which a model is recognised, arrive last.
        for folder, _, names in os.walk(filling, topdown=False):
            make_folder(there := path + folder.removeprefix(filling))
            for name in sorted(names, key=lambda name: name.endswith((".json", ".pb"))):
                with open(os.path.join(folder, name), "rb") as local, writing(join(there, name)) as remote:
                    shutil.copyfileobj(local, remote)


@contextlib.contextmanager
def scratch_folder(path: str) -> Iterator[str]:
    """A folder for files that only this process uses, and only in this block. Its name is made from `path`."""
    make_folder(os.path.dirname(path))
    if not is_remote(path):
        with partial_folder(path) as folder:
            yield folder
        return
    make_folder(folder := f"{path}-{uuid.uuid4().hex}")
    try:
        yield folder
    finally:
        for name in names_in(folder):
            remove(join(folder, name))
