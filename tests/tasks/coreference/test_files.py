import itertools
import json
import random
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mtf_bert.cli.main import mtf_bert
from mtf_bert.messages import UserError
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.reader import looks_like_coref, parse_coref, read_coref
from mtf_bert.tasks.coreference.scores import METRICS, count_document, score_clusters
from mtf_bert.tasks.coreference.writer import coref_text

ONTONOTES = """#begin document (bc/show/00); part 002
bc/show/00   2   0      Ann   NNP  (TOP(NP(NP*   -   -   -   Bo   (PERSON)   (ARG0*   (7|(12)
bc/show/00   2   1       's   POS           *)   -   -   -   Bo          *        *   -
bc/show/00   2   2      cat    NN           *)   -   -   -   Bo          *       *)   7)
bc/show/00   2   3     left   VBD       (VP*))   -   -   -   Bo          *     (V*)   -

bc/show/00   2   0      Her   PRP     (TOP(NP*   -   -   -   Bo          *   (12)
bc/show/00   2   1        #   SYM          *))   -   -   -   Bo          *   -

#end document
"""
ANN = Document("bc/show/00", 2, (("Ann", "'s", "cat", "left"), ("Her", "#")), (((0, 1), (4, 5)), ((0, 3),)))


def conll(*cells, name="d", others=""):
    rows = [f"{name}\t0\t{number}\tw\t{others}{cell}\n" for number, cell in enumerate(cells)]
    return f"#begin document ({name}); part 0\n{''.join(rows)}\n#end document\n"


def clusters_of(text):
    return parse_coref(text, "f")[0].clusters


def lettered(text):
    return [[(ord(letter), ord(letter) + 1) for letter in cluster] for cluster in text.split()]


def run_score(capsys, key, response):
    Path("key").write_text(key)
    Path("response").write_text(response)
    return mtf_bert(["score", "coref", "key", "response"]), *capsys.readouterr()


def test_the_reference_scorers_cases(shared, capsys):
    folder = shared / "coref" / "scorer_cases"
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    assert len(cases) == 36
    for case in cases:
        paths = [str(folder / case[side]) for side in ("key", "response")]
        assert mtf_bert(["score", "coref", *paths]) == 0
        printed = json.loads(capsys.readouterr().out)
        counts = count_document(*(read_coref(path)[0].clusters for path in paths))
        for metric in METRICS:
            assert counts[metric]._asdict() | counts[metric].scores() == pytest.approx(case[metric], abs=1e-9), case
            assert printed[metric] == pytest.approx({n: 100 * case[metric][n] for n in ("recall", "precision", "f1")})
        assert printed["conll_f1"] == pytest.approx(100 * sum(case[metric]["f1"] for metric in METRICS) / 3)


@pytest.mark.parametrize(
    ("key", "response", "expected"),
    [
        ("abcd", "ab cd", {"muc": (2 / 3, 1)}),  # Vilain et al. 1995
        ("abcde fg hijkl", "abcde fghijkl", {"muc": (1, 9 / 10), "bcub": (1, 16 / 21)}),  # Bagga and Baldwin 1998
        ("abcde fg hijkl", "abcdehijkl fg", {"muc": (1, 9 / 10), "bcub": (1, 7 / 12), "ceafe": (5 / 9, 5 / 6)}),
        # Pradhan et al. 2014
        ("abc defg", "ab cd fghi", {"muc": (0.4, 0.4), "bcub": (35 / 84, 0.5), "ceafe": (0.65, 1.3 / 3)}),
        ("abcde f", "abcf de", {"ceafe": (17 / 35, 17 / 35)}),  # the most similar pair is not in the best alignment
        ("ab", "aab b", dict.fromkeys(METRICS, (1, 1))),
        ("ab", "", dict.fromkeys(METRICS, (0, 0))),
    ],
)
def test_worked_examples(key, response, expected):
    found = score_clusters([(lettered(key), lettered(response))])
    for metric, pair in expected.items():
        assert (found[f"{metric}_recall"], found[f"{metric}_precision"]) == pytest.approx(pair)


def test_documents_are_summed_before_dividing():
    found = score_clusters([(lettered("abcd"), lettered("abcd")), (lettered("ab"), lettered("a b"))])
    assert (found["muc_recall"], found["ceafe_precision"]) == pytest.approx((3 / 4, 5 / 9))
    assert set(score_clusters([]).values()) == {0}


