"""Combines what one launch of a training job asks for with what its run folder has stored."""

import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.run import RunSettings
from mtf_bert.families.registry import read_config
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.earlier import Difference, Earlier
from mtf_bert.run_setup.scorer import Scorer
from mtf_bert.run_setup.user_code import load_callable
from mtf_bert.storage import checkpoints, files, run_folder
from mtf_bert.storage.logs import Follower
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary_files import TOKENIZER

S = TypeVar("S", bound=RunSettings)
_FLAGS_OF_FILES = {run_folder.VOCABULARY: "vocab_file", TOKENIZER: "vocab_file", run_folder.CONFIG: "bert_config_file"}


@dataclass(frozen=True)
class RunResult:
    """Holds the outcome of `pretrain`, `finetune` or `distill`."""

    output_dir: str
    """Path of the run folder."""
    step: int
    """Step of the run's latest checkpoint."""
    metrics: Mapping[str, float]
    """Results of the last evaluation; empty if there was none."""
    predictions: Sequence[Any] = ()
    """After fine-tuning, the first task's predictions for its examples to predict, in order."""
    best: Mapping[str, Any] = field(default_factory=dict)
    """The `step` and the results of the best evaluation, if the run keeps its best checkpoint."""
    process_index: int = 0
    """Rank of the process. Only process 0 writes files and gets the `predictions`."""
    comparison: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """After distillation, the scores, sizes and speeds of the `teacher` and of the `student`."""
    history: Sequence[Mapping[str, Any]] = field(default_factory=list, repr=False)
    """The lines of the run's `metrics.jsonl`, from all its launches."""
    evaluations: Sequence[Mapping[str, Any]] = field(default_factory=list, repr=False)
    """The lines of its `evaluations.jsonl`."""


