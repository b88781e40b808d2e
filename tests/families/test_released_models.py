"""Released models of the later families, on a split mesh and converted back, against `transformers`."""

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
