"""What every training job settles first: its folder, its settings and its source."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from mtf_bert import __version__
from mtf_bert.config.bert import BertConfig, read_config
from mtf_bert.config.declare import chosen_values, declared, parse_values
from mtf_bert.config.run import RunSettings
from mtf_bert.jobs.training import resuming
from mtf_bert.jobs.training.first_source import first_source
from mtf_bert.jobs.training.scorer import load_scorer
from mtf_bert.jobs.training.starts import record_start
from mtf_bert.layout.hardware import backend_name, check_backend_flags, plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, say, warn
from mtf_bert.runtime.group import Group
from mtf_bert.storage import checkpoints, files, run_folder
from mtf_bert.storage.literal import require_literal
from mtf_bert.storage.lock import locked
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import TOKENIZER, read_tokens, stored_form
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import is_other_vocabulary, run_source

S = TypeVar("S", bound=RunSettings)


@dataclass(frozen=True)
class RunResult:
    output_dir: str
    step: int
    metrics: Mapping[str, float]
    """Of the last evaluation; empty if there was none."""
    predictions: Sequence[Any] = ()
    """After fine-tuning: those for the first task's examples to predict, in order."""
    best: Mapping[str, float] = field(default_factory=dict)
    """The `step` and the results of the best evaluation, if that is kept."""
    process_index: int = 0
    """Which of the run's processes this is. Only process 0 writes files and gets the `predictions`."""


