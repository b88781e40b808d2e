"""Small random models that the peers save, over their settings: they and we agree, before and after `convert`."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import finetune, load
from mtf_bert.commands.shipping import convert
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.weights.finding import open_source
from tests.support.models import TOKENS, change_json
from tests.support.tokenizers import byte_level, unigram

pytestmark = pytest.mark.slow
TEXTS = ["the cat sat on the mat on the cat sat the mat", "The Cat [SEP] sat", "mat"]
PAIRS = [(TEXTS[0], "on the cat"), ("cat sat", TEXTS[0]), ("The Cat", "mat")]
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
PROMPTS = {"prompts": {"query": "on the ", "document": "sat ", "ask": "mat "}, "default_prompt_name": "ask"}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", reason="needs the `peers` extra")


@pytest.fixture(scope="module")
def sentence_transformers():
    return pytest.importorskip("sentence_transformers", reason="needs the `peers` extra")


@pytest.fixture
def save(transformers, capsys):
    """Saves a model of `transformers`. No key that the peers write may draw our warning."""
    import torch

    def saved(folder, head="", family="bert", vocabulary=None, tokenizer=None, **config):
        torch.manual_seed(0)
        if vocabulary:
            roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
            made = transformers.PreTrainedTokenizerFast(
                tokenizer_object=vocabulary.tokenizer(), **roles, **tokenizer or {}
            )
        else:
            made = transformers.BertTokenizer(vocab=Vocabulary.of(TOKENS).ids, **tokenizer or {})
        ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")) | {"pad_token_id": 0}
        keys = {"vocab_size": len(made), "max_position_embeddings": 64, "initializer_range": 0.4, **SIZES, **ids}
        model_class = getattr(transformers, f"AutoModel{head}")
        model_class.from_config(transformers.AutoConfig.for_model(family, **keys | config)).save_pretrained(folder)
        made.save_pretrained(folder)
        return folder

    yield saved
    assert "does not know" not in capsys.readouterr().err


def and_converted():
    convert("model", "converted", to="huggingface")
    return "model", "converted"


def named(case):
    return re.sub(r"<function | at 0x\w+>|[' ]", "", str(case))[:70]


@pytest.mark.parametrize(
    "case",
    [
        {"tokenizer": {"model_max_length": 9, "truncation_side": "left"}},
        {"tokenizer": {"model_max_length": 9, "padding_side": "left", "do_lower_case": False}},
        {"tokenizer": {"split_special_tokens": True, "model_input_names": ["input_ids", "attention_mask"]}},
        {"vocabulary": unigram, "problem_type": "multi_label_classification"},
        {"family": "roberta", "vocabulary": byte_level, "tokenizer": {"model_max_length": 12}},
        {"family": "modernbert", "vocabulary": byte_level, "local_attention": 4, "classifier_pooling": "mean"},
        {"family": "modernbert", "vocabulary": byte_level, "edit": {"sliding_window": 2}},
        {"family": "distilbert", "hidden_dim": 12, "tokenizer": {"model_input_names": ["input_ids", "attention_mask"]}},
        {"family": "electra", "embedding_size": 4, "hidden_act": "gelu_new"},
        {"family": "megatron-bert"},
        {"family": "mpnet", "vocabulary": unigram},
        {"edit": {"num_labels": 3, "id2label": {"0": "x", "1": "y"}}},
    ],
    ids=named,
)
def test_a_classifier_agrees_with_pipeline(transformers, save, case):
    case = dict(case, vocabulary=case["vocabulary"]() if "vocabulary" in case else None)
    edit = case.pop("edit", {})
    change_json(f"{save('model', 'ForSequenceClassification', num_labels=3, **case)}/config.json", **edit)
    inputs = [*TEXTS, *({"text": text, "text_pair": pair} for text, pair in PAIRS)]
    with load("model") as model:
        found = [each["probabilities"] for each in model.predict(TEXTS) + model.predict(PAIRS)]
    for folder in and_converted():
        expected = transformers.pipeline("text-classification", folder)(inputs, top_k=None, truncation=True)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4)


def tags_by_start(transformers, folder, text):
    """Returns the tag of the first token at each word's start."""
    tokens = transformers.pipeline("ner", folder)(text, ignore_labels=[])
    starts = {}
    for token in tokens:
        piece = text[token["start"] : token["end"]]
        is_lone_space = token["word"].strip() in ("▁", "Ġ", "")
        if not is_lone_space or text[token["start"] :].lstrip()[:1].isascii():  # no space is part of a Chinese word
            starts.setdefault(token["end"] - len(piece.lstrip()), token["entity"])
    return starts


