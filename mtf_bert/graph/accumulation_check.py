"""Finds the losses of a user's task that accumulation would change, by computing each with and without it.

Rows can meet in any operation, so the graph's structure would not tell. The encoder is a thin one with new weights.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.backends.backend import Backend
from mtf_bert.compat import environment, tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.data.row_records import RowFormat, padded_length
from mtf_bert.data.stream import IS_REAL
from mtf_bert.graph.context import GraphSettings
from mtf_bert.graph.task import Task, all_features
from mtf_bert.graph.task_graph import Batching, TaskGraph
from mtf_bert.layout.plan import make_plan
from mtf_bert.tokenization.tokenizer import Row

Batch = Mapping[str, np.ndarray]
Losses = dict[str, np.ndarray]
"""Each loss's value on each batch."""

_BATCHES, _MOST_ROWS, _MOST_TOKENS = 4, 16, 8192  # the last two of a micro-batch
_THIN = 8
_TOLERANCE = 2e-5


class Findings(NamedTuple):
    changed: list[str]
    """Names of the losses that accumulation changes."""
    unrepeatable: list[str]
    """Names of those that draw random numbers of their own, so that nothing can be told."""


def _thin(config: BertConfig) -> BertConfig:
    """Returns a cheap model whose outputs have the same shapes, and differ well from row to row."""
    return config.replace(
        attention_num_heads=1,
        attention_head_size=_THIN,
        feedforward_intermediate_size=_THIN,
        moe_intermediate_size=_THIN,
        initializer_range=0,
        **{key: 0 for key in config.to_dict() if key.endswith("dropout_prob")},
    )


def _sample(task: Task, rows: Sequence[Row], defaults: Row, max_seq_length: int) -> list[Batch]:
    length, draw = padded_length(rows, max_seq_length), random.Random(0)
    size = 2 * max(min(_MOST_ROWS, _MOST_TOKENS // length), 2)
    form = RowFormat.of(all_features(task), rows, length, defaults)
    return [form.arrays(draw.choices(rows, k=size), size) for _ in range(_BATCHES)]


def _deviation(variable: tf.Variable) -> float:
    """Returns the scale at which a layer keeps the differences between rows. Smaller weights would hide them."""
    size = variable.shape.num_elements()
    if variable.shape.rank > 1:
        return size**-0.25
    return 0.1 if "bias" in variable.name else size**-0.5


def _losses(
    task: Task, settings: GraphSettings, batches: Sequence[Batch], micro_batches: int, weights: dict[str, np.ndarray]
) -> Losses:
    """Returns the losses of the batches. The first call fills `weights`, and later ones use them."""
    backend = Backend(settings.plan, [Backend.host])
    with tf.Graph().as_default(), tf.device(backend.host):
        feeds = {name: tf.placeholder(x.dtype, x.shape) for name, x in batches[0].items()}
        features = feeds | {IS_REAL: tf.ones(batches[0]["input_ids"].shape[:1])}
        graph = TaskGraph(task, features, settings, backend.mesh_impl({}), Batching(micro_batches))
        masters = tf.global_variables()
        lowering, losses = graph.lower(graph.mean_losses())
        with tf.Session(config=backend.session_config()) as session:
            session.run(tf.global_variables_initializer())
            noise = np.random.default_rng(0)
            for master in masters:
                if master.name not in weights:
                    weights[master.name] = session.run(master)
                    if master.dtype.is_floating and not weights[master.name].any():  # zeros make all rows alike
                        weights[master.name] = noise.normal(0, _deviation(master), master.shape.as_list())
                master.load(weights[master.name], session)
            session.run(lowering.copy_masters_to_slices())
            found = [session.run(losses, {feeds[name]: x for name, x in batch.items()}) for batch in batches]
    return {name: np.array([each[name] for each in found]) for name in losses}


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, _TOLERANCE, _TOLERANCE / 10, equal_nan=True)


def _compare(task: Task, config: BertConfig, batches: Sequence[Batch], is_training: bool) -> Findings:
    settings = GraphSettings(config, is_training, make_plan(None, None, 1), has_dropout=False)
    weights: dict[str, np.ndarray] = {}
    twice = _losses(task, settings, [*batches, *batches], 1, weights)
    in_halves = _losses(task, settings, batches, 2, weights)
    findings = Findings([], [])
    for name, values in twice.items():
        whole, again = np.split(values, 2)
        if not _agree(whole, again):
            findings.unrepeatable.append(name)
        elif not _agree(whole, in_halves[name]):
            findings.changed.append(name)
    return findings


def check_accumulation(
    task: Task, config: BertConfig, rows: Sequence[Row], defaults: Row, max_seq_length: int
) -> Findings:
    """Compares the task's losses on some of its training `rows`, in one batch and in two micro-batches."""
    config, batches = _thin(config), _sample(task, rows, defaults, max_seq_length)
    with environment.defaults():
        found = _compare(task, config, batches, is_training=True)
        if not found.unrepeatable or found.changed:
            return found
        return _compare(task, config, batches, is_training=False)  # where a task's own dropout is off
