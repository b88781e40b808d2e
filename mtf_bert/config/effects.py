"""What a setting of a training run declares: when it has an effect, and what a change of it does."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple


class Change(enum.Enum):
    """What another value does to a run that has a checkpoint. Each value is its text in the settings reference."""

    LAUNCH = "Not stored"
    FREE = "Free"
    NEXT_STEP = "From the next step"
    NEXT_STEP_OR_EVAL = "From the next step, or for one evaluation"
    LENGTH = "Moves the end"
    SAME_EXAMPLES = "If the training examples stay the same"
    SAME_MODEL = "If the model stays the same"
    FIXED = "Refused"


class FixedIf(NamedTuple):
    """Those changes of a setting that training refuses, though it takes others."""

    words: str
    applies: Callable[[Any, Any], bool]
    """Takes the stored settings and the new ones."""


@dataclass(frozen=True)
class Facts:
    """What is known of a launch, or of one of its tasks. What is not yet known defaults to meeting every need."""

    settings: Any
    backend: str
    trains: bool = True
    evaluates: bool = True
    predicts: bool = True
    steps: range | None = None
    """The steps that the launch takes."""
    builds_records: bool = True
    learns_vocabulary: bool = True
    draws_masks: bool = True
    can_start_locally: bool = True
    has_own_task: bool = False
    has_several_tasks: bool = True
    has_dev_set: bool = False
    kind: str | None = None
    """The name of the task's kind."""
    head: Any = None
    is_benchmark: bool = True
    columns: Collection[str] | None = None
    """The settings that name columns which the task's reader follows."""


@dataclass(frozen=True)
class Need:
    """A condition without which a setting has no effect, and so is refused."""

    words: str
    """Completes "it needs ..."."""
    holds: Callable[[Facts], object]
    decided_by: tuple[str, ...] = ()
    """Flags win over a --config file. Where one of these leaves a setting of that file idle, a warning is enough."""
    switches: tuple[str, ...] = ()
    """Commands for Google's scripts turn a stage off with one of these and keep its flags, so those only warn."""
    only_warns: bool = False
    in_every_task: bool = False
    """Whether each of several tasks must meet it, and not just one."""


def chosen(name: str, *values: str) -> Need:
    """Returns the need for another setting to have one of these values."""
    return Need(f"--{name} {' or '.join(values)}", lambda facts: getattr(facts.settings, name) in values, (name,))


def given(name: str) -> Need:
    """Returns the need for another setting to be given."""
    return Need(f"--{name}", lambda facts: getattr(facts.settings, name), (name,))


_STAGES = ("mode", "do_train", "do_eval", "do_predict")
_DATA = ("corpus", "input_train_files", "held_out_fraction")

TRAINING = Need("a launch that trains", lambda facts: facts.trains, switches=_STAGES)
EVALUATIONS = Need("evaluations", lambda facts: facts.evaluates, (*_STAGES, *_DATA))
EVAL_STAGE = Need("evaluations", lambda facts: facts.evaluates, _DATA, _STAGES)
PREDICT_STAGE = Need("examples to predict", lambda facts: facts.predicts, switches=_STAGES)
OWN_RECORDS = Need(
    "records that this launch builds from text", lambda facts: facts.builds_records, ("input_train_files", "mode")
)
TRAINING_TEXT = Need(
    "a launch that reads the training text",
    lambda facts: facts.trains or not facts.settings.input_eval_files,
    switches=_STAGES,
)
NEW_VOCABULARY = Need(
    "a vocabulary that the run learns",
    lambda facts: facts.learns_vocabulary,
    ("vocab_file", "init_checkpoint", "input_train_files", "input_eval_files"),
)
IN_SINGLE_PASS = FixedIf("in a --single_pass", lambda before, now: getattr(before, "single_pass", False))
