"""Combines what one start of a training job asks for with what its run folder has stored."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import parse_values
from mtf_bert.config.run import RunSettings
from mtf_bert.families.registry import read_config
from mtf_bert.layout.hardware import backend_name, check_backend_flags, plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, warn
from mtf_bert.runs import resuming
from mtf_bert.runs.scorer import Scorer, load_scorer
from mtf_bert.runtime.group import Group
from mtf_bert.storage import checkpoints, files, run_folder
from mtf_bert.storage.literal import require_literal
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary_files import TOKENIZER

S = TypeVar("S", bound=RunSettings)
_FLAGS_OF_FILES = {run_folder.VOCABULARY: "vocab_file", TOKENIZER: "vocab_file", run_folder.CONFIG: "bert_config_file"}


@dataclass(frozen=True)
class RunResult:
    """Holds the outcome of `pretrain` or `finetune`."""

    output_dir: str
    """This is the path of the run folder."""
    step: int
    """This is the step of the run's latest checkpoint."""
    metrics: Mapping[str, float]
    """These are the results of the last evaluation. They are empty if there was none."""
    predictions: Sequence[Any] = ()
    """After fine-tuning, these are the first task's predictions for its examples to predict, in order."""
    best: Mapping[str, float] = field(default_factory=dict)
    """These are the `step` and the results of the best evaluation, if the run keeps its best checkpoint."""
    process_index: int = 0
    """This is the rank of the process. Only process 0 writes files and gets the `predictions`."""


@dataclass(frozen=True)
class Request(Generic[S]):
    job: str
    settings: S
    chosen: Mapping[str, Any]
    """These are the settings that this start gives."""
    remembered: Mapping[str, Any]
    """These are the stored settings of the run that it resumes."""
    folder: RunFolder
    description: Mapping[str, Any]
    """This is the content of run.json, if there is a checkpoint."""
    saved_step: int
    users_files: Sequence[str]
    """These input files of the user's are in the run folder, under the names of our own copies."""
    returns: Sequence[Mapping[str, Any]]
    """These are the run's rollbacks to earlier steps, including any that this start asks for."""
    asked_return: Mapping[str, Any] | None
    asked_config: BertConfig | None
    config_fixes_vocabulary: bool
    scorer: Scorer | None
    group: Group
    started: float = field(default_factory=time.time)

    @property
    def given(self) -> dict[str, Any]:
        return {**self.remembered, **self.chosen}

    @property
    def skipped_batches(self) -> int:
        return sum(each["skip_batches"] for each in self.returns)

    def with_settings(self, **values: Any) -> Self:
        return replace(self, settings=replace(self.settings, **values))

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with source- or task-dependent defaults for the settings that the user did not give."""
        return self.with_settings(**{name: value for name, value in defaults.items() if name not in self.given})

    def check_batch_sizes(self, plan: Plan | None = None) -> None:
        plan = plan or plan_for(self.settings)
        plan.check_train_batch(self.settings.train_batch_size, self.settings.num_accumulation_steps)
        for name in ("eval_batch_size", "predict_batch_size"):
            plan.check_divides("batch", getattr(self.settings, name, None) or 0, f"--{name}")

    def check_evaluates(self, has_data: bool) -> None:
        needing = ("best_metric", "early_stopping_patience", "export_after_eval", "scorer", "save_eval_predictions")
        if not has_data and (asked := [name for name in needing if self.chosen.get(name)]):
            raise UserError(f"--{asked[0]} needs evaluations, and this run makes none. Give it data to evaluate on.")

    def result(self, metrics: Mapping[str, float], predictions: Sequence[Any] = ()) -> RunResult:
        return RunResult(self.folder.path, self.folder.saved_step(), metrics, predictions, self.folder.best())


def make_request(cls: type[S], chosen: dict[str, Any], job: str, inputs: Sequence[str], group: Group) -> Request[S]:
    """Merges the given settings with those of the run that is resumed, and checks them.

    A resumed run keeps each setting that is not given again. Its `inputs` are kept or replaced together.
    """
    folder = RunFolder(chosen["output_dir"]) if "output_dir" in chosen else RunFolder.fresh()
    here = [name for name, key in _FLAGS_OF_FILES.items() if files.absolute(chosen.get(key, ".")) == folder.file(name)]
    folder.check_is_ours(here)
    earlier, step = folder.description() or {}, max(checkpoints.steps_saved(folder), default=0)
    description = earlier if step else {}
    if step and description["task"] != job:
        raise UserError(f"{folder.path} holds a run of {description['task']}, not of {job}. {resuming.ANOTHER_FOLDER}")
    stored = parse_values(cls, description.get("settings", {}), source=folder.file(run_folder.DESCRIPTION))
    replaced = [*(inputs if chosen.keys() & inputs else ()), *["num_train_steps"] * ("num_train_epochs" in chosen)]
    remembered = {name: value for name, value in stored.items() if name not in replaced}
    if step:
        remembered.setdefault("pack", False)  # runs of format version 1 knew no packing
        if chosen.pop("init_checkpoint", None) not in (None, remembered.get("init_checkpoint")):
            warn(f"--init_checkpoint is not used, since {folder.path} has a checkpoint of its own to resume from.")
    settings = cls(**remembered | chosen)
    plan_for(settings)  # refuses a wrong layout
    check_backend_flags(settings, chosen)
    if backend_name(settings) == "cluster" or files.is_remote(folder.path):
        require_literal(folder.path, "TensorFlow" if files.is_remote(folder.path) else "the workers")
    returns = description.get("went_back", [])
    if asked := resuming.asked_return(settings, folder, returns):
        returns = [*(each for each in returns if each["step"] < asked["step"]), asked]
    scorer = load_scorer(settings.scorer) if settings.scorer else None
    config, is_fixed = read_config(settings.bert_config_file) if settings.bert_config_file else (None, False)
    stored_here = (folder, description, step, earlier.get("users_files", sorted(here)), returns, asked)
    return Request(job, settings, chosen, remembered, *stored_here, config, is_fixed, scorer, group)
