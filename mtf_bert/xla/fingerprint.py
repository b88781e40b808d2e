"""A digest of some values, and of all the code that could read them."""

import contextlib
import hashlib
import io
import pickle
import sys
import types
from importlib import metadata
from pathlib import Path
from typing import Any

from mtf_bert.config.declare import declared
from mtf_bert.process import STARTED_NS

_SOURCE = Path(__file__).parents[1]
_LIBRARIES = ("tensorflow", "mesh_tensorflow", "numpy")
_KNOWN_CODE = ("mtf_bert", "builtins", "collections", "copyreg", *_LIBRARIES)


class _KnownCodeOnly(pickle.Pickler):
    fast = True  # or the bytes would depend on which equal values are one object

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__.partition(".")[0] not in _KNOWN_CODE:
            raise pickle.PicklingError(value)
        if vars(type(value)).get("is_combined"):  # such a class of settings has no name by which pickle could find it
            # A graph reads no file, so a path must not tell equal steps apart.
            values = {name: getattr(value, name) for name, each in declared(type(value)).items() if not each.is_path}
            return tuple, ([type(value).__bases__, values],)
        return NotImplemented


def _versions() -> list[Any]:
    """TensorFlow has several distributions, and only its module knows which this is."""
    loaded = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    return [sys.version, metadata.version("mesh-tensorflow"), *loaded]


def fingerprint(*values: Any) -> str | None:
    """Returns None where it can't vouch for the code: for a user's own class or function, and after an edit of ours.

    A file that changed since this process began may not be the one that is loaded.
    """
    content = io.BytesIO()
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, ValueError, OSError):
        paths = sorted(_SOURCE.rglob("*.py"))
        sources = {str(path.relative_to(_SOURCE)): path.read_bytes() for path in paths}
        if paths and all(path.stat().st_ctime_ns < STARTED_NS for path in paths):
            _KnownCodeOnly(content).dump((values, sources, _versions()))
            return hashlib.sha256(content.getvalue()).hexdigest()
    return None
