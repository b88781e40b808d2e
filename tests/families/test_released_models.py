"""Released models of the later families, on a split mesh and converted back, against `transformers`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import load
from mtf_bert.commands.shipping import convert

pytestmark = pytest.mark.slow
TEXTS = [
    "The harbour was quiet that morning, and nobody on the quay could say where the boats had gone. " * 8,
    "Zoë's café 🙂👍🏽 in 北京   has    runs of spaces\n\tand a <pad> or [PAD] ",
    "",
]


def theirs(name, dtype="float32"):
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    inputs = peer.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = peer.AutoModel.from_pretrained(name, dtype=getattr(torch, dtype)).eval()(**inputs).last_hidden_state
    return inputs["input_ids"].numpy(), (states * inputs["attention_mask"][..., None]).numpy()


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("FacebookAI/roberta-base", "<mask>"),
        ("FacebookAI/xlm-roberta-base", "<mask>"),
        ("sentence-transformers/all-mpnet-base-v2", None),
        ("answerdotai/ModernBERT-base", "[MASK]"),
        ("cross-encoder/nli-deberta-v3-xsmall", None),
    ],
)
def test_ids_and_states_in_and_out(name, mask):
    ids, states = theirs(name)
    with load(name, "b:2,m:2") as model:
        encoded = model.encode(TEXTS)
        if mask:
            filled = model.fill_mask([f"The capital of France is {each}." for each in ("[MASK]", mask)], 1)
            assert [each[0][0]["token"].strip() for each in filled] == ["Paris"] * 2
    assert_array_equal(encoded.input_ids, ids)
    difference = abs(encoded.sequence_output - states).max()
    print(f"{name}: largest difference {difference:.1e}")
    assert difference < 1e-3 or difference < 2 * abs(theirs(name, "float64")[1] - states).max()
    convert(name, "back", to="huggingface")
    for back, first in zip(theirs("back"), (ids, states), strict=True):
        assert_allclose(back, first, atol=1e-6)


def test_debertas_logits():
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    name, pairs = "cross-encoder/nli-deberta-v3-xsmall", [(TEXTS[0] * 2, "It was noisy."), (TEXTS[1], "A café.")]
    inputs = peer.AutoTokenizer.from_pretrained(name)(pairs, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = peer.AutoModelForSequenceClassification.from_pretrained(name).eval()(**inputs).logits
    with load(name, "b:2,m:2") as model:
        found = np.log([list(each["probabilities"].values()) for each in model.predict(pairs)])
    print(f"{name}: largest difference {abs(found - logits.log_softmax(-1).numpy()).max():.1e}")
    assert_allclose(found, logits.log_softmax(-1), atol=1e-4)


def test_a_llamas_states_whichever_side_it_pads():
    peer, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", TEXTS[:2]
    inputs = peer.AutoTokenizer.from_pretrained(name, padding_side="left")(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = peer.AutoModel.from_pretrained(name, dtype=torch.float32).eval()(**inputs).last_hidden_state
    with load(name, "all:2", "num_heads:all") as model:  # 9 heads in 3 groups
        encoded, vectors = model.encode(texts), model.embed(texts)
    is_ours, is_theirs = encoded.input_mask == 1, inputs["attention_mask"] == 1
    assert_array_equal(encoded.input_ids[is_ours], inputs["input_ids"][is_theirs])
    print(f"{name}: largest difference {abs(encoded.sequence_output[is_ours] - states[is_theirs].numpy()).max():.1e}")
    assert_allclose(encoded.sequence_output[is_ours], states[is_theirs], atol=1e-3)
    assert_allclose(vectors, states[:, -1], atol=1e-3)
