"""TensorBoard's event file, which TensorFlow's own writer could not put on a remote store."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from mtf_bert.compat import tf
from mtf_bert.data.tfrecord import framed
from mtf_bert.storage import files
from mtf_bert.storage.logs import GrowingFile


class EventLog:
    def __init__(self, folder: str) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.file, self._is_begun = GrowingFile(files.join(folder, name)), False

    def _append(self, **fields: Any) -> None:
        if not self._is_begun:
            self._is_begun = True
            self._append(file_version="brain.Event:2")
        self.file.append(framed(tf.Event(wall_time=time.time(), **fields).SerializeToString()))

    def start(self, first_step: int) -> None:
        """Makes TensorBoard drop what earlier launches logged from this step on, which was never saved."""
        self._append(step=first_step, session_log=tf.SessionLog(status=tf.SessionLog.START))

    def add(self, values: Mapping[str, float], step: int, group: str) -> None:
        scalars = [{"tag": f"{group}/{name}", "simple_value": value} for name, value in values.items()]
        self._append(step=step, summary=tf.Summary(value=scalars))
