"""Each head of each family, against a small random model in `transformers`: outputs, gradients, and the way back."""

import copy
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from mtf_bert import ops
from mtf_bert.commands.shipping import convert
from mtf_bert.compat import mtf, tf
from mtf_bert.families.registry import family_for
from mtf_bert.families.stored import Stored
from mtf_bert.graph.context import Context, GraphSettings
from mtf_bert.layout.plan import make_plan
from mtf_bert.model.bert_model import Setup
from mtf_bert.plain.weights import weight_records
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.weights.finding import open_source
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 22}
SPECIAL = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
DEBERTA = {
    "relative_attention": True,
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 8,
    "max_relative_positions": 24,  # rows of 40 go past the last bucket
    "pooler_hidden_size": 16,
    "pad_token_id": 1,
}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 1}
GROUPED |= {"bos_token_id": 1, "eos_token_id": 1}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 2.5, "original_max_position_embeddings": 20}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
FAMILIES = {
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": {"type_vocab_size": 1, "hidden_act": "relu", "tie_word_embeddings": False},
    "camembert": {},
    "mpnet": {},
    "modernbert": {"local_attention": 6, "classifier_pooling": "mean", **SPECIAL},
    "modernbert with biases": dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
    | {"local_attention": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, **SPECIAL},
    "bert": {"tie_word_embeddings": False},
    "deberta-v2": DEBERTA,
    "deberta-v2 with a convolution": DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2},
    "nomic_bert": {},
    "gte": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
    "eurobert": GROUPED | {"mask_token_id": 2},
    "eurobert with the mean": GROUPED | {"mask_token_id": 2, "classifier_pooling": "mean"},
    "llama": GROUPED | {"rope_parameters": LLAMA_3},
    "llama with one head of keys, both ways": GROUPED | {"num_key_value_heads": 1, "is_causal": False},
    "qwen3": GROUPED | {"head_dim": 6, "rope_parameters": YARN},
}
HEADS = ["MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"]
FEWER_HEADS = dict.fromkeys(("nomic_bert", "gte"), HEADS[:3]) | dict.fromkeys(
    ("eurobert", "llama", "qwen3"), HEADS[1:3]
)
CASES = [(family, head) for family in FAMILIES for head in FEWER_HEADS.get(family.split()[0], HEADS)]
MESH, LAYOUT = "b:2,m:2", "batch:b,num_heads:m,intermediate:m,vocab:m"
DRAW = np.random.default_rng(0)
MASK = (np.arange(40) < np.array([[40], [17]])).astype(np.int32)
IDS = np.where(MASK & (np.arange(40) != 5), DRAW.integers(2, 37, MASK.shape), 1).astype(np.int32)  # padding in a text


def their_logits(model):
    import torch

    outputs = model.eval()(input_ids=torch.tensor(IDS).long(), attention_mask=torch.tensor(MASK).long())
    return outputs.logits if "logits" in outputs else torch.stack([outputs.start_logits, outputs.end_logits], -1)


