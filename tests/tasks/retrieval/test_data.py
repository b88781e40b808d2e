"""Reading data for search, dealing it into batches, and scoring rankings."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from mtf_bert import UserError
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.layout.packing import deal
from mtf_bert.tasks.reading import examples_in
from mtf_bert.tasks.registry import kind_of_file
from mtf_bert.tasks.retrieval.kinds import EmbeddingKind
from mtf_bert.tasks.retrieval.scores import ranking_scores
from mtf_bert.tasks.vectors import best_first
from mtf_bert.text.pairs import read_pairs
from mtf_bert.text.qrels import read_collection
from mtf_bert.text.retrieval import SearchText, Triplet
from tests.support.retrieval import triplets, write_rows
from tests.support.settings import TaskSettings

TEXTS = st.text('ab ,;"é', min_size=1, max_size=6).filter(lambda text: text == text.strip())


def read(content, name="pairs.csv", **settings):
    Path(name).write_text(content)
    return examples_in(EmbeddingKind(), name, TaskSettings(**settings), None, True)


@given(st.lists(st.builds(Triplet, TEXTS, TEXTS, st.lists(TEXTS, max_size=2).map(tuple)), min_size=1, max_size=4))
def test_negatives_come_from_columns_or_from_a_list(rows):
    with open("a.csv", "w", newline="", encoding="utf-8-sig") as file:
        cells = ([x.anchor, x.positive, *x.negatives, *[""] * (2 - len(x.negatives))] for x in rows)
        csv.writer(file).writerows([["Anchor", "Positive", "negative_1", "Negative 2"], *cells])
    for path in ("a.csv", write_rows("a.jsonl", map(vars, rows))):
        assert read_pairs(path, TaskSettings(), None) == rows
        assert kind_of_file(path, None, TaskSettings()).name == "embedding"


def test_columns_may_be_named_and_ids_are_no_negatives(capsys):
    found = read("question,answer,negative_id\nq,a,7\n", text_column="question", text_pair_column="answer")
    assert found == [Triplet("q", "a")] and "negative_id" in capsys.readouterr().err


def test_scores_are_numbers():
    assert [each.label for each in read("text;text_pair;label\na;b;2,5\nc;d;TRUE\n")] == [2.5, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("first,second,third\na,b,c\n", "no column 'anchor'"),
        ("anchor,id\na,7\n", "no column 'positive'"),
        ("anchor,positive\na,b\nc,\n", "line 3, has no text in 'positive'"),
        ("text,text_pair,label\na,b,entailment\n", "line 2, has 'entailment' for a score"),
        ("text,label\na,1\n", "no column 'positive'"),
    ],
)
def test_a_wrong_table_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_the_screen_counts_rows_and_not_their_texts(capsys):
    path = write_rows("rows.jsonl", triplets(7))
    settings = TaskSettings(task_name=("embedding",), train_file=path, eval_file=path)
    read_problem(settings, Stages(True, True, False), None, None, False)
    assert "7 to train on, 7 queries over 10 passages to evaluate" in capsys.readouterr().out


def test_a_beir_folder(capsys):
    write_rows("set/corpus.jsonl", [{"_id": "d1", "title": "T", "text": "one"}, {"_id": 2, "title": "", "text": "two"}])
    write_rows("set/queries.jsonl", [{"_id": "q1", "text": "first"}, {"_id": "q2", "text": "not judged"}])
    with pytest.raises(UserError, match=r"qrels/test\.tsv"):
        read_collection("set", None)
    Path("set/qrels").mkdir()
    Path("set/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq1\t2\t2\nq1\td1\t0\nq1\tgone\t1\n")
    query = SearchText("first", "query", "q1", {"2": 2, "gone": 1})
    expected = [query, SearchText("T one", "document", "d1"), SearchText("two", "document", "2")]
    assert read_collection("set", None) == read_collection("set/qrels/test.tsv", None) == expected
    assert "lacks 1 relevant documents" in capsys.readouterr().err


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30).filter(any), st.integers(0, 99))
def test_ndcg_is_scikit_learns(gains, seed):
    scores = np.random.default_rng(seed).random(len(gains))
    found = ranking_scores([([gains[n] for n in best_first(scores, 12)], [each for each in gains if each])]).whole()
    assert found["eval_ndcg_at_10"] == pytest.approx(ndcg_score([gains], [scores], k=10))
    assert found["eval_recall_at_1"] == bool(gains[scores.argmax()]) / np.count_nonzero(gains)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 50)), min_size=1, max_size=40), st.integers(1, 7))
def test_examples_of_several_texts_are_each_dealt_once(lengths, size):
    bands = deal(np.array(lengths), size)
    assert len(bands) == size and sorted(bands[bands >= 0]) == list(range(len(lengths)))
