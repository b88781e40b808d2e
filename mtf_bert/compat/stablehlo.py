"""The private parts of TensorFlow that write a graph as StableHLO, and put collectives into it."""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mtf_bert.compat import environment, tf, tf2
from mtf_bert.compat.repairs import repairing
from mtf_bert.process import held_stderr

with repairing("importing its XLA modules", tf2.__version__):
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.eager import context
    from tensorflow.python.framework import c_api_util
    from tensorflow.python.ops import while_v2

Groups = Sequence[Sequence[int]]

_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "int64": "i64", "bool": "i1"}
_REDUCTIONS = {"SUM": "Add", "MAX": "Max", "MIN": "Min"}
_SYMBOL = r"@[\w.$-]+"
_TOKEN = r'"(?:[^"\\]|\\.)*"|[^()"]'
_LOCATION = re.compile(rf" loc\((?:{_TOKEN}|\((?:{_TOKEN})*\))*\)|^#loc.*\n", re.M)


def all_reduce(x: tf.Tensor, groups: Groups, reduction: str) -> tf.Tensor:
    return gen_xla_ops.xla_all_reduce(x, tf.constant(groups), _REDUCTIONS[reduction], "CrossReplica")


def reduce_scatter(x: tf.Tensor, groups: Groups, axis: int) -> tf.Tensor:
    result = gen_xla_ops.xla_reduce_scatter(x, tf.constant(groups), axis, "Add")
    result.set_shape([size // len(groups[0]) if n == axis else size for n, size in enumerate(x.shape.as_list())])
    return result


def barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the `tensors`, in a way that XLA's simplifier can't see through. On a GPU, nothing fuses across it."""
    results = gen_xla_ops.xla_optimization_barrier(tensors)
    for x, result in zip(tensors, results, strict=True):
        result.set_shape(x.shape)
    return results


def collective(name: str, x: tf.Tensor, shape: Sequence[int], **attributes: int | Groups) -> tf.Tensor:
    """Applies a StableHLO operation for which TensorFlow has none. Its result has that `shape`."""

    def typed(sizes: Iterable[int], element: str = _TYPE_NAMES[x.dtype.name]) -> str:
        return f"tensor<{''.join(f'{size}x' for size in sizes)}{element}>"

    def spelt(value: int | Groups) -> str:
        if isinstance(value, int):
            return f"{value} : i64"
        return f"dense<{list(map(list, value))}> : {typed([len(value), len(value[0])], 'i64')}"

    given, made = typed(x.shape.as_list()), typed(shape)
    listed = ", ".join(f"{key} = {spelt(value)}" for key, value in attributes.items())
    body = f'%y = "stablehlo.{name}"(%x) {{{listed}}} : ({given}) -> {made}\n return %y : {made}'
    module = f"module {{ func.func public @main(%x: {given}) -> {made} {{ {body} }} }}"
    return call(module, [x], [(shape, x.dtype)])[0]


def call(module: str, arguments: Sequence[tf.Tensor], results: Sequence[tuple[Sequence[int], Any]]) -> list[tf.Tensor]:
    """Calls the main function of a StableHLO module, whose `results` have those shapes and types."""
    shapes, dtypes = zip(*results, strict=True)
    return gen_xla_ops.xla_call_module(arguments, 9, module, shapes, list(map(tf.as_dtype, dtypes)), platforms=["CPU"])


def repeat(count: int, body: Callable[[Any, list[Any]], list[Any]], start: list[Any]) -> list[Any]:
    """Makes a loop whose body is a function, which is the only kind that XLA takes from a function's graph."""
    return while_v2.while_loop(
        lambda turn, _: turn < count, lambda turn, values: (turn + 1, body(turn, values)), (0, start), back_prop=False
    )[1]


def ancestors(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """Returns the operations that the `tensors` need, in the order in which they were made."""
    found, waiting = set(), [x.op for x in tensors]
    while waiting:
        if (operation := waiting.pop()) not in found:
            found.add(operation)
            waiting += [*(x.op for x in operation.inputs), *operation.control_inputs]
    return sorted(found, key=lambda operation: operation._id)


def write_module(operations: Sequence[tf.Operation], arguments: Sequence[tf.Tensor], results: Sequence[Any]) -> str:
    """Returns the text of a module. Equal computations get equal texts, whatever the process has traced before.

    The graph becomes a function in C++: importing it into a `tf.function` would take as long as building it did.
    """
    given, name = {x.op for x in arguments}, f"step_{uuid.uuid4().hex}"
    body = [operation._c_op for operation in operations if operation not in given]
    ends = ([x._as_tf_output() for x in each] for each in (arguments, results))
    with results[0].graph._c_graph.get() as graph:
        made = pywrap_tf_session.TF_GraphToFunction_wrapper(graph, name, False, body, *ends, [], [], [], None, "")
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
    with c_api_util.ScopedTFFunction(made, name).get() as function, environment.defaults(), held_stderr():
        context.add_c_function(function)
        try:
            text = context.context().get_compiler_ir(_CPU, None, name, specs, [], "stablehlo").decode()
        finally:
            context.remove_function(name)
    return _with_numbered_functions(_LOCATION.sub("", text))


def _with_numbered_functions(text: str) -> str:
    """Renames the module and its functions. Any other symbol is the target of a custom call, and must stay."""
    defined = re.findall(rf"^\s*(?:module|func\.func private) ({_SYMBOL})", text, re.M)
    names = {name: f"@f{number}" for number, name in enumerate(defined)}
    return re.sub(_SYMBOL, lambda found: names.get(found[0], found[0]), text)
