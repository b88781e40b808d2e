"""What each command does. Imports wait until a command runs, so that --help and mistakes are answered at once."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mtf_bert.config import settings
from mtf_bert.messages import say


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type
    run: Callable[..., object]
    words: tuple[str, ...] = ()
    """Names of the arguments that come without a flag."""


@dataclass(frozen=True)
class NoSettings:
    pass


def _shown(path: str) -> str:
    return shlex.quote(path.removeprefix(os.getcwd() + os.sep))


def _run_pretraining(**given: Any) -> None:
    from mtf_bert.jobs.pretraining import pretrain

    result = pretrain(**given)
    folder = _shown(result.output_dir)
    say(f"\nThe run is in {result.output_dir}, at step {result.step:,}. To try next:")
    say(f"  run_pretraining --output_dir {folder} --num_train_steps {max(2 * result.step, 100)}   # go on, on any mesh")
    say("  run_pretraining --corpus my_text/ --bert_config_file mini --output_dir my_run   # your own text")
    say(f"  tensorboard --logdir {folder}   # the curves, after pip install tensorboard")


def _build_dataset(**given: Any) -> None:
    from mtf_bert.jobs.text import build_dataset

    say(f"Train on them with: run_pretraining --input_train_files {_shown(build_dataset(**given).path)}")


def _vocab(**given: Any) -> None:
    from mtf_bert.jobs.text import make_vocabulary

    make_vocabulary(**given)


def _worker(**given: Any) -> None:
    from mtf_bert.jobs.worker import serve

    serve(**given)


def _layouts() -> None:
    from mtf_bert.layout.notation import spell
    from mtf_bert.layout.registry import PATH_VARIABLE, named_layouts

    for layout in named_layouts().values():
        say(f"{layout.name:<17} {spell(layout.rules)}\n{'':<17} {layout.description}")
    say(f"\nUse one with --layout NAME. Add your own with --layout FILE.toml, or a folder of them in ${PATH_VARIABLE}.")


SCRIPTS = {
    "run_pretraining": Command(
        "Pre-train BERT on a mesh. With no input, it trains a small model on an embedded corpus.",
        settings.PretrainSettings,
        _run_pretraining,
    ),
    "build_pretraining_dataset": Command(
        "Turn a corpus into records for run_pretraining.", settings.BuildSettings, _build_dataset
    ),
}
SUBCOMMANDS = {
    "vocab": Command("Learn a WordPiece vocabulary from a corpus.", settings.VocabSettings, _vocab),
    "layouts": Command("List the named layouts.", NoSettings, _layouts),
    "worker": Command("Serve this machine's devices to a trainer.", settings.WorkerSettings, _worker),
}
