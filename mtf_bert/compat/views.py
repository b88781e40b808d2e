"""Views of TensorFlow's modules in which `keras` is Keras 2. The modules themselves keep the user's Keras."""

import contextlib
import importlib
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

_KERAS_ALIASES = ("initializers", "losses", "metrics", "optimizers")


class View(types.ModuleType):
    """A module with some members replaced. Every other read, and every write, goes to the module itself."""

    def __init__(self, module: Any, **members: Any) -> None:
        vars(self).update(members, _viewed=module, _originals={})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
            return
        if hasattr(self._viewed, name):
            self._originals.setdefault(name, getattr(self._viewed, name))
        setattr(self._viewed, name, value)

    def __delattr__(self, name: str) -> None:
        """A patcher takes a name that is not in our `__dict__` for inherited, and undoes its patch by deleting it."""
        if name in self._originals:
            setattr(self._viewed, name, self._originals.pop(name))
        else:
            delattr(self._viewed, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's task may name `tf`, and is pickled on its way to a job's processes."""
        from mtf_bert import compat

        return pkgutil.resolve_name, (f"mtf_bert.compat:{'tf2' if self is compat.tf2 else 'tf'}",)

    def __dir__(self) -> list[str]:
        return dir(self._viewed)


def with_keras_2(tf: Any, tf2: Any) -> tuple[Any, Any]:
    """Returns views of `tensorflow.compat.v1` and `tensorflow`."""
    keras_v1, keras_v2 = (importlib.import_module(f"tf_keras.api._v{n}.keras") for n in (1, 2))
    # Keras 3 has neither of these, so supplying them takes nothing from the user.
    tf.layers = importlib.import_module(f"{keras_v1.__name__}.__internal__.legacy.layers")
    tf.nn.rnn_cell = importlib.import_module(f"{keras_v1.__name__}.__internal__.legacy.rnn_cell")

    compat = View(tf2.compat, v1=None, v2=None)
    v2_members = {"compat": compat, "keras": keras_v2, **{name: getattr(keras_v2, name) for name in _KERAS_ALIASES}}
    compat.v1, compat.v2 = View(tf, compat=compat, keras=keras_v1), View(tf2.compat.v2, **v2_members)
    return compat.v1, View(tf2, **v2_members)


@contextlib.contextmanager
def imported_as(name: str, module: Any) -> Iterator[None]:
    """Inside this, importing `name` gives that module. If it is None, the import fails."""
    original = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        if original is None:
            del sys.modules[name]
        else:
            sys.modules[name] = original
