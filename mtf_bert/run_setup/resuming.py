"""Checks what a launch changes of a run's settings, and chooses the checkpoint that it resumes from."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtf_bert import world
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.effects import Change
from mtf_bert.config.run import RunSettings
from mtf_bert.messages import UserError, printable, say, warn
from mtf_bert.run_setup.earlier import Difference
from mtf_bert.storage import checkpoints, files, logs, run_folder
from mtf_bert.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from mtf_bert.run_setup.request import Request

ANOTHER_FOLDER = "Choose another --output_dir, and pass this one as --init_checkpoint."
_CONFIG_KEYS_OF_TRAINING = ("dropout_prob", "moe_capacity_factor", "moe_loss_coef")


def _shown(value: Any) -> str:
    if value in (None, (), ""):
        return "none"
    return printable(",".join(map(str, value)) if isinstance(value, tuple) else str(value), 200)


def _from_to(change: Difference) -> str:
    return f"from {_shown(change.was)} to {_shown(change.now)}"


def refusal(change: Difference, path: str) -> UserError:
    return UserError(
        f"{change.label} can't change {_from_to(change)}, since the run in {path} has a checkpoint. {ANOTHER_FOLDER}"
    )


def check_fixed(run: "Request[Any]") -> None:
    """Refuses a change of any setting that is fixed once there is a checkpoint."""
    for change in run.changes:
        if change.setting.change in (Change.FIXED, None):
            raise refusal(change, run.folder.path)


def check_for_training(run: "Request[Any]") -> None:
    """Refuses the changes that only an evaluation could take."""
    before = type(run.settings)(**run.earlier.values)
    for change in run.changes:
        if change.setting.fixed_if and change.setting.fixed_if.applies(before, run.settings):
            raise refusal(change, run.folder.path)


@world.on_first
def has_stalled(folder: RunFolder, patience: int | None) -> bool:
    """Says whether early stopping has ended the run."""
    if not (patience and (best := folder.best())):
        return False
    later = [each for each in logs.entries(folder.file(run_folder.EVALUATIONS)) if each["step"] > best["step"]]
    digest = best.get("evaluated_on", {}).get("digest")
    return sum(each.get("evaluated_on", {}).get("digest") == digest for each in later) >= patience


def _why_finished(run: "Request[Any]", last_step: float) -> str | None:
    if run.first_step >= last_step:
        fix = "raise --num_train_steps"
        if getattr(run.settings, "single_pass", False):
            fix = f"pass --nosingle_pass and {fix}"
        return f"has finished, at step {run.first_step:,}. To train on, {fix}"
    # Other evaluations may find another best, and so let the run go on.
    scores_anew = any(change.setting.change is Change.FREE for change in run.changes)
    if not (run.asked_return or scores_anew) and has_stalled(run.folder, run.settings.early_stopping_patience):
        return f"stopped early, at step {run.first_step:,}. To train on, raise --early_stopping_patience"
    return None


def check_takes_effect(run: "Request[Any]", last_step: float, config: BertConfig | None = None) -> None:
    """Refuses the changes that need a training step, if the run has none left to take."""
    if not (run.saved_step and (reason := _why_finished(run, last_step))):
        return

    def needs_a_step(change: Difference) -> bool:
        if change.setting.change is Change.LENGTH:
            ends_here = last_step == run.first_step and change.now < (change.was or math.inf)
            # The run's first command is still good after a later one has trained on.
            return not (ends_here or any(each.get(change.setting.name) == change.now for each in run.earlier.launches))
        if change.setting.change is Change.SAME_EXAMPLES:  # fine-tuning compares the examples themselves
            return "train_digest" not in run.description
        return change.setting.change in (Change.NEXT_STEP, Change.NEXT_STEP_OR_EVAL)

    changed = [f"{change.label} {_from_to(change)}" for change in run.changes if needs_a_step(change)]
    for key, value in config.to_dict().items() if config else ():
        if key.endswith(_CONFIG_KEYS_OF_TRAINING) and value != run.earlier.config.get(key, value):
            changed.append(f"{key} in --bert_config_file")
    if changed:
        raise UserError(
            f"changing {' and '.join(changed)} has no effect: the run in {run.folder.path} {reason}. "
            "To train anew, choose another --output_dir."
        )


def check_without_training(run: "Request[Any]") -> None:
    """Refuses the changes that need a training step, in a launch that only evaluates or predicts."""
    for change in run.changes:
        if change.setting.change is Change.NEXT_STEP:
            raise UserError(
                f"changing {change.label} {_from_to(change)} has no effect, since this launch does not train. "
                "Leave it out."
            )


def other_examples(run: "Request[Any]") -> UserError:
    """Returns the error for training examples that are not those of the run, with the settings that may be why."""
    kinds = (Change.SAME_EXAMPLES, Change.NEXT_STEP_OR_EVAL)
    suspects = [f"{each.label} {_from_to(each)}" for each in run.changes if each.setting.change in kinds]
    cause = f"This launch changes {' and '.join(suspects)}." if suspects else "Its training data has changed."
    return UserError(f"the run in {run.folder.path} was trained on other examples. {cause}\n{ANOTHER_FOLDER}")


def is_own_source(source: str, folder: RunFolder, step: int, first: str | None) -> bool:
    """Says whether --init_checkpoint names what the run began with, or the checkpoint that it resumes from."""
    own = [folder.path, folder.file("latest"), folder.checkpoint(step)]
    if first:
        own.append(first)
    return files.absolute(source) in map(files.absolute, own)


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

    processes = world.current()
    for step in reversed(checkpoints.steps_saved(folder)):
        if step <= at_most:
            if all(world.all_gather("checksums", is_whole(folder.checkpoint(step), processes.index, processes.size))):
                return step
            warn(f"the checkpoint {folder.checkpoint(step)} is damaged. Trying the one before it.")
    raise UserError(f"{folder.path} has no whole checkpoint. Restore one from a copy, or choose another --output_dir.")