class Run(Generic[S]):
    """Close it, to let go of its folder."""

    def __init__(self, cls: Any, given: Mapping[str, Any], task: str, inputs: Sequence[str], group: Group) -> None:
        """A resumed run keeps each setting that is not given again; its `inputs` are kept or replaced together."""
        self.started, self.task, self.group = time.time(), task, group
        self._declared = dict(declared(cls))
        self.chosen = chosen = chosen_values(cls, given)
        self.folder = folder = RunFolder(chosen["output_dir"]) if "output_dir" in chosen else RunFolder.fresh()
        own_files = {
            run_folder.VOCABULARY: "vocab_file",
            TOKENIZER: "vocab_file",
            run_folder.CONFIG: "bert_config_file",
        }
        given_here = {
            name for name, key in own_files.items() if files.absolute(chosen.get(key, ".")) == folder.file(name)
        }
        folder.check_is_ours(given_here)
        earlier = folder.description()
        self._users_files = earlier["users_files"] if earlier else sorted(given_here)
        self.saved_step = max(checkpoints.steps_saved(folder), default=0)
        checkpoint = folder.checkpoint(self.saved_step) if self.saved_step else None
        self._held: contextlib.ExitStack | None = None
        self._will_train = False
        self.description = (folder.description() or {}) if checkpoint else {}
        if checkpoint and self.description["task"] != task:
            raise UserError(
                f"{folder.path} holds a run of {self.description['task']}, not of {task}. "
                "Choose another --output_dir, and pass this one as --init_checkpoint."
            )
        self.remembered = parse_values(
            cls, self.description.get("settings", {}), source=folder.file(run_folder.DESCRIPTION)
        )
        if chosen.keys() & inputs:
            self.remembered = {name: value for name, value in self.remembered.items() if name not in inputs}
        if "num_train_epochs" in chosen:
            self.remembered.pop("num_train_steps", None)
        if checkpoint:
            self.remembered.setdefault("pack", False)  # runs of format version 1 knew no packing
            if chosen.pop("init_checkpoint", None) not in (None, self.remembered.get("init_checkpoint")):
                warn(f"--init_checkpoint is not used, since {folder.path} has a checkpoint of its own to resume from.")
        self.settings: S = cls(**self.remembered | chosen)
        plan_for(self.settings)  # refuses a wrong layout
        check_backend_flags(self.settings, chosen)
        if backend_name(self.settings) == "cluster" or files.is_remote(folder.path):
            require_literal(folder.path, "TensorFlow" if files.is_remote(folder.path) else "the workers")
        self._returns: list[Mapping[str, Any]] = self.description.get("went_back", [])
        self._asked_return = asked = resuming.asked_return(self.settings, folder, self._returns)
        if asked:
            self._returns = [*(each for each in self._returns if each["step"] < asked["step"]), asked]
        self.scorer = load_scorer(self.settings.scorer) if self.settings.scorer else None

        name = self.settings.bert_config_file
        self.asked_config: BertConfig | None
        self.asked_config, self.config_fixes_vocabulary = read_config(name) if name else (None, False)
        self.source: Source | None = None

    def open_source(self) -> None:
        """The run's own checkpoint, or else its first weights. It may download, so quick checks come before it."""
        if self.saved_step:
            self.source = run_source(self.folder, self.folder.checkpoint(self.saved_step))
        else:
            self.source = first_source(self.settings, self.asked_config)

    def settle(self, **defaults: Any) -> None:
        """Fill in the settings whose defaults depend on the source or the task."""
        unset = {name: value for name, value in defaults.items() if getattr(self.settings, name) is None}
        self.settings = replace(self.settings, **unset)

    def check_batch_sizes(self, plan: Plan | None = None) -> None:
        plan = plan or plan_for(self.settings)
        plan.check_train_batch(self.settings.train_batch_size, self.settings.num_accumulation_steps)
        for name in ("eval_batch_size", "predict_batch_size"):
            plan.check_divides("batch", getattr(self.settings, name, None) or 0, f"--{name}")

    def check_evaluates(self, has_data: bool) -> None:
        needing = ("best_metric", "early_stopping_patience", "export_after_eval", "scorer", "save_eval_predictions")
        if not has_data and (asked := [name for name in needing if self.chosen.get(name)]):
            raise UserError(f"--{asked[0]} needs evaluations, and this run makes none. Give it data to evaluate on.")

    def will_train(self) -> None:
        """From now on, no other trainer may use the folder."""
        if self.saved_step:
            resuming.check_changes(type(self.settings)(**self.remembered), self.settings, self.folder.path)
            if self.source and is_other_vocabulary(self.source.vocabulary, self.description):
                raise UserError(
                    f"the run in {self.folder.path} can't resume with another {run_folder.VOCABULARY}. Put the earlier "
                    "one back, or choose another --output_dir and pass this one as --init_checkpoint."
                )
        self._will_train = True
        self._lock()

    def _lock(self) -> None:
        if self._will_train and self._held is None and files.is_folder(self.folder.path):
            self._held = contextlib.ExitStack()
            self._held.enter_context(locked(self.folder.path))

    def close(self) -> None:
        if self._held:
            self._held.close()

    def find_checkpoint(self) -> None:
        """Settle on the newest that is whole, or on the one asked for. Call it once all quick checks have passed."""
        checkpoints.remove_unfinished(self.folder)
        if not self.saved_step:
            return
        asked = self._asked_return
        step = resuming.newest_whole_step(self.folder, asked["step"] if asked else self.saved_step)
        if step != self.saved_step or not self.folder.listed_checkpoints():
            checkpoints.go_back(self.folder, step)
            self.saved_step, self.source = step, run_source(self.folder, self.folder.checkpoint(step))
        if asked:
            self.folder.describe(**self.description | {"went_back": self._returns})

    @property
    def skipped_batches(self) -> int:
        return sum(each["skip_batches"] for each in self._returns)

    def result(self, metrics: Mapping[str, float], predictions: Sequence[Any] = ()) -> RunResult:
        return RunResult(self.folder.path, self.folder.saved_step(), metrics, predictions, self.folder.best())

    def claim_folder(self) -> None:
        files.make_folder(self.folder.path)
        self._lock()
        if not self.folder.description():
            self.folder.describe(task=self.task, users_files=self._users_files)

    def remember(self, name: str) -> None:
        """For a start that takes no step, and so leaves the other settings as they were."""
        if name in self.chosen and (described := self.folder.description()):
            self.folder.describe(**described | {"settings": described["settings"] | {name: self.chosen[name]}})

    def write_folder(self, config: BertConfig, vocabulary: Vocabulary | None, **more: Any) -> None:
        """All that is needed, beside the checkpoints, to resume or to use the model."""
        self.claim_folder()
        theirs = {name for name in self._users_files if files.exists(self.folder.file(name))}
        path = self.folder.file(run_folder.VOCABULARY)
        if (
            vocabulary
            and run_folder.VOCABULARY in theirs
            and not vocabulary.is_listed_by(Vocabulary.of(read_tokens(path, True), **vocabulary.casing))
        ):
            raise UserError(f"{path} is not this run's vocabulary, which must have that name. Move it away.")
        texts, keys = stored_form(vocabulary)
        if (
            TOKENIZER in texts.keys() - theirs
            and files.exists(path := self.folder.file(TOKENIZER))
            and "tokenizer" not in (self.folder.description() or {})
            and files.read(path) != texts[TOKENIZER].encode()
        ):
            raise UserError(f"{path} is not this run's tokenizer, which must have that name. Move it away.")
        for name, text in (texts | {run_folder.CONFIG: config.to_json_string()}).items():
            if name not in theirs:
                files.write(self.folder.file(name), text)
        values = {name: getattr(self.settings, name) for name, each in self._declared.items() if each.remembered}
        self.folder.describe(
            task=self.task,
            users_files=sorted(theirs),
            mtf_bert_version=__version__,
            created=self.description.get("created", self.started),
            model=config.to_dict(),
            **keys,
            vocabulary_digest=vocabulary.digest() if vocabulary else None,
            settings={name: value for name, value in values.items() if value not in (None, ())},
            went_back=self._returns,
            **more,
        )
        record_start(self.folder, self.saved_step, self.started, self.chosen)
        if self.saved_step:
            say(f"Resuming {self.folder.path} from step {self.saved_step:,}.")
