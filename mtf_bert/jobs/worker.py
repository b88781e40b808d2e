"""One worker of a cluster."""

import contextlib
import ctypes
import os
import signal
import socket
from typing import Any

from mtf_bert.config.declare import make_settings
from mtf_bert.config.mesh import WorkerSettings
from mtf_bert.layout.hardware import split_address, tf_config, worker_addresses
from mtf_bert.messages import UserError, say, warn

_M_MMAP_THRESHOLD = -3


def _return_freed_memory() -> None:
    """A worker exists to fit a model, and a pooling allocator fragments as masters come and go."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "false")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it brings a pool of its own
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def serve(**given: Any) -> None:
    """Until the process is ended. One worker serves any number of runs, one after another."""
    settings = make_settings(WorkerSettings, given)
    addresses = worker_addresses(settings.workers)
    index = tf_config()[1] if settings.index is None else settings.index
    if not addresses or index is None:
        raise UserError("give --workers host:port,host:port and --index, or set $TF_CONFIG.")
    if not 0 <= index < len(addresses):
        raise UserError(f"--index is {index}, but there are {len(addresses)} workers. Count from 0.")
    host, port = split_address(addresses[index])
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(f"can't listen on {addresses[index]}: {error.strerror}. Check --index and the port.") from None

    _return_freed_memory()
    from mtf_bert.sharding.cluster import start_server

    server = start_server(addresses, index)
    warn(
        f"TensorFlow listens on port {port} of every network interface, not only on {host}, and the port has no "
        "authentication: whoever can reach it can run code and read files as this user. Firewall it."
    )
    say(f"Worker {index} of {len(addresses)} is ready at {addresses[index]}.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler can't interrupt the wait
    server.join()
