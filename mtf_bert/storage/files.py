"""One set of file operations for local paths and for remote ones, such as `s3://bucket/run`."""

import atexit
import contextlib
import glob
import hashlib
import io
import itertools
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
from mtf_bert.storage.remote import READ_BYTES, RemoteFile, file_system, is_object_store, kind_of


def is_remote(path: str) -> bool:
    return "://" in path


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_remote(folder) else os.path.join(folder, *names)


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    return kind_of(path) is not None if is_remote(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return kind_of(path) == "directory" if is_remote(path) else os.path.isdir(path)


def is_stream(path: str) -> bool:
    """Says whether it is a pipe or a device, which can be read only once."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def require_rereadable(paths: Sequence[str], what: str) -> None:
    if stream := next(filter(is_stream, paths), None):
        raise UserError(f"{stream} is a pipe or a device, and {what} read more than once. Save it as a file first.")


def names_in(folder: str) -> list[str]:
    if not is_remote(folder):
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    with contextlib.suppress(FileNotFoundError), file_system(folder) as (system, inner):
        found = {name.strip("/") for name in system.ls(inner, detail=False)} - {inner.strip("/")}
        return sorted(map(posixpath.basename, found))
    return []


def size(path: str) -> int:
    if not is_remote(path):
        return os.path.getsize(path)
    with file_system(path) as (system, inner):
        return system.info(inner)["size"]


def modified(path: str) -> float:
    """Returns when a file was written, in seconds since 1970."""
    if not is_remote(path):
        return os.path.getmtime(path)
    with file_system(path) as (system, inner):
        return system.modified(inner).timestamp()


def version(path: str) -> tuple[int, int | str]:
    """Returns a file's size, and a value that changes when it is written."""
    if not is_remote(path):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    with file_system(path) as (system, inner):
        info = system.info(inner)
        if is_object_store(path):  # the value of fsspec's `ukey`, which would ask for `info` again
            return info["size"], hashlib.sha256(str(info).encode()).hexdigest()
        return info["size"], system.ukey(inner)


def make_folder(path: str) -> None:
    if exists(path) and not is_folder(path):
        raise UserError(f"{path} is a file, and a folder is needed there. Choose another path.")
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    if not is_object_store(path):  # which has no folders, and would make a mistyped bucket
        with file_system(path) as (system, inner):
            system.makedirs(inner, exist_ok=True)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            os.remove(path)
            return
        with file_system(path) as (system, inner):
            system.rm_file(inner)


def move(path: str, destination: str) -> None:
    if not is_remote(path):
        os.replace(path, destination)
    elif is_folder(path):
        make_folder(destination)
        for name in names_in(path):
            move(join(path, name), join(destination, name))
    else:
        copy(path, destination)
        remove(path)


def copy(path: str, destination: str) -> None:
    """Copies a file that never changes: by a hard link or within the store, where it can."""
    if is_remote(path) and is_remote(destination):
        with file_system(path) as (system, inner), file_system(destination) as (other, there):
            if system is other:
                return system.cp_file(inner, there)
    remove(destination)
    with contextlib.suppress(OSError):
        return os.link(path, destination)
    with open_read(path) as original, writing(destination) as file:
        shutil.copyfileobj(original, file, 1 << 24)


def local_copy(path: str) -> str:
    """Returns a local file or folder with the content of `path`. A download lasts until the process ends."""
    if not is_remote(path):
        return path
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="mtf-bert-"), ignore_errors=True)
    local = os.path.join(scratch, posixpath.basename(path))
    with file_system(path) as (system, inner):
        tails = [name.removeprefix(inner) for name in system.find(inner)] if is_folder(path) else [""]
        tails = [tail for tail in tails if ".." not in tail.split("/") and not tail.endswith("/")]
        system.get([inner + tail for tail in tails], [local + tail for tail in tails])  # lists are never patterns
    return local


def remove_empty_folder(path: str) -> None:
    with contextlib.suppress(OSError):  # object stores have no empty folders
        os.rmdir(path)


