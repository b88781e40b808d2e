import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.data.ratios import MAX_RATIO, ratios_text, read_ratios
from mtf_bert.tokenization.vocabulary import Vocabulary

TOKENS = ["the", "dog", "report", "total", "ratio", "1", ",", ";", '"', "##", "##,", "##;", "é", "\u2028"]
VOCABULARY = Vocabulary.of(TOKENS)
RATIOS = st.lists(st.floats(0, MAX_RATIO), min_size=len(TOKENS), max_size=len(TOKENS))


def changed(text):
    Path("r.txt").write_text(text)
    return {token: x for token, x in zip(TOKENS, read_ratios("r.txt", VOCABULARY, None), strict=True) if x != 1}


@given(RATIOS)
def test_a_runs_own_copy_reads_back(ratios):
    Path("r.txt").write_text(ratios_text(ratios, VOCABULARY))
    assert read_ratios("r.txt", VOCABULARY, None) == ratios


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize(("quoting", "spare"), [(csv.QUOTE_ALL, []), (csv.QUOTE_MINIMAL, [""])])
def test_what_the_csv_module_writes_reads_back(separator, quoting, spare):
    rows = [[token, n / 4, *spare] for n, token in enumerate(TOKENS)]
    with open("r.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([["Report 2024"], ["Token", "Ratio"], *rows])
    assert read_ratios("r.csv", VOCABULARY, None) == [row[1] for row in rows]


def test_as_people_type_them(capsys):
    assert changed("The\xa00,5\n\n dog , 2e1 \ncat 3") == {"the": 0.5, "dog": 20}
    assert "1 of 3 tokens, such as 'cat'" in capsys.readouterr().err
    assert changed("the 2\nword weight\ndog 3") == {"dog": 3}
    assert "'the 2' is taken for a title" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("the n/a\ndog 2", "line 1, is 'the n/a'"),
        ("token,ratio\nthe,\ndog,2", "line 2, is 'the,'"),
        ("the -1", "line 1"),
        ("the 1e99", "from 0 to 1e15"),
        ("dog,2\nthe,1,200.5", "line 2"),
        ("the 1,200\ndog 2.5", "thousands comma"),
        ("the 1\nthe 2", "second ratio"),
        ("the 2\ndog 3\n1 4\nTotal 9", "row of totals"),
        ("cat 2", "no token of the vocabulary"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(UserError, match=message):
        changed(text)