def test_the_alignment_is_the_best_of_all():
    rng = random.Random(0)
    for _ in range(30):
        key, response = [set() for _ in range(5)], [set() for _ in range(5)]
        for side, place in itertools.product((key, response), range(9)):
            rng.choice(side).add((place, place + 1))
        best = max(
            sum(2 * len(k & r) / (len(k) + len(r)) for k, r in zip(key, order, strict=True) if k)
            for order in itertools.permutations(response)
        )
        assert count_document(key, response)["ceafe"].recall_num == pytest.approx(best)


def test_a_long_chain_of_overlapping_clusters():
    key, response = ([[(n, n + 1), (n + 1, n + 2)] for n in range(first, 20_000, 2)] for first in (0, 1))
    assert score_clusters([(key, response)])["ceafe_f1"] == pytest.approx(0.5)


def test_litbank_counts(shared):
    for split, size in {"dev": (10, 20_438), "test": (10, 20_638)}.items():
        paths = sorted((shared / "coref" / "litbank" / split).iterdir())
        documents = [document for path in paths for document in read_coref(str(path))]
        assert (len(documents), sum(len(each.words) for each in documents)) == size
        opened = sum(len(re.findall(r"[\t|]\(\d", path.read_text("utf-8"))) for path in paths)
        assert sum(len(each.mentions) for each in documents) == opened


def test_string_match_on_litbank(shared):
    pairs = []
    for path in (shared / "coref" / "litbank" / "test").iterdir():
        [document] = read_coref(str(path))
        words, by_text = [word.lower() for word in document.words], defaultdict(list)
        for start, end in document.mentions:
            by_text[tuple(words[start:end])].append((start, end))
        pairs.append((document.clusters, by_text.values()))
    assert round(100 * score_clusters(pairs)["conll_f1"], 1) == 67.3


@pytest.mark.parametrize(
    "text", [ONTONOTES, re.sub(" {2,}", "\t", ONTONOTES), ONTONOTES.replace("\n", "\t\r\n"), f"\ufeff# x\n{ONTONOTES}"]
)
def test_ontonotes(text):
    Path("f").write_bytes(text.encode())
    assert looks_like_coref(text) and read_coref("f", None) == [ANN]


def test_other_columns_are_written_back():
    [document] = parse_coref(ONTONOTES, "f")
    assert document.mentions == ((0, 1), (0, 3), (4, 5))
    assert coref_text([document]) == ONTONOTES.replace("(12)", "(0)").replace("(7", "(1").replace("7)", "1)")
    assert not looks_like_coref("Ann\tB-PER\n")


@pytest.mark.parametrize("others", ["_\t_\t", "\t\t", ""])
@pytest.mark.parametrize("cells", [("(0", "", "0)"), ("", "", "")])
def test_empty_cells_mean_no_mention(cells, others):
    written = coref_text(parse_coref(conll(*cells, others=others), "f"))
    assert written == conll(*(cell or "-" for cell in cells), others=others)


def test_empty_cells_may_be_trimmed():
    text = conll("(0", "", "0)", others="_\t_\t")
    assert clusters_of(text.replace("\t\n", "\n")) == clusters_of(text.replace("\t", " ")) == (((0, 3),),)


def test_nested_and_overlapping_mentions():
    assert clusters_of(conll("(1", "(1|(20", "1)", "1)", "20)")) == (((0, 4), (1, 3)), ((1, 5),))
    assert clusters_of(conll("(1(20)", "01)")) == (((0, 1),), ((0, 2),))


@pytest.mark.parametrize(
    ("cells", "expected", "warning"),
    [
        (("(2)", "(1)|(2)"), (((0, 1), (1, 2)),), "line 3, marks a mention more than once"),
        (("(1", "1)|(1", "1)"), (((0, 3), (1, 2)),), "line 3, closes and opens"),
    ],
)
def test_doubtful_brackets_get_a_warning(cells, expected, warning, capsys):
    assert clusters_of(conll(*cells)) == expected
    assert warning in capsys.readouterr().err


