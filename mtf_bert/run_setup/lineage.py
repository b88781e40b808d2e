"""What a run's weights have seen: in its earlier launches, or in the run that they came from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtf_bert.data.seen import SeenTexts
from mtf_bert.run_setup.earlier import from_json
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.source import Source

BY_CONTENT, BY_POSITION = "content", "position"
_JOBS_WITH_LABELS = {"finetuning", "distillation"}
_CHECKPOINT = re.compile(rf"({run_folder.CHECKPOINT_STEM}|{run_folder.BEST_STEM})-\d+")


@dataclass(frozen=True)
class Lineage:
    """The run that trained the weights, unless only one of the two is pre-training, which shows no label."""

    folder: RunFolder | None = None
    description: Mapping[str, Any] = field(default_factory=dict)
    is_resumed: bool = False

    @classmethod
    def of(cls, run: Request[Any], source: Source | None) -> "Lineage":
        if run.saved_step:
            return cls(run.folder, run.description, True)
        path, name = os.path.split(source.name if source else "")
        if not (_CHECKPOINT.fullmatch(name) and files.exists(files.join(path, run_folder.DESCRIPTION))):
            return cls()
        description = RunFolder(path).description() or {}
        jobs = {description.get("task"), run.job}
        return cls(RunFolder(path), description) if jobs == {run.job} or jobs <= _JOBS_WITH_LABELS else cls()

    @property
    def settings(self) -> dict[str, Any]:
        return from_json(self.description.get("settings", {}))

    @property
    def is_by_position(self) -> bool:
        """Whether it has the split that releases up to 0.4.0 made, and so no record of its texts."""
        return self.folder is not None and self.description.get("split") != BY_CONTENT

    def seen(self) -> SeenTexts:
        return SeenTexts.of(self.folder) if self.folder else SeenTexts()

    def pass_on(self, folder: RunFolder) -> None:
        """Starts a new run's record of texts, with those that its first weights were trained on."""
        if not self.is_resumed:
            SeenTexts.of(folder).remove()
            SeenTexts(self.seen().trained).copy_to(folder)
