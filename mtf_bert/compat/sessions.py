"""The private parts of TensorFlow that run a graph by its names. A stored graph then needs no Python for each node."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import tf, tf2
from mtf_bert.compat.repairs import repairing

with repairing("importing its session modules", tf2.__version__):
    from tensorflow.core.protobuf.config_pb2 import CallableOptions
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.framework import c_api_util


def serialized(graph: tf.Graph) -> bytes:
    with c_api_util.tf_buffer() as buffer, graph._c_graph.get() as native:
        pywrap_tf_session.TF_GraphToGraphDef(native, buffer)
        return pywrap_tf_session.TF_GetBuffer(buffer)


def opened(content: bytes) -> tf.Graph:
    """Returns a graph that only `by_names` can run."""
    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    with c_api_util.tf_buffer(content) as buffer, graph._c_graph.get() as native:
        results = pywrap_tf_session.TF_GraphImportGraphDefWithResults(native, buffer, options.options)
    c_api_util.ScopedTFImportGraphDefResults(results)
    return graph


def by_names(
    session: tf.Session,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    targets: Sequence[str] = (),
    **more: Any,
) -> Callable[..., list[Any]]:
    """Returns a function from the `feeds`' values, as arrays of their own types, to those of the `fetches`."""
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches, target=targets, **more))
