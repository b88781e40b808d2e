"""A first row is never dropped in silence."""

import pytest

from mtf_bert.config.finetuning import TableSettings
from mtf_bert.text.pairs import read_pairs
from tests.support.formats import saved

SHORT_PAIRS = "red shoes\tcrimson trainers\ncat\tfeline\nsofa\tcouch\n"


def anchors(text, **settings):
    return [each.anchor for each in read_pairs(saved(text, "pairs.tsv"), TableSettings(**settings), None)]


def test_short_texts_that_are_taken_for_a_header_draw_a_warning(capsys):
    assert anchors(SHORT_PAIRS) == ["cat", "sofa"]
    assert "warning: pairs.tsv, line 1, is taken for the header" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "settings"),
    [("anchor\tpositive\n", {}), ("english\tslang\n", {"text_column": "english", "text_pair_column": "slang"})],
)
def test_each_fix_that_the_warning_names_works(header, settings, capsys):
    assert anchors(header + SHORT_PAIRS, **settings) == ["red shoes", "cat", "sofa"]
    assert not capsys.readouterr().err
