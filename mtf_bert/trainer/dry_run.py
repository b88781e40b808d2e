"""A workload's training step, built with no data, no weights and no run folder."""

from mtf_bert.backends.backend import Backend
from mtf_bert.compat import tf
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.executors.portable_step import PortableStep, write_step
from mtf_bert.executors.program import Program
from mtf_bert.graph.task import Task, all_features
from mtf_bert.graph.task_graph import Batching
from mtf_bert.layout.plan import Plan
from mtf_bert.optim.schedule import Recipe
from mtf_bert.planner.workload import Workload
from mtf_bert.storage.run_folder import RunFolder


def program_of(workload: Workload, backend: Backend, folder: str = "") -> Program:
    assert isinstance(workload.task, Task)
    settings = workload.optimizer_settings
    return Program(
        workload.task,
        workload.config,
        backend,
        RunFolder(folder),
        Recipe(1e-4, 10, 1, settings, scales_loss=workload.precision == "float16", plan=backend.plan),
        precision=workload.precision,
        batching=Batching(workload.num_accumulation_steps),
        recompute=workload.recompute,
        lora=workload.lora,
    )


def placeholders(task: Task, workload: Workload) -> Features:
    """Returns a stand-in for each feature of a whole batch."""
    sizes = {"seq": workload.max_seq_length, "predictions": workload.max_predictions_per_seq}
    features = {}
    for name, dims in (all_features(task) | {IS_REAL: ()}).items():
        is_float = name.startswith("is_") or name.endswith(("_weights", "_noise"))
        shape = [workload.train_batch_size, *map(sizes.get, dims)]
        features[name] = tf.placeholder(tf.float32 if is_float else tf.int32, shape)
    return features


def portable_step(workload: Workload, plan: Plan) -> PortableStep:
    """Returns what every processor would run on the workload's platform."""
    assert workload.platform
    program = program_of(workload, Backend(plan, []))
    with tf.Graph().as_default():
        return write_step(program.step(True), placeholders(program.task, workload), workload.target)
