"""A connection between the leader and one follower: messages of JSON and arrays, and heartbeats."""

import contextlib
import json
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

Message = dict[str, Any]

SILENCE_SECONDS = 45.0
"""A peer that sends nothing for this long is lost."""
_UNACKNOWLEDGED_MS = 75_000
_BEAT_SECONDS = 1.0
_MAGIC = b"mtf-bert"
_FRAME = struct.Struct("<8sQ")
_ARRAY = "\0array"
_LONGEST_GREETING = 1 << 20


def listen(host: str, port: int) -> socket.socket:
    """Listens on that one address, and on no other interface."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Link:
    """Nothing that arrives is unpickled or evaluated. Sending never fails: the reading side reports a loss."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_BEAT_SECONDS)
        self.own_host = "127.0.0.1"
        """The address of this end, which the peer is known to reach."""
        if connection.family != socket.AF_UNIX:
            self.own_host = connection.getsockname()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # a busy peer's system still acknowledges our heartbeats
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        self._connection, self._sending, self._closed = connection, threading.Lock(), threading.Event()
        self._patience = self._asked_patience = SILENCE_SECONDS

    def send(self, message: Message) -> None:
        arrays: dict[int, tuple[int, np.ndarray]] = {}

        def number(array: np.ndarray) -> dict[str, int]:
            return {_ARRAY: arrays.setdefault(id(array), (len(arrays), array))[0]}

        body = json.dumps(message, default=number).encode()
        table = json.dumps([(array.dtype.name, array.shape) for _, array in arrays.values()]).encode()
        with self._sending, contextlib.suppress(OSError):
            self._write(_FRAME.pack(_MAGIC, len(table) + 1 + len(body)) + table + b"\n" + body)
            for _, array in arrays.values():
                self._write(_bytes_of(np.ascontiguousarray(array)))

    def _write(self, content: bytes | memoryview) -> None:
        left = memoryview(content)
        while left and not self._closed.is_set():
            with contextlib.suppress(TimeoutError):
                left = left[self._connection.send(left) :]

    def _fill(self, buffer: memoryview, patience: float) -> None:
        silence = 0.0  # counted, not read from a clock: this process may itself have been held up
        while buffer:
            try:
                count = self._connection.recv_into(buffer)
            except TimeoutError:
                silence += _BEAT_SECONDS
                if silence >= patience:
                    raise TimeoutError(f"it has been silent for {patience:.0f} s") from None
                continue
            if not count:
                raise ConnectionResetError
            buffer, silence = buffer[count:], 0.0

    def _read_text(self, patience: float, longest: int = 1 << 40) -> list[bytearray]:
        self._fill(memoryview(frame := bytearray(_FRAME.size)), patience)
        magic, length = _FRAME.unpack(frame)
        if magic != _MAGIC or length > longest:
            raise ConnectionError("it is not mtf-bert")
        self._fill(memoryview(text := bytearray(length)), patience)
        return text.split(b"\n")

    def greeting(self, patience: float) -> Message:
        """Reads the first message, from a peer that may be any program at all."""
        try:
            return dict(json.loads(self._read_text(patience, _LONGEST_GREETING)[1]))
        except (ValueError, TypeError, IndexError, RecursionError):
            raise ConnectionError("it is not mtf-bert") from None

    def _receive(self) -> Message:
        table, body = self._read_text(self._patience)
        arrays = [np.empty(shape, dtype) for dtype, shape in json.loads(table)]
        for array in arrays:
            self._fill(_bytes_of(array), self._patience)
        return json.loads(body, object_hook=lambda value: arrays[value[_ARRAY]] if _ARRAY in value else value)

    def start(self, on_message: Callable[[Message], None], on_loss: Callable[[str], None]) -> None:
        """Starts the heartbeats, and reads on a thread of its own. `on_loss` is told why the peer counts as lost."""

        def read() -> None:
            try:
                while True:
                    message = self._receive()
                    if "patience" in message:
                        self._patience = message["patience"]
                    else:
                        on_message(message)
                    del message  # it may hold a large tensor
            except OSError as error:
                if not self._closed.is_set():
                    self.close()
                    on_loss(str(error) if isinstance(error, TimeoutError) else "its connection closed")

        def beat() -> None:
            while not self._closed.wait(_BEAT_SECONDS):
                self.send({"patience": self._asked_patience})

        for work in (read, beat):
            threading.Thread(target=work, daemon=True).start()

    def ask_patience(self, seconds: float | None) -> None:
        """Tells the peer that heartbeats may pause for this long, or, with None, that they no longer will."""
        self._asked_patience = seconds or SILENCE_SECONDS
        self.send({"patience": self._asked_patience})

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
