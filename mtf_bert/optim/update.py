"""From a loss to the operations that update the weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mtf_bert.compat import mtf, tf
from mtf_bert.messages import UserError, quote
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.ops.variables import master_shape, variable
from mtf_bert.optim.adam import adam
from mtf_bert.optim.norms import global_norm
from mtf_bert.optim.schedule import learning_rate_at

_NOT_DECAYED = re.compile(r"layer_?norm|bias$", re.IGNORECASE)
_OPTIMIZERS = {"adam": adam}


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    num_train_steps: int
    num_warmup_steps: int
    optimizer: str = "adam"
    weight_decay_rate: float = 0.01
    clip_gradients: bool = True
    max_optimized_variable_size: int | None = None
    groups: Mapping[str, float] = field(default_factory=dict)
    """Patterns of variable names, each with its share of the learning rate. The first that matches counts."""

    def share_of_rate(self, var: mtf.Variable) -> float:
        if self.max_optimized_variable_size and mtf.list_product(master_shape(var)) > self.max_optimized_variable_size:
            return 0.0
        return next((share for pattern, share in self.groups.items() if re.search(pattern, var.name)), 1.0)


class Update(NamedTuple):
    learning_rate: tf.Tensor
    grad_norm: mtf.Tensor
    operations: list[mtf.Operation]


def _gradient_scale(norm: tf.Tensor, *, clip: bool) -> tf.Tensor:
    """Zero, which skips the update, if any gradient is not finite."""
    return tf.where_v2(tf.is_finite(norm), 1 / tf.maximum(norm, 1.0) if clip else 1.0, 0.0)


def build_update(loss: mtf.Tensor, recipe: Recipe) -> Update:
    """Every write waits for the global norm, and so for every gradient: none sees a weight that has already moved."""
    if recipe.optimizer not in _OPTIMIZERS:
        raise UserError(f"optimizer must be one of {', '.join(_OPTIMIZERS)}, not {quote(recipe.optimizer)}.")
    mesh = loss.mesh
    variables = list(filter(recipe.share_of_rate, mesh.graph.trainable_variables))
    gradients = mtf.gradients([loss], [var.value for var in variables])
    trained = [(var, gradient) for var, gradient in zip(variables, gradients, strict=True) if gradient is not None]
    if not trained:
        raise UserError(
            "the loss depends on no variable that may be trained. Check what is frozen or left out by size."
        )

    step = tf.train.get_or_create_global_step()
    learning_rate = learning_rate_at(step, recipe.learning_rate, recipe.num_train_steps, recipe.num_warmup_steps)
    shares = dict.fromkeys(map(recipe.share_of_rate, variables))
    rates = {share: mtf.import_tf_tensor(mesh, learning_rate * share, []) for share in shares}
    norm = global_norm([gradient for _, gradient in trained])
    (scale,) = kernel(_gradient_scale, [norm], [like(norm)], fuse=False, clip=recipe.clip_gradients)

    with tf.variable_scope(mesh.graph.captured_variable_scope):
        # Counted apart from the step, since a skipped step must not count.
        updates = variable(mesh, "optimizer/updates", [], tf.zeros_initializer(), trainable=False)
        count = updates + mtf.sign(scale)
        operations = [mtf.assign(updates, count)]
        for var, gradient in trained:
            decay = 0.0 if _NOT_DECAYED.search(var.name) else recipe.weight_decay_rate
            rate = rates[recipe.share_of_rate(var)]
            operations.append(_OPTIMIZERS[recipe.optimizer](var, gradient, rate, scale, count, decay))
    return Update(learning_rate, norm, operations)


def create_optimizer(
    loss: mtf.Tensor,
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int | None,
    max_optimized_variable_size: int | None = None,
    optimizer: str = "adam",
    clip_gradients: bool = True,
) -> tuple[tf.Tensor, list[mtf.Operation]]:
    """AdamW with warm-up, linear decay and clipping, over every trainable variable that `loss` depends on.

    Returns the learning rate and the mtf operations to lower and run. Add one to the global step after them.
    """
    recipe = Recipe(
        init_lr,
        num_train_steps,
        num_warmup_steps or 0,
        optimizer,
        clip_gradients=clip_gradients,
        max_optimized_variable_size=max_optimized_variable_size,
    )
    update = build_update(loss, recipe)
    return update.learning_rate, update.operations