@st.composite
def documents(draw):
    letters = "a0 #()|;-_é猫\xa0\u2028\ufeff"
    words = st.sampled_from(["#", "-", "_", "(1)", "2)", "a b"]) | st.text(letters, max_size=4).filter(
        lambda word: word and word == word.strip(" ")
    )
    sentences = draw(st.lists(st.lists(words, min_size=1, max_size=5).map(tuple), min_size=1, max_size=3))
    places = st.integers(0, sum(map(len, sentences)) - 1)
    clusters = defaultdict(list)
    for start, last in sorted(draw(st.sets(st.tuples(places, places).map(lambda pair: tuple(sorted(pair)))))):
        cluster = clusters[draw(st.integers(0, 2))]
        if not any(first < start < end <= last for first, end in cluster):
            cluster.append((start, last + 1))
    name = draw(st.sampled_from(["#end document", "a); part 1"]) | st.text(letters, max_size=4))
    return Document(name, draw(st.integers(0, 1000)), tuple(sentences), tuple(sorted(map(tuple, clusters.values()))))


@seed(0)
@settings(max_examples=30)
@given(st.lists(documents(), min_size=1, max_size=2, unique_by=lambda each: (each.name, each.part)))
def test_what_is_written_reads_back(written):
    text = coref_text(written)
    read = parse_coref(text, "f")
    assert read == written and coref_text(read) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no documents"),
        ("Ann\tB-PER\n", "line 1, is outside any document"),
        (conll("-", "(3", "-"), r"line 3, opens a mention of cluster 3 .* Put '3\)'"),
        (conll("(3", "4)"), r"line 3, closes a mention of cluster 4 .* Put '\(4'"),
        (conll("-", "3"), "line 3, ends in '3'"),
        (conll("(ann)"), "line 2, ends in"),
        (conll("(1)", "-", ""), "line 4, has 4 columns"),
        (conll("(1)\t_", "_\t(2)", "(3)"), "line 4, has 5 columns"),
        (conll("_\t(1)", "_", "(3)("), "line 4, has 5 columns"),
        (ONTONOTES.replace("cat", "old cat"), "line 4, has 14 columns, and other lines have 13"),
        (conll("-").replace("0\tw", "w\tNN"), "line 2, is not CoNLL-2012"),
        (conll("-", "-", "-").replace("\t2\t", "\t0\t"), "line 4, has word 0 after word 1"),
        (conll("-").removesuffix("#end document\n"), "line 1, begins a document that never ends"),
        (conll("-").removesuffix("#end document\n") + conll("-", name="e"), "line 1, begins a document that never"),
        (conll("-").strip() + conll("-", name="e"), "line 4, has a stray"),
        (conll("-") * 2, "line 5, repeats the document 'd', part 0"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(UserError, match=message):
        parse_coref(text, "f")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clusters": (((0, 2), (1, 3)),)}, "crosses another"),
        ({"clusters": (((5, 7),),)}, "not within the 6 words"),
        ({"sentences": (("a\tb",),), "clusters": ()}, "cannot write the word"),
        ({"name": "a\nb"}, "on one line"),
    ],
)
def test_what_would_read_back_wrongly_is_not_written(changes, message):
    with pytest.raises(UserError, match=message):
        coref_text([replace(ANN, **changes)])


def test_the_command_pairs_documents_by_name(capsys):
    a, b, c = (conll("(0)", "(0)", name=name) for name in "abc")
    code, out, err = run_score(capsys, a + b, c + b.replace("\tw\t", "\tx\t"))
    half = pytest.approx({"recall": 50, "precision": 100, "f1": 200 / 3})
    assert (code, json.loads(out)) == (0, dict.fromkeys(METRICS, half) | {"conll_f1": pytest.approx(200 / 3)})
    assert re.fullmatch("warning: .*no response.*'a'.*\nwarning: .*left out.*'c'.*\nwarning: .*other words.*\n", err)


@pytest.mark.parametrize(
    ("response", "message"),
    [(conll("(0)", name="e"), "none of the documents"), (conll("(0)", "-"), "has 1 words in key and 2 in response")],
)
def test_the_command_refuses_other_documents(response, message, capsys):
    code, out, err = run_score(capsys, conll("(0)"), response)
    assert (code, out) == (1, "") and err.startswith("error:") and message in err
