"""A cell gives back what Python, NumPy, pandas or JSON wrote into it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.text.cells import Holds, column_holds, container_in, id_in, list_in

TEXTS = st.lists(st.text("a1 ,'\"\\\n[]é😀", max_size=5), max_size=4)


@given(TEXTS)
def test_a_written_list_of_texts_reads_back(texts):
    arrays = np.array(texts, object), np.array(texts, str)
    for written in (str(texts), json.dumps(texts), *map(str, arrays), repr(arrays[0]), str(list(arrays[1]))):
        assert list_in(written, "c", "p") == texts, written


@given(st.lists(st.integers(-9, 999), max_size=40), TEXTS)
def test_a_written_mapping_of_arrays_reads_back(numbers, texts):
    written = str({"text": np.array(texts, object), "start": np.array(numbers, np.int32)})
    assert container_in(written) == {"text": texts, "start": numbers}


@pytest.mark.parametrize("text", ["[sic] he said", "[...]", "(1, 5)", "['a'] and more", "[a, b]", "{x}", "[" * 999])
def test_prose_in_brackets_is_text(text):
    assert container_in(text) is None


@pytest.mark.parametrize(
    ("cells", "holds"),
    [
        (["", None, "NaN", "<NA>"], Holds.NOTHING),
        (["0,5", 7, "nan", "1e3"], Holds.NUMBER),
        (["1984", "Emma", "[1]"], Holds.TEXT),
        (["['a' 'b']", ["c"], "", "[]"], Holds.LIST),
    ],
)
def test_the_column_decides(cells, holds):
    assert column_holds(cells) is holds


def test_a_list_that_numpy_cut_short_is_refused():
    with pytest.raises(UserError, match="cut short"):
        list_in(str(np.arange(2000)), "c", "p")


def test_an_id_is_the_same_as_a_number_and_as_pandas_writes_it():
    assert {id_in(cell, "c", "p") for cell in (7, 7.0, "7", " 7.0")} == {"7"}
