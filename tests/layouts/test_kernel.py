"""The gather kernel: its results, its bounds checks, and how it is compiled and cached."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from shardstream import Layout, ShardDataset, Template
from shardstream.batch import kernel
from shardstream.batch.gather import Gather
from shardstream.batch.segments import SegmentTable, number_segments
from shardstream.batch.template import Segments
from shardstream.plan.shape import Placement
from shardstream.ragged import sort_indices, take_ranges
from tests.processes import ROOT, run_process
from tests.support import make_pairs, write_samples

# Prints a batch for each specialization, and then how many of those came from the cache.
GATHER_PROGRAM = """
import numpy as np
from shardstream.batch import kernel
from shardstream.batch.segments import SegmentTable
from shardstream.plan.shape import Placement

placement = Placement(*map(np.array, ([2], [1], [0, 1], [[1, 4]], [0])))
for dtype in kernel.COPY_TO_INT64:
    table = SegmentTable.from_prefixes(np.array([7, 8], dtype), placement)
    print(table.gather_int64(0, -1).tolist())
print(table.gather_stored(0).tolist())
functions = [kernel.copy_bytes, *kernel.COPY_TO_INT64.values()]
print(sum(function.stats.cache_hits.total() for function in functions))
"""
EXPECTED_BATCHES = "[[-1, 7, 8, -1]]\n" * 3 + "[[0, 7, 8, 0]]\n"


def make_placement(lengths, starts, bounds, shapes):
    return Placement(*map(np.array, (lengths, starts, bounds, shapes)), np.zeros(len(shapes), int))


@pytest.mark.parametrize(
    ("dtype", "item_shape"),
    [("u1", ()), ("u2", ()), ("u4", ()), ("u8", ()), ("f2", ()), ("f4", (3,)), ("f8", (2, 3))],
)
def test_segments_are_copied_to_their_indices(dtype, item_shape):
    rng = np.random.default_rng(0)
    source = rng.integers(1, 256, (200, *item_shape)).astype(dtype)
    lengths = rng.integers(0, 3, (3, 12)) * rng.integers(0, 30, (3, 12))
    source_starts = rng.integers(0, len(source) - lengths + 1)
    starts = np.arange(12) % 4 * 200 + rng.integers(0, 20, 12)
    placement = make_placement(lengths.sum(0), starts, [0, 4, 8, 12], [[5, 200]] * 3)
    table = SegmentTable(source, source_starts, lengths, placement)

    expected = np.zeros((3, 1000, *item_shape), dtype)
    for sample, index in enumerate(starts):
        for start, length in zip(source_starts[:, sample], lengths[:, sample], strict=True):
            expected[sample // 4, index : index + length] = source[start : start + length]
            index += length
    assert table.supports_direct_copy(np.int64) == (dtype in ("u1", "u2", "u4"))
    for batch, items in enumerate(expected.reshape(3, 5, 200, *item_shape)):
        np.testing.assert_array_equal(table.gather_stored(batch), items, strict=True)
        if table.supports_direct_copy(np.int64):
            ids = np.where(items == 0, -100, items.astype(np.int64))
            np.testing.assert_array_equal(table.gather_int64(batch, -100), ids, strict=True)


@pytest.mark.parametrize(
    ("lengths", "starts", "bounds"),
    [
        ([2, 2], [-1, 4], [0, 2]),
        ([2, 5], [0, 4], [0, 2]),
        ([5, 2], [0, 4], [0, 2]),
        ([2, -2], [0, 4], [0, 2]),
        ([2], [0, 4], [0, 2]),
        ([2, 2], [0, 4], [0, 3]),
        ([2, 2], [0, 4], [-1, 2]),
    ],
)
def test_a_sample_outside_its_batch_raises(lengths, starts, bounds):
    def gather_batch():
        placement = make_placement(lengths, starts, bounds, [[2, 4]])
        SegmentTable.from_prefixes(np.ones(99, "u1"), placement).gather_int64(0, 0)

    with pytest.raises(IndexError):
        gather_batch()


@pytest.mark.parametrize(
    ("starts", "lengths"),
    [([-1, 0], [1, 1]), ([0, 4], [0, 2]), ([0, 6], [2, 0]), ([0, 0], [3, -1]), ([0], [1, 1])],
)
def test_a_segment_outside_its_source_raises(starts, lengths):
    placement = make_placement([2], [0], [0, 1], [[1, 4]])
    tables = (np.array([starts]).T, np.array([lengths]).T)
    with pytest.raises(IndexError, match="segment"):
        SegmentTable(np.ones(5, "u1"), *tables, placement).gather_int64(0, 0)
    with pytest.raises(IndexError, match="segment"):
        SegmentTable(np.ones((5, 3), "f4"), *tables, placement).gather_stored(0)


def test_segments_that_differ_from_their_placement_raise():
    segments = Segments([0, 1], np.array([[0], [0]]), np.array([[2], [1]]))
    with pytest.raises(IndexError, match="add up"):
        Gather(None, segments, make_placement([2], [0], [0, 1], [[1, 4]]), None)


@pytest.mark.parametrize("name", ["int64", "bytes"])
def test_vectors_stay_within_the_output(name):
    function = kernel.copy_bytes
    dtype = np.uint8
    if name == "int64":
        function = kernel.COPY_TO_INT64[np.dtype("u1")]
        dtype = np.int64
    source = np.arange(1, 251, dtype=np.uint8)
    for size, start, length in product(range(0, 140, 3), (0, 1, 9, 70), (0, 1, 8, 65)):
        buffer = np.full(size + 64, 255, dtype)
        tables = [np.array(values, np.uint64) for values in ([[5]], [[length]], [start])]
        invalid_sample = function(source, *tables, 0, 1, 1, buffer[:size], 0)
        assert (buffer[size:] == 255).all()
        assert (invalid_sample == 0) == (start + length > size)
        if start + length <= size:
            expected = [0] * start + [*range(6, 6 + length)] + [0] * (size - start - length)
            assert buffer[:size].tolist() == expected


@pytest.mark.parametrize(
    "max_keys", [(1,), (200, 3), (2**12, 2**12, 5), (2**30, 2**20), (0, 2**32 - 1)]
)
def test_sort_indices_equals_lexsort(max_keys):
    rng = np.random.default_rng(0)
    keys = [rng.choice([0, max_key // 2, max_key], 3000) for max_key in max_keys]
    indices = rng.permutation(3000)[:2500]
    expected = indices[np.lexsort([key[indices] for key in keys])]
    np.testing.assert_array_equal(sort_indices(indices, keys), expected, strict=True)


@pytest.mark.parametrize("max_length", [1, 5, 500])
def test_take_ranges_equals_slicing(max_length):
    rng = np.random.default_rng(0)
    values = rng.random(1000)
    starts = rng.integers(0, 500, 20)
    lengths = rng.integers(0, max_length, 20)
    expected = [
        values[start + i] for start, n in zip(starts, lengths, strict=True) for i in range(n)
    ]
    assert take_ranges(values, starts, lengths).tolist() == expected


def test_segments_are_numbered():
    bounds, indices = number_segments(np.array([2, 0, 3, 1, 0]), (2, 3))
    np.testing.assert_array_equal(bounds, np.int32([0, 2, 2, 5, 6, 6]), strict=True)
    np.testing.assert_array_equal(indices, np.int32([[0, 0, 2], [2, 2, 3]]), strict=True)
    for lengths in ([2, 5], [2, 3], [7, -1]):
        with pytest.raises(IndexError, match="do not fill"):
            number_segments(np.array(lengths), (2, 3))


@dataclass(frozen=True)
class OtherDtypes(Layout):
    def templates(self, schema):
        return {"src": Template.of(schema, "src")}

    def collate(self, rows):
        return {
            "int32": rows.padded("src", -1, np.int32),
            "float": rows.padded("src", 0.5, "f8"),
            "mask": rows.mask("src", dtype=np.float32),
        }


def test_a_layout_gets_the_dtype_and_the_fill_that_it_requests(tmp_path):
    path = write_samples(tmp_path / "data", [{"src": [300, 4, 5]}, {"src": [6]}])
    [batch] = ShardDataset(path, layout=OtherDtypes(), batch_size=2, shuffle=False)
    expected = {
        "int32": np.array([[300, 4, 5], [6, -1, -1]], np.int32),
        "float": np.array([[300, 4, 5], [6, 0.5, 0.5]]),
        "mask": np.array([[1, 1, 1], [1, 0, 0]], np.float32),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(batch[name].numpy(), values, strict=True)


def test_inspecting_commands_do_not_import_numba(tmp_path):
    path = write_samples(tmp_path / "data", make_pairs(50))
    program = """
