"""One contestant's run of the yardstick step, driven by `step.py`.

It builds the graph, then runs one step for each line of its standard input and answers with a line of JSON.
"""

import argparse
import json
import resource
import sys
import time

import numpy as np

BATCH, LENGTH, PREDICTIONS, VOCABULARY = 32, 128, 20, 30522
CONFIG = {
    "vocab_size": VOCABULARY,
    "d_model": 256,
    "num_blocks": 4,
    "attention_num_heads": 8,
    "feedforward_intermediate_size": 1024,
    "type_vocab_size": 2,
    "layer_output_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}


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


def random_batch(random):
    return {
        "ids": random.integers(0, VOCABULARY, (BATCH, LENGTH), np.int32),
        "mask": np.ones((BATCH, LENGTH), np.int32),
        "types": random.integers(0, 2, (BATCH, LENGTH), np.int32),
        "positions": random.integers(0, LENGTH, (BATCH, PREDICTIONS), np.int32),
        "labels": random.integers(0, VOCABULARY, (BATCH, PREDICTIONS), np.int32),
        "weights": np.ones((BATCH, PREDICTIONS), np.float32),
        "next": random.integers(0, 2, BATCH, np.int32),
    }


def make_step(contestant, mesh_shape, layout):
    config_class, model_class, create_optimizer, mesh_impl, session_config = contestant(mesh_shape, layout)
    from mtf_bert.compat import mtf, tf

    random = np.random.default_rng(0)
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        second = {LENGTH: "seq", PREDICTIONS: "predictions"}
        feeds, x = {}, {}
        for name, value in random_batch(random).items():
            feeds[name] = tf.placeholder(value.dtype, value.shape)
            dims = [mtf.Dimension("batch", BATCH), *(mtf.Dimension(second[n], n) for n in value.shape[1:])]
            x[name] = mtf.import_tf_tensor(mesh, feeds[name], dims)
        config = config_class(**CONFIG)
        model = model_class(config, True, x["ids"], x["mask"], x["types"], mesh_shape=mesh_shape, layout=layout)
        loss = model.get_masked_lm_output(x["positions"], x["labels"], x["weights"])[0]
        loss += model.get_next_sentence_output(x["next"])[0]
        _, updates = create_optimizer(loss, 1e-4, 10_000, 100)
        lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl(mtf.convert_to_shape(mesh_shape).size)})
        with tf.control_dependencies([lowering.lowered_operation(update) for update in updates]):
            train = tf.assign_add(tf.train.get_global_step(), 1)
        fetches = [lowering.export_to_tf_tensor(loss), train]
        session = tf.Session(config=session_config)
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())

    def step(**options):
        batch = random_batch(random)
        return float(session.run(fetches, {feeds[name]: batch[name] for name in feeds}, **options)[0])

    return step


def main():
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", choices=["ours", "upstream"])
    parser.add_argument("mesh_shape")
    parser.add_argument("layout")
    arguments = parser.parse_args()
    step = make_step(globals()[arguments.contestant], arguments.mesh_shape, arguments.layout)
    while True:
        loss = step()
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "loss": loss, "peak_bytes": peak}), flush=True)
        if not sys.stdin.readline():
            return
        started = time.perf_counter()


if __name__ == "__main__":
    main()