def assert_same_tags(transformers, ours, theirs, text):
    with load(ours) as model:
        (found,) = model.predict(text)
    expected, start = tags_by_start(transformers, theirs, text), 0
    assert len(found["words"]) > 5
    for word, tag in zip(found["words"], found["tags"], strict=True):
        start = text.index(word, start)
        assert tag == expected[start], word
        start += len(word)


@pytest.mark.parametrize("vocabulary", [None, byte_level, unigram])
def test_their_tagger_agrees_with_pipeline(transformers, save, vocabulary):
    tags = dict(enumerate(["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]))
    save("model", "ForTokenClassification", vocabulary=vocabulary and vocabulary(), id2label=tags)
    for folder in and_converted():
        assert_same_tags(transformers, folder, folder, "Oslo is cold, the cat sat 我住在北京。")
    assert_same_tags(transformers, "model", "converted", "我住在北京。我住在上海。")


@pytest.mark.parametrize("vocabulary", [byte_level, unigram])
def test_our_tagger_agrees_with_pipeline(transformers, save, vocabulary):
    rows = [{"tokens": ["Oslo", "is", "@ann", "Bergen"], "tags": ["B-LOC", "O", "B-PER", "I-PER"]}] * 2
    source = save("model", family="modernbert", vocabulary=vocabulary())
    settings = {"task_name": "tagging", "num_train_steps": 1, "train_batch_size": 2, "max_seq_length": 32}
    finetune(train_examples=rows, init_checkpoint=source, output_dir="run", **settings)
    convert("run", "converted", to="huggingface")
    for ours in ("run", "converted"):
        assert_same_tags(transformers, ours, "converted", "Oslo is cold, (Bergen) is wet. @ann sat")


@pytest.mark.parametrize(
    "case",
    [
        {"encoder": {"query_length": 5, "document_length": 12, "max_seq_length": 8}, "options": PROMPTS},
        {"encoder": {"query_length": 5, "processing_kwargs": {"text": {"max_length": 7}}}},
        {"encoder": {"processing_kwargs": {"text": {"add_special_tokens": False}, "common": {"max_length": 6}}}},
        {"encoder": {"max_seq_length": 6, "processing_kwargs": {"text": {"truncation": False}}}},
        {"encoder": {"processing_kwargs": {"text": {"padding": "max_length", "max_length": 10}}}},
        {"options": {"prompts": {"query": "", "ask": "mat "}, "default_prompt_name": "ask", "truncate_dim": 3}},
        {"options": {"prompts": {"passage": "sat "}, "similarity_fn_name": "dot"}},
        {"options": PROMPTS, "pooling": {"include_prompt": False, "pooling_mode": ("max", "cls", "weightedmean")}},
        {"options": PROMPTS, "tokenizer": {"truncation_side": "left", "model_max_length": 7}},
        {"tokenizer": {"do_lower_case": False}, "edit": {"do_lower_case": True, "max_seq_length": 9}},
        {"edit": {"tokenizer_args": {"do_lower_case": False}, "config_args": {"hidden_act": "relu"}}},
        {"head": "ForSequenceClassification", "pooling": {"pooling_mode": "lasttoken"}},
    ],
    ids=named,
)
def test_an_embedder_agrees_with_sentence_transformer(sentence_transformers, save, case):
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(save("plain", tokenizer=case.get("tokenizer")), **case.get("encoder", {}))
    pooling = modules.Pooling(8, **case.get("pooling", {}))
    layers = [modules.Dense(pooling.pooling_output_dimension, 5), modules.LayerNorm(5)]
    made = sentence_transformers.SentenceTransformer(modules=[encoder, pooling, *layers], **case.get("options", {}))
    made.save("model", create_model_card=False)
    change_json("model/sentence_bert_config.json", **case.get("edit", {}))
    if "head" in case:
        save("model", case["head"])
    with load("model") as model:
        found = [model.embed(TEXTS, prompt_name=name) for name in (None, "query", "document")]
    for folder in and_converted():
        peer = sentence_transformers.SentenceTransformer(folder)
        assert_allclose(found, [peer.encode(TEXTS), peer.encode_query(TEXTS), peer.encode_document(TEXTS)], atol=2e-4)
        assert open_source(folder).embedder.similarity == peer.similarity_fn_name


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"activation": "Tanh", "options": PROMPTS},
        {"activation": "Identity", "options": {"max_length": 9}, "tokenizer": {"truncation_side": "left"}},
        {
            "encoder": {"processing_kwargs": {"text": {"max_length": 18, "truncation": "only_first"}}},
            "options": PROMPTS,
        },
        {"tokenizer": {"do_lower_case": False}, "edit": {"do_lower_case": True, "max_seq_length": 9}},
        {"pooling": "cls", "options": PROMPTS},
        {"pooling": "mean", "activation": "Identity", "family": "modernbert"},
        {"pooling": "max", "family": "roberta", "encoder": {"max_seq_length": 9}},
    ],
    ids=named,
)
def test_a_reranker_agrees_with_cross_encoder(sentence_transformers, save, case):
    import torch
    from sentence_transformers.sentence_transformer import modules

    family, options = case.get("family", "bert"), dict(case.get("options", {}))
    plain = {"family": family, "vocabulary": None if family == "bert" else byte_level()}
    plain |= {"tokenizer": case.get("tokenizer"), "num_labels": 1}
    encoder = case.get("encoder", {}) | {"max_seq_length": options.pop("max_length", 40)}
    if "pooling" in case:
        layers = [modules.Dense(8, 6, False, torch.nn.GELU()), modules.LayerNorm(6)]
        layers.append(modules.Dense(6, 1, activation_function=None, module_output_name="scores"))
        listed = [modules.Transformer(save("plain", **plain), **encoder), modules.Pooling(8, case["pooling"]), *layers]
    else:
        folder = save("plain", "ForSequenceClassification", **plain)
        listed = [modules.Transformer(folder, transformer_task="sequence-classification", **encoder)]
    if "activation" in case:
        options["activation_fn"] = getattr(torch.nn, case["activation"])()
    sentence_transformers.CrossEncoder(modules=listed, **options).save("model", create_model_card=False)
    change_json("model/sentence_bert_config.json", **case.get("edit", {}))
    with load("model") as model:
        found = [each["score"] for each in model.predict(PAIRS)]
        assert model.rerank(PAIRS[0][0], [PAIRS[0][1]])[0]["score"] == pytest.approx(found[0], abs=1e-5)
    for folder in and_converted():
        assert_allclose(found, sentence_transformers.CrossEncoder(folder).predict(PAIRS), atol=1e-4)
    if "pooling" in case and "options" in case:
        rows = [{"anchor": "cat", "positive": "the cat", "negative": "mat"}] * 2
        settings = {"task_name": "reranking", "num_train_steps": 2, "train_batch_size": 2, "learning_rate": 1e-2}
        finetune(train_examples=rows, init_checkpoint="model", output_dir="run", **settings)
        convert("run", "tuned", to="huggingface")
        peer, tuned = sentence_transformers.CrossEncoder("tuned"), [x["score"] for x in load("run").predict(PAIRS)]
        assert_allclose(tuned, peer.predict(PAIRS), atol=1e-4)
        assert peer.default_prompt_name == "ask" and len(peer) == 5 and not np.allclose(tuned, found, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "dslim/bert-base-NER",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_every_key_of_a_released_model_is_known(name, capsys):
    source = open_source(name)
    assert source.heads or source.embedder
    assert not (source.head_fault or source.embedder_fault or "warning" in capsys.readouterr().err)
