"""Every column is used or named, and every row gets a result."""

import io

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.commands.inference import read_inputs
from mtf_bert.config.text import CorpusSettings
from mtf_bert.tasks.registry import kind_named
from mtf_bert.text.corpus import Corpus
from tests.support.formats import FORMATS, as_csv, as_json_lines, saved
from tests.support.reading import problem_of
from tests.support.settings import PredictSettings

TABLES = ("t.csv", "t.parquet", "t.xlsx", "t.json")
ROWS = {
    "classification": [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}],
    "tagging": [{"sentence_id": 1, "word": "a", "tag": "O"}, {"sentence_id": 1, "word": "b", "tag": "B-x"}],
    "squad": [{"question": "Who?", "context": "Ada sang.", "answer_text": "Ada", "answer_start": 0}],
    "embedding": [{"anchor": "a", "positive": "b"}, {"anchor": "c", "positive": "d"}],
    "reranking": [{"anchor": "a", "positive": "b", "negative": "c"}],
}


def inputs(kind, path, **flags):
    return [each.example for each in read_inputs(kind_named(kind)[1], PredictSettings(predict_file=path, **flags))]


def documents(path, **flags):
    return [each.text for each in Corpus(CorpusSettings(corpus=(path,), **flags)).passages()]


@pytest.mark.parametrize("kind", ROWS)
def test_training_names_the_columns_that_it_leaves(kind, capsys):
    rows = [row | {"Shelf": "top"} for row in ROWS[kind]]
    for source in (rows, *(saved(FORMATS[name](rows), name) for name in TABLES)):
        problem_of(source, task_name=kind)
        assert capsys.readouterr().err.endswith(" has a column that is not used: 'Shelf'.\n")
    problem_of(rows, task_name=kind, ignore_columns="shelf")
    problem_of(ROWS[kind], task_name=kind)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kind", [*ROWS, "coreference"])
def test_predicting_names_them_too(kind, capsys):
    row = {"squad": {"question": "a", "context": "b"}, "reranking": {"query": "a", "passage": "b"}}.get(kind)
    row = row or {"text": "a b"}
    path = saved(as_json_lines([row | {"key": 1}, row | {"key": 2, "Shelf": "top"}]))
    assert len(inputs(kind, path, keep_columns=("key",))) == 2
    assert capsys.readouterr().err == "note: t has a column that is not used: 'Shelf'.\n"


@pytest.mark.parametrize(
    ("kind", "more", "looks_like"),
    [
        ("classification", {"hypothesis": "c"}, "a second text"),
        ("classification", {"sample_weight": 2}, "weights"),
        ("classification", {"label_2": "z"}, "more labels"),
        ("embedding", {"rating": 4}, "scores"),
        ("embedding", {"cosine": 0.25}, "scores"),
        ("embedding", {"distractor": "e"}, "more passages"),
        ("embedding", {"wrong": "The mill is beside the river."}, "more passages"),
        ("reranking", {"score": 0.5}, "scores"),
    ],
)
def test_a_column_that_would_change_the_result_stops_the_reading(kind, more, looks_like):
    rows, (name,) = [row | more for row in ROWS[kind]], more
    for source in (rows, saved(as_csv(rows))):
        with pytest.raises(UserError, match=f"(?s)'{name}' that looks like {looks_like}.*--ignore_columns {name}$"):
            problem_of(source, task_name=kind)
        assert len(problem_of(source, task_name=kind, ignore_columns=name).train) == len(rows)


def test_a_title_beside_texts_to_classify_draws_only_a_warning(capsys):
    assert problem_of([row | {"title": "T"} for row in ROWS["classification"]]).train[0].text == "a"
    assert "'title' looks like a title" in capsys.readouterr().err


def test_a_misspelt_column_to_ignore_is_named(capsys):
    inputs("embedding", saved("title,text\na,b\n", "t.csv"), ignore_columns=("titel",))
    assert "no column 'titel' to ignore. Did you mean 'title'?" in capsys.readouterr().err


def test_lists_of_labels_as_datasets_writes_them():
    labels = [["red"], ["red", "big"], ["it's", "big"], []]
    datasets.Dataset.from_dict({"text": list("abcd"), "label": labels}).to_csv("t.csv")
    found = problem_of("t.csv")
    assert found.head.labels == ("big", "it's", "red")
    assert [each.label.tolist() for each in found.train] == [[0, 0, 1], [1, 0, 1], [1, 1, 0], [0, 0, 0]]


def test_flat_squad_as_datasets_writes_it():
    answers = [{"text": ["Ada", "Ada sang"], "answer_start": [4, 4]}, {"text": [], "answer_start": []}]
    rows = [{"question": "Who?", "context": "Oh, Ada sang.", "answers": each} for each in answers]
    datasets.Dataset.from_list(rows).to_csv("t.csv")
    assert [(x.answers, x.start) for x in problem_of("t.csv").train] == [(("Ada", "Ada sang"), 4), ((), 0)]


def test_an_answer_with_no_start_is_looked_for():
    rows = [{"question": "Who?", "context": "Oh. " * 99 + "Ada sang.", "answer": "Ada"}]
    assert problem_of(rows, task_name="squad").train[0].answer_span() == (396, 399)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["a", "b, c", None]), max_size=4), st.booleans())
def test_an_empty_row_gets_a_result(texts, has_ids):
    texts = [*texts, "last"]
    frame = pandas.DataFrame({"id": texts, "text": texts} if has_ids else {"text": texts})
    frame.to_csv("t.csv", index=False)
    frame.to_csv("t.tsv", sep="\t", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")
    saved(frame.to_csv(index=False, lineterminator="\r\n").replace('""', ""), "spreadsheet.csv")
    for path in ("t.csv", "t.tsv", "t.xlsx", "t.parquet", "spreadsheet.csv"):
        assert inputs("embedding", path) == [text or "" for text in texts], path
        run = problem_of(ROWS["classification"], predict_file=path)
        assert [each.text for each in run.tests[""]] == [text or "" for text in texts], path


def test_a_blank_line_among_columns_is_no_row_as_in_pandas(capsys):
    content = "id,text\n1,a\n\n2,b\n"
    assert inputs("embedding", saved(content, "t.csv")) == list(pandas.read_csv(io.StringIO(content))["text"])
    assert "line 3, is blank" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet", "t.jsonl.zst", "t.csv.zst"])
def test_a_corpus_that_is_a_table_gives_one_column(name, capsys):
    rows = [{"id": 1, "Body": 'One, "two".\nThree.'}, {"id": 2, "Body": "Four."}]
    assert documents(saved(FORMATS[name](rows), name), text_field="body") == [row["Body"] for row in rows]
    assert capsys.readouterr().err.count("not used: 'id'") == 1


def test_a_corpus_with_no_header():
    assert documents(saved("7\tOne, text, two.\n8\tThree.\n", "collection.tsv")) == ["One, text, two.", "Three."]
    lines = "It rained, and we stayed in.\nThen, at last, it stopped.\n"
    assert documents(saved(lines, "lines.csv")) == documents(saved(lines, "lines.txt")) == [lines]
