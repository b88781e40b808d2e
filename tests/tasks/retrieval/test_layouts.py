"""The layouts in which people keep data for search all give the same examples."""

import json
from pathlib import Path

import datasets
import pandas
import pytest

from mtf_bert import UserError
from mtf_bert.commands.inference import read_inputs
from mtf_bert.tasks.registry import kind_named
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from tests.support.formats import as_json_lines, saved
from tests.support.reading import problem_of
from tests.support.resaved import resaved
from tests.support.retrieval import write_rows
from tests.support.settings import PredictSettings

ROWS = [
    ("Where is Zoë's mill?", 'It stands by the "old" river.', "Mills grind corn, slowly.", "The river floods in May."),
    ("When do we eat?", "Supper is served at six.", "We ate fish; it was good.", "Six chairs stand in the hall."),
]


def trained_on(source, task="embedding", **flags):
    groups = problem_of(source, task_name=task, **flags).train
    return [(each.query, *filter(None, each.passages)) for each in groups]


def evaluated(path, task="embedding", **flags):
    train = saved("anchor,positive\nw,x\ny,z\n", "other.csv")
    return problem_of(train, task_name=task, eval_file=path, **flags).evaluations[""]


def judged(path):
    texts = evaluated(path)
    documents = {each.id: each.text for each in texts if each.role == "document"}
    gains = {x.text: {documents[key]: gain for key, gain in x.relevant.items()} for x in texts if x.relevant}
    return gains, list(documents.values())


LAYOUTS = {
    "n-tuples": lambda q, p, *n: [{"query": q, "answer": p, "negative_1": n[0], "negative_2": n[1]}],
    "hard negatives": lambda q, p, *n: [{"anchor": q, "positive": p, "negative": n[0], "hard_negative": n[1]}],
    "SimCSE": lambda q, p, *n: [{"sent0": q, "sent1": p, "hard_neg": list(n)}],
    "FlagEmbedding": lambda q, p, *n: [{"query": q, "pos": [p], "neg": list(n), "neg_scores": [0.5, 0.25]}],
    "list of negatives": lambda q, p, *n: [{"anchor": q, "positive": p, "negatives": list(n)}],
    "labelled pairs": lambda q, *texts: [{"anchor": q, "positive": x, "label": int(x == texts[0])} for x in texts],
    "labelled lists": lambda q, *texts: [{"query": q, "docs": list(texts), "labels": [1, 0, 0]}],
    "DPR": lambda q, p, *n: [
        {"question": q, "positive_ctxs": [{"text": p}], "hard_negative_ctxs": [{"text": x} for x in n]}
    ],
    "MS MARCO": lambda q, *texts: [{"query": q, "passages": {"is_selected": [1, 0, 0], "passage_text": list(texts)}}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_in_each_format(layout):
    rows = [row for each in ROWS for row in LAYOUTS[layout](*each)]
    datasets.Dataset.from_list(rows).to_csv("numpy.csv")
    pandas.DataFrame(rows).to_csv("python.csv")
    pandas.DataFrame(rows).to_parquet("t.parquet")
    for source in (rows, saved(as_json_lines(rows)), "numpy.csv", "python.csv", "t.parquet"):
        assert trained_on(source) == trained_on(source, "reranking") == ROWS, source


@pytest.mark.parametrize("layout", ["hard negatives", "FlagEmbedding", "labelled pairs", None])
def test_a_table_that_was_saved_again(layout):
    records = [row for each in ROWS for row in LAYOUTS[layout](*each)] if layout else []
    rows = [list(records[0]), *(list(each.values()) for each in records)] if layout else ROWS
    for name, content in resaved(rows, has_header=bool(layout)):
        found = trained_on(saved(content, name))
        assert [(*row[:2], *sorted(row[2:])) for row in found] == [(*row[:2], *sorted(row[2:])) for row in ROWS], name


def test_a_column_of_scores_counts():
    rows = [["sentence1", "sentence2", "score"], ["a", "b", 4.5], ["a", "c", "0,25"]]
    for name, content in resaved(rows):
        named = {"text_column": "sentence1", "text_pair_column": "sentence2"}
        for flags in ({}, named):
            found = problem_of(saved(content, name), task_name="embedding", **flags).train
            assert [(x.query, *x.passages, x.score) for x in found] == [("a", "b", 4.5), ("a", "c", 0.25)], name
    with pytest.raises(UserError, match="--label_type regression"):
        trained_on("plain.csv", "reranking")


def test_each_of_several_positives_is_a_row():
    assert trained_on([{"query": "q", "pos": ["a", "b"], "neg": ["c"]}]) == [("q", "a", "c"), ("q", "b", "c")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"negatives": [100, 101]}, "ids or numbers in 'negatives'"),
        ({"negatives": ["D100", "D101"]}, "ids or numbers in 'negatives'"),
        ({"negatives": ["One text.", "Another.", 0.5]}, "0.5 among the texts"),
        ({"negative": 1.5}, "ids or numbers in 'negative'"),
        ({"positive": 17}, "numbers in 'positive'"),
        ({"positive": float("nan")}, "line 1, has no text in 'positive'"),
    ],
)
def test_ids_and_numbers_are_no_passages(change, message):
    with pytest.raises(UserError, match=message):
        trained_on(saved(as_json_lines([{"anchor": q, "positive": p} | change for q, p, *_ in ROWS])))


