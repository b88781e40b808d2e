"""A mesh and a layout, settled and checked against a model before anything is built."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.weight_record import Role, Weight
from mtf_bert.layout.notation import Mesh, Rules, parse_mesh, processor_count, spell
from mtf_bert.layout.registry import AUTO, NamedLayout, find_layout
from mtf_bert.messages import UserError, suggest, warn

# One tensor for each combination of dimensions that the model computes over. The sequence may share an axis with the
# heads, the intermediate width and the vocabulary: it is gathered for the layers that have those.
TENSORS = {
    "the hidden states": ("batch", "seq", "hidden"),
    "the attention scores": ("batch", "num_heads", "memory_seq"),
    "the query projection": ("batch", "hidden", "num_heads", "attention_head"),
    "the key projection": ("batch", "memory_seq", "hidden", "num_heads", "attention_head"),
    "the attention product": ("batch", "seq", "memory_seq", "attention_head"),
    "the feed-forward projection": ("batch", "hidden", "intermediate"),
    "the word embedding lookup": ("batch", "hidden", "vocab"),
    "the experts' input": ("seq", "hidden", "experts"),  # on the batch's own axis, tokens travel to their experts
}
DIMENSIONS = tuple(dict.fromkeys(name for names in TENSORS.values() for name in names))
_DEFAULT_LAYOUTS = {1: "data_parallel", 2: "two_dimensional"}


@dataclass(frozen=True)
class Plan:
    mesh: Mesh
    rules: Rules
    is_provisional: bool = False
    """For `auto`, until a training job puts the planner's choice in its place."""

    @property
    def mesh_shape(self) -> str:
        return spell(self.mesh)

    @property
    def layout(self) -> str:
        return spell(self.rules)

    @property
    def size(self) -> int:
        return processor_count(self.mesh)

    def parts(self, dimension: str) -> int:
        """How many slices a dimension is cut into."""
        return self.mesh[self.rules[dimension]] if dimension in self.rules else 1

    def axis_for_state(self, shape: Sequence[tuple[str, int]]) -> int | None:
        """Which axis of a weight, if any, its optimizer state can be split along as the batch is."""
        parts = self.parts("batch")
        if parts == 1 or len(shape) < 2 or any(self.rules.get(name) == self.rules["batch"] for name, _ in shape):
            return None
        fitting = (axis for axis, (name, size) in enumerate(shape) if name not in self.rules and size % parts == 0)
        return next(fitting, None)

    def axis_for_weight(self, weight: Weight) -> int | None:
        """Which axis of a weight, if any, `--split_weights` splits. If none divides, the longest free one is padded."""
        shape = weight.dims
        free = [(size, axis) for axis, (dimension, size) in enumerate(shape) if dimension not in self.rules]
        if weight.role is Role.BIAS or self.axis_for_state([(dimension, 0) for dimension, _ in shape]) is None:
            return None
        fitting = self.axis_for_state(shape)
        return max(free)[1] if fitting is None else fitting

    def check_divides(self, dimension: str, size: int, label: str) -> None:
        parts = self.parts(dimension)
        if size % parts and not self.is_provisional:
            raise UserError(
                f"{label} is {size}, which does not divide over the {parts} processors of axis "
                f"'{self.rules[dimension]}'. Use {_nearest_multiples(size, parts)}."
            )

    def check_model(self, config: BertConfig, length: int | None = None, whose: str = "the") -> None:
        """The dimensions that are never padded must divide."""
        if length:
            self.check_divides("seq", length, "--max_seq_length")
            self.check_divides("memory_seq", length, "--max_seq_length")
        self.check_divides("hidden", config.d_model, f"{whose} hidden size")
        self.check_divides("attention_head", config.head_size, "the size of a head")

    def check_train_batch(self, size: int, micro_batches: int) -> None:
        if micro_batches == 1:
            self.check_divides("batch", size, "--train_batch_size")
        parts = 1 if self.is_provisional else self.parts("batch")
        if size % (micro_batches * parts):
            over = f" over {parts} processors" if parts > 1 else ""
            raise UserError(
                f"--train_batch_size is {size}, which does not divide into {micro_batches} micro-batches{over}. "
                f"Use {_nearest_multiples(size, micro_batches * parts)}."
            )

    def warn_of_idle_axes(self) -> None:
        for axis, size in self.mesh.items():
            if size > 1 and axis not in self.rules.values():
                warn(
                    f"the layout splits nothing over mesh axis '{axis}', so its {size} processors repeat the same work."
                )


def _nearest_multiples(size: int, unit: int) -> str:
    below = size - size % unit
    return " or ".join(str(each) for each in (below, below + unit) if each)


def make_plan(mesh_shape: str | None, layout: str | None, devices: int = 1) -> Plan:
    """Without a mesh, all `devices` lie along the layout's first axis."""
    mesh = parse_mesh(mesh_shape or "")
    if layout is None and max(processor_count(mesh), 1 if mesh else devices) == 1:
        layout = ""
    if layout is None:
        if len(mesh) > 2:
            raise UserError(f"mesh {spell(mesh)} has no default layout. Give one with --layout.")
        layout = _DEFAULT_LAYOUTS[len(mesh) or 1]
    if layout.strip().lower() == AUTO:
        return _for_any_job(mesh or {"all": devices})
    found = find_layout(layout)
    if not mesh:
        axes = list(found.axes if isinstance(found, NamedLayout) else dict.fromkeys(found.values())) or ["all"]
        mesh = dict.fromkeys(axes, 1) | {axes[0]: devices}
    plan = Plan(mesh, found.on(mesh) if isinstance(found, NamedLayout) else found)
    _check_rules(plan)
    return plan


def _for_any_job(mesh: Mesh) -> Plan:
    """Where no batch is known, as in serving: the model over the largest axis, and the batch over the next."""
    axes = sorted((axis for axis in reversed(mesh) if mesh[axis] > 1), key=lambda axis: -mesh[axis])
    groups = zip((("num_heads", "intermediate", "vocab", "experts"), ("batch",)), axes, strict=False)
    return Plan(mesh, {name: axis for names, axis in groups for name in names}, is_provisional=True)


def _check_rules(plan: Plan) -> None:
    for dimension, axis in plan.rules.items():
        if dimension not in DIMENSIONS:
            raise UserError(
                f"layout '{dimension}:{axis}' names no dimension of this model.{suggest(dimension, DIMENSIONS)}\n"
                f"Dimensions that can be split: {', '.join(DIMENSIONS)}."
            )
        if axis not in plan.mesh:
            raise UserError(
                f"layout '{dimension}:{axis}' names an axis that the mesh {plan.mesh_shape} lacks."
                f"{suggest(axis, plan.mesh)} Use one of: {', '.join(plan.mesh)}."
            )
    for tensor, dimensions in TENSORS.items():
        on_axis: dict[str, str] = {}
        for dimension in filter(plan.rules.__contains__, dimensions):
            axis = plan.rules[dimension]
            if on_axis.setdefault(axis, dimension) != dimension:
                raise UserError(
                    f"layout '{plan.layout}' puts both '{on_axis[axis]}' and '{dimension}' of {tensor} "
                    f"[{', '.join(dimensions)}] on axis '{axis}'.\n"
                    "An axis splits one dimension of a tensor: drop a rule, or give the mesh another axis."
                )
