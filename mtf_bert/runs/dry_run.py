"""A workload's training step, built with no data, no weights and no run folder."""

from mtf_bert.compat import tf
from mtf_bert.config.heads import Head
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.layout.plan import Plan
from mtf_bert.optim.schedule import Recipe
from mtf_bert.planner.workload import Workload
from mtf_bert.sharding.backend import Backend
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tasks.self_supervised.adversarial import Adversarial
from mtf_bert.tasks.self_supervised.electra import Electra
from mtf_bert.tasks.self_supervised.masked_lm import MaskedLM
from mtf_bert.training.portable_step import PortableStep, write_step
from mtf_bert.training.program import Program
from mtf_bert.training.task import Task, all_features
from mtf_bert.training.task_graph import Batching

_OPTIMIZER_SETTINGS = ("optimizer", "split_optimizer_state", "split_weights", "freeze", "max_optimized_variable_size")


def _task(workload: Workload) -> Task:
    task: Task
    if workload.objective == "mlm":
        task = MaskedLM(workload.next_sentence)
    elif workload.objective == "electra":
        task = Electra(workload.generator_hidden_size)
    else:
        head = Head(workload.objective, tuple(map(str, range(workload.num_labels))))
        task = kind_of_head(head).task_class()("task", head)
    return Adversarial(task, workload.teacher_hidden_size) if workload.teacher_hidden_size else task


def program_of(workload: Workload, backend: Backend, folder: str = "") -> Program:
    settings = OptimizerSettings(**{name: getattr(workload, name) for name in _OPTIMIZER_SETTINGS})
    return Program(
        _task(workload),
        workload.config,
        backend,
        RunFolder(folder),
        Recipe(1e-4, 10, 1, settings, scales_loss=workload.precision == "float16", plan=backend.plan),
        precision=workload.precision,
        batching=Batching(workload.num_accumulation_steps),
        recompute=workload.recompute,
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
