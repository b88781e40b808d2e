"""Dynamic loss scaling (Micikevicius et al., 2018), which keeps small gradients within float16's range."""

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.ops.variables import state

FIRST_SCALE, LOWEST_SCALE, HIGHEST_SCALE = 2.0**15, 1.0, 2.0**24
STEPS_TO_GROW = 1000


def _next(scale: tf.Tensor, streak: tf.Tensor, is_finite: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    streak = (streak + 1) * is_finite
    grows = streak >= STEPS_TO_GROW
    factor = tf.where_v2(is_finite > 0, tf.where_v2(grows, 2.0, 1.0), 0.5)
    return tf.clip_by_value(scale * factor, LOWEST_SCALE, HIGHEST_SCALE), tf.where_v2(grows, 0.0, streak)


class LossScale:
    def __init__(self, mesh: mtf.Mesh) -> None:
        self.value = state(mesh, "optimizer/loss_scale", [], tf.constant_initializer(FIRST_SCALE))
        self._streak = state(mesh, "optimizer/finite_steps", [], tf.zeros_initializer())

    def adjust(self, is_finite: mtf.Tensor) -> mtf.Operation:
        present = [self.value, self._streak]
        following = kernel(_next, [*present, is_finite], list(map(like, present)), fuse=False)
        return mtf.Assign([each.operation for each in present], following)
