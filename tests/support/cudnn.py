"""Runs programs that call cuDNN on a CPU, with plain attention in the kernel's place.

It reads each call as XLA does, from its target, operands and config, and keeps only cuDNN's documented promises:
what lies past a row's length is NaN, and a mask depends on the seed alone, whatever the device or the step.
"""

import itertools
import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp

_CALL = re.compile(r'stablehlo\.custom_call @"?(__cudnn\$\w+)"?\((.*?)\) \{(.*)\} : (\(.*\)) -> (\(.*\)|tuple<.*>)')
_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32", "ui8": "uint8"}


class Call(NamedTuple):
    target: str
    operands: list[str]
    operand_types: list[jax.ShapeDtypeStruct]
    result_types: list[jax.ShapeDtypeStruct]
    layouts: list[list[str]]
    config: dict


def _types(text):
    found = (each.split("x") for each in re.findall(r"tensor<(\w+)>", text))
    return [jax.ShapeDtypeStruct(tuple(map(int, shape)), _DTYPES[dtype]) for *shape, dtype in found]


def _call(found):
    target, operands, attributes, given, made = found.groups()
    escaped = re.search(r'backend_config = "((?:[^"\\]|\\.)*)"', attributes)[1]
    config = json.loads(escaped.replace("\\22", '"').replace('\\"', '"'))["cudnn_fmha_backend_config"]
    layouts = [re.search(rf"{side}_layouts = \[(.*?xindex>)\]", attributes)[1] for side in ("operand", "result")]
    layouts = [re.findall(r"dense<\[?([\d, ]*)\]?>", each) for each in layouts]
    return Call(target, operands.split(", "), _types(given), _types(made), layouts, config)


def calls_in(text):
    return list(map(_call, _CALL.finditer(text)))


def _plain(call, fault):
    config, has_bias = call.config, "Bias" in call.target
    rate = config["dropout_rate"] if "Dropout" in call.target else 0
    scale = config["fmha_scale"] * (2 if fault == "scale" else 1)

    def logits_of(queries, keys, bias, lengths):
        logits = jnp.einsum("bqhw,bkhw->bhqk", queries, keys) * scale + bias
        if config["mask_type"] == "PADDING" and fault != "lengths":
            logits = jnp.where(jnp.arange(keys.shape[1]) < lengths[1][:, None, None, None], logits, -jnp.inf)
        return logits

    def kept(shape, seed):
        return jax.random.bernoulli(jax.random.key(seed), 1 - rate, shape) / (1 - rate) if rate else 1

    def within(x, lengths, side):
        if config["mask_type"] == "PADDING":
            return jnp.where(jnp.arange(x.shape[2])[:, None] < lengths[side][:, None, None, None], x, jnp.nan)
        return x

    def forward(queries, keys, values, *rest):
        logits = logits_of(queries, keys, rest[0] if has_bias else 0, rest[has_bias:])
        weights = jax.nn.softmax(logits) * kept(logits.shape, config["seed"])
        return within(jnp.einsum("bhqk,bkhw->bhqw", weights, values), rest, 0), jax.nn.logsumexp(logits, -1)

    def backward(queries, keys, values, statistics, dy, *rest):
        output, *lengths = rest[has_bias:]
        weights = jnp.exp(logits_of(queries, keys, rest[0] if has_bias else 0, lengths) - statistics[..., None])
        keep = kept(weights.shape, config["seed"] + (fault == "mask"))
        along = jnp.einsum("bqhw,bqhw->bhq", dy, output)[..., None]
        dlogits = weights * (jnp.einsum("bqhw,bkhw->bhqk", dy, values) * keep - along)
        return (
            within(jnp.einsum("bhqk,bkhw->bhqw", dlogits, keys) * scale, lengths, 0),
            within(jnp.einsum("bhqk,bqhw->bhkw", dlogits, queries) * scale, lengths, 1),
            within(jnp.einsum("bhqk,bqhw->bhkw", weights * keep, dy), lengths, 1),
            dlogits,
        )

    def kernel(*operands):
        wide = [x if x.dtype == jnp.int32 else x.astype(jnp.float32) for x in operands]
        results = (backward if "Backward" in call.target else forward)(*wide)
        typed = [x.astype(each.dtype) for x, each in zip(results, call.result_types[:-1], strict=False)]
        return *typed, jnp.zeros(0, jnp.uint8)

    return jax.jit(kernel, keep_unused=True).lower(*call.operand_types).as_text()


def _as_tuple(name, given, made):
    """Returns a function that calls the one named, and returns its results as one tuple."""
    arguments, results = (re.findall(r"tensor<[^>]*>", each) for each in (given, made))
    passed, got = (", ".join(f"%{x}{n}" for n in range(len(each))) for x, each in (("x", arguments), ("y", results)))
    declared = ", ".join(f"%x{n}: {each}" for n, each in enumerate(arguments))
    return f"""func.func private {name}_tuple({declared}) -> {made} {{
        {got} = func.call {name}({passed}) : {given} -> ({", ".join(results)})
        %all = stablehlo.tuple {got} : {made}
        return %all : {made}
    }}"""


def without_cudnn(text, fault=None):
    """`fault` plants one in the kernel: "scale", "lengths", or a backward "mask" that is not the forward one."""
    functions, numbers = [], itertools.count()

    def replaced(found):
        prefix, module = f"@plain{next(numbers)}_", _plain(_call(found), fault)
        body = module[module.index("func.func") : module.rindex("}")].replace("func.func public", "func.func private")
        functions.append(re.sub(r"(call |func\.func private )@", rf"\1{prefix}", body))
        name = f"{prefix}main"
        if found[5].startswith("tuple"):  # as TensorFlow writes several results
            functions.append(_as_tuple(name, found[4], found[5]))
            name += "_tuple"
        return f"func.call {name}({found[2]}) : {found[4]} -> {found[5]}"

    text = _CALL.sub(replaced, text).rstrip()
    return "\n".join([text[:-1], *functions, "}"])