def test_numbers_about_a_negative_and_nan_are_no_passages(capsys):
    about = {"negativeScore": 0.4, "negative_rank": 5, "negative_pid": 77}
    negatives = (ROWS[0][2], float("nan"))
    rows = [{"anchor": x[0], "positive": x[1], "negative": own} | about for x, own in zip(ROWS, negatives, strict=True)]
    for content in (as_json_lines(rows), pandas.DataFrame(rows).to_csv(na_rep="NaN")):
        assert trained_on(saved(content)) == [ROWS[0][:3], ROWS[1][:2]]
        assert "not used: 'negativeScore', 'negative_rank', 'negative_pid'" in capsys.readouterr().err


DOCUMENTS = [text for row in ROWS for text in row[1:]]
QRELS = [[10, 0, 2], [10, 1, 0], [11, 3, 1]]
JUDGED = ({ROWS[0][0]: {DOCUMENTS[0]: 2}, ROWS[1][0]: {DOCUMENTS[3]: 1}}, DOCUMENTS)


def lines(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def beir(corpus=None):
    write_rows("set/corpus.jsonl", corpus or [{"_id": str(n), "title": "", "text": x} for n, x in enumerate(DOCUMENTS)])
    write_rows("set/queries.jsonl", [{"_id": str(n), "text": row[0]} for n, row in enumerate(ROWS, 10)])
    Path("set/qrels").mkdir(exist_ok=True)
    saved(lines([["query-id", "corpus-id", "score"], *QRELS]), "set/qrels/test.tsv")
    return "set"


@pytest.mark.parametrize("has_header", [True, False])
def test_qrels_that_were_saved_again(has_header):
    beir()
    for name, content in resaved([["query-id", "corpus-id", "score"], *QRELS] if has_header else QRELS, has_header):
        assert judged(saved(content, f"set/qrels/{name}")) == JUDGED, name


def test_ms_marcos_files_have_no_header():
    saved(lines(enumerate(DOCUMENTS)), "collection.tsv")
    for split in ("train", "dev.small"):
        saved(lines(enumerate((row[0] for row in ROWS), 10)), f"queries.{split}.tsv")
        saved(lines([query, 0, document, gain] for query, document, gain in QRELS), f"qrels.{split}.tsv")
    assert judged(".") == judged("qrels.dev.small.tsv") == JUDGED
    assert trained_on(".") == [ROWS[0][:3], ROWS[1][:2]]
    assert trained_on(saved(lines([[10, 0, 1], [10, 0, 2], [11, 3, 4], [11, 3, 5]]), "qidpidtriples.train.tsv")) == ROWS
    assert trained_on(saved(lines(row[:3] for row in ROWS), "triples.tsv")) == [row[:3] for row in ROWS]
    assert embedded("collection.tsv") == DOCUMENTS
    assert embedded(saved(lines([[6, ""], [7, "The head, body, and tail."]]), "a.tsv")) == [
        "",
        "The head, body, and tail.",
    ]


def test_trecs_markup():
    topics = (f"<top>\n<num> Number: {n}\n<title> {x[0]}\n<desc> More.\n</top>\n" for n, x in enumerate(ROWS, 10))
    saved("".join(topics), "topics.txt")
    documents = (f"<DOC>\n<DOCNO> FT-{n} </DOCNO>\n<TEXT>\n{x}\n</TEXT>\n</DOC>\n" for n, x in enumerate(DOCUMENTS))
    saved("".join(documents), "collection.txt")
    assert judged(saved(lines(([q, 0, f"FT-{d}", gain] for q, d, gain in QRELS), " "), "qrels.txt")) == JUDGED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"_id": 0, "text": "b"}, "line 2, repeats the id '0' of line 1"),
        ({"id": "1", "text": "b"}, "line 2, has no id"),
        ({"_id": "1", "contents": "b"}, "line 2, has no 'text'"),
    ],
)
def test_a_wrong_id_in_a_corpus_is_refused_with_its_line(row, message):
    with pytest.raises(UserError, match=message):
        evaluated(beir([{"_id": "0", "text": "a"}, row]))


