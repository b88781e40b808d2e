"""The model once more, without a mesh and without TensorFlow, over a few `Operations`.

Exports run it with real operations. A `Trace` runs it on shapes, which gives the weights and the planner's costs.
"""
