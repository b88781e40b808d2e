"""A BERT split over a mesh of four, with a head of your own. It learns whether a row holds the token 7."""

import numpy as np

from mtf_bert import BertConfig, BertModel, create_optimizer
from mtf_bert.compat import mtf, tf

MESH_SHAPE, LAYOUT = "data:2,model:2", "batch:data,num_heads:model,intermediate:model"
STEPS = 150


def main() -> list[float]:
    config = BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=64)
    batch, seq, classes = mtf.Dimension("batch", 32), mtf.Dimension("seq", 12), mtf.Dimension("classes", 2)

    with tf.Graph().as_default():
        ids = tf.placeholder(tf.int32, [batch.size, seq.size])
        labels = tf.placeholder(tf.int32, [batch.size])

        # The model speaks only of named dimensions.
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        model = BertModel(
            config, True, mtf.import_tf_tensor(mesh, ids, [batch, seq]), mesh_shape=MESH_SHAPE, layout=LAYOUT
        )
        logits = mtf.layers.dense(
            model.get_pooled_output(),
            [classes],
            [model.model_dim],
            kernel_initializer=model.dense_initializer,
            name="head",
        )
        losses = mtf.layers.softmax_cross_entropy_with_logits(
            logits, mtf.import_tf_tensor(mesh, labels, [batch]), classes
        )
        loss = mtf.reduce_mean(losses)
        _, updates = create_optimizer(loss, init_lr=5e-3, num_train_steps=STEPS, num_warmup_steps=10)

        # Lowering cuts it into slices. Name four GPUs here, or use a SimdMeshImpl for a TPU.
        mesh_impl = mtf.placement_mesh_impl.PlacementMeshImpl(MESH_SHAPE, LAYOUT, ["/device:CPU:0"] * 4)
        lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl})
        with tf.control_dependencies([lowering.lowered_operation(update) for update in updates]):
            train = tf.assign_add(tf.train.get_global_step(), 1)
        fetches = [lowering.export_to_tf_tensor(loss), train]

        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(lowering.copy_masters_to_slices())
            rows = np.random.default_rng(0).integers(0, config.vocab_size, (STEPS, batch.size, seq.size))
            return [session.run(fetches, {ids: each, labels: (each == 7).any(axis=1)})[0] for each in rows]


if __name__ == "__main__":
    history = main()
    print(f"The loss went from {history[0]:.3f} to {history[-1]:.3f}.")
