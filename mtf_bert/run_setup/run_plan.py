"""A run, resolved: its settings, its model and its steps. Nothing after this chooses a default."""

import contextlib
import importlib.metadata
import platform
import sys
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from mtf_bert import __version__, world
from mtf_bert.config.declare import declared
from mtf_bert.config.lora import Lora
from mtf_bert.messages import UserError, say
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.request import Request, S
from mtf_bert.run_setup.resolution import Model
from mtf_bert.storage import checkpoints, files, logs, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import TOKENIZER, read_tokens, stored_form
from mtf_bert.weights import adapters
from mtf_bert.weights.finding import open_run

_PACKAGES = ("mesh-tensorflow", "tensorflow", "tensorflow-cpu", "tensorflow-tpu", "jax", "numpy", "tokenizers")


@dataclass(frozen=True, kw_only=True)
class RunPlan(Request[S]):
    model: Model
    steps: int
    warmup_steps: int

    @classmethod
    def of(cls, run: Request[S], model: Model, steps: int, warmup_steps: int) -> Self:
        resolved = run.with_settings(max_seq_length=model.max_seq_length)
        return cls(**vars(resolved), model=model, steps=steps, warmup_steps=warmup_steps)

    @property
    def lora(self) -> Lora | None:
        """Without --lora_rank, a source's adapter is merged into its weights."""
        source = self.model.source
        return source.adapter.lora if source and source.adapter and getattr(self.settings, "lora_rank", None) else None

    def resumed(self) -> Self:
        """Returns the plan resumed from the newest intact checkpoint, or from the one asked for. It may be slow."""
        folder, asked = self.folder, self.asked_return
        world.on_first(checkpoints.remove_unfinished)(folder)
        if not self.saved_step:
            return self
        step, source = (
            resuming.newest_whole_step(folder, asked["step"] if asked else self.saved_step),
            self.model.source,
        )
        if self._go_back(step):
            source = open_run(folder, folder.checkpoint(step))
        shift = max(self.shifted_batches, -step)  # it was worked out for a later step, if that one is damaged
        return replace(self, saved_step=step, shifted_batches=shift, model=self.model._replace(source=source))

    @world.on_first
    def _go_back(self, step: int) -> bool:
        """Makes `step` the folder's latest, and says whether it was not."""
        if is_moved := step != self.saved_step or not self.folder.listed_checkpoints():
            checkpoints.go_back(self.folder, step)
        if self.asked_return:
            with self.folder.editing() as description:
                description["went_back"] = self.returns
        return is_moved

    @world.on_first
    def remember(self, name: str) -> None:
        """Stores one setting of a launch that takes no step, and so leaves the others as they were."""
        if name in self.chosen and self.folder.description():
            with self.folder.editing() as description:
                if "settings" in description:
                    description["settings"][name] = self.chosen[name]

    def _check_users_files(self, vocabulary: Vocabulary, theirs: set[str]) -> None:
        path = self.folder.file(run_folder.VOCABULARY)
        listed = (
            Vocabulary.of(read_tokens(path, True), **vocabulary.casing) if run_folder.VOCABULARY in theirs else None
        )
        if listed and not vocabulary.is_listed_by(listed):
            raise UserError(f"{path} is not this run's vocabulary, which must have that name. Move it away.")
        path, is_ours = self.folder.file(TOKENIZER), "tokenizer" in (self.folder.description() or {})
        is_in_the_way = vocabulary.own and not is_ours and TOKENIZER not in theirs and files.exists(path)
        if is_in_the_way and files.read(path).decode(errors="replace") != vocabulary.own:
            raise UserError(f"{path} is not this run's tokenizer, which must have that name. Move it away.")

    @world.on_first
    def write(self, **more: Any) -> None:
        """Writes all that is needed, beside the checkpoints, to resume or to use the model."""
        folder, (source, config, vocabulary, _) = self.folder, self.model
        theirs = {name for name in self.users_files if files.exists(folder.file(name))}
        if vocabulary:
            self._check_users_files(vocabulary, theirs)
        texts, keys = stored_form(vocabulary)
        for name, text in (texts | {run_folder.CONFIG: config.to_json_string()}).items():
            if name not in theirs:
                files.write(folder.file(name), text)
        names = [name for name, each in declared(type(self.settings)).items() if each.remembered]
        names = [name for name in names if name not in self.mesh_defaults]
        if fitted := {at: each for at, each in folder.chosen_thresholds().items() if int(at) <= self.saved_step}:
            more["thresholds"] = fitted
        if source and source.commit:
            more["source"] = {"name": source.name, "commit": source.commit}
        elif source and (earlier := RunFolder.of_checkpoint(source.name)):
            more |= {key: value for key, value in (earlier.description() or {}).items() if key == "source"}
        if self.saved_step:
            more |= {key: self.description[key] for key in ("source", "lora") if key in self.description}
        elif self.lora and source and source.adapter:
            more["lora"] = adapters.described(source.adapter)
        folder.describe(
            task=self.job,
            users_files=sorted(theirs),
            mtf_bert_version=__version__,
            created=self.description.get("created", self.started),
            model=config.to_dict(),
            **keys,
            vocabulary_digest=vocabulary.digest() if vocabulary else None,
            settings={name: value for name in names if (value := getattr(self.settings, name)) not in (None, ())},
            mesh_defaults=self.mesh_defaults,
            went_back=self.returns,
            **self.to_store,
            **more,
        )
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started))
        start = {"step": self.saved_step, "time": when, "command": sys.argv, "settings": self.chosen}
        logs.StepLog(folder.file(run_folder.STARTS)).append(start | {"versions": _versions()})
        if self.saved_step:
            say(f"Resuming {folder.path} from step {self.saved_step:,}.")


def _versions() -> dict[str, str]:
    versions = {"mtf-bert": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
