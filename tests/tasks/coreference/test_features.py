import numpy as np
import pytest

from mtf_bert import UserError
from mtf_bert.tasks.coreference import features
from mtf_bert.tasks.coreference.cues import FEMALE, MALE, find_cues, quotations
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.folders import read_documents
from mtf_bert.tasks.coreference.head_layers import document_row
from mtf_bert.tasks.coreference.plain import plain_document
from mtf_bert.tasks.coreference.predictions import linked_clusters
from mtf_bert.tasks.coreference.settings import CoreferenceSettings
from mtf_bert.tokenization.tokenizer import Tokenizer
from tests.support.coreference import stories, write_documents
from tests.support.samples import make_vocabulary


def test_plain_text_is_cut_as_treebanks_cut_it():
    text = "Mr. Elton didn't see Emma's well-known father.  “I can’t,” she said--twice. 你好"
    document = plain_document(text, "a")
    assert [" ".join(each) for each in document.sentences] == [
        "Mr. Elton did n't see Emma 's well-known father .",
        "“ I ca n’t , ” she said -- twice .",
        "你 好",
    ]
    assert tuple(text[start:end] for start, end in document.offsets) == document.words


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        ("a “ b ” c “ d", "0110022"),
        ('" a . | " b . " c " d "', "11111100220"),
        ("the boys ' den , ‘ my ' den ! ’", "00000111110"),
        ('" ' + "a " * 500, "0" * 501),
    ],
)
def test_quotations(sentences, expected):
    assert "".join(map(str, quotations([each.split() for each in sentences.split("|")]))) == expected


def test_features_of_a_pair():
    document = plain_document("Mrs. Weston met her father of old. “I know Mr. Weston,” said Mrs. Weston.", "a")
    mentions = [(0, 2), (3, 4), (3, 7), (9, 10), (11, 13), (16, 18)]
    cues = find_cues(document, mentions)
    assert [document.words[place] for place in cues.head] == ["Weston", "her", "father", "I", "Weston", "Weston"]
    assert cues.gender.tolist() == [FEMALE, FEMALE, MALE, 0, MALE, FEMALE]
    packed, _ = features.pair_features(cues, features.candidates(cues))

    def of(mention, antecedent, *names):
        digits = np.unravel_index(packed[mention, mention - antecedent - 1], list(features.PAIR_FEATURES.values()))
        return [dict(zip(features.PAIR_FEATURES, digits, strict=True))[name] for name in names]

    assert of(5, 0, "same_text", "same_head", "agreement", "sentences_apart", "quotes") == [1, 1, 1, 1, 0]
    assert of(4, 0, "same_text", "same_head", "agreement", "shared_words") == [0, 1, 2, 1]
    assert (of(2, 1, "nesting"), of(1, 0, "nesting")) == ([2], [0])
    assert (of(5, 3, "speaker"), of(5, 0, "speaker"), of(4, 3, "quotes")) == ([2], [0], [1])


def test_a_far_mention_of_the_same_name_is_a_candidate():
    words = ("Emma", *(f"thing{'x' * n}" for n in range(200)), "Emma")
    cues = find_cues(Document("a", 0, (words,)), [(n, n + 1) for n in range(202)])
    back = features.candidates(cues)
    assert back[-1].tolist() == [*range(1, features.CANDIDATES), 201]
    assert back[3].tolist() == [1, 2, 3, *[0] * (features.CANDIDATES - 3)]


def test_each_word_is_found_in_its_segment():
    vocabulary, (document,) = make_vocabulary(), stories(1, 0)
    row = document_row(document, Tokenizer(vocabulary, 8))
    tokens = [vocabulary.tokens[each] for each in row["input_ids"]]
    assert [tokens[place] for place in row["word_places"]] == [word.removesuffix("x") for word in document.words]
    assert len(tokens) > 16 and set(tokens[::8]) == {"[CLS]"} and {*tokens[7::8], tokens[-1]} == {"[SEP]"}


def test_links_make_clusters_that_brackets_can_show():
    mentions = [(0, 2), (1, 3), (4, 5), (6, 7)]
    assert linked_clusters(mentions, [0, 0, 1, 3], True) == [[(0, 2), (4, 5)], [(1, 3)], [(6, 7)]]
    assert linked_clusters(mentions, [0, 1, 1, 3], False) == [[(1, 3), (4, 5)]]


def test_a_folder_of_documents(tmp_path):
    documents = list(stories(3, 0))
    (tmp_path / "notes.txt").write_text("not data")
    with pytest.raises(UserError, match="no file whose name ends in conll"):
        read_documents(str(tmp_path))
    write_documents("a/one.v4_gold_conll", documents[:2])
    write_documents("b.conll", documents[2:])
    assert read_documents(str(tmp_path)) == documents
    write_documents("c.conll", documents[:1])
    with pytest.raises(UserError, match="both hold the document"):
        read_documents(str(tmp_path))


def test_stages():
    stages = CoreferenceSettings(coref_stages=("all-pairs", "max_margin:3")).stages()
    assert stages == [("all_pairs", (0, 0.25)), ("max_margin", (0.25, np.inf))]
    for text, message in {"top_pair": "Did you mean", "top_pairs:0": "above 0", "top_pairs:nan": "above 0"}.items():
        with pytest.raises(UserError, match=message):
            CoreferenceSettings(coref_stages=(text,)).stages()
