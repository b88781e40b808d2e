"""Training and evaluation in turn, on any runner."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from mtf_bert.compat import tf
from mtf_bert.data.stream import IS_REAL
from mtf_bert.messages import UserError
from mtf_bert.ops.lookup import BAD_INPUT
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.training.task import Outputs


def all_outputs(runner: Runner, feed: Feed, batch_count: int | None = None) -> Outputs:
    """The outputs of every example, once each."""
    computed = tqdm(runner.outputs(feed), "predicting", batch_count, leave=False, unit="batch", delay=5, disable=None)
    batches = [{name: rows[batch[IS_REAL] > 0] for name, rows in batch.items()} for batch in computed]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0] if name != IS_REAL}


def evaluate(runner: Runner, feed: Feed) -> dict[str, float]:
    program = runner.program
    results = {name: float(value) for name, value in program.task.metrics(all_outputs(runner, feed)).items()}
    if program.monitor:
        program.monitor.record_evaluation(results, program.folder.saved_step())
    return results


def train_and_evaluate(
    runner: Runner, train: Feed | None, evaluation: Feed | None, steps_per_eval: int
) -> dict[str, float]:
    """Returns the results of the last evaluation."""
    step, last_step = runner.program.folder.saved_step(), runner.program.recipe.num_train_steps
    while train and step < last_step:
        step = min((step // steps_per_eval + 1) * steps_per_eval, last_step) if evaluation else last_step
        runner.train(train, step)
        if evaluation and step < last_step:
            evaluate(runner, evaluation)
    return evaluate(runner, evaluation) if evaluation else {}


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn TensorFlow's errors about the user's files and machine into short messages."""
    try:
        yield
    except tf.errors.OpError as error:
        if found := re.search(f"{BAD_INPUT}(.*?\\.)\\]", error.message):
            raise UserError(f"{found[1]} Use the vocabulary and the config that the data was made for.") from None
        lines = re.sub(r"\{\{.*?\}\}|Error in user-defined function.*?: ", "", error.message).strip().splitlines()
        cause = next((line for line in reversed(lines) if "Restoring" not in line and line[:1].isalnum()), "")
        cause = lines[0].strip() if lines and "Restoring" not in lines[0] else cause
        if isinstance(error, tf.errors.DataLossError):
            raise UserError(f"a record file or a checkpoint is damaged ({cause}). Copy or build it again.") from None
        if isinstance(error, tf.errors.ResourceExhaustedError):
            fix = "Free some disk space." if "space" in cause else "Try a smaller batch, or split the model further."
            raise UserError(f"out of room ({cause}). {fix}") from None
        if missing := re.search(r"Key (\S+) not found in checkpoint", error.message):
            raise UserError(
                f"the run's checkpoint has no {missing[1]}, so it was made for another task. "
                "Choose another --output_dir, and pass this one as --init_checkpoint."
            ) from None
        if isinstance(error, tf.errors.NotFoundError | tf.errors.PermissionDeniedError):
            raise UserError(f"can't use a file ({cause}). Every machine must be able to reach it.") from None
        if "Key:" in error.message or "Could not parse example" in error.message:
            raise UserError(f"a record is not like the others ({cause}). Build all records the same way.") from None
        raise
