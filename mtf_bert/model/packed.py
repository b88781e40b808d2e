"""Moves a batch's tokens into packed rows and back. Each processor packs its own share, so nothing is exchanged."""

from dataclasses import dataclass

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.layout.packing import Packing


@dataclass(frozen=True)
class Packer:
    packing: Packing
    unpacked: mtf.Shape
    """[batch, sequence]"""

    @property
    def _shares(self) -> mtf.Dimension:
        batch = self.unpacked.dims[0]
        return mtf.Dimension(batch.name, batch.size // len(self.packing.slot_lengths))

    @property
    def packed(self) -> list[mtf.Dimension]:
        rows = mtf.Dimension(self._shares.name, self._shares.size * len(self.packing.rows))
        return [rows, mtf.Dimension(self.unpacked.dims[1].name, self.packing.length)]

    def _in_every_share(self, mesh: mtf.Mesh, values: np.ndarray) -> mtf.Tensor:
        flat = mtf.import_tf_tensor(mesh, values.ravel(), [mtf.Dimension("taken", values.size)])
        return mtf.broadcast(flat, [self._shares, *flat.shape])

    def _take(self, x: mtf.Tensor, indices: np.ndarray, leading: list[mtf.Dimension]) -> mtf.Tensor:
        """`indices` count along the first two dimensions of a share of `x`. -1 gives zeros."""
        first, second, *rest = x.shape.dims
        flat = mtf.Dimension("flat", first.size * second.size // self._shares.size)
        table = mtf.reshape(x, [self._shares, flat, *rest])
        return mtf.reshape(ops.lookup(table, self._in_every_share(x.mesh, indices), flat), [*leading, *rest])

    def pack(self, ids: mtf.Tensor) -> mtf.Tensor:
        tokens = self.packing.tokens(self.unpacked.dims[1].size)
        return self._take(mtf.broadcast(ids, self.unpacked), tokens, self.packed)

    def unpack(self, states: mtf.Tensor) -> mtf.Tensor:
        return self._take(states, self.packing.positions(self.unpacked.dims[1].size), self.unpacked.dims)

    def first_positions(self, mesh: mtf.Mesh) -> mtf.Tensor:
        """[rows, examples]: where each of a row's examples starts."""
        starts = np.zeros((len(self.packing.rows), max(map(len, self.packing.rows))), np.int32)
        for row, places in zip(starts, self.packing.rows, strict=True):
            row[1 : len(places)] = np.cumsum([self.packing.slot_lengths[place] for place in places[:-1]])
        examples = mtf.Dimension("examples", starts.shape[1])
        return mtf.reshape(self._in_every_share(mesh, starts), [self.packed[0], examples])

    def members(self, mesh: mtf.Mesh) -> mtf.Tensor:
        """[rows, examples, sequence]: 1 where a position belongs to that one of its row's examples."""
        numbers = np.full((len(self.packing.rows), self.packing.length), -1, np.int32)
        for row, places in zip(numbers, self.packing.rows, strict=True):
            own = np.repeat(range(len(places)), [self.packing.slot_lengths[place] for place in places])
            row[: len(own)] = own
        (rows, seq), examples = self.packed, mtf.Dimension("examples", max(map(len, self.packing.rows)))
        in_rows = mtf.reshape(self._in_every_share(mesh, numbers), self.packed)
        return mtf.to_float(mtf.equal(in_rows, mtf.range(mesh, examples, tf.int32), [rows, examples, seq]))

    def by_example(self, firsts: mtf.Tensor) -> mtf.Tensor:
        """From [rows, examples, hidden] to [batch, hidden]."""
        indices = np.full(len(self.packing.slot_lengths), -1, np.int32)
        for row, places in enumerate(self.packing.rows):
            indices[list(places)] = row * firsts.shape.dims[1].size + np.arange(len(places))
        return self._take(firsts, indices, self.unpacked.dims[:1])
