"""A folder's files of results, and the index that says which data and which weights each came from."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mtf_bert.storage import files
from mtf_bert.storage.lock import taking_turns
from mtf_bert.storage.run_folder import EVAL_RESULTS, RESULTS, SET_ASIDE, RunFolder
from mtf_bert.storage.structured import read_json, write_json

_PREDICTIONS = r"(mismatched_)?(predictions\.(jsonl?|conll)|nbest_predictions\.json|null_odds\.json|test_results\.tsv)"


def origins(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Returns, for each file's name, its `step`, `weights`, `data` and `size`."""
    return read_json(folder.file(RESULTS)) if files.exists(folder.file(RESULTS)) else {}


@contextlib.contextmanager
def editing_origins(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """Yields the index to edit. Write the files in the block too, so that each stays with its entry."""
    files.make_folder(folder.path)
    with taking_turns(folder.file(RESULTS)):
        before = origins(folder)
        yield (after := dict(before))
        if after != before:
            write_json(folder.file(RESULTS), after)


def unlisted_predictions(folder: RunFolder) -> list[str]:
    """Returns the run's files of predictions that have no entry, as none had before format version 4."""
    tasks, listed = "|".join(re.escape(f"{name}_") for name in folder.heads()), origins(folder)
    names = files.names_in(folder.path)
    return [name for name in names if re.fullmatch(f"({tasks})?{_PREDICTIONS}", name) and name not in listed]


def set_aside_stale(folder: RunFolder, weights: str, unlisted: Mapping[str, Any]) -> Collection[str]:
    """Moves away the predictions and reports of other weights than these, and returns their new paths."""
    moved = []
    with editing_origins(folder) as listed:
        for name, origin in {**unlisted, **listed}.items():
            if name != EVAL_RESULTS and origin["weights"] != weights:
                listed.pop(name, None)
                if name in files.names_in(folder.path):
                    aside = RunFolder(folder.file(f"{SET_ASIDE}/results-of-step-{int(origin['step'])}"))
                    with editing_origins(aside) as there:
                        files.move(folder.file(name), aside.file(name))
                        there[name] = origin
                    moved.append(aside.file(name))
    return moved
