"""Prices each operation of a trace, with its gradient. tests/planner/test_costs.py holds it to the lowered graph."""

import itertools
from collections import defaultdict

from mtf_bert.config.weight_record import Dim, Dims, Role
from mtf_bert.plain.trace import BlockRun, Node, Trace, Traced
from mtf_bert.planner.attention_costs import AttentionCosts
from mtf_bert.planner.tally import FLOAT32, Axes, Tally

_READ_NO_INPUT_BACKWARD = ("add", "dropout")


class OperationCosts:
    """Has a method for each kind of `Node`. A tensor that several of them read is kept, gathered and summed once."""

    def __init__(self, tally: Tally, trace: Trace) -> None:
        self._tally, self._nodes, self._needed = tally, trace.nodes, set(trace.results)
        self._queries: dict[Traced, list[Dim]] = defaultdict(list)
        """For each tensor of keys, the tokens of the queries that attend to it."""
        for node in reversed(trace.nodes):
            if node.output in self._needed:
                self._needed.update(node.inputs)
                if node.kind == "attend":
                    self._queries[node.inputs[1]].append(node.output.dims[1])
        self._with_gradient, self._kept, self._in_float32 = set[Traced](), set[Traced](), set[Traced]()
        self._spread: set[tuple[Traced, Axes]] = set()
        self._kept_before_sampling = 0.0

    def count(self) -> None:
        for block, nodes in itertools.groupby(self._nodes, lambda node: node.block):
            self._count_together(list(nodes), block)
        self._tally.bytes_kept = max(self._tally.bytes_kept, self._kept_before_sampling)

    def _count_together(self, nodes: list[Node], block: BlockRun | None) -> None:
        tally, is_whole_block = self._tally, block is not None and block.output in self._needed
        last_to_read = next((each for each in reversed(nodes) if each.kind not in _READ_NO_INPUT_BACKWARD), None)
        is_recomputed = tally.workload.recompute and is_whole_block
        with tally.blocks(block.copies if block else 1, is_recomputed, block.input.dims if block else ()):
            for node in nodes:
                if node is last_to_read:  # recomputation ends with the last tensor that a gradient reads
                    tally.forward_passes = 1
                if node.output in self._needed:
                    self._count(node)
                else:
                    for weight in node.weights:
                        tally.weight(weight)

    def _count(self, node: Node) -> None:
        self._tally.has_gradient = not self._with_gradient.isdisjoint(node.inputs)
        getattr(self, f"_{node.kind}")(node, *node.inputs)
        if self._tally.has_gradient:
            self._with_gradient.add(node.output)

    def _width(self, x: Traced) -> int:
        return FLOAT32 if x in self._in_float32 else 0

    def _laid_out(self, dims: Dims) -> Dims:
        """Returns the dimensions as the mesh has them. Tokens that share an axis with another dimension are whole."""
        tally = self._tally
        if dims[0][0] == "experts" and tally.axes(dims[:1]) & tally.axes(dims[1:2]):
            return (dims[0], ("expert_batch", dims[1][1]), *dims[2:])
        return tally.beside(dims, tuple(dim for dim in dims if dim[0] != "seq"))

    def _keep(self, x: Traced) -> None:
        if self._tally.has_gradient and x not in self._kept:
            self._kept.add(x)
            self._tally.keep(self._laid_out(x.dims), self._width(x))

    def _embed(self, node: Node) -> None:
        tally, (table,), rows = self._tally, node.weights, node.output.dims[:2]
        tally.weight(table, rows)
        if tally.beside(rows, table.dims[:1]) != rows:
            tally.gather(rows, rows[1], forward=1, width=FLOAT32)
        tally.lookup(table.dims, table.dims[0], node.output.dims, FLOAT32)
        self._in_float32.add(node.output)

    def _add(self, node: Node, *terms: Traced) -> None:
        if self._in_float32.issuperset(terms):
            self._in_float32.add(node.output)
        else:
            self._tally.pointwise(self._laid_out(node.output.dims))

    def _multiply(self, node: Node, *factors: Traced) -> None:
        for factor in factors:
            self._keep(factor)
        self._tally.pointwise(self._laid_out(node.output.dims))

    def _dropout(self, node: Node, x: Traced) -> None:
        if node.detail:
            self._tally.epilogue(self._laid_out(x.dims))

    def _normalize(self, node: Node, x: Traced) -> None:
        tally, dims = self._tally, self._laid_out(x.dims)
        for weight in node.weights:
            tally.weight(weight, dims)
        self._keep(x)
        tally.pointwise(dims, 2, self._width(x))
        tally.gather(dims, dims[-1], forward=1, backward=2, width=self._width(x))

    def _spread_over(self, node: Node, x: Traced, outputs: Dims) -> None:
        """Gives `x` to the processors that split a layer's `outputs`, and sums the gradients that they send back."""
        tally, axes = self._tally, self._tally.axes(outputs)
        if not axes or (x, axes) in self._spread:
            return
        self._spread.add((x, axes))
        has_gradient, own = x in self._with_gradient, self._laid_out(x.dims)
        tally.all_reduce(own, outputs, backward=has_gradient)
        if (whole := tally.beside(own, outputs)) != own:
            is_gathered_again = node.block is None or node.block.output in self._needed
            tally.gather(own, own[1], forward=1, backward=is_gathered_again)
            tally.scatter(own, own[1], backward=has_gradient)
            if is_gathered_again:
                tally.pointwise(whole)
            else:
                tally.keep(whole)

    def _dense(self, node: Node, x: Traced) -> None:
        tally, (kernel, *bias), result = self._tally, node.weights, self._laid_out(node.output.dims)
        across = kernel.outputs
        if across[0][0] == "key_value_heads":  # they are whole, and are made for all the tokens that the heads get
            result = tally.beside(result, across := (("num_heads", 1),))
        rows = tally.beside(self._laid_out(x.dims)[: -len(kernel.inputs)], across)
        gradients, is_cast = int(tally.has_gradient), kernel.role is not Role.ROUTER
        is_trained = tally.weight(kernel, rows, is_cast=is_cast).may_train
        if x.dims[-1] == kernel.outputs[0]:  # its input takes another name, which no layout splits
            tally.gather(x.dims, x.dims[-1], forward=1)
        else:
            self._spread_over(node, x, kernel.outputs)
        if is_trained:  # only the kernel's own gradient reads the input
            self._keep(x)
            gradients += 1
        tally.product(rows + kernel.inputs, kernel.dims, result, gradients=gradients, width=0 if is_cast else FLOAT32)
        for each in bias:
            tally.weight(each, result)
            tally.epilogue(result)

    def _word_logits(self, node: Node, x: Traced) -> None:
        tally, (table, bias) = self._tally, node.weights
        tally.weight(table, x.dims[:-1], is_cast=True)
        tally.weight(bias, x.dims[:-1])
        self._keep(x)
        tally.product(x.dims, table.dims, node.output.dims)
        tally.all_reduce(x.dims, table.dims, backward=1)

    def _cross_entropy(self, node: Node, logits: Traced) -> None:
        self._keep(logits)
        self._tally.pointwise(logits.dims, 2)
        self._tally.all_reduce(node.output.dims, logits.dims, forward=1)
        self._tally.all_reduce(node.output.dims, logits.dims, forward=2, width=FLOAT32)

    def _sample(self, node: Node, logits: Traced) -> None:
        tally, (batch, predictions, vocab) = self._tally, logits.dims
        sampled = (batch, ("predictions", tally.workload.max_predictions_per_seq))
        tally.gather(logits.dims, predictions, forward=1)
        tally.pointwise((*sampled, vocab), 2, FLOAT32)
        tally.all_reduce(sampled, (vocab,), forward=2, width=FLOAT32)
        if tally.workload.target.is_gpu:  # its compiler finishes with one encoder before it starts the next
            self._kept_before_sampling, tally.bytes_kept = tally.bytes_kept, 0.0

    def _pick(self, node: Node, x: Traced) -> None:
        self._tally.lookup(x.dims, x.dims[1], node.output.dims)

    def _mean(self, node: Node, x: Traced) -> None:
        self._keep(x)
        self._tally.all_reduce(node.output.dims, x.dims, forward=1, width=FLOAT32)

    def _rotate(self, node: Node, x: Traced) -> None:
        dims = self._laid_out(x.dims)
        self._tally.pointwise(dims)
        self._tally.gather(dims, dims[-1], forward=1, backward=1)

    def _for_keys(self, node: Node, x: Traced) -> None:
        self._tally.gather(x.dims, x.dims[1], forward=1)
        self._tally.gather(node.output.dims, node.output.dims[1], backward=1)

    def _attend(self, node: Node, queries: Traced, keys: Traced, values: Traced, *distances: Traced) -> None:
        (batch, length), seq = queries.dims[:2], ("seq", keys.dims[1][1])
        for table in node.weights:
            self._tally.weight(table, (batch, seq))
        costs = AttentionCosts(self._tally, node.config, batch, seq, queries.dims[2:])
        if lengths := self._queries.pop(keys, None):
            costs.share_keys_values(node.detail, lengths)
        costs.attend(node.detail, length, distances[0].dims[1] if distances else None)

    def _repeat_heads(self, node: Node, x: Traced) -> None:
        result = self._laid_out(node.output.dims)
        self._tally.pointwise(result)
        self._tally.all_reduce(self._tally.beside(x.dims, result[2:]), result, backward=1)

    def _table(self, node: Node) -> None:
        self._tally.weight(node.weights[0], node.output.dims)

    def _neighbours(self, node: Node, x: Traced) -> None:
        (batch, seq, hidden), reach = x.dims, node.output.dims[2][1] // 2
        self._tally.shift((batch, ("taps", reach * (reach + 1) // 2), hidden), seq, 2)
        self._tally.pointwise(node.output.dims)

    def _seating(self, states: Dims, at_experts: Dims) -> tuple[Dims, Dims]:
        """Returns the shapes of the table of who sits where, and of the seated tokens before they travel."""
        side, batch, seats, hidden = at_experts
        if self._laid_out(at_experts) != at_experts:
            side = ("expert_choices", side[1] + -side[1] % self._tally.plan.parts("experts"))
            self._tally.all_to_all((side, batch, seats, hidden), batch)
        self._tally.keep((*states[:2], side, seats))
        return (*states[:2], side, seats), (side, batch, seats, hidden)

    def _dispatch(self, node: Node, x: Traced, logits: Traced) -> None:
        tally, (seating, seated) = self._tally, self._seating(x.dims, node.output.dims)
        tally.pointwise((*logits.dims, seating[-1]), 2, FLOAT32)
        tally.keep((*logits.dims, seating[-1]), FLOAT32)
        tally.product(x.dims, seating, seated, gradients=1)
        tally.all_reduce(x.dims, seating, backward=1)

    def _combine(self, node: Node, y: Traced, logits: Traced) -> None:
        tally, (seating, seated) = self._tally, self._seating(node.output.dims, y.dims)
        tally.keep(seated)
        tally.product(seated, seating, node.output.dims)
        tally.gather(seating, seating[2], backward=1)
