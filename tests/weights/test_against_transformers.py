"""`transformers` as the truth. `make test-slow` installs it; released models come from the hub."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import finetune, load
from mtf_bert.commands.shipping import convert
from tests.support.reading import read_conll
from tests.support.samples import make_vocabulary

pytestmark = pytest.mark.slow
TEXTS = ["Zoë's naïve café in São Paulo costs €5.", "北京大学的图书馆 is big", "The [MASK] sat.", ""]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("transformers", reason="needs the `peers` extra")


def theirs(peer, name, texts, kind="AutoModel"):
    import torch

    inputs = peer.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model, loading = getattr(peer, kind).from_pretrained(name, output_loading_info=True)
    assert kind == "AutoModel" or not loading["missing_keys"]
    with torch.no_grad():
        return inputs, model.eval()(**inputs)


def assert_same_states(peer, name, encoded, texts=TEXTS):
    inputs, outputs = theirs(peer, name, texts)
    assert_array_equal(encoded.input_ids, inputs["input_ids"])
    expected = outputs.last_hidden_state.numpy() * encoded.input_mask[..., None]
    print(f"{name}: largest difference {abs(encoded.sequence_output - expected).max():.1e}")
    assert_allclose(encoded.sequence_output, expected, atol=2e-4, rtol=0)
    if name.startswith("google"):
        assert_allclose(encoded.pooled_output, outputs.pooler_output, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "mesh_shape", "layout"),
    [("google/bert_uncased_L-2_H-128_A-2", "b:2,m:2", None), ("google-bert/bert-base-cased", "all:8", "megatron")],
)
def test_released_models_in_and_out(peer, name, mesh_shape, layout):
    encoded = load(name, mesh_shape, layout).encode(TEXTS)
    assert_same_states(peer, name, encoded)
    convert(name, "google", to="google")
    convert("google", "face", to="huggingface")
    assert_same_states(peer, "face", encoded)


def test_twelve_heads_on_eight_processors(peer):
    name = "google-bert/bert-base-uncased"
    assert_same_states(peer, name, load(name, "all:8", "num_heads:all").encode(TEXTS))


@pytest.mark.parametrize("family", ["Bert", "Electra", "DistilBert", "MegatronBert"])
def test_each_family_with_its_classifier(peer, family):
    import torch

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1013, "num_labels": 3}
    sizes |= {"Electra": {"embedding_size": 16}, "Bert": {"hidden_act": "gelu_new"}}.get(family, {})
    torch.manual_seed(0)
    model = getattr(peer, f"{family}ForSequenceClassification")(getattr(peer, f"{family}Config")(**sizes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.to(torch.bfloat16 if family == "Bert" else torch.float32).save_pretrained("theirs")
    with open("theirs/vocab.txt", "w") as file:
        file.write(make_vocabulary().to_text())
    texts, encoder = ["w1 w2x .", "w3"], load("theirs")
    convert("theirs", "ours", to="huggingface")
    inputs, outputs = theirs(peer, "ours", texts, "AutoModelForSequenceClassification")
    with torch.no_grad():
        assert_allclose(outputs.logits, model.float().eval()(**inputs).logits, atol=1e-5)
    found = [list(each["probabilities"].values()) for each in encoder.predict(texts)]
    assert_allclose(found, outputs.logits.softmax(-1), atol=1e-4)
    assert_same_states(peer, "ours", encoder.encode(texts), texts)


def test_entities_have_the_scores_and_places_of_the_pipeline(peer):
    name, text = "dslim/bert-base-NER", "Maria Smith joined the Bank of England in London."
    expected = peer.pipeline("token-classification", name, aggregation_strategy="first")(text)
    with load(name) as model:
        found = model.predict(text)[0]["entities"]
    assert [(x["type"], x["start"], x["end"]) for x in found] == [
        (x["entity_group"], x["start"], x["end"]) for x in expected
    ]
    assert_allclose([x["score"] for x in found], [x["score"] for x in expected], atol=1e-5)


def test_our_own_heads_load_in_transformers(peer, one_device, finetuned):
    convert(one_device.output_dir, "pre", to="huggingface")
    best = theirs(peer, "pre", ["w1 [MASK]"], "AutoModelForPreTraining")[1].prediction_logits[0, 2].argmax()
    assert load("pre").fill_mask("w1 [MASK]")[0][0][0]["token"] == make_vocabulary().tokens[best]
    convert(finetuned.output_dir, "tags", to="huggingface", head="entities")
    assert theirs(peer, "tags", ["w12 w7"], "AutoModelForTokenClassification")[1].logits[0, 1:3].argmax(
        -1
    ).tolist() == [0, 1]
    convert(finetuned.output_dir, "answers", to="huggingface", head="answers")
    assert theirs(peer, "answers", [("w1 !", "w12 w7")], "AutoModelForQuestionAnswering")[1].start_logits.argmax() == 5


def test_a_released_classifier(shared):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    run = finetune(task_name="sst2", data_dir=shared / "glue", init_checkpoint=name, do_eval=True)
    assert round(run.metrics["eval_accuracy"] * 872) == 794


def test_a_released_answerer(shared):
    run = finetune(
        predict_file=shared / "xquad/xquad.en.json", init_checkpoint="distilbert/distilbert-base-cased-distilled-squad"
    )
    assert run.metrics["eval_f1"] == pytest.approx(0.812, abs=0.01)


def test_a_released_tagger(peer, shared):
    name = "dslim/bert-base-NER"
    texts = [" ".join(each.words) for each in read_conll(str(shared / "wnut17/emerging.dev.conll"))[:100]]
    inputs, outputs = theirs(peer, name, texts, "AutoModelForTokenClassification")
    names = peer.AutoConfig.from_pretrained(name).id2label
    for number, found in enumerate(load(name).predict(texts)):
        words = inputs.word_ids(number)
        firsts = [words.index(word) for word in sorted(set(words) - {None})]
        assert found["tags"] == [names[int(outputs.logits[number, at].argmax())] for at in firsts]
