"""The user's functions that follow a run."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from mtf_bert.messages import UserError, quote

Callback = Callable[[dict[str, Any]], Any]


class Callbacks:
    """Calls each with every line. One that fails stops the run, so that its error costs no step."""

    def __init__(self, given: Any) -> None:
        self._functions = list(given or ()) if isinstance(given, list | tuple | None) else [given]
        self._error: Exception | None = None
        for each in self._functions:
            if not callable(each):
                raise UserError(f"callbacks holds {quote(each)}. Give functions that take a dict: callbacks=[print].")

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __call__(self, line: dict[str, Any]) -> bool:
        if self._error:
            return True
        try:
            answers = [function(deepcopy(line)) for function in self._functions]
        except Exception as error:
            self._error = error
            return True
        # Not just any true value: a file's `write`, for one, returns a count.
        return any(answer is True or answer is np.True_ for answer in answers)

    def raise_error(self, folder: str, step: int) -> None:
        if self._error:
            self._error.add_note(f"It was raised by a callback. The run in {folder} is saved at step {step:,}.")
            raise self._error
