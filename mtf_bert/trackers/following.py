"""Keeps a tracker up to date from a thread, so that training never waits for it.

On each connection it asks the tracker how far it has come, and sends the rest from the run's logs. So a resume sends no
step twice, and a tracker that was down misses none.
"""

import contextlib
import importlib
import importlib.util
import math
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mtf_bert import world
from mtf_bert.messages import UserError, printable, warn
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import logs, run_folder
from mtf_bert.storage.logs import Follower
from mtf_bert.trackers.tracker import EVAL, TRAIN, Line, TrackedRun, Tracker

SECONDS_BETWEEN_SENDS, SECONDS_BETWEEN_TRIES, SECONDS_AT_THE_END = 2.0, 30.0, 30.0
CLASSES: dict[str, Callable[[], type[Tracker]]] = {
    "mlflow": lambda: importlib.import_module("mtf_bert.trackers.to_mlflow").Mlflow,
    "wandb": lambda: importlib.import_module("mtf_bert.trackers.to_wandb").Wandb,
}
"""Each library takes seconds to import, which the sender's thread spends."""
_LOGS = {TRAIN: run_folder.METRICS, EVAL: run_folder.EVALUATIONS}


def is_installed(name: str) -> bool:
    """A folder of that name, such as the one that W&B leaves in the working folder, is not the library."""
    found = importlib.util.find_spec(name)
    return bool(found and found.origin)


class Sender:
    def __init__(self, name: str, run: Request[Any]) -> None:
        self._name, self._folder, self._first_step = name, run.folder, run.first_step
        self._arriving, self._unsent = queue.SimpleQueue[Line](), list[Line]()
        self._tracker: Tracker | None = None
        self._last_steps: dict[str, int] = {}
        self._ended, self._is_complete = threading.Event(), False
        self._error: BaseException | None = None
        self._fault, self._is_training = "", False
        self._thread = threading.Thread(target=self._keep_sending, name=f"mtf-bert to {name}", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def __call__(self, entry: dict[str, Any]) -> bool:
        self._arriving.put(line := Line.of(EVAL if "evaluated_on" in entry else TRAIN, entry))
        self._is_training |= line.kind == TRAIN
        if not self.has_started:  # only now does the folder describe the run
            self._thread.start()
        return False

    def _connect(self) -> Tracker:
        tracker = CLASSES[self._name]()(TrackedRun.of(self._folder, self._first_step))
        self._last_steps = tracker.last_steps()
        # Until training starts, the logs may still end with steps that an earlier launch never saved.
        last_own_step = math.inf if self._is_training else self._first_step
        for kind, name in _LOGS.items():
            lines = (Line.of(kind, entry) for entry in logs.entries(self._folder.file(name)))
            self._unsent += [line for line in lines if line.step <= last_own_step]
        return tracker

    def _send(self) -> Tracker:
        tracker = self._tracker = self._tracker or self._connect()
        while not self._arriving.empty():
            self._unsent.append(self._arriving.get())
        new = {(x.step, x.kind): x for x in self._unsent if x.step > self._last_steps.get(x.kind, -1)}
        self._unsent = [new[key] for key in sorted(new)]
        if self._unsent:
            tracker.send(self._unsent)
        self._last_steps |= {line.kind: line.step for line in self._unsent}
        self._unsent = []
        return tracker

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            is_last, pause = self._ended.is_set(), SECONDS_BETWEEN_SENDS
            try:
                tracker = self._send()
                if is_last:
                    tracker.finish(self._error)
                    self._is_complete = True
            except Exception as error:  # whatever a tracker does, the run goes on
                fault = printable(" ".join(f"{type(error).__name__}: {error}".split()), 300)
                if not (self._fault or is_last):
                    warn(f"{self._name} failed ({fault}). Training goes on, and what it lacks is sent when it answers.")
                self._tracker, self._fault, pause = None, fault, SECONDS_BETWEEN_TRIES
            self._ended.wait(pause)

    def close(self, error: BaseException | None) -> None:
        self._error = error
        self._ended.set()
        if not self.has_started:
            self._thread.start()
        self._thread.join(SECONDS_AT_THE_END)
        if not self._is_complete:
            cause = self._fault or f"no answer in {SECONDS_AT_THE_END:g} s"
            warn(f"{self._name} lacks some of this run ({cause}). Launch the run again to send the rest.")


@contextlib.contextmanager
def tracking(run: Request[Any], claim: FolderClaim) -> Iterator[list[Follower]]:
    """Yields what follows the run for the trackers of --report_to. A launch that does not train sends nothing."""
    names = [name for name in dict.fromkeys(run.settings.report_to) if name in CLASSES and not world.current().index]
    for name in [name for name in names if not is_installed(name)]:
        lack = f"--report_to {name} needs the extra `{name}`: pip install '.[{name}]' in the clone."
        if "report_to" in run.chosen:
            raise UserError(lack)
        warn(f"this launch is not tracked, since {lack}")
        names.remove(name)
    senders = [Sender(name, run) for name in names]
    try:
        yield list(senders)
    except BaseException as error:
        for sender in senders:
            if sender.has_started:
                sender.close(error)
        raise
    for sender in senders if claim.is_for_training else ():
        sender.close(None)