@dataclass(frozen=True)
class Request(Generic[S]):
    job: str
    settings: S
    chosen: Mapping[str, Any]
    """The settings that this launch gives."""
    remembered: Mapping[str, Any]
    """The stored settings of the run that it resumes."""
    folder: RunFolder
    description: Mapping[str, Any]
    """Content of run.json, if there is a checkpoint."""
    saved_step: int
    users_files: Sequence[str]
    """The user's input files that are in the run folder, under the names of our own copies."""
    returns: Sequence[Mapping[str, Any]]
    """The run's rollbacks to earlier steps, including any that this launch asks for."""
    asked_return: Mapping[str, Any] | None
    asked_config: BertConfig | None
    config_fixes_vocabulary: bool
    scorer: Scorer | None
    earlier: Earlier
    from_file: Set[str]
    """Names of the chosen settings that only the --config file gives."""
    task_changes: Sequence[Difference] = ()
    """How the files of --tasks differ from what the run has stored."""
    mesh_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that suit this launch's mesh. The next launch chooses its own."""
    shifted_batches: int = 0
    """What to add to the step, to make up for steps that were taken at other batch sizes."""
    to_store: Mapping[str, Any] = field(default_factory=dict)
    """Further keys for run.json."""
    followers: Sequence[Follower] = ()
    started: float = field(default_factory=time.time)

    @property
    def given(self) -> dict[str, Any]:
        return {**self.remembered, **self.chosen}

    @property
    def changes(self) -> list[Difference]:
        """Returns how this launch's settings differ from those of the run that it resumes."""
        if not self.saved_step:
            return []
        return [*self.earlier.differences(type(self.settings), self.chosen), *self.task_changes]

    @property
    def new_values(self) -> Mapping[str, Any]:
        """Returns the chosen settings, without those that the run already has."""
        if not self.saved_step:
            return self.chosen
        return {each.setting.name: each.now for each in self.changes if not each.task}

    @property
    def first_step(self) -> int:
        """Returns the step that training goes on from."""
        return self.asked_return["step"] if self.asked_return else self.saved_step

    @property
    def skipped_batches(self) -> int:
        """Returns how many batches the run's place in its data is ahead of its step."""
        return sum(each["skip_batches"] for each in self.returns) + self.shifted_batches

    def with_settings(self, **values: Any) -> Self:
        return replace(self, settings=replace(self.settings, **values))

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with source- or task-dependent defaults for the settings that the user did not give."""
        return self.with_settings(**{name: value for name, value in defaults.items() if name not in self.given})

    def is_choice(self, name: str) -> bool:
        """Says whether the user chose a setting. Releases up to 0.4.0 stored the mesh's defaults among the choices."""
        return name in self.chosen or (name in self.remembered and self.earlier.was_given(name))

    def with_mesh_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with defaults that hold for this launch alone."""
        used = {name: value for name, value in defaults.items() if not self.is_choice(name)}
        return replace(self.with_settings(**used), mesh_defaults={**self.mesh_defaults, **used})

    def check_batch_sizes(self, plan: Plan | None = None) -> None:
        plan = plan or plan_for(self.settings)
        plan.check_train_batch(self.settings.train_batch_size, self.settings.num_accumulation_steps)
        for name in ("eval_batch_size", "predict_batch_size"):
            plan.check_divides("batch", getattr(self.settings, name, None) or 0, f"--{name}")

    def result(self, metrics: Mapping[str, float], predictions: Sequence[Any] = ()) -> RunResult:
        return RunResult(self.folder.path, self.folder.saved_step(), metrics, predictions, self.folder.best())


def _remembered(stored: Mapping[str, Any], chosen: Mapping[str, Any], inputs: Sequence[str]) -> dict[str, Any]:
    """Returns the stored settings, without those that a chosen one replaces."""
    replaced = list(inputs) if chosen.keys() & inputs else []
    if "num_train_epochs" in chosen:
        replaced.append("num_train_steps")
    if chosen.get("best_metric") not in (None, stored.get("best_metric")):
        replaced.append("best_is")
    return {name: value for name, value in stored.items() if name not in replaced}


def make_request(
    cls: type[S],
    chosen: dict[str, Any],
    from_file: Set[str],
    job: str,
    inputs: Sequence[str],
    folder: RunFolder,
    scorer: Scorer | None = None,
) -> Request[S]:
    """Merges the given settings with those of the run that is resumed, and checks them.

    A resumed run keeps each setting that is not given again. Its `inputs` are kept or replaced together.
    """
    here = [name for name, key in _FLAGS_OF_FILES.items() if files.absolute(chosen.get(key, ".")) == folder.file(name)]
    folder.check_is_ours(here)
    found, step = folder.description() or {}, max(checkpoints.steps_saved(folder), default=0)
    description = found if step else {}
    if step and description["task"] != job:
        raise UserError(f"{folder.path} holds a run of {description['task']}, not of {job}. {resuming.ANOTHER_FOLDER}")
    earlier = Earlier.read(cls, folder, description) if step else Earlier()
    stored = {name: x for name, x in earlier.values.items() if name not in description.get("mesh_defaults", ())}
    remembered = _remembered(stored, chosen, inputs)
    source = chosen.get("init_checkpoint")
    if step and source and resuming.is_own_source(source, folder, step, remembered.get("init_checkpoint")):
        del chosen["init_checkpoint"]
    settings = cls(**remembered | chosen)
    plan_for(settings)  # again, since a remembered setting may not suit this backend
    returns = description.get("went_back", [])
    if asked := resuming.asked_return(settings, folder, returns):
        returns = [*(each for each in returns if each["step"] < asked["step"]), asked]
    if settings.scorer and not scorer:
        scorer = load_callable(settings.scorer, "--scorer", "function")
    config, is_fixed = read_config(settings.bert_config_file) if settings.bert_config_file else (None, False)
    run = Request(
        job=job,
        settings=settings,
        chosen=chosen,
        remembered=remembered,
        folder=folder,
        description=description,
        saved_step=step,
        users_files=found.get("users_files", sorted(here)),
        returns=returns,
        asked_return=asked,
        asked_config=config,
        config_fixes_vocabulary=is_fixed,
        scorer=scorer,
        earlier=earlier,
        from_file=from_file,
    )
    resuming.check_fixed(run)
    return run