def ours(source, weights):
    """Returns the logits, and the gradients of their weighted sum under the family's names."""
    with tf.Graph().as_default():
        mesh, dims = mtf.Mesh(mtf.Graph(), "mesh"), [mtf.Dimension("batch", 2), mtf.Dimension("seq", 40)]
        inputs = {name: mtf.import_tf_tensor(mesh, x, dims) for name, x in (("input_ids", IDS), ("input_mask", MASK))}
        context = Context(
            GraphSettings(source.config, False, make_plan(MESH, LAYOUT)), Setup(), inputs["input_mask"], None
        )
        model = context.encoder(inputs)
        if source.heads:
            name, head = source.head()
            by_token = kind_of_head(head).task_class().reads_tokens
            states = model.get_sequence_output() if by_token else model.get_pooled_output()
            logits = context.head(model, states, mtf.Dimension("labels", len(head.labels)), name)
        else:
            every = mtf.import_tf_tensor(mesh, np.tile(np.arange(40, dtype=np.int32), (2, 1)), [dims[0], ("at", 40)])
            logits = model.get_masked_lm_output(every, every * 0, every)[2]
        padded = np.pad(weights, [(0, d.size - n) for d, n in zip(logits.shape, weights.shape, strict=True)])
        total = mtf.reduce_sum(ops.cast(logits, tf.float32) * mtf.import_tf_tensor(mesh, padded, logits.shape))
        variables = mesh.graph.trainable_variables
        found = dict(zip(variables, mtf.gradients([total], [each.value for each in variables]), strict=True))
        lowering = mtf.Lowering(mesh.graph, {mesh: shared_mesh(MESH, LAYOUT)}, autostack=False)
        fetches = {var.name: lowering.export_to_tf_tensor(x) for var, x in found.items() if x is not None}
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for var in (var for var in variables if var.name in source.tensors()):
                var._master.load(source.tensors()[var.name].read(), session)
            session.run(lowering.copy_masters_to_slices())
            values, gradients = session.run([lowering.export_to_tf_tensor(logits), fetches])
    shapes = weight_records(source.config, source.heads)
    whole = {name: x[tuple(map(slice, shapes[name].shape))] for name, x in gradients.items()}
    stored = {name: Stored(x.shape, x.copy) for name, x in whole.items()}
    family = family_for(source.config)
    named = family.naming(source.heads).to_theirs(stored, shapes)
    return values[..., : weights.shape[-1]], family.as_stored(named, source.config)


@pytest.mark.parametrize(("family", "head"), CASES)
def test_outputs_and_gradients_in_and_out(family, head):
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    config = peer.AutoConfig.for_model(family.split()[0], **SIZES | FAMILIES[family], max_position_embeddings=50)
    model = (auto := getattr(peer, f"AutoModelFor{head}")).from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm" in name.lower() and name.endswith("weight"), 0.3)
    model.save_pretrained("theirs")
    expected = their_logits(model)
    is_read = MASK[..., None] if expected.ndim == 3 else 1
    weights = (np.random.default_rng(1).normal(size=expected.shape) * is_read).astype(np.float32)
    (expected * torch.tensor(weights)).sum().backward()

    logits, gradients = ours(open_source("theirs"), weights)
    assert_allclose(logits * is_read, expected.detach().numpy() * is_read, atol=1e-4)
    # Saving gives the gradients the names and the shapes that the weights have in files.
    learned = copy.deepcopy(model)
    for parameter, original in zip(learned.parameters(), model.parameters(), strict=True):
        parameter.data = original.grad if original.grad is not None else torch.full_like(original, torch.nan)
    learned.save_pretrained("gradients")
    truth = {name: x for name, x in load_file("gradients/model.safetensors").items() if not np.isnan(x).all()}
    if "cls.predictions.decoder.bias" in truth:  # an untied decoder's bias is the one that counts
        truth["cls.predictions.bias"] = truth.pop("cls.predictions.decoder.bias")
    if family.startswith("xlm") and head == "MaskedLM":
        truth["lm_head.bias"] = truth.pop("lm_head.decoder.bias")
    assert truth.keys() == gradients.keys()
    for name, gradient in gradients.items():
        rows = np.ones(len(truth[name]), bool)
        if re.search(r"(word|tok)_embeddings|embed_tokens", name) and config.pad_token_id is not None:
            rows[config.pad_token_id] = False  # they freeze padding
        if "position_embeddings" in name:
            rows[1] = False
        assert_allclose(
            gradient.read()[rows], truth[name][rows], atol=1e-4 * max(abs(truth[name]).max(), 1), err_msg=name
        )

    convert("theirs", "back", to="huggingface")
    back, loading = auto.from_pretrained("back", output_loading_info=True)
    assert type(back) is type(model) and not loading["missing_keys"] and not loading["unexpected_keys"]
    assert_allclose(their_logits(back).detach(), expected.detach(), atol=1e-6)
