"""Runs a training job: in this process, or in one of several that it starts."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert.cluster.launch import Job, Launch
from mtf_bert.cluster.terms import terms_of
from mtf_bert.config.declare import declared, parsed_apart
from mtf_bert.config.run import RunSettings
from mtf_bert.layout.addresses import join_address
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.layout.launchers import POD_PORT, Rank, find_rank, refuse_lone_rank
from mtf_bert.messages import COMMAND_LINE, UserError, say
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.run_setup.callbacks import Callbacks
from mtf_bert.run_setup.request import RunResult
from mtf_bert.run_setup.scorer import Scorer
from mtf_bert.storage import checkpoints, files
from mtf_bert.storage.literal import require_tensorflows
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.xla import tuning
from mtf_bert.xla.default_platform import default_platform
from mtf_bert.xla.extras import require_jax

_PATIENCE_SECONDS = 300.0


def _rank(settings: RunSettings) -> Rank:
    rank = find_rank(settings)
    if settings.platform == "tpu" and settings.process_count is None and rank.size == 1:
        with default_variables(QUIET_LOG):
            from mtf_bert.xla.jax_internals import tpu_pod

        if (pod := tpu_pod()) and pod[1] > 1:
            return Rank(pod[0], pod[1], join_address(pod[2], POD_PORT), "the TPU pod")
    return rank


@contextlib.contextmanager
def _saying_how_to_resume(folder: RunFolder, is_named: bool) -> Iterator[None]:
    """Without an --output_dir, the same command would start a new run. So a launch that ends early gives the folder."""
    path = folder.path
    again = f"call it again with output_dir={path!r}."
    if command := COMMAND_LINE.get():
        again = f"run: {shlex.join([*command, '--output_dir', path])}"
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if checkpoints.steps_saved(folder):
            say("The same command goes on from the last checkpoint." if is_named else f"To resume, {again}")
        raise
    except Exception as error:
        if not is_named and checkpoints.steps_saved(folder):
            if isinstance(error, UserError):
                error.args = (str(error).replace("the same command", "the command below"),)
            error.add_note(f"This run had no --output_dir. To resume it, {again}")
        raise


def _refuse_pipes(cls: type, chosen: Mapping[str, Any]) -> None:
    for name, value in chosen.items():
        if declared(cls)[name].is_path:
            paths = value if isinstance(value, tuple) else [value]
            files.require_rereadable(paths, f"with several processes --{name} is")


class Functions(NamedTuple):
    """The keywords that only Python can give."""

    callbacks: Callbacks
    scorer: Scorer | None


def without_functions(given: Mapping[str, Any], callbacks: Any) -> tuple[dict[str, Any], Functions]:
    """Returns the settings, in which a scorer that is a function stands as its name, and the functions."""
    settings, scorer = dict(given), given.get("scorer") if callable(given.get("scorer")) else None
    if scorer:
        settings["scorer"] = getattr(scorer, "__qualname__", type(scorer).__name__)
    return settings, Functions(Callbacks(callbacks), scorer)


def run_job(
    job: Job, given: Mapping[str, Any], functions: Functions, examples: Mapping[str, Sequence[Any]] | None = None
) -> RunResult:
    """`examples` are the data given in memory."""
    cls = job.settings_class()
    from_file, flags = parsed_apart(cls, given)
    chosen = from_file | flags
    if platform := default_platform(cls(**chosen)):
        chosen["platform"] = platform
    settings = cls(**chosen)
    plan_for(settings)  # every process refuses wrong flags by itself, without waiting for the others
    refuse_lone_rank(settings)
    if settings.platform:
        require_jax(settings.platform)
    rank, folder = _rank(settings), RunFolder(settings.output_dir) if settings.output_dir else RunFolder.fresh()
    if settings.use_tpu or settings.simulate_tpu:
        require_tensorflows(folder.path)
    launch = Launch(job, chosen, from_file.keys() - flags.keys(), folder.path, functions.scorer)
    with contextlib.nullcontext() if rank.index else _saying_how_to_resume(folder, bool(settings.output_dir)):
        if rank.size == 1:
            if settings.platform == "cpu":
                tuning.keep_freed_memory()
            result = launch.run(functions.callbacks)
        else:
            from mtf_bert.cluster.parent import run_in_children

            _refuse_pipes(cls, chosen)
            terms = terms_of(cls, chosen, job.name, examples or {}) if rank.coordinator else {}
            patience = chosen.get("retry_seconds", _PATIENCE_SECONDS)
            result = run_in_children(launch, rank, terms, patience, functions.callbacks)
        functions.callbacks.raise_error(result.output_dir, result.step)
        return replace(result, process_index=rank.index)
