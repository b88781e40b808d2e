"""Writes fine-tuning rows into the run folder, and feeds them as batches."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.data.row_records import RowFormat, dealt_batches, padded_length, row_batches, write_rows
from mtf_bert.data.stream import IS_REAL, Order
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.feed import Feed
from mtf_bert.graph.task import TEXT_LENGTHS, Outputs, Task, all_features
from mtf_bert.layout.packing import deal
from mtf_bert.layout.plan import Plan
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage import files
from mtf_bert.tokenization.tokenizer import Row

_SHUFFLE_SIZE = 1 << 20


class Batches(NamedTuple):
    feed: Feed
    row_numbers: np.ndarray
    """The rows' numbers, in the order of one unshuffled pass."""

    def outputs(self, executor: Executor, checkpoint: str | None) -> Iterator[tuple[int, Outputs]]:
        """Yields each row's number and its outputs."""
        batches = executor.real_outputs(self.feed, math.ceil(len(self.row_numbers) / self.feed.batch_size), checkpoint)
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
        return ((int(self.row_numbers[place]), row) for place, row in enumerate(rows))


@dataclass(frozen=True)
class Feeds:
    """Writes rows as records, and feeds them. `defaults` shows the type and size of features that rows may lack."""

    run: RunPlan[FinetuneSettings]
    plan: Plan
    place: str
    """The records are written in this folder."""

    def for_training(self, task: Task, rows: list[Row], defaults: Row) -> Feed:
        settings = self.run.settings
        order = Order(settings.seed, _SHUFFLE_SIZE)
        return self._batches(task, rows, defaults, "train", settings.train_batch_size, order).feed

    def in_order(self, task: Task, rows: list[list[Row]], defaults: Row, name: str, size: int) -> Batches:
        """Returns the batches of one unshuffled pass over every example's rows."""
        order = Order(0, _SHUFFLE_SIZE, threads=1, single_pass=True, shuffled=False)
        return self._batches(task, [row for own in rows for row in own], defaults, name, size, order)

    def _batches(self, task: Task, rows: list[Row], defaults: Row, name: str, size: int, order: Order) -> Batches:
        settings, stem = self.run.settings, files.join(self.place, name)
        parts = math.lcm(self.plan.parts("seq"), self.plan.parts("memory_seq"))
        form = RowFormat.of(
            all_features(task), rows, padded_length(rows, self.run.model.max_seq_length, parts), defaults
        )
        skipped = self.run.skipped_batches if order.shuffled else 0
        if not settings.pack:
            dataset = functools.partial(row_batches, write_rows(rows, form, stem), form, order)
            return Batches(Feed(size, dataset, task=task, skipped_batches=skipped), np.arange(len(rows)))

        lengths = np.array([row.get(TEXT_LENGTHS) or [len(row["input_ids"])] for row in rows])
        bands = deal(lengths, size, order.seed)
        filled = np.where(bands < 0, lengths.sum(1).argmin(), bands)
        form = RowFormat({**form.shapes, IS_REAL: ()}, form.floats | {IS_REAL})
        dealt = (rows[row] | {IS_REAL: float(n >= 0)} for row, n in zip(filled.flat, bands.flat, strict=True))
        dataset = functools.partial(dealt_batches, write_rows(dealt, form, stem), form, order)
        slot_lengths = tuple(lengths[filled].max(1).ravel().tolist())
        feed = Feed(size, dataset, task=task, slot_lengths=slot_lengths, skipped_batches=skipped)
        return Batches(feed, bands.T[bands.T >= 0])
