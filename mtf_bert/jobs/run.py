"""What every training job settles first: its folder, settings, source, vocabulary and model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from mtf_bert import __version__
from mtf_bert.config.bert import BertConfig, read_config
from mtf_bert.config.declare import chosen_values, declared, parse_values
from mtf_bert.config.settings import RunSettings
from mtf_bert.layout.hardware import backend_name, plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, say, warn
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.text.vocabulary import Vocabulary, read_vocabulary
from mtf_bert.weights.finding import open_source, with_vocabulary
from mtf_bert.weights.resizing import with_more_positions, with_new_vocabulary
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import run_source

S = TypeVar("S", bound=RunSettings)

# These change no weight's shape or meaning.
_FREE_TO_CHANGE = ("dropout_prob", "initializer_range", "moe_num_experts", "moe_intermediate_size")


@dataclass(frozen=True)
class RunResult:
    output_dir: str
    step: int
    metrics: Mapping[str, float]
    """Of the last evaluation; empty if there was none."""
    predictions: Sequence[Any] = ()
    """After fine-tuning: those for the first task's examples to predict, in order."""


class Run(Generic[S]):
    def __init__(self, cls: Any, given: Mapping[str, Any], task: str, inputs: Sequence[str] = ()) -> None:
        """A resumed run keeps each setting that is not given again; its `inputs` are kept or replaced together."""
        self.started, self.task = time.time(), task
        self._declared = dict(declared(cls))
        self.chosen = chosen = chosen_values(cls, given)
        self.folder = folder = RunFolder(chosen["output_dir"]) if "output_dir" in chosen else RunFolder.fresh()
        own_files = {run_folder.VOCABULARY: "vocab_file", run_folder.CONFIG: "bert_config_file"}
        given_here = {
            name for name, key in own_files.items() if files.absolute(chosen.get(key, ".")) == folder.file(name)
        }
        folder.check_is_ours(given_here)
        earlier = folder.description()
        self._users_files = earlier["users_files"] if earlier else sorted(given_here)
        checkpoint = folder.latest_checkpoint()
        self.saved_step = folder.saved_step()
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
        self._check_changes()
        self.settings: S = cls(**self.remembered | chosen)
        self.check_plan(plan_for(self.settings))
        self._warn_of_unused_flags()

        name = self.settings.bert_config_file
        self.asked_config: BertConfig | None
        self.asked_config, self.config_fixes_vocabulary = read_config(name) if name else (None, False)
        self.source: Source | None = None
        if checkpoint:
            self.source = run_source(folder, checkpoint)
        elif self.settings.init_checkpoint:
            source = open_source(self.settings.init_checkpoint, self.asked_config)
            self.source = with_vocabulary(source, None, self.settings.do_lower_case, self.settings.strip_accents)

    def _check_changes(self) -> None:
        before = self.remembered
        changed = {name for name, value in self.chosen.items() if self.saved_step and value != before.get(name)}
        fixed = {"max_optimized_variable_size"}  # these decide which variables a checkpoint has
        fixed |= {"next_sentence"} if before.get("next_sentence") is False else set()
        fixed |= {"train_batch_size", "seed", "shuffle_size"} if before.get("single_pass") else set()
        if refused := sorted(changed & fixed):
            raise UserError(
                f"--{refused[0]} can't change when the run in {self.folder.path} resumes. "
                "Choose another --output_dir, and pass this one as --init_checkpoint."
            )
        if "init_checkpoint" in changed:
            warn(f"--init_checkpoint is not used, since {self.folder.path} has a checkpoint of its own to resume from.")
            del self.chosen["init_checkpoint"]
        if "train_batch_size" in changed:
            warn(
                "another --train_batch_size moves the run's place in its data, which is the step times the batch size."
            )

    def _warn_of_unused_flags(self) -> None:
        backend = backend_name(self.settings)
        on_a_tpu = ("tpu_name", "tpu_zone", "gcp_project", "master", "iterations_per_loop")
        unused = [name for name in on_a_tpu if name in self.chosen and not backend.endswith("tpu")]
        if unused:
            warn(f"--{', --'.join(unused)}: no effect without --use_tpu. This run is not on a TPU.")
        if self.settings.tpu_topology and backend != "simulated_tpu":
            warn("--tpu_topology has no effect without --simulate_tpu.")

    @property
    def _may_resize(self) -> bool:
        return self.settings.resize and not self.saved_step

    def settle(self, **defaults: Any) -> None:
        """Fill in the settings whose defaults depend on the source or the task."""
        unset = {name: value for name, value in defaults.items() if getattr(self.settings, name) is None}
        self.settings = replace(self.settings, **unset)

    def check_plan(self, plan: Plan) -> None:
        for name, size in vars(self.settings).items():
            if name.endswith("_batch_size") and size:
                plan.check_divides("batch", size, f"--{name}")

    def vocabulary(self, *others: tuple[str, Vocabulary]) -> Vocabulary | None:
        """The one that the source, `--vocab_file` and `others`, each with its name, agree on."""
        settings, source = self.settings, self.source
        known = [*([(source.name, source.vocabulary)] if source and source.vocabulary else []), *others]
        flags = {"do_lower_case": settings.do_lower_case, "strip_accents": settings.strip_accents}
        if settings.vocab_file:
            follows = others or (known and not self._may_resize)
            casing = known[-1][1].casing.values() if follows else flags.values()
            known.append((settings.vocab_file, read_vocabulary(settings.vocab_file, *casing)))
        if not known:
            return None
        if source and source.vocabulary and self._may_resize and known[1:] and known[1][1] != source.vocabulary:
            known = known[1:]
            self.source = with_new_vocabulary(source, known[0][1])
        first_name, first = known[0]
        for name, other in known[1:]:
            if other != first:
                how = "casing" if other.tokens == first.tokens else f"tokens ({len(first):,} and {len(other):,})"
                raise UserError(
                    f"the vocabularies of {first_name} and {name} differ in their {how}.\n"
                    "Use the same one, or pass --resize to carry a source's weights over."
                )
        for (flag, asked), actual in zip(flags.items(), first.casing.values(), strict=True):
            if asked is not None and asked != actual:
                raise UserError(f"--{flag} is {asked}, but {first_name} was made with {actual}. Leave the flag out.")
        return first

    def model_config(self, vocabulary_size: int | None) -> BertConfig:
        config = self.asked_config
        if self.source and self._may_resize:
            positions = max(self.settings.max_seq_length or 0, config.max_position_embeddings if config else 0)
            self.source = with_more_positions(self.source, positions)
        source = self.source
        if config is None:
            config = source.config if source else BertConfig.preset("starter")
        if not self.config_fixes_vocabulary:
            config = config.replace(vocab_size=source.config.vocab_size if source else vocabulary_size)
        if source:
            # A config file can't tell which GELU and epsilon the weights were trained with; their format can.
            inherited = ["layer_norm_eps", *["hidden_act"] * config.hidden_act.startswith(source.config.hidden_act[:4])]
            inherited += ["vocab_size", "max_position_embeddings"] * self.settings.resize
            config = config.replace(**{key: getattr(source.config, key) for key in inherited})
            self._check_same_model(config, source)
        if vocabulary_size and vocabulary_size > config.vocab_size:
            raise UserError(
                f"the vocabulary has {vocabulary_size} tokens, but the model's vocab_size is {config.vocab_size}. "
                "Raise vocab_size in the config, or use the model's own vocabulary."
            )
        return config

    def _check_same_model(self, config: BertConfig, source: Source) -> None:
        ours, theirs = (each.to_dict() | {"attention_head_size": each.head_size} for each in (config, source.config))
        changed = [key for key in ours if ours[key] != theirs[key] and not key.endswith(_FREE_TO_CHANGE)]
        if changed:
            differences = ", ".join(f"{key} is {ours[key]} here and {theirs[key]} there" for key in changed)
            fix = "choose another --output_dir" if self.saved_step else "use other weights"
            raise UserError(
                f"the model differs from that of {source.name}: {differences}.\nLeave out --bert_config_file, or {fix}."
            )

    def check_model(self, config: BertConfig, length: int, plan: Plan | None = None) -> None:
        if config.position_signal == "embedding" and length > config.max_position_embeddings:
            raise UserError(
                f"the sequence length is {length}, but the model's max_position_embeddings is "
                f"{config.max_position_embeddings}. Use a shorter --max_seq_length, or "
                f"{'pass --resize' if self.source else 'raise it in the config'}."
            )
        plan = plan or plan_for(self.settings)
        for dimension, size, label in (
            ("seq", length, "--max_seq_length"),
            ("memory_seq", length, "--max_seq_length"),
            ("hidden", config.d_model, "the hidden size"),
            ("attention_head", config.head_size, "the size of a head"),
        ):
            plan.check_divides(dimension, size, label)

    def default_learning_rate(self, config: BertConfig) -> float:
        if self.source:
            return 1e-4
        return next((rate for width, rate in ((128, 2e-3), (256, 1e-3), (512, 3e-4)) if config.d_model <= width), 1e-4)

    def claim_folder(self) -> None:
        if not self.folder.description():
            self.folder.describe(task=self.task, users_files=self._users_files)

    def write_folder(self, config: BertConfig, vocabulary: Vocabulary | None, **more: Any) -> None:
        """All that is needed, beside the checkpoints, to resume or to use the model."""
        self.claim_folder()
        texts = {run_folder.CONFIG: config.to_json_string(), run_folder.VOCABULARY: vocabulary and vocabulary.to_text()}
        for name, text in texts.items():
            if text and name not in self._users_files:
                files.write(self.folder.file(name), text)
        values = {name: getattr(self.settings, name) for name, each in self._declared.items() if each.remembered}
        self.folder.describe(
            task=self.task,
            users_files=self._users_files,
            mtf_bert_version=__version__,
            created=self.description.get("created", self.started),
            model=config.to_dict(),
            casing=vocabulary.casing if vocabulary else None,
            settings={name: value for name, value in values.items() if value not in (None, ())},
            **more,
        )
        if self.saved_step:
            say(f"Resuming {self.folder.path} from step {self.saved_step:,}.")
