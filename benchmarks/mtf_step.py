"""A job's step in Mesh-TensorFlow: ours on each backend, and `mesh_tensorflow.bert`'s."""

import itertools

import mtf_bert
from mtf_bert import world
from mtf_bert.backends.backend import session_config
from mtf_bert.backends.one_processor import OneProcessorMeshImpl
from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import environment, mtf, tf
from mtf_bert.config.target import Target
from mtf_bert.executors.portable_graph import STEP, PortableGraph
from mtf_bert.layout.plan import make_plan
from mtf_bert.model.bert_model import Setup
from mtf_bert.ops import graphs
from mtf_bert.ops.variables import SplitWeightsMesh
from mtf_bert.ops.weight_schedule import scheduled
from mtf_bert.xla.processors import Processors
from tests.support.upstream import import_upstream


def _config(job, bert):
    sizes = {"d_model": job.hidden, "num_blocks": job.layers, "attention_num_heads": job.heads}
    sizes["vocab_size"] = job.vocabulary
    if job.is_modern:
        return bert.BertConfig.preset("modern_base").replace(**sizes, feedforward_intermediate_size=3 * job.hidden // 2)
    dropout = {"layer_output_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return bert.BertConfig(**sizes, **dropout, feedforward_intermediate_size=4 * job.hidden, type_vocab_size=2)


def lower(job, features, mesh_impl, bert=mtf_bert, optimization=mtf_bert, split_by=None, **options):
    """Returns the lowering of a step, its loss, and the operations that write variables.

    `split_by` is a plan, over whose batch's axis the weights are split.
    """
    where, second, x = (mtf.Graph(), "mesh", None), {job.length: "seq", job.predictions: "predictions"}, {}
    mesh = SplitWeightsMesh(*where, split_by) if split_by else mtf.Mesh(*where)
    for name, value in features.items():
        rest = (mtf.Dimension(second[size], size) for size in value.shape.as_list()[1:])
        x[name] = mtf.import_tf_tensor(mesh, value, [mtf.Dimension("batch", job.batch), *rest])
    options |= {"dtype": tf.as_dtype(options["dtype"])} if "dtype" in options else {}
    model = bert.BertModel(_config(job, bert), True, x["ids"], x["mask"], x.get("types"), **options)
    loss = model.get_masked_lm_output(x["positions"], x["labels"], x["weights"])[0]
    if not job.is_modern:
        loss += model.get_next_sentence_output(x["is_next"])[0]
    _, updates = optimization.create_optimizer(loss, 1e-4, 10_000, 100)
    if bert is mtf_bert:  # as the trainer does: a session would skip the others, but lowering them takes time
        roots = [*mesh.graph.all_variables, loss.operation, *updates]
        mesh.graph.operations[:] = scheduled(graphs.upstream(mesh.graph.operations, roots))
    lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl}, autostack=bert is not mtf_bert)
    return lowering, lowering.export_to_tf_tensor(loss), list(map(lowering.lowered_operation, updates))


@environment.defaults()
def _in_session(job, mesh_impl, config=None, **options):
    batches = job.batches()
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        feeds = {name: tf.placeholder(x.dtype, x.shape) for name, x in next(job.batches()).items()}
        lowering, loss, updates = lower(job, feeds, mesh_impl, **options)
        with tf.control_dependencies(updates):
            fetches = [loss, tf.assign_add(tf.train.get_global_step(), 1)]
        session = tf.Session(config=config)
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())

    def step():
        batch = next(batches)
        return float(session.run(fetches, {feeds[name]: batch[name] for name in feeds})[0])

    return step


def in_one_process(job, mesh_shape, **options):
    names = {"mesh_shape": mesh_shape, "layout": "num_heads:all"}
    mesh_impl = SharedMeshImpl(*names.values(), ["/device:CPU:0"] * mtf.convert_to_shape(mesh_shape).size)
    return _in_session(job, mesh_impl, session_config(), **names, **options)


def upstream_modules():
    return import_upstream("bert"), import_upstream("optimization")


def upstream(job, mesh_shape, bert, optimization):
    """As its own run_pretraining sets it up, with only the repairs that let it import."""
    names = {"mesh_shape": mesh_shape, "layout": "num_heads:all"}
    mesh_impl = mtf.placement_mesh_impl.PlacementMeshImpl(*names.values(), [""] * mtf.convert_to_shape(mesh_shape).size)
    return _in_session(job, mesh_impl, bert=bert, optimization=optimization, **names)


def lower_for_one_processor(job, plan, platform, **options):
    """Returns the lowering, in the default graph, and its written program."""
    with environment.no_collection():
        tf.set_random_seed(0)
        portable = PortableGraph(next(job.batches()), plan)
        target = Target.of(platform, options.get("dtype", "float32"))
        mesh_impl = OneProcessorMeshImpl(plan.mesh_shape, plan.layout, target)
        options |= {"mesh_shape": plan.mesh_shape, "layout": plan.layout, "_setup": Setup(target=target)}
        lowering, loss, _ = lower(job, portable.features, mesh_impl, **options)
        return lowering, portable.write(lowering, {"loss": loss})


@environment.defaults()
def on_pjrt(job, rules, split_weights=False, **options):
    """On all of the job's processes."""
    count, steps, batches = world.current().size, itertools.count(), job.batches()
    processors = Processors("cpu")
    processors.arrange([count])
    plan = make_plan(f"all:{count}", rules)
    with tf.Graph().as_default():
        written = lower_for_one_processor(job, plan, "cpu", split_by=plan if split_weights else None, **options)[1]
    compiled = processors.compile(written.program, written.inputs)
    for name, variable in written.variables.items():
        processors.put(name, variable.slicing, variable.initial_value())

    def step():
        return float(processors.run(compiled, next(batches) | {STEP: next(steps)})["loss"])

    step.processors = processors
    return step
