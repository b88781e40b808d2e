"""Notices a TPU host that has gone, however it went. TensorFlow alone may wait for one for ever."""

import socket
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from mtf_bert.compat import tf
from mtf_bert.layout.addresses import split_address
from mtf_bert.messages import DeviceLost
from mtf_bert.process import in_background

T = TypeVar("T")

SILENCE_SECONDS = 30.0  # a busy machine may be slow to answer; a closed port needs no patience
_PROBE_SECONDS = 3.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_abandoned: list[tf.Session] = []  # closing one, as its destructor would, can wait for ever too


def _probe(address: str) -> OSError | None:
    """Greet the server: the system accepts connections even for a frozen process."""
    try:
        with socket.create_connection(split_address(address), _PROBE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return None if connection.recv(9)[3:4] == b"\4" else OSError("not a gRPC server")
    except OSError as error:
        return error


class Watch:
    """Watches the servers at `addresses` while calls to them are under way."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = list(addresses)
        self._heard = dict.fromkeys(addresses, time.monotonic())
        self._loss: str | None = None

    def check(self, patience: float = 0.0) -> None:
        if self._loss is None and self._addresses:
            with ThreadPoolExecutor(32) as pool:
                errors = dict(zip(self._addresses, pool.map(_probe, self._addresses), strict=True))
            now = time.monotonic()
            self._heard |= {address: now for address, error in errors.items() if error is None}
            lost = [
                address
                for address, error in errors.items()
                if error and (isinstance(error, ConnectionRefusedError) or now - self._heard[address] >= patience)
            ]
            if lost:
                self._loss = f"no answer from {', '.join(lost)}"
        if self._loss:
            raise DeviceLost(self._loss)

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on a thread that can be left behind."""
        if self._loss:
            raise DeviceLost(self._loss)
        self._heard = dict.fromkeys(self._addresses, time.monotonic())
        outcome = in_background(function)
        while wait([outcome], _PROBE_SECONDS).not_done:
            self.check(SILENCE_SECONDS)
        error = outcome.exception()
        if isinstance(error, tf.errors.OpError) and not isinstance(error, tf.errors.OutOfRangeError):
            self.check(SILENCE_SECONDS)  # a death surfaces as one of many errors
        if isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError):
            where = ", ".join(self._addresses) or "the TPU"
            self._loss = f"a server restarted or was pre-empted among {where} ({error.message.splitlines()[0]})"
            raise DeviceLost(self._loss) from error
        return outcome.result()

    def session(self, target: str = "", graph: Any = None, config: Any = None) -> tf.Session:
        return _WatchedSession(self, target, graph, config)


class _WatchedSession(tf.Session):
    def __init__(self, watch: Watch, target: str, graph: Any, config: Any) -> None:
        super().__init__(target, graph, config)
        self._watch = watch

    def run(self, *arguments: Any, **options: Any) -> Any:
        run = super().run
        return self._watch.call(lambda: run(*arguments, **options))

    def __del__(self) -> None:
        if not sys.is_finalizing():  # a thread that is started while Python exits never runs
            super().__del__()

    def close(self) -> None:
        if self._closed:
            return
        try:
            self._watch.call(super().close)
        except DeviceLost:
            if self not in _abandoned:
                _abandoned.append(self)
                in_background(super().close)  # frees this run's variables on the servers that are left
