"""One launch of a training job, as it is handed to each of its processes."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from mtf_bert.config.run import RunSettings
from mtf_bert.runs.claim import FolderClaim
from mtf_bert.runs.request import Request, RunResult, make_request
from mtf_bert.storage.run_folder import RunFolder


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
