"""Each process's connection to JAX's key-value store, which the leader serves."""

import contextlib
import os
import select
import socket
import tempfile
import threading
from typing import Any

from mtf_bert.layout.addresses import join_address
from mtf_bert.runtime import jax_internals
from mtf_bert.runtime.link import listen


class Store:
    """JAX aborts a process that loses the store. So a follower connects through a relay, which tells JAX first."""

    def __init__(self) -> None:
        self.client: Any = None
        self._server: Any = None
        self._closing = threading.Lock()

    def serve(self, host: str, count: int) -> int:
        """Starts the store on a free port of `host`, and returns that port."""
        with listen(host, 0) as free:
            port = free.getsockname()[1]
        self._server = jax_internals.start_store(join_address(host, port), count)
        return port

    def connect(self, host: str, port: int, index: int) -> None:
        if self._server:
            self.client = jax_internals.connect_to_store(join_address(host, port), index)
            return
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := os.path.join(folder, "s"))
            listener.listen()
            far = socket.create_connection((host, port))
            threading.Thread(target=self._relay, args=(listener, far), daemon=True).start()
            self.client = jax_internals.connect_to_store(f"unix:{path}", index)

    def _relay(self, listener: socket.socket, far: socket.socket) -> None:
        with far, contextlib.suppress(OSError):
            self._near = near = listener.accept()[0]  # it stays open, so that JAX never sees the store go
            while content := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if source is near else near).sendall(content)
        self.close()

    def close(self) -> None:
        with self._closing:
            for name in ("client", "_server"):
                if part := getattr(self, name):
                    part.shutdown()
                    setattr(self, name, None)
