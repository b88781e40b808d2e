"""Reports a run as it goes: `metrics.jsonl`, TensorBoard events and the progress bar."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from mtf_bert.compat import tf
from mtf_bert.messages import UserError, say, warn
from mtf_bert.storage import run_folder
from mtf_bert.storage.run_folder import MetricsLog, RunFolder
from mtf_bert.storage.structured import write_json

MAX_SKIPPED_STEPS = 5  # in a row
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"


class Monitor:
    def __init__(self, folder: RunFolder, last_step: int, log_every: int, started: float) -> None:
        self._folder, self._last_step, self._log_every, self._started = folder, last_step, log_every, started
        self._events: Any = None
        self._bar: tqdm | None = None
        self._has_described = False
        self._tokens = self._seconds = 0.0
        self._step = self._skipped = self.furthest_step = 0

    def record_placement(self, placement: Mapping[str, Any]) -> None:
        write_json(self._folder.file(run_folder.PLACEMENT), placement)
        if not self._has_described:
            self._has_described = True
            say(
                f"Model: {placement['parameters']:,} parameters. Mesh {placement['mesh_shape']} "
                f"({placement['backend']}), layout {placement['layout'] or 'none'}."
            )

    def start(self, step: int) -> None:
        """A session has begun, with `step` steps behind it."""
        self._step = step
        self._log = MetricsLog(self._folder, step)
        if self._bar is None:
            self._started -= self._log.elapsed_before
            # In a log file, each redraw is one more line.
            interval = 0.5 if sys.stderr.isatty() else 10
            self._bar = tqdm(desc="step", initial=step, total=self._last_step, bar_format=_BAR, mininterval=interval)
        self._bar.n = step
        # Makes TensorBoard drop the steps that were never saved.
        self._writer().add_session_log(tf.SessionLog(status=tf.SessionLog.START), step + 1)

    def record_steps(self, steps: Sequence[Mapping[str, float]], seconds: float) -> None:
        for figures in steps:
            self._record_step(dict(figures), seconds / len(steps))

    def _record_step(self, figures: dict[str, float], seconds: float) -> None:
        assert self._bar is not None
        self._step += 1
        self.furthest_step = max(self.furthest_step, self._step)
        self._tokens += figures.pop("tokens")
        self._seconds += seconds
        self._skipped = 0 if math.isfinite(figures["grad_norm"]) else self._skipped + 1
        if self._skipped > MAX_SKIPPED_STEPS:
            raise UserError(
                f"training diverged: gradients have not been finite since step {self._step - MAX_SKIPPED_STEPS}. "
                "Try a lower --learning_rate, or more warm-up."
            )
        if self._skipped:
            warn(f"step {self._step} was skipped: its gradients are not finite.")
        elif self._step in (1, self._last_step) or self._step % self._log_every == 0:
            figures["tokens_per_second"] = speed = round(self._tokens / self._seconds, 1)
            self._tokens = self._seconds = 0.0
            self._log.append({"step": self._step, **figures, "elapsed_seconds": round(time.time() - self._started, 3)})
            self._write_events(figures, self._step, "train")
            self._bar.set_postfix_str(f"loss {figures['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def record_evaluation(self, results: Mapping[str, float], step: int) -> None:
        self._folder.write_eval_results({**results, "global_step": step})
        self._write_events(results, step, "eval")
        self._writer().flush()
        say(
            f"Evaluation at step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in sorted(results.items()))
        )

    def _writer(self) -> Any:
        if self._events is None:
            with tf.Graph().as_default():  # it refuses to be made in eager mode
                self._events = tf.summary.FileWriter(self._folder.path, flush_secs=30)
        return self._events

    def _write_events(self, values: Mapping[str, float], step: int, group: str) -> None:
        summary = tf.Summary(
            value=[{"tag": f"{group}/{name}", "simple_value": value} for name, value in values.items()]
        )
        self._writer().add_summary(summary, step)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._events is not None:
            self._events.close()