import sys
from shardstream.cli.app import app
# With a token budget, plan also fills padding-free batches, for which it needs a kernel.
plan = ["plan", "--batch-size", "4"]
for arguments in (["info"], ["head"], plan, [*plan, "--layout", "packed", "--max-length", "128"]):
    app([*arguments, sys.argv[1]], standalone_mode=False)
print("numba" in sys.modules)
"""
    assert run_process(sys.executable, "-c", program, path).stdout.endswith("\nFalse\n")


def test_the_kernel_runs_where_no_cache_directory_is_writable(tmp_path):
    package = tmp_path / "shardstream"
    shutil.copytree(ROOT / "shardstream", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but nobody can create a directory where a file is.
    (package / "batch/__pycache__").touch()
    environment = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    program = f"{GATHER_PROGRAM}print(kernel.__file__, kernel.copy_bytes.stats.cache_path)"
    result = run_process(sys.executable, "-c", program, env=environment, cwd=tmp_path)
    assert result.stdout == f"{EXPECTED_BATCHES}0\n{package / 'batch/kernel.py'} None\n"
    assert not result.stderr


def test_concurrent_first_use_leaves_a_valid_cache(tmp_path):
    def run_program(_):
        environment = {"NUMBA_CACHE_DIR": str(tmp_path)}
        return run_process(sys.executable, "-c", GATHER_PROGRAM, env=environment).stdout

    with ThreadPoolExecutor() as executor:
        for output in executor.map(run_program, range(2)):
            assert output.startswith(EXPECTED_BATCHES)
    assert run_program(None) == f"{EXPECTED_BATCHES}4\n"
    # Processes race only for the files of one index, and each index has a single variant.
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 5
