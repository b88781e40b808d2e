"""What a task builds its layers with."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.lora import Lora
from mtf_bert.config.variable_names import MAIN_ENCODER, head_scope
from mtf_bert.config.weight_record import Role, Weight
from mtf_bert.data.features import PACKED_FEATURES
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.micro_batches import MicroBatches
from mtf_bert.layout.packing import Packing
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError
from mtf_bert.model.bert_model import BertModel, Setup, layers_of, weighted_mean
from mtf_bert.model.pretraining_heads import transform
from mtf_bert.ops.variables import SeededNormal, state, weight

Inputs = Mapping[str, mtf.Tensor]


@dataclass(frozen=True)
class GraphSettings:
    config: BertConfig
    is_training: bool
    plan: Plan
    seed: int = 0
    precision: str = "float32"
    recompute: bool = False
    steps: int = 1
    split_weights: bool = False
    has_dropout: bool = True
    lora: Lora | None = None


class Context:
    """Makes a task's layers with the run's seed, precision and padding. `Task.build` is given one.

    Its `config` is the model's `BertConfig`, and `is_training` says whether the graph is for training.
    """

    def __init__(
        self,
        settings: GraphSettings,
        setup: Setup,
        batch_mask: mtf.Tensor,
        micro: MicroBatches,
        extra_encoders: Sequence[ExtraEncoder] = (),
    ) -> None:
        self._extra = {each.scope: each for each in extra_encoders}
        self.config, self.is_training = settings.config, settings.is_training
        self._settings, self._setup, self._batch_mask, self._micro = settings, setup, batch_mask, micro
        self.encoders: dict[tuple[str, mtf.Tensor], BertModel] = {}
        self.running_totals: dict[str, list[mtf.Tensor]] = {}
        self.squared_loss_weights: list[Loss] = []

    def encoder(
        self,
        inputs: Inputs,
        scope: str = MAIN_ENCODER,
        config: BertConfig | None = None,
        *,
        tables_of: str | None = None,
    ) -> BertModel:
        """Returns a `BertModel` over `inputs`. Tasks that ask for the same scope and ids share one forward pass.

        `scope` may be that of an `ExtraEncoder`, which then says the rest. `tables_of` is the scope of another encoder,
        whose embedding tables this one shares. `inputs` may hold each row of the batch cut into several, in order.
        """
        key = (scope, inputs["input_ids"])
        if key not in self.encoders:
            setup = replace(self._setup, first_row=self._first_row(inputs["input_ids"]), tables_of=tables_of)
            if extra := self._extra.get(scope):
                config = extra.config
                setup = replace(setup, tables_of=MAIN_ENCODER if extra.shares_tables else None, heads_scope=f"{scope}/")
            config = config or self.config
            self.encoders[key] = BertModel(
                config,
                self.is_training and not (extra and extra.is_frozen),
                inputs["input_ids"],
                inputs.get("input_mask"),
                inputs.get("segment_ids"),
                scope,
                self._settings.plan.mesh_shape,
                self._settings.plan.layout,
                position_ids=inputs.get("position_ids"),
                example_ids=inputs.get("example_ids"),
                seed=self._settings.seed,
                dtype=tf.as_dtype(self._settings.precision),
                recompute=self._settings.recompute,
                _setup=replace(setup, packing=None if config.has_experts else self._packing(inputs)),
            )
        return self.encoders[key]

    def _packing(self, inputs: Inputs) -> Packing | None:
        """Returns the batch's packing, if its slots are the rows of `inputs`: the batch's own, or their texts."""
        packing, rows = self._setup.packing, inputs["input_ids"].shape.dims[0].size
        if not packing or PACKED_FEATURES.keys() & inputs.keys():
            return None
        is_known = rows > self._batch_mask.shape.dims[0].size or inputs.get("input_mask") is self._batch_mask
        return packing if is_known and rows == len(packing.slot_lengths) * self._settings.plan.parts("batch") else None

    def _first_row(self, x: mtf.Tensor) -> mtf.Tensor | None:
        first = self._setup.first_row
        return None if first is None else first * (x.shape.dims[0].size // self._batch_mask.shape.dims[0].size)

    def weights(
        self, name: str, dims: Sequence[mtf.Dimension], deviation: float, decays: bool | None = None
    ) -> mtf.Tensor:
        """Returns a float32 variable, initialized from a truncated normal in the same way on every layout.

        By default it has weight decay, unless its name ends in `bias` or holds `layer_norm`.
        """
        record = Weight.of_users(name, tuple(dims))
        if decays is not None:
            record = record._replace(role=Role.MATRIX if decays else Role.BIAS)
        return weight(self._batch_mask.mesh, record, SeededNormal(deviation, self._settings.seed))

    @functools.cached_property
    def _random(self) -> ops.RandomStream:
        return ops.RandomStream.of_global_step(self._batch_mask.mesh, self._settings.seed)

    def dropout(self, x: mtf.Tensor, rate: float, name: str) -> mtf.Tensor:
        """Applies dropout, in training only.

        The first dimension of `x` must be the batch. Give each call its own `name`, which seeds its mask.
        """
        if not (self.is_training and self._settings.has_dropout):
            return x
        rows, first = mtf.range(x.mesh, x.shape.dims[0], tf.int32), self._first_row(x)
        return ops.dropout(x, rate, self._random, name, [rows if first is None else rows + first])

    def whole_batch_loss(self, compute: Callable[..., Loss], *tensors: mtf.Tensor) -> Loss:
        """Returns `compute(*tensors)` over all the rows of a step, with any accumulation.

        Use it for a loss that compares rows, as in-batch negatives do. The first dimension of each tensor must be the
        batch, and `compute` may use no other tensor of the batch. With accumulation, the forward pass runs twice.
        """
        if not tensors or any(x.shape.dims[:1] != self._batch_mask.shape.dims[:1] for x in tensors):
            raise UserError("whole_batch_loss needs tensors whose first dimension is the batch. Transpose them.")
        return self._micro.whole_batch_loss(compute, tensors)

    def progress(self) -> mtf.Tensor:
        """Returns the fraction of the training steps that came before this one."""
        nudged = mtf.to_float(self._random.step) + 0.01  # so that no stage's edge rounds to the step after
        return nudged / self._settings.steps

    def running_mean(self, figure: str) -> mtf.Tensor:
        """Returns the mean of one of the task's `figures` over recent steps, without this one. At first it is 0."""
        mesh, names = self._batch_mask.mesh, (f"running/{figure}/total", f"running/{figure}/weight")
        self.running_totals[figure] = [state(mesh, name, [], tf.zeros_initializer()) for name in names]
        return weighted_mean(*self.running_totals[figure])

    def head(
        self, model: BertModel, x: mtf.Tensor, outputs: mtf.Dimension, name: str, dropout: bool = True
    ) -> mtf.Tensor:
        """Applies a dense layer from the hidden states `x` to the dimension `outputs`, and returns float32 logits."""
        layers = layers_of(model)
        x = transform(layers, x) if layers.config.head_transform else x
        inputs = [layers.dims.embedding if layers.config.head_transform else model.model_dim]
        scope = layers.heads_scope + head_scope(name)
        with tf.variable_scope(scope):
            x = layers.dropout(x, "input") if dropout else x
        return mtf.to_float(layers.dense(x, inputs, [outputs], scope, has_bias=layers.config.heads_have_bias))
