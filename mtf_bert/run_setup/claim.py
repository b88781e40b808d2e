"""A job's hold on its run folder, which keeps a second trainer out."""

import contextlib
from typing import Any

from mtf_bert import world
from mtf_bert.messages import UserError
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import checkpoints, files, lease, run_folder
from mtf_bert.storage.lock import Lock, holding
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import is_other_vocabulary


class FolderClaim(contextlib.ExitStack):
    """Locks the run folder for training, and creates it only when there is something to write.

    A launch that does not train takes no lock.
    """

    _needs_lock = False
    is_for_training = False

    def for_training(self, run: Request[Any], source: Source | None) -> None:
        """Checks that the run's vocabulary is intact, and locks its folder as soon as that exists."""
        if run.saved_step and source and is_other_vocabulary(source.vocabulary, run.description):
            raise UserError(
                f"the run in {run.folder.path} can't resume with another {run_folder.VOCABULARY}. Put the earlier "
                "one back, or choose another --output_dir and pass this one as --init_checkpoint."
            )
        self._needs_lock = self.is_for_training = True
        self._lock(run)

    @world.on_first
    def _lock(self, run: Request[Any], is_new: bool = False) -> None:
        path = run.folder.path
        if self._needs_lock and (is_new or files.is_folder(path)):
            lock = self.enter_context(holding(path))
            if lock is Lock.BUSY:
                raise lease.in_use(path)
            if lock is Lock.UNSUPPORTED:
                self.callback(lease.Lease(path).close)
            self._needs_lock = False
            if max(checkpoints.steps_saved(run.folder), default=0) != run.saved_step:
                raise UserError(f"another run has trained in {path} since this one began. Run the command again.")

    @world.on_first
    def make_folder(self, run: Request[Any]) -> None:
        files.make_folder(run.folder.path)
        self._lock(run, is_new=True)
        with run.folder.editing() as description:
            if not description:
                description.update(task=run.job, users_files=run.users_files)
