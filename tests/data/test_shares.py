"""A process that reads only its own rows gets those of the whole batch."""

import functools

import pytest
from numpy.testing import assert_array_equal

from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import own_batches
from mtf_bert.data.stream import WHOLE, Order, Share

ROWS = [2, 3, 6, 7]


@pytest.mark.parametrize("strategy", ["uniform", "span", "ratio"])
def test_own_rows_have_the_whole_batchs_masks(inputs, strategy):
    folder = RecordFolder(inputs["input_train_files"])
    vocabulary, records = folder.vocabulary(), folder.records("held_out")
    masking = Masking(vocabulary, 4, strategy=strategy, ratios=[1.0] * len(vocabulary), taught_share=0.5)
    options = {"length": 24, "masking": masking, "next_sentence": True, "is_packed": True}
    batches = functools.partial(own_batches, records, Order(3, 64, single_pass=True), 8, 0, **options)
    pairs = list(zip(batches(WHOLE), batches(Share(tuple(ROWS), 8)), strict=True))
    assert len(pairs) == -(-records.count // 8) > 1
    for whole, own in pairs:
        assert own.keys() == whole.keys()
        for name, values in own.items():
            assert_array_equal(values, whole[name].numpy()[ROWS], err_msg=name)
