"""cuDNN's fused attention, as the custom calls that XLA takes in StableHLO.

Queries, keys, values and their gradients are [rows, length, heads, width]. Keys are hidden either by a length for each
row, or by a bias. tests/xla/test_cudnn.py holds each call, field by field, to the one that JAX writes.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

TARGET = "__cudnn$fmha"
HIDDEN = -30_000.0
"""The bias of a hidden key. It fits float16, and float32 still tells apart the scores of a row that is all hidden."""
_TYPE_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int32": "i32", "uint8": "ui8"}

# For each matmul: the contracted axis of each operand, and each operand's axes of rows and of heads.
_STATES, _SCORES = ("0", "2"), ("0", "1")
_FORWARD_MATMULS = {"bmm1": (3, 3, _STATES, _STATES), "bmm2": (3, 1, _SCORES, _STATES)}
_BACKWARD_MATMULS = {
    "bmm1_grad_gemm1": (2, 1, _SCORES, _STATES),
    "bmm1_grad_gemm2": (3, 1, _SCORES, _STATES),
    "bmm2_grad_gemm1": (2, 1, _SCORES, _STATES),
    "bmm2_grad_gemm2": (3, 3, _STATES, _STATES),
}


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{_TYPE_NAMES[self.dtype]}>"


class Function(NamedTuple):
    """A StableHLO function of the arguments %x0, %x1 and so on, whose body makes the results %y0, %y1 and so on."""

    arguments: Sequence[Array]
    results: Sequence[Array]
    body: str

    def text(self, name: str, visibility: str) -> str:
        arguments = ", ".join(f"%x{n}: {each}" for n, each in enumerate(self.arguments))
        results, names = _listed(self.results), _listed([f"%y{n}" for n in range(len(self.results))])
        signature = f"func.func {visibility} @{name}({arguments}) -> ({results})"
        return f"{signature} {{\n{self.body}\nreturn {names} : {results}\n}}"


class Attention(NamedTuple):
    rows: int
    queries: int
    keys: int
    heads: int
    width: int
    dtype: str
    bias_heads: int = 0
    """0 without a bias, 1 for one that all heads share, or else `heads`."""
    trains_bias: bool = False
    dropout: float = 0.0
    seed: int = 0
    """With the number of times that a call has run, it decides that call's mask."""

    def _states(self, length: int) -> Array:
        return Array((self.rows, length, self.heads, self.width), self.dtype)

    @property
    def _statistics(self) -> Array:
        return Array((self.rows, self.heads, self.queries), "float32")

    @property
    def _hiding(self) -> list[Array]:
        """The bias, or the lengths of the queries and of the keys."""
        if self.bias_heads:
            return [Array((self.rows, self.bias_heads, self.queries, self.keys), self.dtype)]
        return [Array((self.rows,), "int32")] * 2

    def forward(self) -> Function:
        """Takes queries, keys, values and what hides keys. Returns the output and each softmax's log-sum-exp."""
        queries, keys = self._states(self.queries), self._states(self.keys)
        arguments = [queries, keys, keys, *self._hiding]
        return self._call("", _FORWARD_MATMULS, arguments, range(len(arguments)), [queries], [self._statistics])

    def backward(self) -> Function:
        """Takes the forward call's arguments and results, and the output's gradient.

        Returns the gradients of the queries, keys and values, and of a trained bias. Those of keys past a row's length
        are undefined.
        """
        forward = self.forward()
        arguments = [*forward.arguments, *forward.results, forward.results[0]]
        *_, output, statistics, gradient = range(len(arguments))
        rest = [3, output] if self.bias_heads else [output, 3, 4]
        more = self._hiding if self.trains_bias else []
        order = [0, 1, 2, statistics, gradient, *rest]
        return self._call("Backward", _BACKWARD_MATMULS, arguments, order, arguments[:3], more)

    def _call(
        self,
        direction: str,
        matmuls: dict[str, Any],
        arguments: Sequence[Array],
        order: Sequence[int],
        states: Sequence[Array],
        more: Sequence[Array],
    ) -> Function:
        """XLA wants the resulting `states` as [rows, heads, length, width], though they lie as the inputs do."""
        name = f"{TARGET}{'ScaleBias' if self.bias_heads else ''}Softmax{'Dropout' if self.dropout else ''}{direction}"
        operands, workspace = [arguments[n] for n in order], Array((0,), "uint8")
        turned = [Array(tuple(each.shape[axis] for axis in (0, 2, 1, 3)), each.dtype) for each in states]
        results = [*turned, *more, workspace]
        result_layouts = [*(_layout((3, 1, 2, 0)) for _ in states), *map(_row_major, [*more, workspace])]
        attributes = (
            f"api_version = 2 : i32, backend_config = {json.dumps(json.dumps(self._config(matmuls)))}, "
            f"operand_layouts = [{_listed([*map(_row_major, operands)])}], result_layouts = [{_listed(result_layouts)}]"
        )
        made = [*(f"%turned{n}" for n in range(len(states))), *(f"%y{len(states) + n}" for n in range(len(more)))]
        lines = [
            f'{_listed(made)}, %workspace = stablehlo.custom_call @"{name}"({_listed([f"%x{n}" for n in order])}) '
            f"{{{attributes}}} : ({_listed(operands)}) -> ({_listed(results)})"
        ]
        for n, each in enumerate(states):
            lines.append(f"%y{n} = stablehlo.transpose %turned{n}, dims = [0, 2, 1, 3] : ({turned[n]}) -> {each}")
        return Function(arguments, [*states, *more], "\n".join(lines))

    def _config(self, matmuls: dict[str, Any]) -> dict[str, Any]:
        """Returns XLA's `GpuBackendConfig`. Fields at their defaults are left out."""
        config = {
            "algorithm": {
                "math_type": "TENSOR_OP_MATH",
                "tuning_knobs": {"17": "1", "24": "0"},
                "is_cudnn_frontend": True,
                "workspace_size": "0",
            },
            "fmha_scale": self.width**-0.5,
            "intermediate_tensor_shape": {
                "element_type": _TYPE_NAMES[self.dtype].upper(),
                "dimensions": [str(size) for size in (self.rows, self.heads, self.queries, self.keys)],
                "layout": {"minor_to_major": ["3", "2", "1", "0"]},
                "is_dynamic_dimension": [False] * 4,
            },
            "is_flash_attention": True,
            "mask_type": "NO_MASK" if self.bias_heads else "PADDING",
            "dropout_rate": self.dropout,
            "seed": self.seed,
            "max_seg_per_batch": 1,
        }
        for name, (left, right, left_batch, right_batch) in matmuls.items():
            config[f"{name}_dot_dimension_numbers"] = {
                "lhs_contracting_dimensions": [str(left)],
                "rhs_contracting_dimensions": [str(right)],
                "lhs_batch_dimensions": left_batch,
                "rhs_batch_dimensions": right_batch,
            }
        return {"cudnn_fmha_backend_config": config}


def _listed(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items))


def _layout(minor_to_major: Sequence[int]) -> str:
    return f"dense<{list(minor_to_major)}> : tensor<{len(minor_to_major)}xindex>"


def _row_major(array: Array) -> str:
    return _layout(range(len(array.shape))[::-1])
