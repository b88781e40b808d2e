"""The `model_fn` of any task, for an Estimator."""

from collections.abc import Callable, Mapping
from typing import Any

from mtf_bert.backends.placement import describe_variables
from mtf_bert.backends.tpu import TpuBackend
from mtf_bert.compat import mtf, tf
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.executors.checkpointer import Checkpointer
from mtf_bert.executors.estimator_hooks import CheckpointHook, FrozenWeightsHook, MetricsQueue
from mtf_bert.executors.program import Program
from mtf_bert.graph.training_step import TrainingStep
from mtf_bert.weights.warm_start import feed

Modes = tf.estimator.ModeKeys


Watcher = Callable[[MetricsQueue, CheckpointHook], tf.train.SessionRunHook]


def make_model_fn(program: Program, watcher: Watcher | None = None) -> Callable[..., Any]:
    """On a TPU, `watcher` makes the hook that gets each step's metrics, and may save."""

    def model_fn(features: Features, labels: None, mode: str, params: Mapping[str, Any]) -> Any:
        step = _Specs(program, features, mode, params)
        if mode == Modes.TRAIN:
            return step.train(watcher)
        return step.evaluate() if mode == Modes.EVAL else step.predict()

    return model_fn


class _Specs(TrainingStep):
    """Makes a step's `EstimatorSpec` for each mode."""

    def __init__(self, program: Program, features: Features, mode: str, params: Mapping[str, Any]) -> None:
        mesh_impl, placer = program.backend.mesh_impl(params), program.backend.variable_placer(params)
        super().__init__(program.step(mode == Modes.TRAIN), features, mesh_impl, placer)
        self._program = program
        self._features, self._mode, self._is_on_tpu = features, mode, isinstance(program.backend, TpuBackend)

    def _scaffold(self) -> tf.train.Scaffold:
        wanted = self.wanted_weights()
        masters = {**wanted.variables, **wanted.state}

        def load(_: tf.train.Scaffold, session: tf.Session) -> None:
            """Loads the first weights, and draws only the others. It runs only where there is no checkpoint."""
            readers = self._program.first_weights(wanted, lambda name: session.run(masters[name].initial_value))
            loaded = {masters[name].op for name in readers}
            variables = session.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            session.run([each.initializer for each in variables if each.op not in loaded])
            feed(session, masters, readers)

        with mtf.utils.outside_all_rewrites():
            ready = tf.constant([], tf.string)  # the default asks every variable, in a graph as large as the model's
            saver = tf.train.Saver([x for x in tf.global_variables() if x.op.name not in wanted.frozen], sharded=True)
            return tf.train.Scaffold(
                tf.no_op(), init_fn=load, saver=saver, ready_op=ready, ready_for_local_init_op=ready
            )

    def _restoring(self, lowering: mtf.Lowering) -> list[tf.train.SessionRunHook]:
        wanted, base = self.wanted_weights(), self._program.base_weights()
        return [
            FrozenWeightsHook(wanted.variables, {x: base[x].read for x in wanted.frozen}),
            mtf.MtfRestoreHook(lowering),
        ]

    def train(self, watcher: Watcher | None) -> Any:
        program, (lowering, metrics, train_op) = self._program, self.lower_training(self._features)
        scaffold, loss, on_tpu = self._scaffold(), metrics["loss"], {}
        program.record_training_step(describe_variables(lowering), self.flops())
        with mtf.utils.outside_all_rewrites():
            listener = mtf.MtfCheckpointSaverListener(lowering)
            checkpointer = Checkpointer(program.folder, program.keeping)
            saving = CheckpointHook(program.folder, checkpointer, scaffold.saver, listener)
            hooks = [*self._restoring(lowering), saving]
            if watcher:
                queue = MetricsQueue(metrics, program.backend.host)
                hooks.append(watcher(queue, saving))
                on_tpu["host_call"] = queue.host_call
        if watcher:  # Estimator stops at a loss that is not finite. Such a step was skipped, and the monitor judges it.
            loss = tf.where_v2(tf.is_finite(loss), loss, 0.0)
        return self._spec(scaffold, loss=loss, train_op=train_op, training_hooks=hooks, **on_tpu)

    def evaluate(self) -> Any:
        """Averages each loss over all batches, for `Estimator.evaluate`.

        Other metrics come from `predict`'s outputs.
        """
        losses = self.result.losses
        weights = {name: loss.weight for name, loss in losses.items()}
        means = self._means({name: loss.total for name, loss in losses.items()}, weights)
        lowering, values = self.lower(means | {f"{name}_weight": weight for name, weight in weights.items()})

        def metrics(**on_host: tf.Tensor) -> dict[str, Any]:
            return {name: tf.metrics.mean(on_host[name], on_host[f"{name}_weight"]) for name in losses}

        how = {"eval_metrics": (metrics, values)} if self._is_on_tpu else {"eval_metric_ops": metrics(**values)}
        return self._spec(self._scaffold(), loss=values["loss"], evaluation_hooks=self._restoring(lowering), **how)

    def predict(self) -> Any:
        lowering, outputs = self.lower(self.result.outputs)
        outputs[IS_REAL] = self._features[IS_REAL]
        return self._spec(self._scaffold(), predictions=outputs, prediction_hooks=self._restoring(lowering))

    def _spec(self, scaffold: tf.train.Scaffold, **parts: Any) -> Any:
        if self._is_on_tpu:
            return tf.estimator.tpu.TPUEstimatorSpec(self._mode, scaffold_fn=lambda: scaffold, **parts)
        return tf.estimator.EstimatorSpec(self._mode, scaffold=scaffold, **parts)
