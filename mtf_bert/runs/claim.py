"""A job's hold on its run folder, which keeps a second trainer out."""

import contextlib
from typing import Any

from mtf_bert.messages import UserError
from mtf_bert.runs.request import Request
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.lock import locked
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import is_other_vocabulary


class FolderClaim(contextlib.ExitStack):
    """Locks the run folder for training, and creates it only when there is something to write.

    A launch that does not train takes no lock.
    """

    _needs_lock = False

    def for_training(self, run: Request[Any], source: Source | None) -> None:
        """Checks that the run's vocabulary is intact, and locks its folder as soon as that exists."""
        if run.saved_step and source and is_other_vocabulary(source.vocabulary, run.description):
            raise UserError(
                f"the run in {run.folder.path} can't resume with another {run_folder.VOCABULARY}. Put the earlier "
                "one back, or choose another --output_dir and pass this one as --init_checkpoint."
            )
        self._needs_lock = True
        self._lock(run.folder.path)

    def _lock(self, path: str) -> None:
        if self._needs_lock and files.is_folder(path):
            self.enter_context(locked(path))
            self._needs_lock = False

    def make_folder(self, run: Request[Any]) -> None:
        files.make_folder(run.folder.path)
        self._lock(run.folder.path)
        with run.folder.editing() as description:
            if not description:
                description.update(task=run.job, users_files=run.users_files)
