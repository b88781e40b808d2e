"""Tokenizers with special tokens at one end or at none, and SentencePiece models, against their own libraries."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from mtf_bert import UserError
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.tasks.squad.reader import Question
from mtf_bert.tasks.squad.settings import AnswerSettings
from mtf_bert.tasks.squad.task import Squad
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.tasks.tagging.task import Tagging
from mtf_bert.tasks.vectors import prompted_rows
from mtf_bert.tokenization.pretrained import find_vocabulary
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.hugging_face.finder import in_folder
from tests.support.tokenizers import byte_level

TEMPLATES = {
    "llama": ("[CLS] $A", "[CLS] $A [CLS]:1 $B:1"),
    "qwen": ("$A [SEP]", "$A $B:1 [SEP]:1"),
    "eurobert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [CLS]:1 $B:1 [SEP]:1"),
    "none": ("$A", "$A $B:1"),
}
TEXTS = st.lists(st.sampled_from(["the", "cat", "Oslo", "is", "é", "."]), min_size=1, max_size=12).map(" ".join)


@pytest.fixture(scope="module", params=TEMPLATES)
def vocabulary(request):
    tokenizer = byte_level().tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(*TEMPLATES[request.param], [("[CLS]", 2), ("[SEP]", 3)])
    return byte_level().with_rules(tokenizer)


@given(TEXTS, st.none() | TEXTS)
def test_rows_are_the_librarys(vocabulary, text, pair):
    theirs = vocabulary.tokenizer()
    theirs.enable_truncation(12)
    expected, row = theirs.encode(text, pair), Tokenizer(vocabulary, 12).row(text, pair)
    assert (row["input_ids"], row["segment_ids"]) == (expected.ids, expected.type_ids)


def test_tags_answers_and_prompts_lie_on_their_tokens(vocabulary):
    tokenizer, cat = Tokenizer(vocabulary, 32), vocabulary.ids["Ġcat"]
    tagger = Tagging("tags", Head("tagging", ("O", "B-pet")), TaskSettings())
    (row,) = tagger.encode(Sentence(("cat", "sat"), ("B-pet", "O")), tokenizer)
    assert row["input_ids"][row["tags"].index(1)] == cat and list(row["_words"].values()) == [0, 1]
    outputs = {"tags": np.array([row["tags"]]), "scores": np.ones((1, len(row["tags"])))}
    assert tagger.decode(Sentence(("cat", "sat"), ()), [row], outputs)["tags"] == ["B-pet", "O"]

    reader = Squad("answers", Head("squad", ("start", "end")), AnswerSettings())
    (row,) = reader.encode(Question("1", " the mat", " on the cat sat", ("cat",), 8), tokenizer)
    assert [row["input_ids"][place] for place in row["span"]] == [cat, cat]

    (row,) = prompted_rows([" cat"], " the mat", Embedder(include_prompt=False), tokenizer)
    pooled = [token for token, rank in zip(row["input_ids"], row["ranks"], strict=True) if rank]
    assert pooled == [cat, *vocabulary.template.after]
    assert tokenizer.row("")["input_ids"]
    with pytest.raises(UserError, match="pre-training needs"):
        vocabulary.framing()


def trained(name, **options):
    lines, model = Path(json.__file__).read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=300, minloglevel=2, **options
    )
    Path(name).write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


SAMPLES = ["  Serialize   an ｏｂｊｅｃｔ,\tthen\nparse it. ", "Zoë 北京 ﬁle", "", "x"]


def test_debertas_sentencepiece_model():
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    theirs = trained("spm.model", pad_id=0, bos_id=1, eos_id=2, unk_id=3, **pieces)
    vocabulary = find_vocabulary(in_folder("."), "model", 310, {"vocab_type": "spm"}, "deberta-v2")
    assert (vocabulary.mask_id, vocabulary.pad_id) == (300, 0)
    for text in SAMPLES:
        assert Tokenizer(vocabulary, 64).row(text)["input_ids"] == [1, *theirs.encode(text), 2]


def test_xlm_robertas_sentencepiece_model():
    theirs = trained("sentencepiece.bpe.model")
    vocabulary = find_vocabulary(in_folder("."), "model", 302, {}, "xlm-roberta")
    assert (vocabulary.mask_id, vocabulary.pad_id, vocabulary.template.between) == (301, 1, (2, 2))
    for text in SAMPLES:
        shifted = [number + 1 if number else 3 for number in theirs.encode(text)]
        assert Tokenizer(vocabulary, 64).row(text)["input_ids"] == [0, *shifted, 2]


def test_a_sentencepiece_model_that_cannot_be_followed_is_refused():
    trained("spm.model", model_type="bpe")
    for model_type, message in [("deberta-v2", "not a plain Unigram"), ("llama", "does not know how")]:
        with pytest.raises(UserError, match=f"{message}.*save_pretrained"):
            find_vocabulary(in_folder("."), "model", 310, {}, model_type)
    Path("spm.model").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="damaged"):
        find_vocabulary(in_folder("."), "model", 310, {}, "deberta-v2")
