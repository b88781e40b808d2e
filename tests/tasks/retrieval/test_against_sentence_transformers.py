"""sentence-transformers as the truth, for released models, for the losses, and for what `convert` writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import spearmanr

from mtf_bert import finetune, load
from mtf_bert.commands.shipping import convert
from tests.support.models import change_json, write_model
from tests.support.samples import logged

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Where is São Paulo? 🙂", "", "  runs   of spaces ", "It goes on and on. " * 150, "A ferry leaves at 7:45."]
WORDS = ["the", "cat", "sat", "on", "mat"]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("sentence_transformers", reason="needs the `peers` extra")


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"])
def test_released_models_in_and_out(peer, name):
    with load(name, "b:2,m:2") as model:
        vectors = model.embed(TEXTS)
    convert(name, "again", to="huggingface")
    for each in (name, "again"):
        expected = peer.SentenceTransformer(each).encode(TEXTS)
        print(f"{each}: largest difference {abs(vectors - expected).max():.1e}")
        assert_allclose(vectors, expected, atol=1e-4, rtol=0)


def test_minilm_on_sts_b(shared):
    rows = [line.split("\t")[7:10] for line in (shared / "glue/STS-B/dev.tsv").read_text().splitlines()[1:1001]]
    with load(MINILM, "b:2,m:2") as model:
        vectors = model.embed([text for row in rows for text in row[:2]])
    found = spearmanr((vectors[::2] * vectors[1::2]).sum(1), [float(row[2]) for row in rows])[0]
    assert found == pytest.approx(0.8963, abs=5e-5)


def test_a_released_reranker_trains_on_and_goes_back(peer):
    name, query, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", "When is the ferry?", [TEXTS[0], TEXTS[2], TEXTS[4]]
    rows = [{"anchor": query, "positive": texts[0], "negative": texts[2]}] * 2
    settings = {"task_name": "reranking", "num_train_steps": 2, "train_batch_size": 2, "learning_rate": 1e-3}
    run = finetune(train_examples=rows, init_checkpoint=name, **settings)
    convert(run.output_dir, "tuned", to="huggingface")
    for ours, theirs in ((name, name), (run.output_dir, "tuned")):
        with load(ours) as model:
            found = model.rerank(query, texts)
        expected = peer.CrossEncoder(theirs).rank(query, texts)
        assert [each["index"] for each in found] == [each["corpus_id"] for each in expected]
        assert_allclose([each["score"] for each in found], [each["score"] for each in expected], atol=1e-4)


@pytest.mark.parametrize("is_scored", [False, True])
def test_a_step_has_their_loss_and_gradient(peer, is_scored):
    """Adam's first moment after one step is a tenth of the gradient."""
    import torch
    from sentence_transformers.sentence_transformer import losses

    from mtf_bert.compat import tf

    write_model("start")
    change_json("start/config.json", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    draw = np.random.default_rng(0)
    texts = np.reshape([" ".join(draw.choice(WORDS, draw.integers(5, 12))) for _ in range(48)], (3, 16)).tolist()
    scores = draw.random(16).tolist()
    columns = {"anchor": texts[0], "positive": texts[1], "negative": texts[2]}
    columns = {"text": texts[0], "text_pair": texts[1], "label": scores} if is_scored else columns
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    settings = {"task_name": "embedding", "num_train_steps": 1, "train_batch_size": 16, "matryoshka_dimensions": "4"}
    settings |= {"mesh_shape": "b:2,m:2", "num_accumulation_steps": 4, "log_every_steps": 1, "clip_gradients": False}
    run = finetune(train_examples=rows, init_checkpoint="start", **settings)

    model = peer.SentenceTransformer("start")
    plain = (losses.CoSENTLoss if is_scored else losses.MultipleNegativesRankingLoss)(model)
    features = [model.preprocess(each) for each in texts[: 3 - is_scored]]
    loss = losses.MatryoshkaLoss(model, plain, [8, 4])(features, torch.tensor(scores))
    loss.backward()
    gradients = {name: each.grad.numpy() for name, each in model.named_parameters() if each.grad is not None}
    assert logged(run) == pytest.approx([loss.item()], abs=1e-4)
    assert logged(run, "grad_norm") == pytest.approx([sum((x**2).sum() for x in gradients.values()) ** 0.5], rel=1e-4)
    (expected,) = (x for name, x in gradients.items() if "word_embeddings" in name)
    moment = tf.train.load_variable(f"{run.output_dir}/model.ckpt-1", "bert/embeddings/word_embeddings/adam_m")
    assert_allclose(10 * moment, expected, atol=1e-4 * abs(expected).max())
