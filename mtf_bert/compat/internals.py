"""The private parts of TensorFlow that checkpoints and the TPU backend need."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from mtf_bert.compat import environment, mtf, tf, tf2
from mtf_bert.compat.repairs import repairing
from mtf_bert.process import held_stderr

with repairing("importing its TPU modules", tf2.__version__):
    from tensorflow.core.protobuf import tensor_bundle_pb2
    from tensorflow.python.client.timeline import Timeline
    from tensorflow.python.eager import context
    from tensorflow.python.framework import kernels
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
    from tensorflow.python.tpu import tpu_system_metadata
    from tensorflow.python.training import session_manager
    from tensorflow_estimator.python.estimator.tpu import error_handling, tpu_estimator

__all__ = ["Timeline", "tensor_bundle_pb2"]


@contextlib.contextmanager
def eager_mode() -> Iterator[None]:
    """The first eager operation makes TensorFlow's devices, which read our defaults."""
    with environment.defaults(), context.eager_mode():
        yield


@contextlib.contextmanager
def sessions_from(make_session: Callable[..., Any]) -> Iterator[None]:
    """Estimator and monitored sessions offer no way to choose their class of session."""
    with mock.patch.object(session_manager, "session", types.SimpleNamespace(Session=make_session)):
        yield


def query_tpu_system(master: str, cluster: Any) -> Any:
    """Initialises the TPU, and returns its `TPUSystemMetadata`."""
    with tf.Graph().as_default():
        return tpu_system_metadata._query_tpu_system_metadata(master, cluster_def=cluster, query_topology=True)


@contextlib.contextmanager
def known_tpu_system(system: Any) -> Iterator[None]:
    """TPUEstimator would ask the hardware again, and go on asking for a day if it were gone."""
    with mock.patch.object(tpu_system_metadata, "_query_tpu_system_metadata", lambda *_, **__: system):
        yield


def own_signal_handlers() -> contextlib.AbstractContextManager[Any]:
    """TPUEstimator would let Ctrl-C kill the process on the spot."""
    return mock.patch.object(tpu_estimator, "InstallSignalHandlerHook", tf.train.SessionRunHook)


class _CausesFirst(error_handling.ErrorRendezvous):
    def record_error(self, source: str, exc_info: Any, session: Any = None) -> None:
        if session is None or not session._closed:
            super().record_error(source, exc_info, session)


def causes_first() -> contextlib.AbstractContextManager[Any]:
    """An error closes the session under TPUEstimator's feeding threads. It would tell of that, if they were quick."""
    return mock.patch.object(error_handling, "ErrorRendezvous", _CausesFirst)


@contextlib.contextmanager
def control_flow_v1() -> Iterator[None]:
    """Mesh-TensorFlow makes its variables inside the TPU's loop, which only the older control flow allows."""
    was_v2 = tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    try:
        yield
    finally:
        if was_v2:
            tf.enable_control_flow_v2()


def logical_to_physical(mesh_sizes: Sequence[int], assignment: Any) -> list[int]:
    """Lay the mesh's axes along rings of the torus. For shapes that mtf can't tile, replicas keep their order."""
    shape = [int(size) for size in assignment.topology.mesh_shape]
    in_order = list(range(assignment.num_replicas))
    # It reads these from absl's flags, which would parse our command line.
    flags = types.SimpleNamespace(logical_cores_per_chip=shape[-1], fold_xy=False)
    with mock.patch.object(mtf.simd_mesh_impl, "FLAGS", flags):
        try:
            order = mtf.simd_mesh_impl.auto_logical_to_physical_tpu(list(mesh_sizes), shape, False, assignment)
        except (AssertionError, ArithmeticError, LookupError, TypeError, ValueError):
            return in_order
    return [int(n) for n in order] if isinstance(order, list) and sorted(order) == in_order else in_order


@functools.cache
def start_xla() -> None:
    """Its first compilation registers its kernels and, before TensorFlow 2.22, prints a notice at any log level."""
    with eager_mode(), held_stderr():
        tf2.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.ones([1]))


def start_devices(config: tf.ConfigProto) -> None:
    """Makes the allocators, with our defaults, that every later session shares."""
    # Older versions print a line at their first compilation and their first session, whatever the log level.
    if not tf2.__version__.startswith("2.22."):
        start_xla()
    with environment.defaults(), held_stderr(), tf.Session(graph=tf.Graph(), config=config) as session:
        session.run(tf.constant(0))


def repeat(count: int, body: Callable[[Any, list[Any]], list[Any]], start: list[Any]) -> list[Any]:
    """A loop in the graph itself, one turn at a time. Each of its values stays on the device where it starts."""
    with control_flow_v1():
        _, ends = tf.while_loop(
            lambda turn, _: turn < count,
            lambda turn, values: (turn + 1, body(turn, values)),
            (0, start),
            parallel_iterations=1,
            back_prop=False,
        )
    for first, last in zip(start, ends, strict=True):
        switch = last.op.inputs[0].op
        merge = switch.inputs[0].op
        for operation in (*(each.op for each in merge.inputs), merge, switch, *switch.outputs[1].consumers(), last.op):
            operation._set_device(first.device)
    return ends


@functools.cache
def xla_kernels(op_type: str) -> list[Any]:
    """Kernel definitions by which XLA compiles an operation. Call `start_xla` first."""
    return [each for each in kernels.get_registered_kernels_for_op(op_type).kernel if each.device_type == "XLA_CPU_JIT"]


def unset_variable(shape: tf.TensorShape, dtype: tf.DType, name: str) -> tf.Variable:
    """Returns a variable that is one node of the graph, where `tf.Variable` makes five. It has no initializer."""
    name = tf.get_default_graph().unique_name(name)
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name, name=f"{name}/")
    return BaseResourceVariable(trainable=False, shape=shape, dtype=dtype, handle=handle, handle_name=name)


def call_traced(function: Any, arguments: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function on tensors of its own types, without the check that takes half of a call's time."""
    return function._call_flat(list(arguments), function.captured_inputs)


def master_of(variable: Any) -> tf.Variable:
    """Returns the whole TensorFlow variable behind an mtf variable."""
    return variable._master


def has_pending_allreduce(slices: Any) -> bool:
    """Says whether these are partial sums whose all-reduce nothing has asked for yet."""
    return isinstance(slices, mtf.LazyAllreduceSum) and slices._reduced is None
