"""Prices the four kernels by which attention weighs the values."""

import math

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import MOST_STORED_SCORES, local_block, queries_a_chunk
from mtf_bert.config.weight_record import Dim, Dims
from mtf_bert.planner.tally import FLOAT32, Tally


class AttentionCosts:
    """Counts what lies between a layer's projections. `heads` are the number of heads and the width of one."""

    def __init__(self, tally: Tally, config: BertConfig, batch: Dim, seq: Dim, heads: Dims) -> None:
        self._tally, self._config, self._batch, self._heads = tally, config, batch, heads
        self.memory_seq = ("memory_seq", seq[1])
        (self._seq,) = tally.beside((seq,), heads)
        self._keys = (batch, self.memory_seq, *heads)

    def _block(self, spec: LayerSpec, length: Dim) -> int | None:
        """Returns the size of the blocks in which these queries attend, if they do so."""
        plan, window, size = self._tally.plan, self._config.attention_window, self._seq[1]
        is_local = spec.is_local and size > window + 1 and length[1] == size and plan.parts("memory_seq") == 1
        return local_block(size, plan.parts(self._seq[0]), window) if is_local else None

    def share_keys_values(self, spec: LayerSpec, lengths: list[Dim]) -> None:
        """Gives the keys and the values to the queries along each of the `lengths` that attend to whole rows."""
        tally, own = self._tally, (self._batch, self._seq, *self._heads)
        is_projected_split = tally.plan.parts("memory_seq") > 1
        lengths = [each for each in tally.beside(tuple(lengths), self._heads) if not self._block(spec, each)]
        if not lengths:
            return
        tally.keep(self._keys)
        tally.keep(self._keys)
        tally.gather(own, self._seq, forward=0 if is_projected_split else 2)
        if all(tally.axes((each,)) for each in lengths) and not is_projected_split:
            tally.scatter(own, self._seq, backward=2)
        else:
            tally.all_reduce(self._keys, tuple(lengths), backward=2)

    def attend(self, spec: LayerSpec, length: Dim, distances: Dim | None) -> None:
        """`distances` are the rows of disentangled attention's table."""
        tally, is_short = self._tally, length[1] * self._seq[1] <= MOST_STORED_SCORES
        rows = tally.beside((self._batch, length), self._heads)
        if distances:
            self._score_distances(rows, distances, is_short)
        if size := self._block(spec, length):
            self._in_blocks(size)
        elif (is_short or not distances) and self._can_fuse(rows, self.memory_seq):
            self._tally.fused_attention(rows + self._heads, self._keys, self.memory_seq)
        elif is_short:
            self._with_stored_scores(rows, self._keys, self.memory_seq)
        else:
            self._in_chunks(rows)
        tally.keep(rows + self._heads)  # the queries

    def _score_distances(self, rows: Dims, distances: Dim, is_short: bool) -> None:
        tally, (heads, _) = self._tally, self._heads
        columns = ("offsets", 2 * self._seq[1]) if is_short else distances
        for tokens in (rows, (self._batch, self.memory_seq)):
            tally.product(tokens + self._heads, (columns, *self._heads), (*tokens, heads, columns))
            tally.all_reduce((distances, *self._heads), tokens, backward=1)
            if is_short:
                tally.pointwise((*rows, heads, self.memory_seq), 2)
                tally.all_reduce((*tokens, heads, columns), (*rows, self.memory_seq), backward=1)
            else:
                tally.keep((*tokens, heads, columns))

    def _can_fuse(self, rows: Dims, memory: Dim) -> bool:
        tally, width = self._tally, self._heads[1]
        is_whole = not tally.axes((memory, width))
        return is_whole and tally.workload.target.can_fuse(tally.sliced(rows[-1:]), memory[1], width[1], 0)

    def _with_stored_scores(self, rows: Dims, keys: Dims, memory: Dim) -> None:
        tally, queries, scores = self._tally, rows + self._heads, (*rows, self._heads[0], memory)
        for x, result in ((queries, scores), (scores, queries)):
            tally.product(x, keys, result)
            tally.all_reduce(x, keys, backward=1)
        tally.pointwise(scores, 2)
        tally.gather(scores, memory, forward=1, backward=2)
        tally.keep(scores)
        if self._config.attention_probs_dropout_prob:
            tally.epilogue(scores)
            tally.keep(scores)

    def _in_blocks(self, size: int) -> None:
        """Keys and values are each copied three times, and the blocks at a slice's two ends go to its neighbours."""
        tally, blocks, block = self._tally, (self._seq[0], math.ceil(self._seq[1] / size)), ("block", size)
        memory = ("three_blocks", 3 * size)
        keys = (self._batch, blocks, memory, *self._heads)
        for _ in ("keys", "values"):
            tally.shift((self._batch, block, *self._heads), blocks, 2)
            tally.pointwise(keys)
            tally.keep(keys)
        rows = (self._batch, blocks, block)
        if self._can_fuse(rows, memory):
            tally.fused_attention(rows + self._heads, keys, memory)
        else:
            self._with_stored_scores(rows, keys, memory)

    def _in_chunks(self, rows: Dims) -> None:
        """No scores are kept, so the backward pass computes them again. Each processor sees whole keys and heads."""
        tally, (batch, length), (heads, width) = self._tally, rows, self._heads
        tally.gather(rows + self._heads, width, forward=1, backward=2)
        for dim in (self.memory_seq, width):
            tally.gather(self._keys, dim, forward=2, backward=2)
        memory, width = ("whole_seq", self._seq[1]), ("whole_head", width[1])
        own = tally.sliced((length,))
        size = queries_a_chunk(own, tally.sliced((batch, heads, memory)), tally.workload.target.scores_a_chunk)
        chunk = (batch, (length[0], size * tally.plan.parts(length[0])), heads)
        queries, keys, scores = (*chunk, width), (batch, memory, heads, width), (*chunk, memory)
        with tally.chunks(math.ceil(own / size)):
            tally.product(queries, keys, scores, gradients=3)
            tally.product(scores, keys, queries)
            tally.pointwise(scores, 3 + bool(self._config.attention_probs_dropout_prob), FLOAT32)
