"""Joins a job's processes with `jax.distributed`, whose key-value store then carries their small messages."""

import logging
import os
from collections.abc import Callable
from typing import Any

import jax

from mtf_bert.cluster.rendezvous import Meeting
from mtf_bert.cluster.signing import Unsigned, signed, verified
from mtf_bert.layout.addresses import split_address
from mtf_bert.messages import DeviceLost, UserError
from mtf_bert.process import in_background
from mtf_bert.xla import jax_internals, tuning

SILENCE_SECONDS = 45
"""JAX aborts all processes when one has sent no heartbeat for this long."""
_CONNECTING_SECONDS = 120
_A_YEAR_MS = 365 * 24 * 3600 * 1000
_PREFIX = "mtf-bert/"


class SignedStore:
    """JAX's service takes values from anyone who finds its port, so ours are signed."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._client = secret, jax_internals.key_value_client()

    def _call(self, method: Callable[..., Any], key: str, *arguments: Any) -> Any:
        """Calls it on a thread, since Python can't act on a signal while a native call waits."""
        try:
            return in_background(lambda: method(_PREFIX + key, *arguments)).result()
        except jax.errors.JaxRuntimeError as error:
            raise KeyError(key) if "ALREADY_EXISTS" in str(error) else DeviceLost("process 0 is lost.") from None

    def set(self, key: str, value: Any) -> None:
        """Raises `KeyError` if the key has a value."""
        self._call(self._client.key_value_set, key, signed(self._secret, key, value))

    def get(self, key: str) -> Any:
        message = self._call(self._client.blocking_key_value_get_bytes, key, _A_YEAR_MS)
        try:
            return verified(self._secret, key, message.decode(errors="replace"))
        except Unsigned:
            raise UserError("a process that does not know this job's secret has reached JAX's service.") from None

    def delete(self, key: str) -> None:
        self._call(self._client.key_value_delete, key)

    def names_in(self, folder: str) -> list[str]:
        return [key.rpartition("/")[2] for key, _ in self._call(self._client.key_value_dir_get_bytes, folder)]


def initialize(meeting: Meeting, index: int, platform: str) -> SignedStore:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, and no other signal
    os.environ["no_grpc_proxy"] = split_address(meeting.service)[0]  # noqa: SIM112
    logging.getLogger("jax._src.distributed").setLevel(logging.ERROR)  # it warns even of a proxy that is bypassed
    jax.distributed.initialize(
        meeting.service,
        len(meeting.machines),
        index,
        local_device_ids=tuning.shares(meeting.machines)[index]["gpus"] if platform == "gpu" else None,
        cluster_detection_method="deactivate",
        initialization_timeout=_CONNECTING_SECONDS,
        heartbeat_timeout_seconds=SILENCE_SECONDS,
        shutdown_timeout_seconds=SILENCE_SECONDS,
        coordinator_bind_address=meeting.service,
    )
    return SignedStore(meeting.secret)


def shutdown() -> None:
    jax.distributed.shutdown()
