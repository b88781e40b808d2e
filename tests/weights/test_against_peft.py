"""Adapters go both ways between PEFT and here, in each family."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import Pretrained, finetune, load
from mtf_bert.commands.shipping import convert
from tests.families.test_heads import FAMILIES, SIZES
from tests.support.finetuning import write_conll, write_table
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import make_vocabulary

pytestmark = pytest.mark.slow
TEXTS = ["w7 w11 w12x w13", "w14 w15"]
NAMES = ["bert", "roberta", "distilbert", "modernbert", "deberta-v2", "nomic_bert", "gte", "eurobert", "qwen3"]
RECIPE = {"init_checkpoint": "base", "lora_rank": 2, "learning_rate": 0.03, "num_train_steps": 3, "train_batch_size": 8}


@pytest.fixture
def peers():
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    torch.manual_seed(0)
    return peft, pytest.importorskip("transformers"), torch


def write_base(transformers, family):
    keys = SIZES | FAMILIES.get(family, {}) | {"vocab_size": 1013, "num_hidden_layers": 2, "initializer_range": 0.3}
    if family == "distilbert":
        keys["hidden_dim"] = keys.pop("intermediate_size")
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **keys)).save_pretrained("base")
    Path("base/vocab.txt").write_text(make_vocabulary().to_text())


def their_outputs(torch, model, served):
    rows = (torch.tensor([served.tokenizer.row(text)["input_ids"]]) for text in TEXTS)
    with torch.no_grad():
        return [model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids))[0][0] for ids in rows]


def assert_same_scores(torch, model, source):
    expected = [each.softmax(-1).numpy() for each in their_outputs(torch, model, Pretrained(source))]
    with load(source) as served:
        found = [list(each["probabilities"].values()) for each in served.predict(TEXTS)]
    print(f"largest difference {abs(np.array(found) - expected).max():.1e}")
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("family", NAMES)
def test_peft_gives_our_adapters_scores(peers, family):
    peft, transformers, torch = peers
    write_base(transformers, family)
    run = finetune(**RECIPE, train_file=write_table("train.jsonl", 24), lora_targets="query,value,intermediate")
    convert(run.output_dir, "adapter", to="peft")
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=2)
    assert_same_scores(torch, model, run.output_dir)


@pytest.mark.parametrize("family", NAMES)
def test_we_give_the_scores_of_pefts_adapter(peers, family):
    peft, transformers, torch = peers
    write_base(transformers, family)
    whole = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    whole.save_pretrained("base")  # PEFT saves no pooler, so the base must have it
    varied = {"rank_pattern": {r"0\..*": 5}, "alpha_pattern": {r"1\..*": 11}, "use_rslora": family == "bert"}
    model = peft.get_peft_model(whole, peft.LoraConfig(task_type="SEQ_CLS", r=3, target_modules="all-linear", **varied))
    for each in model.parameters():
        if each.requires_grad:
            each.data.normal_(0, 0.1)
    model.save_pretrained("adapter")
    assert_same_scores(torch, model, "adapter")


def test_a_taggers_adapter(peers):
    peft, transformers, torch = peers
    write_base(transformers, "qwen3")
    run = finetune(**RECIPE, train_file=write_conll("train.conll", 24))
    convert(run.output_dir, "adapter", to="peft")
    convert("adapter", "merged", to="huggingface")
    models = [
        peft.AutoPeftModelForTokenClassification.from_pretrained("adapter", num_labels=2),
        transformers.AutoModelForTokenClassification.from_pretrained("merged"),
    ]
    adapted, merged = (torch.cat(their_outputs(torch, each, Pretrained("adapter"))) for each in models)
    assert_allclose(adapted, merged, atol=1e-4)


def test_sentence_transformers_gives_the_vectors_of_our_adapter(peers):
    write_base(peers[1], "bert")
    run = finetune(**RECIPE, train_file=write_rows("train.jsonl", triplets(24)), task_name="embedding")
    convert(run.output_dir, "adapter", to="peft")
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer("adapter").encode(TEXTS)
    for source in (run.output_dir, "adapter"):
        with load(source) as model:
            assert_allclose(model.embed(TEXTS), theirs, atol=1e-5)
