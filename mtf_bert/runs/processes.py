"""Runs a job as one of its processes. Process 0 does the job, and the others lend it their devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_bert.config.declare import chosen_values
from mtf_bert.config.run import RunSettings
from mtf_bert.layout.addresses import join_address, split_address
from mtf_bert.layout.hardware import plan_for
from mtf_bert.layout.launchers import POD_PORT, Rank, find_rank
from mtf_bert.messages import RESUME_FIX, DeviceLost
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.runs.claim import FolderClaim
from mtf_bert.runs.request import Request, RunResult, make_request
from mtf_bert.runs.terms import terms_of
from mtf_bert.runtime import joining, tuning
from mtf_bert.runtime.extras import require_jax
from mtf_bert.runtime.follower import follow
from mtf_bert.runtime.group import Group

_JOINING_SECONDS = 300.0


def _rank(settings: RunSettings) -> Rank:
    rank = find_rank(settings)
    if settings.platform == "tpu" and settings.process_count is None and rank.size == 1:
        with default_variables(QUIET_LOG):
            from mtf_bert.runtime.jax_internals import tpu_pod

        if (pod := tpu_pod()) and pod[1] > 1:
            return Rank(pod[0], pod[1], join_address(pod[2], POD_PORT), "the TPU pod")
    return rank


def run_job(
    cls: type[RunSettings],
    given: Mapping[str, Any],
    task: str,
    inputs: Sequence[str],
    job: Callable[[Request[Any], FolderClaim], RunResult],
    examples: Mapping[str, Sequence[Any]] | None = None,
) -> RunResult:
    """Calls `job` with the run, unless this process is a follower. `examples` are the data given in memory."""
    chosen = chosen_values(cls, given)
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
    try:
        if rank.coordinator:
            joining.gather(group, *split_address(rank.coordinator), terms, seconds)
        with group.interrupting(), FolderClaim() as claim:
            result = job(make_request(cls, chosen, task, inputs, group), claim)
    except BaseException as error:
        is_loss = settings.platform and isinstance(error, DeviceLost) and "\n" not in str(error)
        outcome = DeviceLost(f"{error}.\n{RESUME_FIX}") if is_loss else error
        group.close(outcome)
        if is_loss:
            raise outcome from None
        raise
    group.close({name: getattr(result, name) for name in ("output_dir", "step", "metrics", "best")})
    return result
