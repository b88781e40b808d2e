"""Checkpoint paths that TensorFlow can't mistake for glob patterns.

TensorFlow looks a checkpoint up as a pattern and then opens it by the same name, so no escaping can serve both.
"""

import atexit
import functools
import os
import re
import shutil
import tempfile

from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.decoding import SURROGATES

_PATTERN_CHARACTER = re.compile(r"[*?\[\\]")
_NEEDS_A_LINK = re.compile(f"{_PATTERN_CHARACTER.pattern}|{SURROGATES.pattern}")


def require_utf_8(path: str) -> None:
    """Refuses a path that is not UTF-8, where TensorFlow must be given it unchanged."""
    if SURROGATES.search(path):
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise UserError(f"the path {shown} is not UTF-8, which TensorFlow needs. Rename that folder or file.")


def require_tensorflows(path: str) -> None:
    """Refuses a remote path that a TPU's hosts can't use, since they read and write through TensorFlow."""
    if not files.is_remote(path):
        return
    if not path.startswith("gs://"):
        raise UserError(f"--use_tpu can't reach {path}. Give a local or gs:// path, or use --platform tpu.")
    require_utf_8(path)
    if found := _PATTERN_CHARACTER.search(path):
        raise UserError(f"--use_tpu would take the {found[0]} in {path} for a pattern. Use a path without * ? [ or \\.")


@functools.cache
def _links_for(path: str) -> str:
    folder = tempfile.mkdtemp(prefix="mtf-bert-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _link(target: str, link: str) -> str:
    if not os.path.lexists(link):
        os.symlink(os.path.abspath(target), link)
    return link


def literal_folder(path: str) -> str:
    """Returns the path, or a link to it where it holds a character of a pattern, or is not UTF-8."""
    require_tensorflows(path)
    return _link(path, os.path.join(_links_for(path), "folder")) if _NEEDS_A_LINK.search(path) else path


def literal_prefix(prefix: str) -> str:
    """Returns an existing checkpoint's prefix, or that of links to its files, as `literal_folder` does."""
    if files.is_remote(prefix) or not _NEEDS_A_LINK.search(prefix):
        return literal_folder(prefix)
    (folder, stem), alias = os.path.split(prefix := os.path.abspath(prefix)), os.path.join(_links_for(prefix), "model")
    for name in files.names_in(folder):
        if name == stem or name.startswith(f"{stem}."):
            _link(os.path.join(folder, name), alias + name.removeprefix(stem))
    return alias
