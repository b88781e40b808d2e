"""Each variant of the model, against all that follows from its plain form: the weights, the planner and the export."""

import pytest
from numpy.testing import assert_allclose

from mtf_bert import BertModel
from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.config.heads import Head
from mtf_bert.config.using import LoadSettings
from mtf_bert.export.saved_model import write_saved_model
from mtf_bert.hardware.machines import find_machine
from mtf_bert.layout.plan import make_plan
from mtf_bert.ops.variables import record_of
from mtf_bert.plain.weights import weight_records
from mtf_bert.planner.estimate import estimate
from mtf_bert.serving.encoder import Encoder
from mtf_bert.serving.engine import MeshEngine
from mtf_bert.trainer.workloads import make_workload
from tests.support.models import DEBERTA, MODERN, QWEN, random_source

VARIANTS = {
    "plain": {},
    "pre-norm": {"residual_structure": "direct", "normalize_embeddings": False, "hidden_act": "gelu_tanh"},
    "no biases": {"use_bias": False, "position_signal": "relative_attention_bias", "hidden_act": "relu"},
    "narrow": {"embedding_size": 6, "attention_head_size": 6, "type_vocab_size": 0, "pooler_activation": "gelu"},
    "experts": {
        "block_layers": "attention,moe,attention,feedforward",
        "moe_num_experts": 3,
        "moe_intermediate_size": 5,
    },
    "roberta": {"position_offset": 11, "type_vocab_size": 1, "pooling": "mean", "tie_word_embeddings": False},
    "mpnet": {"position_offset": 2, "position_signal": "both", "type_vocab_size": 0},
    "modern": MODERN,
    "deberta": DEBERTA | {"convolution_size": 3},
    "qwen": QWEN,
    "late": {"pooling": "late", "block_biases": "not_widening", "gated_feedforward": True},
}
TEXTS = ["the cat sat on the mat on the mat", "cat"]


@pytest.fixture(params=VARIANTS)
def source(request):
    return random_source({"topic": Head("classification", ("a", "b", "c"))}, num_blocks=2, **VARIANTS[request.param])


def variables_of(config):
    with tf.Graph().as_default():
        graph, shape = mtf.Graph(), [mtf.Dimension("batch", 2), mtf.Dimension("seq", 8)]
        ids = mtf.zeros(mtf.Mesh(graph, "mesh"), shape, tf.int32)
        model = BertModel(config, False, ids)
        model.get_masked_lm_output(ids, ids, ids)
        model.get_next_sentence_output(mtf.zeros(ids.mesh, shape[:1], tf.int32))
        return {each.name: record_of(each) for each in graph.trainable_variables}


def test_the_plain_form_has_the_models_weights_and_roles(source):
    listed = weight_records(source.config, {})
    assert {name: each for name, each in listed.items() if "discriminator" not in name} == variables_of(source.config)


def test_the_planner_counts_the_models_parameters(source):
    planned = estimate(make_workload(source.config, max_seq_length=8), make_plan(None, None), find_machine("a100")[0])
    assert planned.parameters == sum(each.size for each in variables_of(source.config).values())


def test_the_export_gives_the_models_outputs(source):
    write_saved_model(source, "saved")
    with Encoder(source, MeshEngine(source, LoadSettings()), None) as model:
        encoded, predicted = model.encode(TEXTS), model.predict(TEXTS)
    signatures, mask = tf2.saved_model.load("saved").signatures, encoded.input_mask
    inputs = {"input_ids": encoded.input_ids, "input_mask": mask, "segment_ids": 0 * mask}
    states, head = (signatures[name](**inputs) for name in ("encode", "topic"))
    assert_allclose(states["sequence_output"] * mask[..., None], encoded.sequence_output, atol=1e-4)
    assert_allclose(states["pooled_output"], encoded.pooled_output, atol=1e-4)
    assert_allclose(head["probabilities"], [list(each["probabilities"].values()) for each in predicted], atol=1e-5)
