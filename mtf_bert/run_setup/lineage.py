"""What a run's weights have seen: in its earlier launches, or in the run that they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mtf_bert.data.seen import SeenTexts
from mtf_bert.run_setup.earlier import from_json
from mtf_bert.run_setup.request import Request
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.source import Source

BY_CONTENT, BY_POSITION = "content", "position"
_JOBS_WITH_LABELS = {"finetuning", "distillation"}


@dataclass(frozen=True)
class Lineage:
    """The run that trained the weights, unless only one of the two is pre-training, which shows no label."""

    folder: RunFolder | None = None
    description: Mapping[str, Any] = field(default_factory=dict)
    is_resumed: bool = False
    also_trained: Sequence[str] = ()
    """Files of the digests of what a teacher was trained on."""

    @classmethod
    def of(cls, run: Request[Any], source: Source | None) -> "Lineage":
        if run.saved_step:
            return cls(run.folder, run.description, True)
        if not (source and (folder := RunFolder.of_checkpoint(source.name))):
            return cls()
        description = folder.description() or {}
        jobs = {description.get("task"), run.job}
        return cls(folder, description) if jobs == {run.job} or jobs <= _JOBS_WITH_LABELS else cls()

    @property
    def settings(self) -> dict[str, Any]:
        return from_json(self.description.get("settings", {}))

    @property
    def is_by_position(self) -> bool:
        """Whether it has the split that releases up to 0.4.0 made, and so no record of its texts."""
        return self.folder is not None and self.description.get("split") != BY_CONTENT

    def seen(self) -> SeenTexts:
        return SeenTexts.joined(
            [SeenTexts.of(self.folder) if self.folder else SeenTexts(), SeenTexts(self.also_trained)]
        )

    def pass_on(self, folder: RunFolder) -> None:
        """Starts a new run's record of texts, with those that its first weights were trained on."""
        if not self.is_resumed:
            SeenTexts.of(folder).remove()
            SeenTexts(self.seen().trained).copy_to(folder)
