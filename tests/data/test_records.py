import os
from pathlib import Path

import pytest

from mtf_bert.data.records import index_files
from mtf_bert.data.tfrecord import encode_record


def write_files(counts):
    paths = [os.path.abspath(f"{number}.tfrecord") for number in range(len(counts))]
    for path, count in zip(paths, counts, strict=True):
        Path(path).write_bytes(b"".join(encode_record({"ids": [n] * (n % 5)}) for n in range(count)))
    return paths


@pytest.mark.parametrize("counts", [(70,), (64,), (32, 0, 33, 0)])
def test_a_kept_index_that_was_cut_anywhere_is_made_again(counts):
    paths = write_files(counts)
    index = Path(index_files(paths, "kept").index_path)
    whole = index.read_bytes()
    for length in range(len(whole)):
        for cut in (whole[:length], whole[:length].ljust(len(whole), b"\0")):  # a crash may leave zeros
            index.write_bytes(cut)
            assert index_files(paths, "kept").count == sum(counts)
            assert index.read_bytes() == whole


def test_a_whole_index_is_used_again():
    paths = write_files((40, 3, 0))
    first = index_files(paths, "kept")
    os.utime(first.index_path, (1, 1))
    assert index_files(paths, "kept") == first and first.count == 43
    assert os.stat(first.index_path).st_mtime == 1
