"""One launch of a training job, as it is handed to each of its processes."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mtf_bert.config.run import RunSettings
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.registry import FAMILIES
from mtf_bert.layout.registry import REGISTERED_LAYOUTS
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request, RunResult, make_request
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.registry import KINDS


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

    def run(self) -> RunResult:
        job, folder = self.job, RunFolder(self.folder)
        with FolderClaim() as claim:
            run = make_request(job.settings_class(), dict(self.chosen), self.from_file, job.name, job.inputs, folder)
            return job.work(run, claim)
