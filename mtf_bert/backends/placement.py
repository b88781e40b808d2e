"""Describes what a lowered graph really does with each variable."""

from typing import Any

from mtf_bert.backends.backend import Backend
from mtf_bert.compat import mtf
from mtf_bert.ops.variables import master_shape


def describe_variables(lowering: mtf.Lowering) -> dict[str, Any]:
    written = {var for each in lowering.graph.operations if isinstance(each, mtf.Assign) for var in each.variables}
    return {
        var.name: {
            "shape": master_shape(var),
            "slice_shape": lowering.variables[var].laid_out_tensor.slice_shape,
            "dimensions": var.shape.dimension_names,
            "master_device": var.master_device,
            "is_trained": var in written,
        }
        for var in lowering.graph.trainable_variables
    }


def describe_placement(backend: Backend, variables: dict[str, Any]) -> dict[str, Any]:
    return {
        "backend": backend.name,
        "mesh_shape": backend.plan.mesh_shape,
        "layout": backend.plan.layout,
        "devices": backend.processor_devices(),
        "parameters": sum(mtf.list_product(each["shape"]) for each in variables.values()),
        "trained_parameters": sum(mtf.list_product(each["shape"]) for each in variables.values() if each["is_trained"]),
        "variables": variables,
    }
