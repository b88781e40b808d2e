"""Copying, listing and setting aside the checkpoints of a run folder, as files."""

import contextlib
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_bert import world
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.partial import remove_abandoned
from mtf_bert.storage.run_folder import BEST, BEST_STEM, CHECKPOINT_LIST, CHECKPOINT_STEM, EVAL_RESULTS, RunFolder
from mtf_bert.storage.structured import write_json

_A_DAY = 24 * 3600


def _files_of(folder: RunFolder, stem: str) -> dict[str, int]:
    """Maps each checkpoint file's name to its step. An index comes after its data."""
    pattern = re.compile(rf"{re.escape(stem)}-(\d+)\.(index|data-\d+-of-\d+)")
    return {name: int(found[1]) for name in files.names_in(folder.path) if (found := pattern.fullmatch(name))}


@world.on_first
def steps_saved(folder: RunFolder) -> list[int]:
    """Returns the saved steps in order, up to the one that the folder lists as its latest."""
    steps = sorted(set(_files_of(folder, CHECKPOINT_STEM).values()))
    listed = folder.listed_checkpoints()
    if not listed:
        return [step for step in steps if files.exists(f"{folder.checkpoint(step)}.index")]
    newest = run_folder.step_of(listed[0])
    return [*(step for step in steps if step < newest), newest]


def _write_list(folder: RunFolder, names: Sequence[str]) -> None:
    listed = "".join(f'all_model_checkpoint_paths: "{name}"\n' for name in names)
    files.write(folder.file(CHECKPOINT_LIST), f'model_checkpoint_path: "{names[-1]}"\n{listed}')


def list_as_latest(folder: RunFolder, step: int, keep: int, keep_every_hours: float) -> None:
    """Lists a new checkpoint, and removes those before the last `keep`, but for one in each period. 0 keeps all."""
    names = [name for name in folder.listed_checkpoints()[1:] if run_folder.step_of(name) < step]
    names.append(f"{CHECKPOINT_STEM}-{step}")
    old = names[:-keep] if keep else []
    last_kept = folder.last_kept_time(unless=step)
    _write_list(folder, names[len(old) :])
    for name in old:
        index = folder.file(f"{name}.index")
        written = files.modified(index) if files.exists(index) else 0
        if written > last_kept + 3600 * keep_every_hours:
            last_kept = written
            continue
        remove_step(folder, run_folder.step_of(name))


def _files_of_step(folder: RunFolder, step: int) -> list[str]:
    return [name for name, at in _files_of(folder, CHECKPOINT_STEM).items() if at == step]


def remove_step(folder: RunFolder, step: int) -> None:
    for name in reversed(_files_of_step(folder, step)):
        files.remove(folder.file(name))


def go_back(folder: RunFolder, step: int) -> None:
    """Makes `step` the latest. Later checkpoints, and what came of them, move to a folder of their own."""
    later = [name for stem in (CHECKPOINT_STEM, BEST_STEM) for name, at in _files_of(folder, stem).items() if at > step]
    for name, at in ((BEST, folder.best().get("step")), (EVAL_RESULTS, folder.eval_results().get("global_step"))):
        if (at or 0) > step:
            later.append(name)
    for inner in (run_folder.EXPORTS, run_folder.EVAL_PREDICTIONS):
        found = (re.fullmatch(r"(\d+)(\.jsonl)?", name) for name in files.names_in(folder.file(inner)))
        later += [f"{inner}/{each[0]}" for each in found if each and int(each[1]) > step]
    place = folder.file(f"{run_folder.SET_ASIDE}/{time.strftime('%Y%m%d-%H%M%S')}-after-{step}")
    names = [name for name in folder.listed_checkpoints()[1:] if run_folder.step_of(name) < step]
    _write_list(folder, [*names, f"{CHECKPOINT_STEM}-{step}"])
    for name in reversed(later):
        files.make_folder(place)
        files.move(folder.file(name), files.join(place, name.replace("/", "-")))


def remove_unfinished(folder: RunFolder) -> None:
    """Removes what is left of a save, or of any other write, that was cut short."""
    records = (f"records/{name}" for name in files.names_in(folder.file("records")) if name.isdecimal())
    for inner in ("", "records", *records, run_folder.EXPORTS, run_folder.EVAL_PREDICTIONS):
        remove_abandoned(folder.file(inner))
    pattern = rf"{CHECKPOINT_STEM}-\d+_temp\w*|{CHECKPOINT_LIST}\.tmp[0-9a-f]+|{CHECKPOINT_STEM}-.*\.tempstate\d+"
    pattern += rf"|\.{CHECKPOINT_STEM}-\d+\..*\.partial"
    saved = _files_of(folder, CHECKPOINT_STEM)
    indexed = {step for name, step in saved.items() if name.endswith(".index")}
    newest = max(steps_saved(folder), default=0)
    for name in files.names_in(folder.path):
        if name in saved and saved[name] > newest and saved[name] not in indexed:  # some processes' files, and no index
            files.remove(folder.file(name))
        elif name.startswith(run_folder.SECRET_STEM):
            with contextlib.suppress(FileNotFoundError):  # the processes of an evaluation may be joining just now
                if files.modified(folder.file(name)) < time.time() - _A_DAY:
                    files.remove(folder.file(name))
        elif re.fullmatch(pattern, name):
            for inner in files.names_in(folder.file(name)):
                files.remove(files.join(folder.file(name), inner))
            if files.is_folder(folder.file(name)):
                files.remove_empty_folder(folder.file(name))
            else:
                files.remove(folder.file(name))


def keep_as_best(folder: RunFolder, evaluation: Mapping[str, Any]) -> None:
    """Copies the checkpoint of that evaluation, since the saver removes old ones."""
    step = evaluation["step"]
    for name in _files_of_step(folder, step):
        files.copy(folder.file(name), folder.file(BEST_STEM + name.removeprefix(CHECKPOINT_STEM)))
    write_json(folder.file(BEST), evaluation)
    for name, at in _files_of(folder, BEST_STEM).items():
        if at != step:
            files.remove(folder.file(name))
