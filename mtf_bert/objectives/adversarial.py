"""A small teacher picks the positions to mask, and learns by REINFORCE to pick those that the student gets wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import MASKED
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.training import LOWEST
from mtf_bert.data.features import TEACHER_FEATURES
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.objectives.masked_lm import weighted_means
from mtf_bert.objectives.objective import Objective
from mtf_bert.plain import heads
from mtf_bert.plain.trace import Trace

if TYPE_CHECKING:
    from mtf_bert.compat import mtf, tf
    from mtf_bert.graph.context import Context, Inputs

_TEACHER, _MOST_BLOCKS = "teacher", 2
_WIDEST_SCORE = 2.0  # no token becomes over e^4 times as likely as another, so the student still meets them all


def _highest(scores: tf.Tensor, *, count: int) -> tf.Tensor:
    from mtf_bert.compat import tf

    return tf.math.top_k(scores, count).indices


class TeacherSettings(NamedTuple):
    hidden_size: float
    learning_rate: float


@dataclass
class Adversarial(Objective):
    """Trains the student on the positions that the teacher masks.

    Evaluation masks uniformly, so that runs are comparable, and also reports the loss at the teacher's positions.
    """

    student: Objective

    def extra_encoders(self, config: BertConfig) -> Sequence[ExtraEncoder]:
        without_dropout = {key: 0.0 for key in config.to_dict() if key.endswith("dropout_prob")}
        small = config.narrowed(self.settings.hidden_size).replace(
            num_blocks=min(config.num_blocks, _MOST_BLOCKS), head_transform=False, **without_dropout
        )
        teacher = ExtraEncoder(
            _TEACHER, small, learning_rate=self.settings.learning_rate, size_flag="--teacher_hidden_size"
        )
        return [*self.student.extra_encoders(config), teacher]

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**self.student.features(), **TEACHER_FEATURES}

    def _scores(self, inputs: Inputs, context: Context) -> mtf.Tensor:
        from mtf_bert.compat import mtf

        teacher = context.encoder({**inputs, "input_ids": inputs["original_ids"]}, _TEACHER)
        one = mtf.Dimension("score", 1)
        scores = context.head(teacher, teacher.get_sequence_output(), one, "positions", dropout=False)
        scores = _WIDEST_SCORE * mtf.tanh(mtf.reduce_sum(scores, reduced_dim=one) / _WIDEST_SCORE)
        return scores * inputs["is_taught"] + (1.0 - inputs["is_candidate"]) * MASKED

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf
        from mtf_bert.ops.kernel import kernel, like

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

    def outline(self, trace: Trace) -> None:
        teacher = trace.encoder(_TEACHER)
        trace.loss(heads.head_logits(teacher, teacher.states, 1, "positions"))
        self.student.outline(trace)

    def metric_directions(self) -> Mapping[str, str]:
        return {**self.student.metric_directions(), "teacher_masked_lm_loss": LOWEST}

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        at_picks = {"teacher_masked_lm_loss": outputs["teacher_masked_lm_loss"]}
        return {**self.student.metrics(outputs), **weighted_means(at_picks, outputs["masked_lm_weights"])}
