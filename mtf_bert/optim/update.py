"""From a loss to the operations that update the weights."""

from collections.abc import Sequence
from typing import NamedTuple

from mtf_bert.compat import mtf, tf
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.messages import UserError, quote
from mtf_bert.ops.exchange import reduced_together
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.ops.variables import is_frozen, record_of, state
from mtf_bert.optim.adafactor import adafactor
from mtf_bert.optim.adam import adam, lamb
from mtf_bert.optim.loss_scale import LossScale
from mtf_bert.optim.muon import muon
from mtf_bert.optim.norms import global_norm, root_of_total
from mtf_bert.optim.parameter import Parameter, UpdateScalars, state_dims
from mtf_bert.optim.schedule import Recipe
from mtf_bert.optim.spikes import find_spike

_RULES = {"adam": adam, "lamb": lamb, "adafactor": adafactor, "muon": muon}


class Update(NamedTuple):
    learning_rate: tf.Tensor
    figures: dict[str, mtf.Tensor]
    is_taken: mtf.Tensor
    """1, or 0 for a step that is skipped."""
    operations: list[mtf.Operation]


def _gradient_scale(norm: tf.Tensor, loss: tf.Tensor, *, clip: bool) -> tf.Tensor:
    """Zero, which skips the update, if the loss or any gradient is not finite."""
    return tf.where_v2(tf.is_finite(norm) & tf.is_finite(loss), 1 / tf.maximum(norm, 1.0) if clip else 1.0, 0.0)


def _reshaped(x: mtf.Tensor, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
    return x if x.shape.dims == list(dims) else mtf.reshape(x, dims)


class Optimizer:
    """The gradients of `loss`. They may be summed over micro-batches on their way to `apply`."""

    def __init__(self, loss: mtf.Tensor, recipe: Recipe) -> None:
        if recipe.settings.optimizer not in _RULES:
            raise UserError(f"optimizer must be one of {', '.join(_RULES)}, not {quote(recipe.settings.optimizer)}.")
        self._mesh, self._recipe, graph = loss.mesh, recipe, loss.graph
        with tf.variable_scope(graph.captured_variable_scope):
            self._loss_scale = LossScale(loss.mesh) if recipe.scales_loss else None
        recipe.settings.check_frozen(list(map(record_of, graph.trainable_variables)))
        variables = [x for x in graph.trainable_variables if not is_frozen(x) and recipe.is_trained(record_of(x))]
        seeds = [self._loss_scale.value] if self._loss_scale else None
        gradients = mtf.gradients([loss], [var.value for var in variables], seeds)
        self._variables = [var for var, gradient in zip(variables, gradients, strict=True) if gradient is not None]
        self.gradients = [gradient for gradient in gradients if gradient is not None]
        if not self.gradients:
            raise UserError(
                "the loss depends on no variable that may be trained. Check what is frozen or left out by size."
            )

    def _state_dims(self, var: mtf.Variable) -> list[mtf.Dimension]:
        settings = self._recipe.settings
        splits = settings.split_optimizer_state and settings.optimizer != "adafactor"
        return state_dims(var, self._recipe.plan if splits else None)

    def _parameter(self, var: mtf.Variable, gradient: mtf.Tensor) -> Parameter:
        dims, record = self._state_dims(var), record_of(var)
        decay = self._recipe.settings.weight_decay_rate if record.decays else 0.0
        return Parameter(record, _reshaped(var.value, dims), gradient, dims, decay)

    def apply(self, gradients: Sequence[mtf.Tensor], loss: mtf.Tensor, norm_limit: mtf.Tensor | None = None) -> Update:
        """Every write waits for the global norm, and so for every gradient: none sees a weight that has moved.

        Clipping brings that norm down to `norm_limit`, or else to 1.
        """
        mesh, recipe, loss_scale = self._mesh, self._recipe, self._loss_scale
        # Split as its state is before anything reads it, a gradient needs only a reduce-scatter.
        gradients = reduced_together(list(map(_reshaped, gradients, map(self._state_dims, self._variables))))
        progress = recipe.progress(tf.train.get_or_create_global_step())
        peaks = [recipe.peak_rate_of(record_of(var)) for var in self._variables]
        rates = {peak: mtf.import_tf_tensor(mesh, progress * peak, []) for peak in dict.fromkeys(peaks)}
        norm = global_norm(gradients) / loss_scale.value if loss_scale else global_norm(gradients)
        excess, clip = norm if norm_limit is None else norm / norm_limit, recipe.settings.clip_gradients
        (scale,) = kernel(_gradient_scale, [excess, loss], [like(norm)], fuse=False, clip=clip)
        is_taken, figures, operations, sizes = mtf.sign(scale), {"grad_norm": norm}, [], []
        if loss_scale:
            scale, figures["loss_scale"] = scale / loss_scale.value, loss_scale.value
            operations.append(loss_scale.adjust(is_taken))
        with tf.variable_scope(mesh.graph.captured_variable_scope):
            if recipe.settings.skip_spikes:
                is_spike, keeping = find_spike(loss, excess)
                scale, is_taken, figures["is_spike"] = scale * (1.0 - is_spike), is_taken - is_spike, is_spike
                operations.append(keeping)
            # Counted apart from the step, since a skipped step must not count.
            updates = state(mesh, "optimizer/updates", [], tf.zeros_initializer())
            count = updates + is_taken
            operations.append(mtf.assign(updates, count))
            for var, gradient, peak in zip(self._variables, gradients, peaks, strict=True):
                change = _RULES[recipe.settings.optimizer](
                    self._parameter(var, gradient), UpdateScalars(rates[peak], scale, count)
                )
                values = {var.value: _reshaped(change.weight, var.shape.dims), **change.state}
                operations.append(mtf.Assign([old.operation for old in values], list(values.values())))
                sizes.append(change.squared_size)
        return Update(
            progress * recipe.peak_rate, figures | {"update_norm": root_of_total(sizes)}, is_taken, operations
        )


def build_update(loss: mtf.Tensor, recipe: Recipe) -> Update:
    optimizer = Optimizer(loss, recipe)
    return optimizer.apply(optimizer.gradients, loss)


def create_optimizer(
    loss: mtf.Tensor,
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int | None,
    max_optimized_variable_size: int | None = None,
    optimizer: str = "adam",
    clip_gradients: bool = True,
) -> tuple[tf.Tensor, list[mtf.Operation]]:
    """Builds one optimizer step for every trainable variable that `loss` depends on.

    `optimizer` is `adam` (AdamW), `lamb` or `adafactor`. The learning rate warms up to `init_lr`, and then decays
    linearly. `clip_gradients` clips the global norm to 1. Variables with more values than `max_optimized_variable_size`
    are not trained.

    Returns the learning rate and the mtf operations to lower and run. Add one to the global step after them.
    """
    settings = OptimizerSettings(
        optimizer=optimizer, clip_gradients=clip_gradients, max_optimized_variable_size=max_optimized_variable_size
    )
    update = build_update(loss, Recipe(init_lr, num_train_steps, num_warmup_steps or 0, settings))
    return update.learning_rate, update.operations
