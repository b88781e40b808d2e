"""Runs the plain model on shapes alone, and lists each operation with the weights that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import expert_seats
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.lora import Lora
from mtf_bert.config.positions import DistanceRows, Rotary
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Dim, Dims, Weight
from mtf_bert.plain.encoder import PlainEncoder
from mtf_bert.plain.operations import FIRST, Expert, Operations, Positions


@dataclass(frozen=True, eq=False, slots=True)
class Traced:
    """A tensor without values."""

    trace: "Trace"
    dims: Dims

    def __add__(self, other: "Traced | float") -> "Traced":
        return self.trace.pointwise("add", self, other)

    def __mul__(self, other: "Traced | float") -> "Traced":
        return self.trace.pointwise("multiply", self, other)


@dataclass(eq=False)
class BlockRun:
    """One pass through a block, which stands for so many `copies`."""

    copies: int
    input: Traced
    output: Traced | None = None


class Node(NamedTuple):
    kind: str
    inputs: tuple[Traced, ...]
    output: Traced
    weights: tuple[Weight, ...]
    detail: Any
    config: BertConfig
    """Of the encoder that was traced last."""
    block: BlockRun | None


class Sizes(NamedTuple):
    """The dimensions of a batch."""

    batch: Dim = ("batch", 1)
    seq: Dim = ("seq", 2)
    predictions: Dim = ("predictions", 1)
    splits_keys: bool = False
    """Whether a layout splits the keys' tokens apart from the queries'."""
    parts_of_heads: int = 1


class Outlined(Protocol):
    """A task that the planner can price."""

    def outline(self, trace: "Trace") -> None:
        """Runs its encoders and heads in their plain form, and gives `trace.loss` what it trains on."""


class Trace(Operations):
    """With `skips_repeats`, blocks that cost alike are traced once, and so only one of them lists its weights."""

    def __init__(
        self,
        config: BertConfig,
        extra_encoders: Sequence[ExtraEncoder] = (),
        sizes: Sizes | None = None,
        skips_repeats: bool = False,
        lora: Lora | None = None,
    ) -> None:
        self._main = self._config = config
        self._extra = {each.scope: each for each in extra_encoders}
        self._skips_repeats, self._lora = skips_repeats, lora
        self._block: BlockRun | None = None
        self.sizes = sizes or Sizes()
        self.nodes: list[Node] = []
        self.results: list[Traced] = []
        self.scopes: set[str] = set()

    @property
    def weights(self) -> dict[str, Weight]:
        return {weight.name: weight for node in self.nodes for weight in node.weights}

    def encoder(self, scope: str = MAIN_ENCODER) -> PlainEncoder:
        """Runs the main encoder, or an extra one."""
        extra = self._extra.get(scope)
        self._config = extra.config if extra else self._main
        self.scopes.add(scope)
        encoder = PlainEncoder(self, self._config, scope, bool(extra and extra.shares_tables))
        _ = encoder.pooled  # a model has its pooler's weights, whether or not it reads them
        return encoder

    def loss(self, x: Traced) -> None:
        """Trains on `x`, by a loss that costs next to nothing."""
        self.results.append(x)

    def cross_entropy(self, logits: Traced) -> None:
        self.loss(self._add("cross_entropy", (logits,), logits.dims[:-1]))

    def sample(self, logits: Traced) -> None:
        """Draws a token from each prediction, for another encoder to read."""
        self.results.append(self._add("sample", (logits,), logits.dims[:-1]))

    def _add(
        self, kind: str, inputs: tuple[Traced, ...], dims: Dims, *weights: Weight | None, detail: Any = None
    ) -> Traced:
        output, read = Traced(self, dims), tuple(each for each in weights if each is not None)
        self.nodes.append(Node(kind, inputs, output, read, detail, self._config, self._block))
        return output

    def pointwise(self, kind: str, *operands: Traced | float) -> Traced:
        tensors = tuple(each for each in operands if isinstance(each, Traced))
        return self._add(kind, tensors, tensors[0].dims)

    def embed(self, table: Weight) -> Traced:
        return self._add("embed", (), (self.sizes.batch, self.sizes.seq, table.dims[1]), table)

    def dense(self, x: Traced, kernel: Weight, bias: Weight | None, expert: int | None = None) -> Traced:
        y = self._add("dense", (x,), x.dims[: -len(kernel.inputs)] + kernel.outputs, kernel, bias)
        if self._lora and self._lora.adapts(kernel):
            down, up = self._lora.matrices(kernel)
            y += self.dense(self.dense(x, down, None), up, None)
        return y

    def word_logits(self, x: Traced, table: Weight, bias: Weight) -> Traced:
        return self._add("word_logits", (x,), x.dims[:-1] + bias.dims, table, bias)

    def normalize(self, x: Traced, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Traced:
        return self._add("normalize", (x,), x.dims, scale, bias)

    def activate(self, x: Traced, function: str) -> Traced:
        return self.pointwise("multiply", x)

    def gated(self, x: Traced, gate: Traced, function: str) -> Traced:
        return self.pointwise("multiply", x, gate)

    def unit(self, x: Traced) -> Traced:
        return self.pointwise("multiply", x)

    def dropout(self, x: Traced, rate: float) -> Traced:
        return self._add("dropout", (x,), x.dims, detail=rate)

    def rotate(self, x: Traced, rotary: Rotary, at: Dim | None = None) -> Traced:
        return self._add("rotate", (x,), x.dims)

    def for_keys(self, x: Traced) -> Traced:
        batch, (_, length), *rest = x.dims
        return self._add("for_keys", (x,), (batch, ("memory_seq", length), *rest)) if self.sizes.splits_keys else x

    def attend(self, queries: Traced, keys: Traced, values: Traced, spec: LayerSpec, positions: Positions) -> Traced:
        return self._add(
            "attend", (queries, keys, values, *positions.distances), queries.dims, positions.table, detail=spec
        )

    def key_value_heads(self, config: BertConfig) -> Dim:
        is_whole = config.num_key_value_heads and config.num_key_value_heads % self.sizes.parts_of_heads
        return ("key_value_heads" if is_whole else "num_heads", config.key_value_heads)

    def repeat_heads(self, x: Traced, heads: int) -> Traced:
        return self._add("repeat_heads", (x,), (*x.dims[:2], ("num_heads", heads), x.dims[3]))

    def distance_vectors(self, table: Weight) -> Traced:
        reached = DistanceRows.of(self._config).within(self.sizes.seq[1])
        return self._add("table", (), (("one", 1), ("distances", len(reached)), table.dims[1]), table)

    def neighbours(self, x: Traced, count: int) -> Traced:
        return self._add("neighbours", (x,), (*x.dims[:2], ("taps", count), x.dims[2]))

    def mixture(self, x: Traced, logits: Traced, expert: Expert) -> Traced:
        (batch, (_, length), hidden), count = x.dims, self._config.moe_num_experts
        seats = ("seats", expert_seats(length, count, self._config.moe_capacity_factor))
        seated = self._add("dispatch", (x, logits), (("experts", count), batch, seats, hidden))
        return self._add("combine", (expert(seated, None), logits), x.dims)

    def is_worth_picking(self, positions: Dim) -> bool:
        return 2 * positions[1] <= self.sizes.seq[1]

    def pick(self, x: Traced, positions: Dim) -> Traced:
        return self._add("pick", (x,), (x.dims[0], positions, *x.dims[2:]))

    def mean(self, x: Traced) -> Traced:
        return self._add("mean", (x,), (x.dims[0], FIRST, *x.dims[2:]))

    def blocks(
        self, blocks: Sequence[Sequence[LayerSpec]], x: Traced, run: Callable[[Traced, Sequence[LayerSpec]], Traced]
    ) -> Traced:
        alike: dict[object, list[Sequence[LayerSpec]]] = {}
        for number, block in enumerate(blocks):
            key = tuple(spec[2:] for spec in block) if self._skips_repeats else number
            alike.setdefault(key, []).append(block)
        for same in alike.values():
            self._block = BlockRun(len(same), x)
            self._block.output = x = run(x, same[0])
        self._block = None
        return x
