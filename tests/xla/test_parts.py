"""The parts of the runtime that need no devices."""

import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from platform import libc_ver

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mtf_bert import UserError, pretrain
from mtf_bert.xla import cache, tuning
from mtf_bert.xla.portable import Slicing, index_of
from tests.support.processes import needs_jax
from tests.support.samples import ROOT


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.lists(st.integers(1, 5), max_size=3), st.data())
def test_slices_are_numpys_split_and_give_the_whole_back(mesh, shape, data):
    axes = data.draw(st.permutations([*range(len(mesh)), None, None, None]))[: len(shape)]
    parts = [1 if axis is None else mesh[axis] for axis in axes]
    sizes = [-(-size // count) for size, count in zip(shape, parts, strict=True)]
    slicing, whole = Slicing(shape, sizes, mesh, axes), np.arange(1.0, np.prod(shape) + 1).reshape(shape)
    slices = slicing.cut(whole, range(np.prod(mesh)))
    for found, place in zip(slices, itertools.product(*map(range, mesh)), strict=True):
        expected = np.zeros(np.multiply(sizes, parts).astype(int))
        expected[tuple(map(slice, shape))] = whole
        for n, axis in enumerate(axes):
            expected = expected if axis is None else np.split(expected, parts[n], n)[place[axis]]
        assert_array_equal(found, expected.astype(np.float32), strict=True)
    joined, everything = np.zeros(shape), [*map(range, shape)]
    for processor, *_ in slicing.holders():
        joined[index_of(slicing.region(processor), everything)] += slicing.without_padding(slices[processor], processor)
    assert_array_equal(joined, whole)

    some = data.draw(st.lists(st.integers(0, np.prod(mesh) - 1), min_size=1, unique=True))
    for processor, found in zip(
        some, slicing.cut(whole[index_of(slicing.bounds(some), everything)], some), strict=True
    ):
        assert_array_equal(found, slices[processor], strict=True)


def test_the_cache_passes_over_damage_and_forgets_what_is_oldest(monkeypatch):
    monkeypatch.setenv("MTF_BERT_CACHE", "cache")
    monkeypatch.setattr(cache, "MOST_BYTES", 300)
    entries = [cache.CacheEntry("program", number) for number in range(3)]
    for number, entry in enumerate(entries):
        entry.write(bytes([number]) * 100)
        for path in Path("cache/programs").iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [entry.read() for entry in entries] == [None, b"\1" * 100, b"\2" * 100]
    for path in Path("cache/programs").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert entries[2].read() is None

    Path("file").touch()
    for folder in ("", "file"):
        monkeypatch.setenv("MTF_BERT_CACHE", folder)
        (entry := cache.CacheEntry("program")).write(b"x")
        assert entry.read() is None


def test_processes_share_out_only_what_they_would_compete_for():
    shared = {"host": "a", "cores": [2, 3, 4, 5], "gpus": list("wxyz")}
    bound = [{"host": "b", "cores": [core], "gpus": [f"{core}a", f"{core}b"]} for core in (5, 6)]
    found = [tuple(each.values()) for each in tuning.shares([shared, bound[0], shared, bound[1]])]
    assert found == [([2, 3], [0, 1]), (None, None), ([4, 5], [2, 3]), (None, None)]


@pytest.mark.skipif(libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
def test_freed_memory_goes_back_only_after_the_heap_grew():
    script = """
import psutil
from mtf_bert.xla import tuning
tuning.keep_freed_memory()
heap, idle = tuning.Heap(), psutil.Process().memory_info().rss
for megabytes in (100, 100, 100, 200):
    bytearray(megabytes << 20)
    heap.trim_if_grown()
    print(round((psutil.Process().memory_info().rss - idle) / (100 << 20)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1", "1", "0"]


@needs_jax
def test_only_the_first_axis_crosses_tpu_slices():
    from mtf_bert.xla.devices import in_mesh_order

    @dataclass(frozen=True)
    class Chip:
        id: int
        slice_index: int
        coords: tuple
        platform, device_kind, core_on_chip, process_index = "tpu", "TPU v5 lite", 0, 0

    chips = [Chip(2 * place + number, number, (place % 2, place // 2, 0)) for place in range(4) for number in range(2)]
    mesh = np.reshape([each.slice_index for each in in_mesh_order(chips, [4, 2])], (4, 2))
    assert mesh.tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
    with pytest.raises(UserError, match="2 TPU slices can't share"):
        in_mesh_order(chips, [1, 8])


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    for platform, extra in {"cpu": "cluster", "gpu": "gpu"}.items():
        with pytest.raises(UserError, match=rf"pip install '.\[{extra}\]'"):
            pretrain(platform=platform)


@needs_jax
def test_xla_knows_the_options_for_gpus_and_the_runtime_needs_no_tensorflow():
    script = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "yaml", "tokenizers", "tqdm", "transformers"]))
import jax
import benchmarks.accelerator.run
from mtf_bert.xla import devices
from mtf_bert.xla import jax_internals
from mtf_bert.xla import tuning
module = "func.func public @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
jax_internals.Compiler(jax.devices("cpu"), tuning.xla_options("gpu", True)).compile(module)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment).returncode == 0
