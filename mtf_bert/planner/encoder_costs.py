"""Follows `model/` layer by layer, on shapes alone. tests/planner/test_costs.py holds it to the lowered graph."""

import itertools

from mtf_bert.config import architecture
from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS, expert_seats
from mtf_bert.planner.tally import FLOAT32, Dim, Shape, Tally


class EncoderCosts:
    """`outputs` are the dimensions along which final states are wanted: `seq` itself, or a few positions."""

    def __init__(self, tally: Tally, config: BertConfig, scope: str, outputs: list[Dim], tables_of: str = "") -> None:
        self._tally, self._config, self._scope = tally, config, scope
        self.batch, self.seq = ("batch", tally.workload.rows_at_once), ("seq", tally.workload.max_seq_length)
        self.hidden, self.vocab = ("hidden", config.d_model), ("vocab", config.vocab_size)
        self.embedding = ("embedding", config.embedding_size) if config.embedding_size else self.hidden
        self._heads = (("num_heads", config.attention_num_heads), ("attention_head", config.head_size))
        self._memory_seq = ("memory_seq", self.seq[1])
        self.table = f"{tables_of or scope}/embeddings/word_embeddings"
        tally.has_gradient = False
        self._embed(f"{tables_of or scope}/embeddings")
        self._stack(outputs)

    def dense(
        self,
        name: str,
        rows: Shape,
        inputs: Shape,
        outputs: Shape,
        *,
        reduces_gradient: bool = True,
        has_bias: bool = False,
    ) -> None:
        tally = self._tally
        if reduces_gradient:
            tally.all_reduce(rows + inputs, outputs, backward=1)
        gradients = int(tally.has_gradient)
        kernel = tally.weight(f"{name}/kernel", inputs + outputs, rows)
        kernel.is_cast = True
        tally.product(rows + inputs, kernel.shape, rows + outputs, gradients=gradients + kernel.may_train)
        if has_bias or self._config.use_bias:
            tally.weight(f"{name}/bias", outputs, rows)
            tally.pointwise(rows + outputs)

    def normalize(self, name: str, rows: Shape, dim: Dim, width: int = 0) -> None:
        tally = self._tally
        for part in ("scale", "bias")[: 1 + self._config.use_bias]:
            tally.weight(f"{name}/layer_norm/{part}", (dim,), rows)
        tally.keep((*rows, dim), width)
        tally.pointwise((*rows, dim), 2, width)
        tally.gather((*rows, dim), dim, forward=1, backward=2, width=width)

    def activate(self, shape: Shape) -> None:
        self._tally.keep(shape)
        self._tally.pointwise(shape)

    def _drop_out(self, shape: Shape, rate: float, *, is_kept: bool = False) -> None:
        if rate:
            self._tally.pointwise(shape)
            if is_kept:
                self._tally.keep(shape)

    def _embed(self, tables: str) -> None:
        tally, config, rows = self._tally, self._config, (self.batch, self.seq)
        tally.weight(self.table, (self.vocab, self.embedding), rows)
        tally.lookup((self.vocab, self.embedding), self.vocab, (*rows, self.embedding), FLOAT32)
        for name, dim in [*architecture.tables(config).items()][1:]:
            tally.weight(f"{tables}/{name}", (dim, self.embedding), rows)
        if config.has_relative_bias:
            table = (self._heads[0], ("buckets", DISTANCE_BUCKETS))
            tally.weight(f"{self._scope}/encoder/relative_attention_bias", table, rows)
        tally.pointwise((*rows, self.embedding), 3, FLOAT32)
        if config.normalize_embeddings:
            self.normalize(f"{self._scope}/embeddings", rows, self.embedding, FLOAT32)
        if config.embedding_size:
            tally.keep((*rows, self.embedding))
            self.dense(f"{self._scope}/embeddings/projection", rows, (self.embedding,), (self.hidden,))

    def _stack(self, outputs: list[Dim]) -> None:
        tally, config, states = self._tally, self._config, (self.batch, self.seq, self.hidden)
        kinds = config.block_layers
        last_attention = max((place for place, kind in enumerate(kinds) if kind == "attention"), default=0)
        can_pick = "moe" not in kinds[last_attention:]
        ends = list(dict.fromkeys(dim if can_pick and 2 * dim[1] <= self.seq[1] else self.seq for dim in outputs))

        *lower, last = architecture.blocks(config)
        # Blocks that cost alike are counted at once, unless some may be frozen.
        alike = itertools.groupby(lower, lambda block: block if tally.workload.freeze else [x[1:5] for x in block])
        for block, *others in [*(list(run) for _, run in alike), [last]]:
            is_recomputed = tally.workload.recompute and (block is not last or self.seq in ends)
            with tally.blocks(1 + len(others), is_recomputed, states):
                for place, spec in enumerate(block):
                    lengths = ends if block is last and place >= last_attention else [self.seq]
                    self._layer(spec, lengths, is_recomputed and spec is block[-1])
        for length in ends:
            if config.residual_structure == "direct":
                self.normalize(self._scope, (self.batch, length), self.hidden)
            tally.keep((self.batch, length, self.hidden))
        for length in outputs:
            if length != self.seq:
                tally.lookup(states, self.seq, (self.batch, length, self.hidden))

    def _layer(self, spec: LayerSpec, lengths: list[Dim], ends_recomputation: bool) -> None:
        tally, name = self._tally, f"{self._scope}/{spec.scope}"
        has_gradient = tally.has_gradient or spec.norm_before
        if spec.kind == "attention":
            self._project_keys_values(name, spec, self.seq in lengths)
        for length in lengths:
            rows = (self.batch, length)
            if spec.norm_before:
                self.normalize(name, rows, self.hidden)
            if spec.kind == "moe":
                self._experts(name, rows)
            else:
                self._attend(name, rows, has_gradient) if spec.kind == "attention" else self._widen(name, spec, rows)
                if ends_recomputation and not spec.norm_after:  # no gradient reads what a block adds last
                    tally.forward_passes = 1
                self.dense(f"{name}/output", rows, *spec.dense["output"][:2])
            tally.keep((*rows, self.hidden))
            self._drop_out((*rows, self.hidden), self._config.layer_output_dropout_prob)
            tally.pointwise((*rows, self.hidden))
            if spec.norm_after:
                self.normalize(name, rows, self.hidden)

    def _project_keys_values(self, name: str, spec: LayerSpec, has_all_queries: bool) -> None:
        tally, rows = self._tally, (self.batch, self._memory_seq)
        states = (self.batch, self.seq, self.hidden)
        if not has_all_queries:
            tally.keep(states)
            if spec.norm_before:
                self.normalize(name, states[:2], self.hidden)
        # Gradients that all owe one all-reduce are added first.
        merged = not tally.axes(states[1:2], rows[1:])
        tally.all_reduce((*rows, self.hidden), self._heads, backward=int(not has_all_queries) if merged else 2)
        if tally.axes(states[1:2]) != tally.axes(rows[1:]):
            tally.gather(states, self.seq, forward=2)
            tally.gather((*rows, self.hidden), self._memory_seq, backward=2)
        for projection in ("key", "value"):
            self.dense(f"{name}/{projection}", rows, (self.hidden,), self._heads, reduces_gradient=False)
            tally.keep(rows + self._heads)

    def _attend(self, name: str, rows: Shape, input_has_gradient: bool) -> None:
        tally, memory = self._tally, (self.batch, self._memory_seq, *self._heads)
        queries, scores = rows + self._heads, (*rows, self._heads[0], self._memory_seq)
        self.dense(f"{name}/query", rows, (self.hidden,), self._heads, reduces_gradient=input_has_gradient)
        for turned in (queries, memory) if self._config.position_signal == "rotary" else ():
            tally.pointwise(turned)
            tally.gather(turned, self._heads[1], forward=1, backward=1)
        for x, y, result in ((queries, memory, scores), (scores, memory, queries)):
            tally.product(x, y, result)
            tally.all_reduce(x, y, backward=1)
            tally.all_reduce(y, x, backward=1)
            tally.keep(x)
        tally.pointwise(scores, 2)
        tally.gather(scores, self._memory_seq, forward=1, backward=2)
        self._drop_out(scores, self._config.attention_probs_dropout_prob, is_kept=True)
        tally.keep(queries)

    def _widen(self, name: str, spec: LayerSpec, rows: Shape) -> None:
        wide = spec.dense["output"].inputs
        self.dense(f"{name}/intermediate", rows, (self.hidden,), wide)
        self.activate(rows + wide)
        if "gate" in spec.dense:
            self.dense(f"{name}/gate", rows, (self.hidden,), wide, reduces_gradient=False)
            self._tally.keep(rows + wide)
        self._drop_out(rows + wide, self._config.feedforward_intermediate_dropout_prob)
        self._tally.keep(rows + wide)

    def _experts(self, name: str, rows: Shape) -> None:
        tally, config, states = self._tally, self._config, (*rows, self.hidden)
        count, length = config.moe_num_experts, self.seq[1]
        experts, inner = ("experts", count), ("expert_intermediate", config.moe_intermediate_size)
        seats = ("seats", expert_seats(length, count, config.moe_capacity_factor))
        choices = ("expert_choices", count + -count % tally.plan.parts("experts"))
        travels = bool(tally.axes((experts,)) & tally.axes((self.batch,)))
        tally.weight(f"{name}/router/kernel", (self.hidden, ("expert_choices", count)), rows)
        tally.product(states, (self.hidden, choices), (*rows, choices), width=FLOAT32)
        tally.pointwise((*rows, choices, seats), 2, FLOAT32)
        tally.keep((*rows, choices, seats), FLOAT32)

        side = choices if travels else experts
        seating, seated = (*rows, side, seats), (side, self.batch, seats, self.hidden)
        tally.product(states, seating, seated, gradients=1)
        tally.all_reduce(states, seating, backward=1)
        at_experts = (experts, ("expert_batch", self.batch[1]) if travels else self.batch, seats)
        for part, inputs, outputs in (("intermediate", self.hidden, inner), ("output", inner, self.hidden)):
            kernel = tally.weight(f"{name}/{part}/kernel", (experts, inputs, outputs), at_experts)
            kernel.is_cast = True
            tally.product((*at_experts, inputs), kernel.shape, (*at_experts, outputs))
            tally.all_reduce((*at_experts, inputs), (outputs,), backward=1)
            for shape in ((*at_experts, inputs), seating):
                tally.keep(shape)
            if travels:
                tally.all_to_all(seated, self.batch)
        self.activate((*at_experts, inner))
        tally.keep(seated)
        tally.product(seated, seating, states)
        tally.gather(seating, side, backward=1)
