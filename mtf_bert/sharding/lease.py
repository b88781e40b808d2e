"""Frees the sessions that killed trainers left on a cluster's workers, which would keep them for ever."""

import contextlib
import threading
from collections.abc import Iterator

from mtf_bert.compat import tf
from mtf_bert.sharding.liveness import Watch

_TRYING_MS, _RESETTING_MS = 1000, 30_000


def _open(watch: Watch, address: str) -> tuple[tf.Session, tf.Operation, tf.Operation]:
    """Returns a session on one worker, an operation that takes its lock and lets go, and one that never lets go."""
    config = tf.ConfigProto(cluster_def=tf.train.ClusterSpec({"lease": [address]}).as_cluster_def())
    config.experimental.share_session_state_in_clusterspec_propagation = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default() as graph, tf.device("/device:CPU:0"):
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="mtf_bert_trainer"))
        touch = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([tf.FIFOQueue(1, tf.bool).dequeue()]):
            hold = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    return watch.session(f"grpc://{address}", graph, config), touch, hold


def _hold(session: tf.Session, hold: tf.Operation) -> None:
    with contextlib.suppress(tf.errors.OpError, RuntimeError):  # closing the session is what ends it
        tf.Session.run(session, hold)


@contextlib.contextmanager
def leased(watch: Watch, address: str) -> Iterator[None]:
    """Each trainer holds, or waits for, a lock on the first worker, in a call that ends when its connection does.

    So a trainer that finds the lock free knows that any session there is a dead trainer's.
    """
    session, touch, _ = _open(watch, address)
    with contextlib.closing(session), contextlib.suppress(tf.errors.DeadlineExceededError, tf.errors.CancelledError):
        session.run(touch, options=tf.RunOptions(timeout_in_ms=_TRYING_MS))
        session.close()
        config = tf.ConfigProto(operation_timeout_in_ms=_RESETTING_MS)
        watch.call(lambda: tf.Session.reset(f"grpc://{address}", config=config))
    session, _, hold = _open(watch, address)
    with contextlib.closing(session):
        threading.Thread(target=_hold, args=(session, hold), daemon=True).start()
        yield
