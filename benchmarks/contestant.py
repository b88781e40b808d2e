"""One contestant's run of a training step, driven by `step.py`.

It builds the graph, then runs one step for each line of its standard input and answers with a line of JSON.
"""

import functools
import json
import resource
import sys
import time

import numpy as np

from benchmarks.jobs import JOBS

_PRODUCT_SIDE = 3072
PRODUCT_OPERATIONS = 2 * _PRODUCT_SIDE**3


def ours(mesh_shape, layout):
    import mtf_bert
    from mtf_bert.sharding.backend import session_config
    from mtf_bert.sharding.shared_mesh import SharedMeshImpl

    def mesh_impl(size):
        return SharedMeshImpl(mesh_shape, layout, ["/device:CPU:0"] * size)

    return mtf_bert.BertConfig, mtf_bert.BertModel, mtf_bert.create_optimizer, mesh_impl, session_config()


def upstream(mesh_shape, layout):
    """`mesh_tensorflow.bert` as its own run_pretraining sets it up, with only the repairs that let it import."""
    from mtf_bert.compat import environment

    environment.set_defaults = lambda: None
    from mtf_bert.compat import mtf
    from tests.support.upstream import import_upstream

    bert, optimization = import_upstream("bert"), import_upstream("optimization")

    def mesh_impl(size):
        return mtf.placement_mesh_impl.PlacementMeshImpl(mesh_shape, layout, [""] * size)

    return bert.BertConfig, bert.BertModel, optimization.create_optimizer, mesh_impl, None


def needed(graph, loss, updates):
    """As the trainer does. A session would skip the others anyway, but lowering them takes time."""
    from mtf_bert.ops.graphs import upstream

    return upstream(graph.operations, [*graph.all_variables, loss.operation, *updates])


def make_step(contestant, job, mesh_shape, layout, **options):
    config_class, model_class, create_optimizer, mesh_impl, session_config = contestant(mesh_shape, layout)
    from mtf_bert.compat import mtf, tf

    random = np.random.default_rng(0)
    options |= {"dtype": tf.as_dtype(options["dtype"])} if options else {}
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        second = {job.length: "seq", job.predictions: "predictions"}
        feeds, x = {}, {}
        for name, value in job.random_batch(random).items():
            feeds[name] = tf.placeholder(value.dtype, value.shape)
            dims = [mtf.Dimension("batch", job.batch), *(mtf.Dimension(second[n], n) for n in value.shape[1:])]
            x[name] = mtf.import_tf_tensor(mesh, feeds[name], dims)
        config = config_class(
            vocab_size=job.vocabulary,
            d_model=job.hidden,
            num_blocks=job.layers,
            attention_num_heads=job.heads,
            feedforward_intermediate_size=4 * job.hidden,
            type_vocab_size=2,
            layer_output_dropout_prob=0.1,
            attention_probs_dropout_prob=0.1,
        )
        model = model_class(
            config, True, x["ids"], x["mask"], x["types"], mesh_shape=mesh_shape, layout=layout, **options
        )
        loss = model.get_masked_lm_output(x["positions"], x["labels"], x["weights"])[0]
        loss += model.get_next_sentence_output(x["next"])[0]
        _, updates = create_optimizer(loss, 1e-4, 10_000, 100)
        mesh.graph.operations[:] = needed(mesh.graph, loss, updates) if contestant is ours else mesh.graph.operations
        lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl(mtf.convert_to_shape(mesh_shape).size)})
        with tf.control_dependencies([lowering.lowered_operation(update) for update in updates]):
            train = tf.assign_add(tf.train.get_global_step(), 1)
        fetches = [lowering.export_to_tf_tensor(loss), train]
        session = tf.Session(config=session_config)
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())

    def step(**options):
        batch = job.random_batch(random)
        return float(session.run(fetches, {feeds[name]: batch[name] for name in feeds}, **options)[0])

    return step


def prepare(job, name, *words):
    """Imports what the contestant needs, and returns what builds its step."""
    precision = "bfloat16" if "bfloat16" in words else "float32"
    if name == "numpy":
        square = np.ones((_PRODUCT_SIDE, _PRODUCT_SIDE), np.float32)
        return lambda: lambda: float((square @ square)[0, 0])
    if name == "pytorch":
        from benchmarks import pytorch_step

        if "product" in words:
            return functools.partial(pytorch_step.make_product, _PRODUCT_SIDE, precision)
        return functools.partial(pytorch_step.make_step, job, precision, "onednn" in words)
    contestant, mesh_shape = {"ours": ours, "upstream": upstream}[name], next((w for w in words if ":" in w), "all:1")
    contestant(mesh_shape, "")
    options = {"dtype": precision, "recompute": "recompute" in words} if name == "ours" else {}
    return functools.partial(make_step, contestant, job, mesh_shape, "num_heads:all", **options)


def main():
    started = time.perf_counter()
    build = prepare(JOBS[sys.argv[1]], *sys.argv[2:])
    imported = time.perf_counter()
    step = build()
    building = time.perf_counter() - imported
    while True:
        loss = step()
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "building": building, "loss": loss, "peak_bytes": peak}), flush=True)
        if not sys.stdin.readline():
            return
        started = time.perf_counter()


if __name__ == "__main__":
    main()
