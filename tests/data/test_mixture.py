"""The order of a mixture's rows."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.data.mixture import Mixture, Stage, continued
from mtf_bert.pretraining.source_weights import read_weights, source_names

weights = st.lists(st.floats(0.01, 100), min_size=1, max_size=5).map(lambda x: dict(zip("abcde", x, strict=False)))


@given(weights, st.integers(0, 10**12), st.integers(1, 5000))
def test_any_stretch_of_rows_has_the_asked_shares(asked, start, count):
    stage = Stage.of(0, 0, asked)
    before, after = stage.drawn(start), stage.drawn(start + count)
    assert sum(after.values()) == start + count
    for name, weight in asked.items():
        assert after[name] - before[name] == pytest.approx(count * weight / sum(asked.values()), abs=4)


@given(weights, weights, st.integers(1, 300), st.integers(0, 600))
def test_positions_are_those_of_reading_every_row(first, second, change, row):
    stages = [Stage.of(0, 0, first), Stage.of(1, change, second)]
    read = [[*stages[0].rows][n] for n in stages[0].pattern[:change]]
    read += [[*stages[1].rows][n] for n in stages[1].pattern[:600]]
    assert Counter(Mixture(dict.fromkeys("abcde"), stages).positions(row)) == Counter(read[:row])


def test_skipped_batches_are_those_that_were_read():
    first, second = Stage.of(0, 0, {"a": 1}), Stage.of(3, 24, {"b": 1})
    stages = continued([first, second], [Stage.of(3, 48, {"b": 1})])
    assert Mixture(dict.fromkeys("ab"), stages).positions(48) == {"a": 24, "b": 24}


def test_a_resume_starts_a_stage_only_for_other_weights():
    first, later = Stage.of(0, 0, {"a": 7, "b": 3}), Stage.of(9, 72, {"a": 1, "b": 0})
    same, other = Stage.of(5, 40, {"a": 70, "b": 30}), Stage.of(5, 40, {"a": 1, "b": 1})
    assert continued([first, later], [same, later]) == [first, later]
    assert continued([first, later], [other]) == [first, other]
    assert continued([first, later], [Stage.of(12, 96, {"a": 2, "b": 0})]) == [first, later]


@given(st.lists(st.text("ab/._2*é", max_size=8), min_size=1, max_size=6, unique=True))
def test_sources_get_plain_names_of_their_own(entries):
    names = source_names(entries, {})
    assert len(set(names)) == len(entries) and all(f"x_{name}".isidentifier() for name in names)


def test_a_source_is_named_by_the_end_of_its_path():
    entries = ["/d/books/*.txt", "/d/web.jsonl.gz", "/d/en/train.txt", "/d/de/train.txt"]
    assert source_names(entries, {}) == ["books", "web", "en_train", "de_train"]
    assert source_names(["/new/web.txt", "/d/wiki.en.txt", "/d/web.txt"], {"/d/web.txt": "web"}) == [
        "new_web",
        "wiki_en",
        "web",
    ]


def parsed(**given):
    return read_weights(make_settings(PretrainSettings, {"corpus": "a,b"} | given), {})


@pytest.mark.parametrize("stages", ["8000=20/80", "8_000 = 2 / 8", {8000: [20, 80]}, ["8000=20%/80%"]])
@pytest.mark.parametrize("given", ["70,30", "0.7, 0.3", [7, 3], "70%,30%"])
def test_weights_as_people_write_them(given, stages):
    found = parsed(corpus_weights=given, corpus_stages=stages).stages
    assert found == {0: pytest.approx({"a": 0.7, "b": 0.3}), 8000: pytest.approx({"a": 0.2, "b": 0.8})}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"corpus_weights": "1,2,3"}, "has 3 weights, and --corpus names 2"),
        ({"corpus_weights": "1,-2"}, "'-2' for a weight"),
        ({"corpus_weights": "1,nan"}, "'nan' for a weight"),
        ({"corpus_weights": "0,0"}, "every source a weight of 0"),
        ({"corpus": "a,a"}, "twice"),
        ({"corpus": None}, "needs sources to weigh"),
        ({"single_pass": True}, "single_pass"),
        ({"corpus_stages": "8000:20/80"}, "as in 8000=20/80"),
        ({"corpus_stages": "8000=20,80"}, "has 1 weights"),
        ({"corpus_stages": "5=1/1,5=1/2"}, "two stages"),
    ],
)
def test_wrong_weights_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        parsed(**{"corpus_weights": "1,1"} | given)
