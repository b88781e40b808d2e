"""Runs a job as one of its processes. Process 0 does the job, and the others lend it their devices."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mtf_bert.config.declare import parsed_apart
from mtf_bert.config.run import RunSettings
from mtf_bert.layout.addresses import join_address, split_address
from mtf_bert.layout.hardware import plan_for
from mtf_bert.layout.launchers import POD_PORT, Rank, find_rank
from mtf_bert.messages import COMMAND_LINE, RESUME_FIX, DeviceLost, UserError, say
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.runs.claim import FolderClaim
from mtf_bert.runs.request import Request, RunResult, make_request
from mtf_bert.runs.terms import terms_of
from mtf_bert.runtime import joining, tuning
from mtf_bert.runtime.default_platform import default_platform
from mtf_bert.runtime.extras import require_jax
from mtf_bert.runtime.follower import follow
from mtf_bert.runtime.group import Group
from mtf_bert.storage import checkpoints

_JOINING_SECONDS = 300.0


def _rank(settings: RunSettings) -> Rank:
    rank = find_rank(settings)
    if settings.platform == "tpu" and settings.process_count is None and rank.size == 1:
        with default_variables(QUIET_LOG):
            from mtf_bert.runtime.jax_internals import tpu_pod

        if (pod := tpu_pod()) and pod[1] > 1:
            return Rank(pod[0], pod[1], join_address(pod[2], POD_PORT), "the TPU pod")
    return rank


@contextlib.contextmanager
def _saying_how_to_resume(run: Request[Any]) -> Iterator[None]:
    """Without an --output_dir, the same command would start a new run. So a launch that ends early gives the folder."""
    path, is_named = run.folder.path, "output_dir" in run.chosen
    again = f"call it again with output_dir={path!r}."
    if command := COMMAND_LINE.get():
        again = f"run: {shlex.join([*command, '--output_dir', path])}"
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if checkpoints.steps_saved(run.folder):
            say("The same command goes on from the last checkpoint." if is_named else f"To resume, {again}")
        raise
    except Exception as error:
        if not is_named and checkpoints.steps_saved(run.folder):
            if isinstance(error, UserError):
                error.args = (str(error).replace("the same command", "the command below"),)
            error.add_note(f"This run had no --output_dir. To resume it, {again}")
        raise


def run_job(
    cls: type[RunSettings],
    given: Mapping[str, Any],
    task: str,
    inputs: Sequence[str],
    job: Callable[[Request[Any], FolderClaim], RunResult],
    examples: Mapping[str, Sequence[Any]] | None = None,
) -> RunResult:
    """Calls `job` with the run, unless this process is a follower. `examples` are the data given in memory."""
    from_file, flags = parsed_apart(cls, given)
    chosen = from_file | flags
    if platform := default_platform(cls(**chosen)):
        chosen["platform"] = platform
    settings = cls(**chosen)
    plan_for(settings)  # every process refuses wrong flags by itself, without waiting for the others
    if settings.platform:
        require_jax(settings.platform)
    if settings.platform == "cpu":
        tuning.keep_freed_memory()
    rank, seconds = _rank(settings), chosen.get("retry_seconds", _JOINING_SECONDS)
    terms = terms_of(cls, chosen, task, examples or {}) if rank.coordinator else {}
    if rank.index and rank.coordinator:
        link = joining.join(*split_address(rank.coordinator), rank.index, rank.size, terms, seconds)
        return RunResult(**follow(link, rank.index, f"process 0 ({rank.coordinator})"), process_index=rank.index)

    group = Group(rank.size)
    with contextlib.ExitStack() as outermost:
        try:
            if rank.coordinator:
                joining.gather(group, *split_address(rank.coordinator), terms, seconds)
            with group.interrupting(), FolderClaim() as claim:
                run = make_request(cls, chosen, from_file.keys() - flags.keys(), task, inputs, group)
                outermost.enter_context(_saying_how_to_resume(run))
                result = job(run, claim)
        except BaseException as error:
            is_loss = settings.platform and isinstance(error, DeviceLost) and "\n" not in str(error)
            outcome = DeviceLost(f"{error}.\n{RESUME_FIX}") if is_loss else error
            group.close(outcome)
            if is_loss:
                raise outcome from None
            raise
    group.close({name: getattr(result, name) for name in ("output_dir", "step", "metrics", "best")})
    return result
