"""Memory grows with a batch's real texts, and a loss that is computed in chunks is the whole one."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from mtf_bert import finetune
from mtf_bert.compat import mtf, tf
from mtf_bert.tasks.retrieval import graphs
from mtf_bert.xla.processors import Processors
from tests.support import meshes
from tests.support.finetuning import from_nothing
from tests.support.processes import needs_jax
from tests.support.retrieval import triplets, write_rows

ROWS = 2600  # more than one chunk, and no multiple of it


def units(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def with_gradient(loss, vectors, *more):
    def build(mesh):
        x = meshes.tensor(mesh, vectors, "batch texts width")
        total = loss(x, *(meshes.tensor(mesh, *each) for each in more), 5, []).total
        return {"total": total, "gradient": mtf.gradients([total], [x])[0]}

    return meshes.run(build, meshes.shared_mesh("b:2", "batch:b"))


def assert_matches(found, expected, vectors):
    direction = found["gradient"] / np.linalg.norm(found["gradient"])
    slope = (expected(vectors + 1e-4 * direction) - expected(vectors - 1e-4 * direction)) / 2e-4
    assert_allclose([found["total"], np.linalg.norm(found["gradient"])], [expected(vectors), slope], rtol=1e-4)


def test_in_batch_negatives_in_chunks():
    draw = np.random.default_rng(0)
    vectors, numbers = draw.normal(size=(ROWS, 3, 4)), draw.integers(1, 900, (ROWS, 3)) * 1000
    numbers[::3, 2] = 0
    candidates, rows = numbers[:, 1:].ravel(), np.arange(ROWS)
    is_out = np.array([np.isin(candidates, [0, query, *numbers[numbers[:, 0] == query, 1]]) for query in numbers[:, 0]])
    is_out[rows, 2 * rows] = False

    def expected(x):
        logits = np.where(is_out, -np.inf, 5 * units(x[:, 0]) @ units(x[:, 1:]).reshape(-1, 4).T)
        return (logsumexp(logits, 1) - logits[rows, 2 * rows]).sum()

    assert_matches(with_gradient(graphs.in_batch_negatives, vectors, (numbers, "batch texts")), expected, vectors)


def test_cosent_in_chunks():
    draw = np.random.default_rng(0)
    vectors, scores = draw.normal(size=(ROWS, 2, 4)), draw.integers(0, 6, ROWS).astype(float)

    def expected(x):
        cosines = 5 * (units(x[:, 0]) * units(x[:, 1])).sum(1)
        return np.logaddexp(0, logsumexp((cosines[:, None] - cosines)[scores[:, None] < scores]))

    found = with_gradient(graphs.cosent, vectors, (scores, "batch"), (np.ones(ROWS), "batch"))
    assert_matches(found, expected, vectors)


@pytest.mark.parametrize("is_scored", [False, True])
def test_no_tensor_holds_every_pair_of_a_large_batch(is_scored):
    batch = mtf.Dimension("batch", 16384)
    with tf.Graph().as_default() as graph:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        vectors = mtf.zeros(mesh, [batch, mtf.Dimension("texts", 2), mtf.Dimension("width", 8)])
        if is_scored:
            loss = graphs.cosent(vectors, mtf.zeros(mesh, [batch]), mtf.ones(mesh, [batch]), 20, [])
        else:
            loss = graphs.in_batch_negatives(vectors, mtf.ones(mesh, vectors.shape.dims[:2], tf.int32), 20, [])
        mtf.gradients([loss.total], [vectors])
        mtf.Lowering(mesh.graph, {mesh: meshes.shared_mesh()})
    written = graph.as_graph_def(add_shapes=True)
    nodes = [*written.node, *(node for function in written.library.function for node in function.node_def)]
    sizes = [math.prod(dim.size for dim in x.dim) for node in nodes for x in node.attr["_output_shapes"].list.shape]
    assert batch.size < max(sizes) <= batch.size**2 // 16


class Written(Exception):
    pass


@needs_jax
@pytest.mark.parametrize("task_name", ["embedding", "reranking"])
def test_one_row_with_many_negatives_does_not_pad_the_states_of_the_others(task_name, tmp_path, monkeypatch):
    def stop(self, program, inputs):
        raise Written(program.text)

    monkeypatch.setattr(Processors, "compile", stop)
    rows = [row | {"negatives": [f"w{n}"]} for n, row in enumerate(triplets(64))]
    rows[0]["negatives"] = [f"w{n} w{n + 1}" for n in range(100)]
    settings = {"train_file": write_rows("a.jsonl", rows), "train_batch_size": 64, "max_seq_length": 24}
    with pytest.raises(Written) as written:
        finetune(**from_nothing(tmp_path) | settings, task_name=task_name, platform="cpu")
    floats = re.findall(r"tensor<([\dx]+)xf32>", written.value.args[0])
    padded_states = 64 * 101 * 24 * 32
    assert max(math.prod(map(int, each.split("x"))) for each in floats) < padded_states / 4
