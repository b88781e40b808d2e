"""One launch of a training job, as it is handed to each of its processes."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from mtf_bert import world
from mtf_bert.config.run import RunSettings
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.registry import FAMILIES
from mtf_bert.layout.registry import REGISTERED_LAYOUTS
from mtf_bert.messages import each_warning_once
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request, RunResult, make_request
from mtf_bert.run_setup.scorer import Scorer
from mtf_bert.storage import logs
from mtf_bert.storage.logs import Follower
from mtf_bert.storage.run_folder import EVALUATIONS, METRICS, RunFolder
from mtf_bert.tasks.registry import KINDS
from mtf_bert.trackers.following import tracking


class Extensions(NamedTuple):
    """The registries, with whatever the user's program has added to them."""

    kinds: list[Any]
    families: list[Any]
    architectures: Mapping[str, Any]
    layouts: Mapping[str, Any]

    @classmethod
    def of_this_process(cls) -> Self:
        return cls(KINDS, FAMILIES, ARCHITECTURES, REGISTERED_LAYOUTS)

    def register(self) -> None:
        KINDS[:], FAMILIES[:] = self.kinds, self.families
        ARCHITECTURES.update(self.architectures)
        REGISTERED_LAYOUTS.update(self.layouts)


@dataclass(frozen=True)
class Job:
    name: str
    settings_class: Callable[[], type[RunSettings]]
    inputs: Sequence[str]
    """Settings that a resume keeps or replaces together."""
    work: Callable[[Request[Any], FolderClaim], RunResult]


@dataclass(frozen=True)
class Launch:
    job: Job
    chosen: Mapping[str, Any]
    from_file: Set[str]
    """Names of the chosen settings that only the --config file gives."""
    folder: str
    scorer: Scorer | None = None
    """The function itself, where Python gave one."""

    @each_warning_once()
    def run(self, callbacks: Follower | None = None) -> RunResult:
        job, folder = self.job, RunFolder(self.folder)
        with FolderClaim() as claim:
            chosen = dict(self.chosen)
            run = make_request(job.settings_class(), chosen, self.from_file, job.name, job.inputs, folder, self.scorer)
            with tracking(run, claim) as trackers:
                followers = [*trackers, callbacks] if callbacks else trackers
                result = job.work(replace(run, followers=followers), claim)
        if world.current().index:
            return result
        history, evaluations = (list(logs.entries(folder.file(name))) for name in (METRICS, EVALUATIONS))
        return replace(result, history=history, evaluations=evaluations)
