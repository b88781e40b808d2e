"""Runs a small mtf graph on a mesh."""

import numpy as np

from mtf_bert.backends.backend import session_config
from mtf_bert.backends.one_processor import OneProcessorMeshImpl
from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import mtf, tf
from mtf_bert.config.weight_record import Weight
from mtf_bert.executors.portable_graph import PortableGraph
from mtf_bert.layout.plan import make_plan
from mtf_bert.ops.variables import weight
from mtf_bert.xla.processors import Processors


def shared_mesh(shape="all:1", layout="", devices=1):
    size = mtf.convert_to_shape(shape).size
    return SharedMeshImpl(shape, layout, [f"/device:CPU:{pnum * devices // size}" for pnum in range(size)])


def stock_mesh(shape="all:1", layout=""):
    return mtf.placement_mesh_impl.PlacementMeshImpl(shape, layout, [""] * mtf.convert_to_shape(shape).size)


def tensor(mesh, value, names):
    value = np.asarray(value)
    value = value.astype(np.float32 if value.dtype.kind == "f" else np.int32)
    return mtf.import_tf_tensor(mesh, value, list(map(mtf.Dimension, names.split(), value.shape)))


def run(build, mesh_impl=None, steps=1):
    """`build(mesh)` gives a dict of tensors and lists of update operations. Returns the last values, and "weights"."""
    mesh_impl = mesh_impl or shared_mesh()
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        built = build(mesh)
        lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl})
        updates = [lowering.lowered_operation(op) for op in built.pop("updates", [])]
        fetches = {k: lowering.export_to_tf_tensor(v) if isinstance(v, mtf.Tensor) else v for k, v in built.items()}
        step = tf.train.get_global_step()
        with tf.control_dependencies([*updates, *fetches.values()]):
            train = tf.no_op() if step is None else tf.assign_add(step, 1)
        config = session_config()
        config.device_count["CPU"] = 4
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            session.run(lowering.copy_masters_to_slices())
            history = [session.run([fetches, train])[0] for _ in range(steps)]
            session.run(lowering.copy_slices_to_masters())
            weights = session.run({var.op.name: var for var in tf.global_variables()})
    return history[-1] | {"weights": weights, "history": history}


def on_pjrt(build, mesh_shape, layout, target, steps=(0,)):
    """`build(mesh)` gives a dict of tensors. Returns their values at each of the `steps`, on CPU devices."""
    plan = make_plan(mesh_shape, layout)
    with tf.Graph().as_default():
        portable, mesh = PortableGraph({}, plan), mtf.Mesh(mtf.Graph(), "mesh")
        results = {name: mtf.anonymize(x) for name, x in build(mesh).items()}
        lowering = mtf.Lowering(mesh.graph, {mesh: OneProcessorMeshImpl(mesh_shape, layout, target)})
        written = portable.write(lowering, {name: lowering.export_to_tf_tensor(x) for name, x in results.items()})
    processors = Processors("cpu", plan.size)
    processors.arrange(list(plan.mesh.values()))
    for name, variable in written.variables.items():
        processors.put(name, variable.slicing, variable.initial_value())
    compiled = processors.compile(written.program, written.inputs)
    return [processors.run(compiled, {"global_step": step}) for step in steps]


def variable(mesh, name, dims, initializer):
    return weight(mesh, Weight.of_users(name, tuple(dims)), initializer)


def working_bytes(compiled):
    """What a device needs to run a program, beside its variables."""
    return compiled.loaded.executable.get_compiled_memory_stats().temp_size_in_bytes
