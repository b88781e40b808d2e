"""Reports a run as it goes: `metrics.jsonl`, TensorBoard events and the progress bar."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert import world
from mtf_bert.messages import UserError, note, progress_bar, say, warn
from mtf_bert.optim.loss_scale import LOWEST_SCALE
from mtf_bert.reporting.curves import draw_curves
from mtf_bert.reporting.events import EventLog
from mtf_bert.storage import checkpoints, files, run_folder
from mtf_bert.storage.logs import Follower, StepLog, as_stored
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.storage.structured import write_json

MAX_SKIPPED_STEPS = 5  # in a row
SPIKES = "spikes_skipped"
_SECONDS_BETWEEN_PICTURES = 60
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"


@dataclass
class _Work:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    save_seconds: float = 0.0


class Monitor:
    """Only the first process has one."""

    def __init__(
        self,
        folder: RunFolder,
        last_step: int,
        log_every: int,
        started: float,
        traced_step: int | None = None,
        followers: Sequence[Follower] = (),
    ) -> None:
        self._followers, self.is_asked_to_stop = followers, False
        self.counts_at: Callable[[int], dict[str, Any]] = lambda step: {}
        """Returns what a job adds to the line of a step."""
        self.peak_seconds_per_step: float | None = None
        """How long a step's matmuls would take at the devices' peak rate, if that is known."""
        self._folder, self._last_step, self._log_every, self._started = folder, last_step, log_every, started
        self.traced_step, self._drawn_at = traced_step, time.monotonic()
        self._events, self._drawing = EventLog(folder.path), threading.Lock()
        self._bar: Any = None
        self._reports_warm_start = True
        self._has_described = False
        self._unlogged = _Work()
        self._step = self._skipped = self.furthest_step = 0
        self._log: StepLog | None = None
        with world.alone():
            self._described = folder.description()

    @world.alone()
    def _check_folder(self) -> None:
        """Checks that the folder is still this run's.

        A save would create it again, or write into a new run that has taken its name.
        """
        if self._described:
            now = self._folder.description()
            if not now or self._described.get("created") not in (None, now.get("created")):
                raise UserError(
                    f"the run folder {self._folder.path} was removed, moved or replaced during the run. Put it back, "
                    "or give its new place as --output_dir, to resume from its last checkpoint."
                ) from None

    def record_placement(self, placement: Mapping[str, Any]) -> None:
        write_json(self._folder.file(run_folder.PLACEMENT), placement)
        if not self._has_described:
            self._has_described = True
            count, trained = placement["parameters"], placement["trained_parameters"]
            of_which = f", of which {trained:,} train ({trained / count:.2%})" if trained < count else ""
            say(
                f"Model: {count:,} parameters{of_which}. Mesh {placement['mesh_shape']} "
                f"({placement['backend']}), layout {placement['layout'] or 'none'}."
            )

    def record_warm_start(self, report: str) -> None:
        """Says once what came from the source, though every graph before the first checkpoint loads it."""
        if self._reports_warm_start:
            say(report)
        self._reports_warm_start = False

    @contextlib.contextmanager
    def without_warm_start_report(self) -> Iterator[None]:
        self._reports_warm_start = False
        yield
        self._reports_warm_start = True

    def start(self, step: int) -> None:
        """Records that a session has begun, after `step` steps."""
        self._step = step
        if self._log:
            self._log.file.flush()
        self._log = StepLog(self._folder.file(run_folder.METRICS), step)
        self._progress = StepLog(self._folder.file(run_folder.PROGRESS), step)
        saved = self._progress.last if step else {"step": 0, "tokens_seen": 0, "examples_seen": 0}
        # A run that began without counters goes on without them.
        self._seen = {name: n for name, n in saved.items() if name != "step" and saved["step"] == step}
        if self._bar is None:
            self._started -= self._log.last.get("elapsed_seconds", 0)
            self._bar = progress_bar("step", self._last_step, initial=step, bar_format=_BAR)
        self._bar.n = step
        self._events.start(step + 1)

    def record_steps(self, steps: Sequence[Mapping[str, float]], seconds: float) -> None:
        for metrics in steps:
            self._record_step(dict(metrics), seconds / len(steps))

    def _record_step(self, metrics: dict[str, float], seconds: float) -> None:
        assert self._bar is not None and self._log
        self._step += 1
        self.furthest_step = max(self.furthest_step, self._step)
        counts = {"tokens_seen": round(metrics.pop("tokens")), "examples_seen": round(metrics.pop("examples"))}
        is_spike = bool(metrics.pop("is_spike", 0))
        counts[SPIKES] = int(is_spike)
        if is_spike and self._seen:
            self._seen.setdefault(SPIKES, 0)
        self._seen = {name: seen + counts[name] for name, seen in self._seen.items()}
        self._unlogged.steps += 1
        self._unlogged.tokens += counts["tokens_seen"]
        self._unlogged.seconds += seconds
        self._judge(metrics, bool(metrics.pop("is_taken")) or is_spike)
        if is_spike:
            figures = f"loss of {metrics['loss']:.4g} or its gradient norm of {metrics['grad_norm']:.4g}"
            note(f"step {self._step:,} was skipped: its {figures} is far above those of recent steps.")
        metrics |= self._speed()
        if self._step in (1, self._last_step) or self._step % self._log_every == 0:
            stall = {"save_seconds": round(self._unlogged.save_seconds, 3)} if self._unlogged.save_seconds else {}
            self._unlogged = _Work()
            elapsed = round(time.time() - self._started, 3)
            if not files.is_remote(self._folder.path):
                self._check_folder()
            counted = self._seen | self.counts_at(self._step)
            self._log.append_lazily({"step": self._step, **metrics, **counted, **stall, "elapsed_seconds": elapsed})
            self.pass_on(self._log.last)
            self._events.add(metrics, self._step, "train")
        shown = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in metrics:
            shown += f", {metrics['mfu']:.1%} of peak"
        self._bar.set_postfix_str(shown, refresh=False)
        self._bar.update()

    @world.alone()
    def pass_on(self, line: Mapping[str, Any]) -> None:
        """Shows a new line of metrics.jsonl or evaluations.jsonl to those who follow the run."""
        for follower in self._followers:
            self.is_asked_to_stop |= follower(as_stored(line))

    def _speed(self) -> dict[str, float]:
        """Returns the speed since the last line of the log."""
        work = self._unlogged
        speed = {"tokens_per_second": round(work.tokens / work.seconds, 1)}
        if self.peak_seconds_per_step:
            speed["mfu"] = round(self.peak_seconds_per_step * work.steps / work.seconds, 5)
        return speed

    def _judge(self, metrics: Mapping[str, float], is_taken: bool) -> None:
        """Raises an error if training has diverged. It runs before the step can be saved."""
        if not math.isfinite(metrics["update_norm"]):
            raise self._diverged("the weights overflowed at", self._step)
        if is_taken:
            self._skipped = 0
        elif metrics.get("loss_scale", 0) <= LOWEST_SCALE or not math.isfinite(metrics["loss"]):  # else it is routine
            self._skipped += 1
            if self._skipped > MAX_SKIPPED_STEPS:
                raise self._diverged("gradients have not been finite since", self._step - MAX_SKIPPED_STEPS)
            warn(f"step {self._step} was skipped: its loss or gradients are not finite.")

    @world.alone()
    def _diverged(self, what: str, step: int) -> UserError:
        advice = "Try a lower --learning_rate, or more warm-up."
        if before := [saved for saved in checkpoints.steps_saved(self._folder) if saved < step - 1]:
            returns = (self._folder.description() or {}).get("went_back", [])  # a new one replaces those after it
            count = (
                self._step - before[-1] + sum(each["skip_batches"] for each in returns if each["step"] >= before[-1])
            )
            advice += f" To go back and leave these batches out: --resume_from_step {before[-1]} --skip_batches {count}"
        return UserError(f"training diverged: {what} step {step}.\n{advice}")

    def record_save(self) -> Callable[[], None]:
        """Returns what to call, on any thread, before the checkpoint is written: logs reach any step that resumes."""
        progress = {"step": self._step, **self._seen} if self._seen else None

        def store() -> None:
            self._check_folder()
            if self._log:
                self._log.file.flush()
            self._events.file.flush()
            if progress:
                self._progress.append(progress)
            self.draw_now_and_then()

        return store

    def record_stall(self, seconds: float) -> None:
        self._unlogged.save_seconds += seconds

    def record_trace(self, trace: str) -> None:
        path = self._folder.file(f"trace-{self.traced_step}.json")
        files.write(path, trace)
        say(f"Wrote {path}")

    def draw_now_and_then(self) -> None:
        with self._drawing:
            if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES:
                draw_curves(self._folder)
                self._drawn_at = time.monotonic()

    def record_evaluation(self, results: Mapping[str, float], step: int) -> None:
        self._check_folder()
        self._events.add(results, step, "eval")
        self._events.file.flush()

    @world.alone()
    def close(self) -> None:
        """Closes the logs. If the run folder has gone, that error replaces whichever one it caused."""
        if self._bar is not None:
            self._bar.close()
        with contextlib.suppress(OSError):  # it must not hide why the run ended
            self._check_folder()
        self._events.file.flush_or_warn()
        if self._log:
            self._log.file.flush_or_warn()
        if self._bar is not None:
            with contextlib.suppress(OSError), self._drawing:
                draw_curves(self._folder)
