"""Reads a program that XLA has compiled for a GPU: what its kernels move through memory, and what overlaps.

A kernel counts as reading its whole operands and writing its whole results, as if there were no cache. That ranks
programs, and does not time them.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mtf_bert.xla import cudnn

MATMULS, ATTENTION, EXCHANGES, OTHERS = "matmuls", "fused_attention", "exchanges", "others"
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$", re.M)
_ARRAY = re.compile(r"\b(?:pred|(?:bf|f|s|u)(16|32|64))\[([\d,]*)\]")  # arrays of bytes are workspaces
_NO_KERNELS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_EXCHANGE = re.compile("all-|reduce-scatter|collective-|async-")
_MATMUL = re.compile('"__cublas|gemm"')


class Instruction(NamedTuple):
    name: str
    bytes: int
    operation: str
    operands: set[str]
    attributes: str

    @property
    def kind(self) -> str:
        if f'"{cudnn.TARGET}' in self.attributes:
            return ATTENTION
        if _EXCHANGE.match(self.operation):
            return EXCHANGES
        return MATMULS if "gemm" in self.name or _MATMUL.search(self.attributes) else OTHERS


class Traffic(NamedTuple):
    bytes_moved: dict[str, int]
    """By one device in one step, for each kind of kernel."""
    overlapped_share: float | None
    """Of the exchanged bytes, those with a matmul scheduled between their start and their end."""


def _bytes(shapes: str) -> int:
    arrays = _ARRAY.findall(shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


def _instructions(body: str) -> dict[str, Instruction]:
    return {
        name: Instruction(name, _bytes(shapes), operation, set(re.findall(r"%([\w.-]+)", operands)), attributes)
        for name, shapes, operation, operands, attributes in _INSTRUCTION.findall(body)
    }


def kernels(text: str) -> Iterator[tuple[Instruction, int, int]]:
    """Yields each kernel in the schedule's order, with the bytes that it moves and the times that it runs."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def run(computation: str, times: int) -> Iterator[tuple[Instruction, int, int]]:
        own = _instructions(bodies[computation])
        for each in own.values():
            inner = re.search(r"(?:body|to_apply)=%([\w.-]+)", each.attributes)
            if inner and each.operation in ("while", "call"):
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                yield from run(inner[1], times * int(turns[1] if turns else 1))
            elif each.kind == EXCHANGES and not each.operation.endswith("-done"):
                yield each, 2 * sum(own[name].bytes for name in each.operands), times
            elif each.kind == EXCHANGES:
                yield each, 0, times
            elif each.operation not in _NO_KERNELS:
                yield each, each.bytes + sum(own[name].bytes for name in each.operands), times

    return run(next(name for is_entry, name, _ in found if is_entry), 1)


def traffic(text: str) -> Traffic:
    moved, overlapped = Counter[str](), 0
    waiting: dict[str, int] = {}  # exchanges that have started, with nothing beside them yet
    for each, size, times in kernels(text):
        moved[each.kind] += size * times
        if each.kind == EXCHANGES and each.operation.endswith("-start") and '"is_sync":true' not in each.attributes:
            waiting[each.name] = size * times
        elif each.kind == EXCHANGES:
            waiting = {name: size for name, size in waiting.items() if name not in each.operands}
        elif each.kind in (MATMULS, ATTENTION):
            overlapped, waiting = overlapped + sum(waiting.values()), {}
    return Traffic(dict(moved.most_common()), overlapped / moved[EXCHANGES] if moved.get(EXCHANGES) else None)
