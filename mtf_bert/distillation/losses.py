"""What a student trains on: its distance from the teacher, plus its own task's loss on the rows that have labels."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.graph.context import Context, Inputs
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Task, TaskOutput
from mtf_bert.model.pooling import WIDTH, normalized, text_vectors
from mtf_bert.tasks.head_task import HeadTask

TEACHER, IS_LABELLED = "teacher", "is_labelled"
_DROPOUTS = ("layer_output_dropout_prob", "attention_probs_dropout_prob", "feedforward_intermediate_dropout_prob")
_PROJECTION_RATE = 10.0  # it starts from random weights, and the encoder doesn't


def divergence(teacher: mtf.Tensor, student: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """Returns the KL divergence of the student's softmax along `dim` from the teacher's."""
    wanted, found = mtf.log_softmax(teacher, dim), mtf.log_softmax(student, dim)
    return mtf.reduce_sum(mtf.exp(wanted) * (wanted - found), reduced_dim=dim)


@dataclass
class Imitation(Task):
    """Wraps the student's own task. Each row has the teacher's outputs as the feature `teacher`."""

    task: HeadTask
    temperature: float
    label_weight: float
    """0 if no row has a label."""

    @abc.abstractmethod
    def teacher_dims(self) -> tuple[str, ...]:
        """Returns the dimensions of the teacher's outputs, after the batch."""

    @abc.abstractmethod
    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        """Compares the outputs of the student's task with the teacher's."""

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**self.task.features(), TEACHER: self.teacher_dims(), IS_LABELLED: ()}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        own = self.task.build({**inputs, "is_real": inputs["is_real"] * inputs[IS_LABELLED]}, context)
        losses = {"teacher_loss": self.teacher_loss(own.outputs, inputs)}
        if self.label_weight:
            (labels,) = own.losses.values()
            losses["label_loss"] = self.label_loss(labels, losses["teacher_loss"])
        return TaskOutput(losses)

    def label_loss(self, labels: Loss, teacher: Loss) -> Loss:
        """Averages over the rows without labels too, so that a label counts the same however few its batch has."""
        return Loss(labels.total, teacher.weight, self.label_weight)

    def softened(self, teacher: mtf.Tensor, student: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
        """The square makes up for the temperature's smaller gradients (Hinton et al., 2015)."""
        return divergence(teacher / self.temperature, student / self.temperature, dim) * self.temperature**2


class ClassImitation(Imitation):
    def teacher_dims(self) -> tuple[str, ...]:
        return (f"{self.task.name}_labels",)

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        teacher, student, labels = inputs[TEACHER], outputs["logits"], inputs[TEACHER].shape.dims[1]
        if self.task.head.kind == "classification":
            return Loss.of(self.softened(teacher, student, labels), inputs["is_real"])
        if self.task.head.kind == "multilabel":
            teacher, student = teacher / self.temperature, student / self.temperature
            wanted = mtf.sigmoid(teacher)
            losses = ops.binary_cross_entropy(student, wanted) - ops.binary_cross_entropy(teacher, wanted)
            losses *= self.temperature**2
        else:
            losses = mtf.square(student - teacher)
        return Loss.of(mtf.reduce_mean(losses, reduced_dim=labels), inputs["is_real"])


class TagImitation(Imitation):
    def teacher_dims(self) -> tuple[str, ...]:
        return "seq", f"{self.task.name}_tags"

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        losses = self.softened(inputs[TEACHER], outputs["logits"], inputs[TEACHER].shape.dims[2])
        return Loss.of(losses, inputs["tag_weights"] * inputs["is_real"])


class SpanImitation(Imitation):
    def teacher_dims(self) -> tuple[str, ...]:
        return "seq", "ends"

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        _, seq, ends = inputs[TEACHER].shape.dims
        padding = (1.0 - mtf.to_float(inputs["input_mask"])) * ops.MASKED * self.temperature
        losses = self.softened(inputs[TEACHER] + padding, outputs["logits"] + padding, seq)
        return Loss.of(mtf.reduce_mean(losses, reduced_dim=ends), inputs["is_real"])


class _SearchImitation(Imitation):
    """A row has several texts, and either every row has a label or none has."""

    def label_loss(self, labels: Loss, teacher: Loss) -> Loss:
        return labels._replace(scale=self.label_weight)

    def is_present(self, inputs: Inputs) -> mtf.Tensor:
        return mtf.to_float(mtf.sign(inputs["lengths"]))

    def at_widths(self, vectors: mtf.Tensor) -> list[mtf.Tensor]:
        """Returns the vectors, and their starts at each of --matryoshka_dimensions."""
        asked = {int(each) for each in self.task.settings.matryoshka_dimensions} - {vectors.shape.dims[-1].size}
        return [vectors, *(mtf.slice(vectors, 0, width, WIDTH) for width in sorted(asked))]


class ScoreImitation(_SearchImitation):
    """A reranker learns the scores themselves, so that a threshold on them still holds."""

    def teacher_dims(self) -> tuple[str, ...]:
        return ("texts",)

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        errors = (outputs["logits"] - inputs[TEACHER]) * self.is_present(inputs)
        return Loss.of(mtf.square(errors), self.is_present(inputs) * inputs["is_real"])


class OrderImitation(_SearchImitation):
    """An embedder learns a reranker's distribution over each query's passages. Its own temperature is its scale."""

    def teacher_dims(self) -> tuple[str, ...]:
        return ("texts",)

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        shape = inputs[TEACHER].shape
        is_query = mtf.one_hot(mtf.constant(inputs[TEACHER].mesh, 0, dtype=inputs["lengths"].dtype), shape.dims[1])
        left_out = (1.0 - self.is_present(inputs) * (1.0 - is_query)) * ops.MASKED
        losses = []
        for vectors in map(normalized, self.at_widths(outputs["vector"])):
            query = mtf.reduce_sum(vectors * is_query, reduced_dim=shape.dims[1])
            logits = mtf.reduce_sum(vectors * query, output_shape=shape) * self.task.settings.similarity_scale
            losses.append(divergence(inputs[TEACHER] / self.temperature + left_out, logits + left_out, shape.dims[1]))
        return Loss.of(mtf.add_n(losses), inputs["is_real"])


@dataclass
class VectorImitation(_SearchImitation):
    """The squared distance from the teacher's vector, over that one's squared length."""

    has_pairs: bool
    """Whether a row has the texts of a labelled example, or just one."""
    projection: str | None
    """Scope of a layer that is there to reach the teacher's width."""

    def teacher_dims(self) -> tuple[str, ...]:
        return ("texts", WIDTH) if self.has_pairs else (WIDTH,)

    def parameter_groups(self) -> Mapping[str, float]:
        return {f"^{self.projection}/": _PROJECTION_RATE} if self.projection else {}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        if self.has_pairs:
            return super().build(inputs, context)
        assert self.task.head.embedder
        # Dropout would only blur a fit to exact vectors.
        config = context.config.replace(**dict.fromkeys(_DROPOUTS, 0.0))
        vectors = text_vectors(context.encoder(inputs, config=config), self.task.head.embedder, inputs["ranks"])
        return TaskOutput({"teacher_loss": self.teacher_loss({"vector": vectors}, inputs)})

    def teacher_loss(self, outputs: Mapping[str, mtf.Tensor], inputs: Inputs) -> Loss:
        assert self.task.head.embedder
        weights = self.is_present(inputs) * inputs["is_real"] if self.has_pairs else inputs["is_real"]
        losses = []
        for teacher, student in zip(self.at_widths(inputs[TEACHER]), self.at_widths(outputs["vector"]), strict=True):
            if self.task.head.embedder.normalizes:
                teacher, student = normalized(teacher), normalized(student)
            distance, length = (
                mtf.reduce_sum(mtf.square(x), output_shape=weights.shape) for x in (student - teacher, teacher)
            )
            losses.append(distance / (length + mtf.to_float(mtf.equal(length, 0.0))))
        return Loss.of(mtf.add_n(losses), weights)
