"""One step of a task, as every backend computes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.graph.task_graph import TaskGraph
from mtf_bert.model.bert_model import weighted_mean
from mtf_bert.ops.exchange import reduced_together
from mtf_bert.optim.update import Optimizer

_DECAY = 0.9  # of a task's running means, each step


class TrainingStep(TaskGraph):
    def __init__(self, definition: StepDefinition, features: Features, mesh_impl: Any, placer: Any = None) -> None:
        super().__init__(definition.task, features, definition.settings, mesh_impl, definition.batching, placer)
        self._definition = definition

    def _means(self, totals: Mapping[str, mtf.Tensor], weights: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
        """Returns each mean by its name, and the task's total `loss`."""
        means = {name: weighted_mean(total, weights[name]) for name, total in totals.items()}
        return means | {"loss": mtf.add_n([means[name] * loss.scale for name, loss in self.result.losses.items()])}

    def _norm_limit(self) -> mtf.Tensor | None:
        """Returns the factor by which class weights lengthen this step's gradient: their root mean square.

        Clipping to 1 would shrink just the steps that hold a rare class, and so undo its weight.
        """
        squares = self._context.squared_loss_weights
        if not squares:
            return None
        sums = reduced_together(self._micro.summed([x for each in squares for x in (each.total, each.weight)]))
        # A task without class weights, or without an example in this step, counts as 1.
        means = [
            weighted_mean(total, count) + mtf.to_float(mtf.equal(count, 0.0))
            for total, count in zip(sums[::2], sums[1::2], strict=True)
        ]
        tasks = len(self.result.losses)
        return mtf.sqrt((mtf.add_n(means) + float(tasks - len(means))) / tasks)

    def lower_training(self, features: Features) -> tuple[mtf.Lowering, Features, tf.Operation]:
        """Returns the lowering of a step for a session, all its metrics, and the operation that takes it."""
        lowering, metrics, writes = self.lower_update()
        tokens = tf.reduce_sum(tf.cast(features["input_mask"], tf.float32) * features[IS_REAL][:, None])
        metrics |= {"real_token_share": tokens / self.positions, "tokens": tokens}
        metrics["examples"] = tf.reduce_sum(features[IS_REAL])
        # The step moves last, after everything that reads it.
        with tf.control_dependencies([*writes, *metrics.values()]):
            return lowering, metrics, tf.train.get_global_step().assign_add(1, read_value=False)

    def lower_update(self) -> tuple[mtf.Lowering, Features, list[tf.Operation]]:
        """Returns the lowering of a training step, the figures to log, and the operations that write variables."""
        micro, pairs = self._micro, {**self.result.losses, **self.result.figures}
        recipe, task = self._definition.recipe, self._definition.task
        assert recipe
        # The whole batch's weights come first, so that the micro-batches' gradients have only to be added.
        weights = dict(
            zip(pairs, reduced_together(micro.summed([pair.weight for pair in pairs.values()])), strict=True)
        )
        extras = [encoder.get_extra_loss() for encoder in self._context.encoders.values()]
        extra = mtf.add_n([mtf.constant(self._mesh, 0.0), *extras]) / micro.count
        share = self._means({name: pair.total for name, pair in pairs.items()}, weights)["loss"] + extra
        optimizer = Optimizer(
            share, replace(recipe, groups=task.parameter_groups(), extra_encoders=self._extra_encoders)
        )
        extra, *sums = micro.summed([extra, *(pair.total for pair in pairs.values()), *optimizer.gradients])

        extra, *summed = reduced_together([extra, *sums[: len(pairs)]])
        totals = dict(zip(pairs, summed, strict=True))
        figures = self._means(totals, weights)
        figures["loss"] += extra
        update = optimizer.apply(sums[len(pairs) :], figures["loss"], self._norm_limit())
        operations = list(update.operations)
        for name, running in self._context.running_totals.items():
            for old, new in zip(running, (totals[name], weights[name]), strict=True):
                operations.append(mtf.assign(old, mtf.where(mtf.greater(update.is_taken, 0), _DECAY * old + new, old)))
        lowering, lowered = self.lower(figures | update.figures | {"is_taken": update.is_taken}, operations)
        lowered["learning_rate"] = update.learning_rate
        return lowering, lowered, list(map(lowering.lowered_operation, operations))
