"""How a variable lies on a mesh."""

from mtf_bert.compat import mtf
from mtf_bert.ops.variables import master_shape
from mtf_bert.xla.portable import Slicing


def slicing_of(variable: mtf.Variable, mesh_impl: mtf.MeshImpl) -> Slicing:
    return Slicing(
        master_shape(variable),
        mesh_impl.slice_shape(variable.shape),
        mesh_impl.shape.to_integer_list,
        list(mesh_impl.tensor_layout(variable.shape)),
        variable.slice_dtype.name,
    )
