"""Checks which settings may change when a run resumes, and chooses the checkpoint that it resumes from."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.run import RunSettings
from mtf_bert.messages import UserError, say, warn
from mtf_bert.storage import checkpoints
from mtf_bert.storage.run_folder import RunFolder

ANOTHER_FOLDER = "Choose another --output_dir, and pass this one as --init_checkpoint."


def _fixed(settings: Any) -> dict[str, Any]:
    """Returns the settings that decide which variables a checkpoint has, or which examples a single pass has left."""
    values = vars(settings)
    names = ["optimizer", "max_optimized_variable_size", "freeze", "objective"]
    names += ["generator_hidden_size"] * (values.get("objective") == "electra")
    names += ["teacher_hidden_size"] * getattr(settings, "has_teacher", False)
    names += ["train_batch_size", "seed", "shuffle_size"] * values.get("single_pass", False)
    return {name: values.get(name) for name in names} | {
        "precision": settings.precision == "float16",
        "masking_strategy": getattr(settings, "has_teacher", False),
    }


def refusal(name: str, was: Any, asked: Any, path: str) -> UserError:
    was, asked = (
        "none" if each in (None, ()) else ",".join(each) if type(each) is tuple else each for each in (was, asked)
    )
    return UserError(f"--{name} can't change from {was} to {asked} when the run in {path} resumes. {ANOTHER_FOLDER}")


def check_changes(before: Any, now: Any, path: str) -> None:
    after = _fixed(now)
    for name, value in _fixed(before).items():
        if after.get(name, value) != value:
            raise refusal(name, getattr(before, name), getattr(now, name), path)
    if now.train_batch_size != before.train_batch_size:
        warn("another --train_batch_size moves the run's place in its data, which is the step times the batch size.")


def asked_return(settings: RunSettings, folder: RunFolder, earlier: list[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Returns the rollback to an earlier step that the flags ask for, unless it has already been made."""
    step, steps = settings.resume_from_step, checkpoints.steps_saved(folder)
    if step is None:
        if settings.skip_batches:
            raise UserError("--skip_batches needs --resume_from_step, the step after which to leave them out.")
        return None
    asked = {"step": step, **{key: getattr(settings, key) for key in ("skip_batches", "learning_rate", "seed")}}
    if asked in earlier[-1:]:  # so that a scheduler may run the same command again
        say(f"The run has already gone back to step {step:,} with these settings.")
        return None
    if step not in steps:
        held = f"It has those of steps {', '.join(map(str, steps[-12:]))}" if steps else "It has none"
        raise UserError(f"--resume_from_step: {folder.path} has no checkpoint of step {step}. {held}.")
    return asked


def newest_whole_step(folder: RunFolder, at_most: int) -> int:
    from mtf_bert.weights.checkpoint import is_whole

    for step in reversed(checkpoints.steps_saved(folder)):
        if step <= at_most:
            if is_whole(folder.checkpoint(step)):
                return step
            warn(f"the checkpoint {folder.checkpoint(step)} is damaged. Trying the one before it.")
    raise UserError(f"{folder.path} has no whole checkpoint. Restore one from a copy, or choose another --output_dir.")
