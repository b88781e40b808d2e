"""Where a model came from, as far as that can be published. No path is among it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from mtf_bert.config.declare import declared
from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from mtf_bert.storage import files, logs, run_folder
from mtf_bert.storage.run_folder import RunFolder, step_of
from mtf_bert.tasks.registry import with_task_settings
from mtf_bert.weights.source import Source

_ALWAYS_SHOWN = ("learning_rate", "optimizer", "train_batch_size", "max_seq_length", "weight_decay_rate", "seed")


class Provenance(NamedTuple):
    base_model: str | None = None
    """Name on the hub of the model that it began from."""
    commit: str | None = None
    step: int | None = None
    """Step of its checkpoint, if it comes from a run."""
    settings: Mapping[str, Any] = {}
    scores: Mapping[str, float] = {}


def _settings(run: RunFolder, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the main settings and those that a launch gave. Free text is left out, since it may name a file."""
    known = declared(ALL_PRETRAIN_SETTINGS) | declared(with_task_settings(FinetuneSettings))
    given = {name for launch in logs.entries(run.file(run_folder.STARTS)) for name in launch["settings"]}
    shown = {}
    for name in sorted(stored.keys() & {*given, *_ALWAYS_SHOWN}):
        if isinstance(stored[name], int | float) or (name in known and known[name].choices):
            shown[name] = stored[name]
    return shown


def _scores(run: RunFolder, step: int) -> dict[str, float]:
    """Returns the newest results of that step's weights on the run's own evaluation data."""
    latest = dict[str, Any](run.eval_results())
    latest["step"] = latest.pop("global_step", None)
    newest_first = [latest, run.best(), *reversed(list(logs.entries(run.file(run_folder.EVALUATIONS))))]
    found = next((each for each in newest_first if each.get("step") == step), {})
    return {name: x for name, x in sorted(found.items()) if name != "step" and isinstance(x, int | float)}


def provenance_of(source: Source) -> Provenance:
    if not (os.path.isabs(source.name) or files.is_remote(source.name)):  # only a hub name is neither
        return Provenance(source.name.partition("@")[0], source.commit)
    if not ((run := RunFolder.of_checkpoint(source.name)) and (described := run.description())):
        return Provenance()
    base, step = described.get("source") or {}, step_of(source.name)
    base_model = base.get("name", "").partition("@")[0] or None
    return Provenance(base_model, base.get("commit"), step, _settings(run, described["settings"]), _scores(run, step))
