"""A small teacher picks the positions to mask, and learns by REINFORCE to pick those that the student gets wrong."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.derived import teacher_config
from mtf_bert.data.masking import TEACHER_FEATURES
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.tasks.self_supervised.masked_lm import weighted_means
from mtf_bert.training.context import Context, Inputs
from mtf_bert.training.task import Loss, Outputs, Task, TaskOutput

SCOPE = "teacher"
_WIDEST_SCORE = 2.0  # no token becomes over e^4 times as likely as another, so the student still meets them all


def _highest(scores: tf.Tensor, *, count: int) -> tf.Tensor:
    return tf.math.top_k(scores, count).indices


@dataclass
class Adversarial(Task):
    """Trains the student on the positions that the teacher masks.

    Evaluation masks uniformly, so that runs are comparable, and also reports the loss at the teacher's positions.
    """

    student: Task
    teacher_hidden_size: float = 0.25

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**self.student.features(), **TEACHER_FEATURES}

    def _scores(self, inputs: Inputs, context: Context) -> mtf.Tensor:
        config, one = teacher_config(context.config, self.teacher_hidden_size), mtf.Dimension("score", 1)
        teacher = context.encoder({**inputs, "input_ids": inputs["original_ids"]}, SCOPE, config)
        with tf.variable_scope(SCOPE):
            scores = context.head(teacher, teacher.get_sequence_output(), one, "positions", dropout=False)
        scores = _WIDEST_SCORE * mtf.tanh(mtf.reduce_sum(scores, reduced_dim=one) / _WIDEST_SCORE)
        return scores * inputs["is_taught"] + (1.0 - inputs["is_candidate"]) * ops.MASKED

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        original, weights = inputs["original_ids"], inputs["masked_lm_weights"]
        seq, scores = original.shape.dims[1], self._scores(inputs, context)
        # The highest of scores with Gumbel noise are a draw without replacement from their softmax.
        noisy, count = scores + inputs["gumbel_noise"], weights.shape.dims[1].size
        (positions,) = kernel(
            _highest, [noisy], [like(inputs["masked_lm_positions"])], whole=[seq], fuse=False, count=count
        )
        picked = {
            "input_ids": ops.put(original, positions, ops.lookup(inputs["shown_ids"], positions, seq), weights),
            "masked_lm_positions": positions,
            "masked_lm_ids": ops.lookup(original, positions, seq),
        }
        taught = self.student.build({**inputs, **picked}, context)
        student_losses = mtf.stop_gradient(taught.outputs["masked_lm_loss"])
        if not context.is_training:
            uniform = self.student.build(inputs, context)
            return TaskOutput(uniform.losses, {**uniform.outputs, "teacher_masked_lm_loss": student_losses})

        weights *= inputs["is_taught"] * inputs["is_real"]
        rewards = student_losses - context.running_mean("teacher_masked_lm_loss")
        log_chances = ops.lookup(mtf.log_softmax(scores, seq), positions, seq)
        return TaskOutput(
            {**taught.losses, "teacher_loss": Loss.of(-log_chances * rewards, weights)},
            figures={
                "teacher_masked_lm_loss": Loss.of(student_losses, weights),
                "teacher_reward": Loss.of(rewards, weights),
            },
        )

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        at_picks = {"teacher_masked_lm_loss": outputs["teacher_masked_lm_loss"]}
        return {**self.student.metrics(outputs), **weighted_means(at_picks, outputs["masked_lm_weights"])}
