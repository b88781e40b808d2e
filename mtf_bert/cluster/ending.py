"""How a job's processes end together when one fails: all report the first failure, with its exit code."""

import contextlib
import signal
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtf_bert.messages import RESUME_FIX, DeviceLost, ExchangeFailed, UserError, error_with_code, stop_by
from mtf_bert.world import World

if TYPE_CHECKING:
    from mtf_bert.cluster.distributed import SignedStore

Failure = Mapping[str, Any]

KEY = "failure"
_ROLL_CALL_SECONDS = 3.0
_TELLING_SECONDS = 120.0  # a process can't answer while TensorFlow writes a large program


def described(error: BaseException, process: str) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return {"signal": signal.SIGINT}
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
        return {"signal": error.code - 128}
    if isinstance(error, DeviceLost):
        return {"lost": str(error), "is_first": isinstance(error, ExchangeFailed) and error.is_first}
    if isinstance(error, UserError):
        return {"error": f"{process}: {error}", "code": error.exit_code}
    return {"error": f"{process} failed ({type(error).__name__}: {error}).", "code": 1}


def post(store: "SignedStore", failure: Failure) -> Failure:
    """Returns the job's first failure, which may be this one."""
    with contextlib.suppress(KeyError):
        store.set(KEY, failure)
    return store.get(KEY)


def _silent(store: "SignedStore", processes: World, seconds: float) -> list[int]:
    """Returns the processes that have not answered the failure in that time."""
    deadline = time.monotonic() + seconds
    while True:
        answered = store.names_in("answered")
        silent = [index for index in range(processes.size) if str(index) not in answered]
        if not silent or time.monotonic() >= deadline:
            return silent
        time.sleep(0.1)


def answer(store: "SignedStore", processes: World) -> None:
    with contextlib.suppress(KeyError, DeviceLost):
        store.set(f"answered/{processes.index}", None)


def as_error(failure: Failure, store: "SignedStore", processes: World) -> BaseException:
    if "signal" in failure:
        return stop_by(failure["signal"])
    if "error" in failure:
        return error_with_code(failure["error"], failure["code"])
    try:
        silent = _silent(store, processes, _ROLL_CALL_SECONDS)
    except DeviceLost:
        silent = [0]
    if silent:
        return DeviceLost(f"{processes.name(silent[0])} is lost. {RESUME_FIX}")
    if failure["is_first"]:
        return UserError(
            f"{failure['lost']}\nAll processes are alive, and have never reached each other's devices. "
            "Open all ports between their machines."
        )
    return DeviceLost(f"{failure['lost']} {RESUME_FIX}")


def stay_for_the_others(failure: Failure, store: "SignedStore", processes: World) -> None:
    """Process 0 serves the store. Without it, the others would take any failure for a loss."""
    if processes.index == 0 and "lost" in failure:
        time.sleep(1)
    elif processes.index == 0:
        with contextlib.suppress(DeviceLost):
            _silent(store, processes, _TELLING_SECONDS)
