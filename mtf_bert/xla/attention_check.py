"""Runs cuDNN's attention on the device, forward and back, and compares it with attention in NumPy."""

import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from mtf_bert import world
from mtf_bert.xla import cudnn
from mtf_bert.xla.portable import PortableProgram, Slicing
from mtf_bert.xla.processors import Processors, Refused

_LONGEST, _ROWS, _HEADS = 512, 2, 2
_TOLERANCE = 0.03  # as a share of a tensor's norm. bfloat16 rounds by 0.004, and one wrong key in a row is far above
_RESULTS = ("output", "queries' gradient", "keys' gradient", "values' gradient", "bias's gradient")


def form_of(call: cudnn.Attention) -> cudnn.Attention:
    """Returns what decides which of cuDNN's kernels a call gets."""
    return call._replace(rows=0, queries=0, keys=0, heads=0, bias_heads=min(call.bias_heads, 1), seed=0)


def _program(function: cudnn.Function) -> PortableProgram:
    """Returns a program that calls the function. Its 16-bit inputs and outputs travel as float32."""

    def widened(array: cudnn.Array) -> cudnn.Array:
        return array if array.dtype == "int32" else array._replace(dtype="float32")

    def listed(prefix: str, count: int) -> str:
        return ", ".join(f"%{prefix}{n}" for n in range(count))

    arguments, results = function.arguments, function.results
    fault = cudnn.Array((2,), "int32")
    types = f"({', '.join(map(str, arguments))}) -> ({', '.join(map(str, results))})"
    lines = [
        *(f"%a{n} = stablehlo.convert %x{n + 1} : ({widened(x)}) -> {x}" for n, x in enumerate(arguments)),
        f"{listed('r', len(results))} = func.call @kernel({listed('a', len(arguments))}) : {types}",
        *(f"%y{n} = stablehlo.convert %r{n} : ({y}) -> {widened(y)}" for n, y in enumerate(results)),
        f"%y{len(results)} = stablehlo.constant dense<[-1, 0]> : {fault}",
    ]
    ends = [cudnn.Array((), "int32"), *map(widened, arguments)], [*map(widened, results), fault]
    main = cudnn.Function(*ends, "\n".join(lines))
    text = f"module {{\n{main.text('main', 'public')}\n{function.text('kernel', 'private')}\n}}"
    return PortableProgram(text, [], [*map(str, range(len(arguments)))], [], [*map(str, range(len(results)))])


def _on_device(
    processors: Processors, mesh_sizes: Sequence[int], function: cudnn.Function
) -> Callable[..., list[np.ndarray]]:
    program = _program(function)
    inputs = {
        name: Slicing(x.shape, x.shape, mesh_sizes, [None] * len(x.shape), "int32" if x.dtype == "int32" else "float32")
        for name, x in zip(program.inputs, function.arguments, strict=True)
    }
    compiled = processors.compile(program, inputs, is_trial=True)

    def run(*arguments: np.ndarray) -> list[np.ndarray]:
        outputs = processors.run(compiled, dict(zip(program.inputs, arguments, strict=True)))
        return [outputs[name] for name in program.outputs]

    return run


def _expected(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, bias: np.ndarray, kept: np.ndarray, dy: np.ndarray
) -> list[np.ndarray]:
    """Returns the `_RESULTS`. Dropout multiplies the weights by `kept`."""
    einsum, scale = functools.partial(np.einsum, optimize=True), queries.shape[-1] ** -0.5
    logits = einsum("bqhw,bkhw->bhqk", queries, keys) * scale + bias
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    products = weights * kept * einsum("bqhw,bkhw->bhqk", dy, values)
    dlogits = products - weights * products.sum(-1, keepdims=True)
    return [
        einsum("bhqk,bkhw->bqhw", weights * kept, values),
        einsum("bhqk,bkhw->bqhw", dlogits, keys) * scale,
        einsum("bhqk,bqhw->bkhw", dlogits, queries) * scale,
        einsum("bhqk,bqhw->bkhw", weights * kept, dy),
        dlogits,
    ]


def _trial(
    call: cudnn.Attention,
    forward: Callable[..., list[np.ndarray]],
    backward: Callable[..., list[np.ndarray]],
    seed: int,
) -> str | None:
    draw = np.random.default_rng(seed)

    def normal(*shape: int) -> np.ndarray:
        rounded = draw.normal(size=shape).astype(ml_dtypes.bfloat16 if call.dtype == "bfloat16" else np.float16)
        return rounded.astype(np.float32)

    lengths = (call.queries, call.keys, call.keys, call.queries)
    queries, keys, values, dy = (normal(call.rows, length, call.heads, call.width) for length in lengths)
    if call.dropout:  # with one-hot values, the output shows which weights were dropped
        values = np.broadcast_to(np.eye(call.keys, dtype=np.float32)[:, None], values.shape)
    counts = np.array([call.keys, call.keys * 5 // 8], np.int32)
    is_real = np.arange(call.keys) < counts[:, None]
    bias = np.where(is_real, np.float32(0), np.float32(cudnn.HIDDEN))[:, None, None]
    hiding = [np.full(call.rows, call.queries, np.int32), counts]
    if call.bias_heads:
        bias = bias + normal(call.rows, call.bias_heads, call.queries, call.keys)
        hiding = [bias]

    output, statistics = forward(queries, keys, values, *hiding)
    found = [output, *backward(queries, keys, values, *hiding, output, statistics, dy)]
    if not call.bias_heads:
        found[2:4] = (np.where(is_real[..., None, None], x, 0) for x in found[2:4])
    kept = np.ones(1, np.float32)
    if call.dropout:
        is_kept = output.transpose(0, 2, 1, 3) != 0
        kept, share = is_kept / (1 - call.dropout), 1 - is_kept[0].mean()
        if abs(share - call.dropout) > 0.01 + 2.5 * is_kept[0].size ** -0.5:
            return f"it drops {share:.0%} of the weights, not {call.dropout:.0%}"
    for name, ours, theirs in zip(_RESULTS, _expected(queries, keys, values, bias, kept, dy), found, strict=False):
        if not (error := np.linalg.norm(theirs - ours) / np.linalg.norm(ours)) <= _TOLERANCE:
            return f"its {name} is off by {error:.0%}"
    return None


def disagreement(processors: Processors, mesh_sizes: Sequence[int], call: cudnn.Attention) -> str | None:
    """Says what is wrong with calls like this one on these devices, if anything is."""
    small = call._replace(
        rows=_ROWS,
        queries=min(call.queries, _LONGEST),
        keys=min(call.keys, _LONGEST),
        heads=_HEADS,
        bias_heads=_HEADS if call.trains_bias else min(call.bias_heads, 1),
    )
    cases = [small._replace(dropout=0.0)]
    if call.dropout:
        cases.append(small._replace(keys=call.width))
    for case in cases:
        try:
            forward, backward = (_on_device(processors, mesh_sizes, f) for f in (case.forward(), case.backward()))
            for seed in range(2):  # the two directions count their calls apart, and must stay in step
                faults = world.all_gather("cuDNN's check", _trial(case, forward, backward, seed))
                if fault := next(filter(None, faults), None):
                    return fault
        except Refused as reason:  # an older GPU or cuDNN has no such kernel
            return f"XLA refused it: {reason}"
    return None
