"""The shapes that TPUs come in."""

import itertools
import math
import re
from dataclasses import dataclass

from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, quote

# Chips along x, y and z, by the number in a slice's name. Those under 8 and v3-16 exist only in simulation.
_FLAT = {2: (1, 1, 1), 4: (2, 1, 1), 8: (2, 2, 1), 16: (2, 4, 1), 32: (4, 4, 1), 64: (4, 8, 1), 128: (8, 8, 1)}
_FLAT |= {256: (8, 16, 1), 512: (16, 16, 1), 1024: (16, 32, 1), 2048: (32, 32, 1)}
_CUBIC = {2: (1, 1, 1), 4: (2, 1, 1), 8: (2, 2, 1), 16: (2, 2, 2), 32: (2, 2, 4), 64: (2, 4, 4), 128: (4, 4, 4)}
_CUBIC |= {256: (4, 4, 8), 512: (4, 8, 8), 1024: (8, 8, 8), 2048: (8, 8, 16), 4096: (8, 16, 16)}
_CHIPS = {"v2": {size: shape for size, shape in _FLAT.items() if size <= 512}, "v3": _FLAT, "v4": _CUBIC}
_CORES_A_CHIP = {"v2": 2, "v3": 2, "v4": 1}  # a v4 chip's two cores act as one


@dataclass(frozen=True)
class Topology:
    name: str
    shape: tuple[int, ...]
    """Chips along x, y and z, then cores on a chip."""

    @property
    def cores(self) -> int:
        return math.prod(self.shape)

    def hosts(self) -> list[list[tuple[int, ...]]]:
        """The coordinates of each host's cores. A host has a square of four chips."""
        hosts: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        x_size, y_size, z_size, cores = self.shape
        for z, y, x, core in itertools.product(range(z_size), range(y_size), range(x_size), range(cores)):
            hosts.setdefault((x // 2, y // 2, z), []).append((x, y, z, core))
        return list(hosts.values())


def refuse_later_tpu(name: str) -> None:
    """TPUEstimator needs infeed and outfeed, which the runtime of TPUs after v4 lacks."""
    if re.match(r"(v|tpu)[5-9]", name.strip().lower()):
        raise UserError(f"--use_tpu and its simulator serve TPU v2 to v4. On a {quote(name)}, use --platform tpu.")


def topology_named(name: str) -> Topology:
    refuse_later_tpu(name)
    found = re.fullmatch(r"(v[234])-(\d{1,5})", name.strip().lower())
    if not found:
        raise UserError(f"--tpu_topology {quote(name)} must be v2, v3 or v4 with a size, such as v3-32.")
    version, size = found[1], int(found[2])
    if size not in _CHIPS[version]:
        raise UserError(f"there is no {found[0]}. A {version} comes in sizes {', '.join(map(str, _CHIPS[version]))}.")
    return Topology(found[0], (*_CHIPS[version][size], _CORES_A_CHIP[version]))


def topology_of_size(cores: int) -> Topology:
    if cores != 1 and cores not in _FLAT:
        sizes = ", ".join(map(str, _FLAT))
        raise UserError(f"no TPU has {cores} cores. Use a mesh whose sizes multiply to one of: {sizes}.")
    return topology_named(f"v3-{cores}" if cores > 1 else "v4-2")


def check_fits(plan: Plan, cores: int) -> None:
    """A TPU runs one processor on each of its cores."""
    if plan.size != cores:
        splits = [f"b:{cores // m},m:{m}" for m in (2, 4, 8) if cores % m == 0 and m < cores]
        raise UserError(
            f"the mesh {plan.mesh_shape} has {plan.size} processors, and this TPU has {cores} cores.\n"
            f"Use a mesh of {cores}: {' or '.join([f'all:{cores}', *splits])}."
        )
    if cores > 1 and all(plan.parts(dimension) == 1 for dimension in plan.rules):
        raise UserError(f"the layout splits nothing, so all {cores} cores would do the same work. Give a --layout.")
