"""One worker of a cluster."""

import os
import signal
from typing import Any

from mtf_bert.config.declare import make_settings
from mtf_bert.config.mesh import WorkerSettings
from mtf_bert.layout.addresses import split_address
from mtf_bert.layout.hardware import worker_addresses
from mtf_bert.layout.launchers import tf_config
from mtf_bert.messages import UserError, say, warn
from mtf_bert.runtime import tuning
from mtf_bert.runtime.link import listen


def _return_freed_memory() -> None:
    """Makes the allocator return freed memory, since a pooling one fragments as master variables come and go."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "false")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it brings a pool of its own
    tuning.return_freed_memory()


def serve(**given: Any) -> None:
    """Runs a worker until the process is ended. One worker serves any number of runs, one after another."""
    settings = make_settings(WorkerSettings, given)
    addresses = worker_addresses(settings.workers)
    index = settings.index
    if index is None and (task := tf_config())[1] == "worker":
        index = task[2]
    if not addresses or index is None:
        raise UserError("give --workers host:port,host:port and --index, or set $TF_CONFIG.")
    if not 0 <= index < len(addresses):
        raise UserError(f"--index is {index}, but there are {len(addresses)} workers. Count from 0.")
    host, port = split_address(addresses[index])
    try:
        listen(host, port).close()
    except OSError as error:
        raise UserError(f"can't listen on {addresses[index]}: {error.strerror}. Check --index and the port.") from None

    if settings.lean:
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
