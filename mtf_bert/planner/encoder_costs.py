"""Follows `model/` layer by layer, on shapes alone. tests/planner/test_costs.py holds it to the lowered graph."""

from mtf_bert.config import architecture
from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS, expert_seats
from mtf_bert.planner.attention_costs import AttentionCosts
from mtf_bert.planner.tally import FLOAT32, Dim, Shape, Tally


class EncoderCosts:
    """`outputs` are the dimensions along which final states are wanted: `seq` itself, or a few positions."""

    def __init__(self, tally: Tally, config: BertConfig, scope: str, outputs: list[Dim], tables_of: str = "") -> None:
        self._tally, self._config, self._scope = tally, config, scope
        self.batch, self.seq = ("batch", tally.workload.rows_at_once), ("seq", tally.workload.max_seq_length)
        self.hidden, self.vocab = ("hidden", config.d_model), ("vocab", config.vocab_size)
        self.embedding = ("embedding", config.embedding_size) if config.embedding_size else self.hidden
        self._heads = (("num_heads", config.attention_num_heads), ("attention_head", config.head_size))
        self._attention = AttentionCosts(tally, config, self.batch, self.seq, self._heads)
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
        """If the sequence shares an axis with `outputs`, the caller has gathered it. With `inputs`, it is scattered."""
        tally = self._tally
        source = tally.beside(rows, inputs + outputs)
        result = (*tally.beside(rows, outputs), *outputs)
        if reduces_gradient:
            tally.all_reduce(rows + inputs, outputs, backward=1)
        gradients = int(tally.has_gradient)
        kernel = tally.weight(f"{name}/kernel", inputs + outputs, source, is_cast=True)
        tally.product(source + inputs, kernel.shape, result, gradients=gradients + kernel.may_train)
        if has_bias or self._config.use_bias:
            tally.weight(f"{name}/bias", outputs, result)
            tally.epilogue(result)

    def _gather_sequence(self, rows: Shape, beside: Shape, has_gradient: bool, *, is_kept: bool = False) -> None:
        """Gathers a branch's input, if its axis also splits `beside`. Unless it is kept, its gradient does so again."""
        tally, states = self._tally, (*rows, self.hidden)
        if (whole := tally.beside(states, beside)) != states:
            tally.gather(states, rows[1], forward=1, backward=not is_kept)
            tally.scatter(states, rows[1], backward=has_gradient)
            tally.keep(whole) if is_kept else tally.pointwise(whole)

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

    def _drop_out(self, shape: Shape, rate: float) -> None:
        if rate:
            self._tally.epilogue(shape)

    def _embed(self, tables: str) -> None:
        tally, config, rows = self._tally, self._config, (self.batch, self.seq)
        tally.weight(self.table, (self.vocab, self.embedding), rows)
        tally.gather(rows, self.seq, forward=tally.beside(rows, (self.vocab,)) != rows, width=FLOAT32)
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
        alike: dict[str, list[list[LayerSpec]]] = {}
        for block in lower:
            alike.setdefault(str(block if tally.workload.freeze else [spec[1:] for spec in block]), []).append(block)
        for block, *others in [*alike.values(), [last]]:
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
            self._project_keys_values(name, spec, lengths, has_gradient)
        for length in lengths:
            rows = (self.batch, length)
            if spec.norm_before:
                self.normalize(name, rows, self.hidden)
            if spec.kind == "moe":
                self._experts(name, rows)
            else:
                self._attend(name, spec, rows, has_gradient) if spec.kind == "attention" else self._widen(
                    name, spec, rows
                )
                if ends_recomputation and not spec.norm_after:  # no gradient reads what a block adds last
                    tally.forward_passes = 1
                self.dense(f"{name}/output", rows, *spec.dense["output"][:2])
            tally.keep((*rows, self.hidden))
            self._drop_out((*rows, self.hidden), self._config.layer_output_dropout_prob)
            tally.pointwise((*rows, self.hidden))
            if spec.norm_after:
                self.normalize(name, rows, self.hidden)

    def _project_keys_values(self, name: str, spec: LayerSpec, lengths: list[Dim], input_has_gradient: bool) -> None:
        tally, rows, has_all_queries = self._tally, (self.batch, self.seq), self.seq in lengths
        if not has_all_queries:
            tally.keep((*rows, self.hidden))
            if spec.norm_before:
                self.normalize(name, rows, self.hidden)
        if is_moved := bool(tally.axes((self._attention.memory_seq,))):
            tally.gather((*rows, self.hidden), self.seq, forward=1)
            rows = (self.batch, self._attention.memory_seq)
            tally.gather((*rows, self.hidden), rows[1], backward=1)
        # Gradients that all owe one all-reduce are added first.
        tally.all_reduce((*rows, self.hidden), self._heads, backward=is_moved or not has_all_queries)
        for projection in ("key", "value"):
            self.dense(f"{name}/{projection}", rows, (self.hidden,), self._heads, reduces_gradient=False)
        self._gather_sequence(rows, self._heads, input_has_gradient, is_kept=not has_all_queries)
        self._attention.share_keys_values(spec, lengths)

    def _attend(self, name: str, spec: LayerSpec, rows: Shape, input_has_gradient: bool) -> None:
        self.dense(f"{name}/query", rows, (self.hidden,), self._heads, reduces_gradient=input_has_gradient)
        self._attention.attend(spec, rows[1])

    def _widen(self, name: str, spec: LayerSpec, rows: Shape) -> None:
        inner = spec.dense["output"].inputs
        wide = self._tally.beside(rows, inner) + inner
        self._gather_sequence(rows, inner, self._tally.has_gradient)
        self.dense(f"{name}/intermediate", rows, (self.hidden,), inner)
        self.activate(wide)
        if "gate" in spec.dense:
            self.dense(f"{name}/gate", rows, (self.hidden,), inner, reduces_gradient=False)
            self._tally.keep(wide)
        self._drop_out(wide, self._config.feedforward_intermediate_dropout_prob)
        self._tally.keep(wide)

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
            kernel = tally.weight(f"{name}/{part}/kernel", (experts, inputs, outputs), at_experts, is_cast=True)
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
