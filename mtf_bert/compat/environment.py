"""Settings that TensorFlow reads from the environment. A value that the user has set always wins."""

import contextlib
import gc
from collections.abc import Iterator

from mtf_bert.process import QUIET_LOG, default_variables

_DEFAULTS = {
    **QUIET_LOG,
    "GCS_READ_CACHE_BLOCK_SIZE_MB": "0",  # or, with --use_tpu, each read of a gs:// file fetches 64 MiB
    # oneDNN multiplies attention's many small matrices about three times as fast as Eigen does.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Keeps large buffers between steps; malloc would map and fault them in again each time.
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(1 << 24),  # that allocator otherwise stops at 64 GB
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


def defaults() -> contextlib.AbstractContextManager[None]:
    """Sets our defaults for a block. TensorFlow reads some as it is imported, and the rest for its first devices."""
    return default_variables(_DEFAULTS)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """For work that makes many objects and frees none, which the collector would walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