def _remote_matches(pattern: str) -> list[str]:
    folder = posixpath.dirname(pattern)
    while glob.has_magic(folder) and not is_folder(folder):
        folder = posixpath.dirname(folder)
    with file_system(folder) as (system, inner):
        found = system.glob(glob.escape(inner) + pattern.removeprefix(folder))
    return [folder + name.removeprefix(inner) for name in found]


def match(patterns: Sequence[str], flag: str) -> list[str]:
    """Returns the files and folders that the patterns name, each once. A pattern that names nothing is an error."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if exists(pattern):
            paths = [pattern]
        elif is_remote(pattern):
            paths = _remote_matches(pattern)
        else:  # the folders that exist as they are named, such as the current one, are no part of the pattern
            folder = next((each for each in Path(pattern).parents if each.is_dir()), Path())
            paths = glob.glob(os.path.join(glob.escape(str(folder)), Path(pattern).relative_to(folder)), recursive=True)
        if not paths:
            raise UserError(f"--{flag}: nothing matches {pattern}. Check the path.")
        found.update(dict.fromkeys(sorted(map(absolute, paths))))
    return list(found)


def open_read(path: str) -> io.BufferedReader:
    kind = kind_of(path) if is_remote(path) else None  # one request answers both questions
    if kind == "directory" or os.path.isdir(path):
        raise UserError(f"{path} is a folder, and a file is needed there.")
    if not (kind or os.path.exists(path)):
        raise UserError(f"{path} does not exist. Check the path.")
    return io.BufferedReader(RemoteFile(path), READ_BYTES) if is_remote(path) else open(path, "rb")


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all. If it fails, the old one stays."""
    if is_remote(path):
        # An open remote file is published however it is closed, so nothing is sent until all is written.
        with tempfile.TemporaryFile() as local:  # it has no name, so that a kill leaves nothing behind
            yield local
            local.seek(0)
            with file_system(path) as (system, inner):
                system.put_file(f"/dev/fd/{local.fileno()}", inner)
        return
    with partial_file(path) as file:
        yield file


def write(path: str, content: str | bytes) -> None:
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def create(path: str, content: bytes, mode: int = 0o666) -> None:
    """Writes a small file, or raises an `OSError` if there is one. Of several that try at once, one succeeds."""
    if is_remote(path):
        with file_system(path) as (system, inner):
            system.pipe_file(inner, content, mode="create")
        return
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def read(path: str) -> bytes:
    if is_remote(path):
        # An open file would fail if it were replaced meanwhile. Some stores give a folder as empty content.
        with contextlib.suppress(FileNotFoundError), file_system(path) as (system, inner):
            if content := system.cat_file(inner):
                return content
    with open_read(path) as file:  # which refuses a missing path or a folder
        return file.read()


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Reads each (path, start, end). A store is asked for many at a time."""
    found: list[bytes] = []
    for _, together in itertools.groupby(ranges, lambda each: each[0].rpartition("://")[0]):
        paths, starts, ends = map(list, zip(*together, strict=True))
        reader = _remote_ranges if is_remote(paths[0]) else _local_ranges
        found += reader(paths, starts, ends)
    return found


def _local_ranges(paths: list[str], starts: list[int], ends: list[int]) -> Iterator[bytes]:
    for path, start, end in zip(paths, starts, ends, strict=True):
        with open(path, "rb") as file:
            file.seek(start)
            yield file.read(end - start)


def _remote_ranges(paths: list[str], starts: list[int], ends: list[int]) -> Iterator[bytes]:
    with file_system(paths[0]) as (system, _):
        contents = system.cat_ranges(paths, starts, ends)
    for path, content in zip(paths, contents, strict=True):
        if isinstance(content, Exception):
            with file_system(path):
                raise content
        yield content


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """Yields a local folder to fill, which replaces `path`, absent or empty, only when it is whole."""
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
    """Yields a folder named after `path`, for this process alone, and removes it afterwards."""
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