def embedded(path, **flags):
    return [x.example for x in read_inputs(kind_named("embedding")[1], PredictSettings(predict_file=path, **flags))]


def test_a_corpus_has_one_reading():
    corpus = [{"_id": "0", "title": "Mills", "text": ""}, {"_id": "3", "title": "Supper", "text": "At six."}]
    assert judged(beir(corpus))[1] == embedded("set/corpus.jsonl") == ["Mills", "Supper At six."]
    assert embedded("set/corpus.jsonl", ignore_columns=("title",)) == ["", "At six."]


@pytest.mark.parametrize("header", ["text,text_pair", "query,passage", "query,text", "sentence1,sentence2"])
def test_pairs_to_rerank(header):
    kind, path = kind_named("reranking")[1], saved(f"{header}\na,b\n", "t.csv")
    (found,) = read_inputs(kind, PredictSettings(predict_file=path))
    for value in (found.example, found.cells):
        assert (kind.as_example(value, 0).query, kind.as_example(value, 0).passages) == ("a", ("b",))


def test_a_rerankers_evaluation_counts_its_candidates(capsys):
    evaluated(saved(as_json_lines([row for each in ROWS for row in LAYOUTS["list of negatives"](*each)])), "reranking")
    assert "2 queries of 3 candidates each" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_a_copy_of_the_positive_is_no_negative(task):
    path = saved(json.dumps([{"anchor": "a", "positive": "b c", "negatives": ["B  c ", "d"]}]))
    tokenizer = Tokenizer(Vocabulary.of([*SPECIAL_TOKENS, *"abcd"]), 8)
    problem = kind_named(task)[1].training.with_tokenizer(problem_of(path, task_name=task, eval_file=path), tokenizer)
    assert list(filter(None, problem.train[0].passages)) == ["b c", "d"]
    found = problem.evaluations[""]
    assert (list(found[0].passages) if task == "reranking" else [each.text for each in found[1:]]) == ["b c", "d"]


QUESTION, ANSWER, OTHER = "When does the ferry leave?", "The boat departs at seven.", "Simmer it for ten minutes."


def triplets_of(name, text):
    Path(name).write_text(text)
    return [(each.query, *filter(None, each.passages)) for each in problem_of(name, task_name="embedding").train]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", f"query,positive\n{QUESTION},doc_17\n{OTHER},doc_18", "single words in 'positive'"),
        ("a.csv", f"query,passage,match\n{QUESTION},{ANSWER},yes\n{QUESTION},{OTHER},no", "'match' that looks like"),
        ("a.csv", f"query,passage,judged\n{QUESTION},{ANSWER},3\n{QUESTION},{OTHER},0", "'judged' that looks like"),
        ("a.csv", f"query,positive,negative_reason\n{QUESTION},{ANSWER},{OTHER}", "'negative_reason' that looks like"),
        ("a.tsv", f"{QUESTION}\t{ANSWER}\tentailment\n{QUESTION}\t{OTHER}\tneutral", "entailment"),
    ],
)
def test_what_is_no_passage_is_not_read_as_one(name, text, message):
    with pytest.raises(UserError, match=message):
        triplets_of(name, text)


def test_an_id_before_two_texts_and_one_list_among_single_negatives():
    assert triplets_of("a.tsv", f"q1\t{QUESTION}\t{ANSWER}\nq2\t{QUESTION}\t{OTHER}")[0] == (QUESTION, ANSWER)
    rows = ["a b,c d,\"['x y', 'z w']\"", f"e f,g h,{OTHER}", f"i j,k l,{ANSWER}"]
    assert triplets_of("a.csv", "\n".join(["anchor,positive,negatives", *rows]))[0] == ("a b", "c d", "x y", "z w")
