"""No sample changes sides, and none that is held out is trained on."""

import json
import math
import shutil
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Loader, Mix, OptionError, RandomAccessDataset, ShardDataset, Source
from shardstream.plan.split import find_lowest_hashes
from shardstream.sources.mask import BitMask
from tests.processes import ROOT
from tests.read.test_legacy_orders import make_version_2_sources
from tests.support import list_indices, list_real_indices, write_corpus

SWAP = {"src": "tgt", "tgt": "src"}


def write_ids(path, ids, **options):
    """Each sample has a unique id, which is its only token, and a score that follows from it."""
    tokens = [[sample_id] for sample_id in ids]
    scores = [sample_id % 7 for sample_id in ids]
    table = pa.table({"src": tokens, "tgt": tokens, "score": scores})
    return write_corpus(path, table, block_samples=40, shard_bytes=1, **options)


def read_ids(source):
    return {int(sample["src"][-1]) for sample in RandomAccessDataset(source)}


def read_parts(source, size, seed=0):
    return [read_ids(part) for part in source.split(size, seed=seed)]


def make_key(seed):
    return int(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(0, 9, 0))).random_raw())


def split_mix_64(number, key):
    bits = (number * 0x9E3779B97F4A7C15 + key) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def compute_held_out(ids, size, seed):
    """Return the ids that a split of one whole dataset holds out, in plain Python."""
    key = make_key(seed)
    if isinstance(size, int):
        lowest = sorted(range(len(ids)), key=lambda index: split_mix_64(index, key))[:size]
        return {ids[index] for index in lowest}
    fraction = Fraction(str(size))
    held_out = set()
    for run in range(len(ids)):
        start = math.ceil(run / fraction)
        stop = math.ceil((run + 1) / fraction)
        index = start + (split_mix_64(run, key) >> 1) % (stop - start)
        if index < len(ids):
            held_out.add(ids[index])
    return held_out


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The ids of each dataset, by path."""
    root = tmp_path_factory.mktemp("splits")
    ids = {"a": range(1000, 1200), "b": range(2000, 2061), "c": range(3000, 3003)}
    return {write_ids(root / name, ids[name]): ids[name] for name in ids}


@pytest.mark.parametrize("size", [1, 37, 199, 0.01, 0.3, 0.75])
def test_plain_split_matches_the_reference(datasets, size):
    path, ids = next(iter(datasets.items()))
    expected = compute_held_out(ids, size, seed=4)
    assert read_parts(Source(path), size, seed=4) == [set(ids) - expected, expected]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lowest_hashes_are_selected_across_chunks(is_compiled, monkeypatch):
    if is_compiled:
        monkeypatch.setattr("shardstream.plan.split._MIN_COMPILED_SAMPLES", 0)
        monkeypatch.setattr("shardstream.plan.split._COMPILED_CHUNK_SAMPLES", 999)
    is_selected = np.random.default_rng(0).random(100_000) < 0.2
    selected = np.flatnonzero(is_selected).tolist()
    expected = sorted(selected, key=lambda index: split_mix_64(index, 5))[:50]
    mask = BitMask.from_array(is_selected)
    assert find_lowest_hashes(mask, mask.size, 50, np.uint64(5)).tolist() == sorted(expected)


@pytest.mark.parametrize("seed", range(8))
def test_fraction_ignores_filters_list_order_location_and_appends(datasets, tmp_path, seed):
    rng = np.random.default_rng(seed)
    fraction = [0.2, 0.35, 0.5][seed % 3]
    sources = []
    selected = set()
    expected = set()
    for position in rng.permutation(3):
        path, ids = list(datasets.items())[position]
        copy = shutil.copytree(path, tmp_path / str(rng.integers(10**9)))
        appended = range(ids.stop, ids.stop + int(rng.integers(1, 40)))
        write_ids(copy, appended, mode="append")
        ids = [*ids, *appended]
        mask = rng.random(len(ids)) < 0.7
        mask[0] = True
        sources.append(Source(copy, indices=mask))
        selected.update(np.array(ids)[mask].tolist())
        expected |= compute_held_out(ids, fraction, seed)
    selected = {sample_id for sample_id in selected if sample_id % 7 > seed % 4}
    parts = read_parts(Source(sources, where=f"score > {seed % 4}"), fraction, seed)
    assert parts == [selected - expected, selected & expected]


@pytest.mark.parametrize("seed", range(8))
def test_count_ignores_list_order_location_and_appends(datasets, tmp_path, seed):
    rng = np.random.default_rng(seed)
    paths = list(datasets)[: 1 + seed % 3]
    count = int(rng.integers(1, 100))
    where = f"score >= {seed % 2}"
    training, held_out = read_parts(Source(paths, where=where), count, seed)
    assert len(held_out) == count

    copies = []
    for position in rng.permutation(len(paths)):
        copies.append(shutil.copytree(paths[position], tmp_path / str(rng.integers(10**9))))
        appended = range(5000 + 1000 * position, 5100 + 1000 * position)
        write_ids(copies[-1], appended, mode="append")
        training |= {sample_id for sample_id in appended if sample_id % 7 >= seed % 2}
    assert read_parts(Source(copies, where=where), count, seed) == [training, held_out]


def test_count_draws_from_as_few_writes_as_it_needs(datasets, tmp_path):
    write_ids(tmp_path, range(1, 11))
    write_ids(tmp_path, range(11, 61), mode="append")
    expected = compute_held_out(range(1, 61), 20, seed=0)
    assert read_parts(Source(tmp_path), 20)[1] == expected
    write_ids(tmp_path, range(61, 200), mode="append")
    assert read_parts(Source(tmp_path), 20)[1] == expected
    with pytest.raises(OptionError, match=r"only 13 .* Split by a fraction"):
        read_parts(Source([tmp_path, list(datasets)[2]]), 20)


@pytest.mark.parametrize("size", [30, 0.2])
def test_state_resumes_after_an_append(tmp_path, size):
    def open_dataset():
        return ShardDataset(Source(tmp_path).split(size)[0], batch_size=8)

    write_ids(tmp_path, range(1, 101))
    batches = list(open_dataset())
    write_ids(tmp_path, range(101, 201), mode="append")
    resumed = open_dataset()
    resumed.load_state_dict(batches[2].state)
    assert list_real_indices(resumed) == list_real_indices(batches[3:])


@pytest.mark.parametrize("size", [30, 0.2])
def test_shards_in_any_order_have_the_sides_of_their_dataset(datasets, tmp_path, size):
    path, ids = next(iter(datasets.items()))
    expected = compute_held_out(ids, size, seed=0)
    shards = sorted(path.glob("shard-*"), reverse=True)
    assert len(shards) > 3
    assert read_parts(Source(shards), size)[1] == expected
    without_manifest = [shutil.copy(shard, tmp_path) for shard in shards]
    assert read_parts(Source(without_manifest), size)[1] == expected


def test_omitting_a_shard_moves_no_sample_of_a_fraction(datasets):
    path, ids = next(iter(datasets.items()))
    shards = sorted(path.glob("shard-*"))[1:]
    assert read_parts(Source(shards), 0.3)[1] == compute_held_out(ids, 0.3, 0) & read_ids(shards)


@pytest.mark.parametrize("part", [0, 1])
def test_nested_fractions_are_independent_and_ignore_filters(datasets, part):
    path = next(iter(datasets))
    training, held_out = read_parts(Source(path).split(0.5)[part], 0.5)
    assert len(training) + len(held_out) == 100
    assert 35 < len(held_out) < 65
    filtered = read_parts(Source(path, where="score > 2").split(0.5)[part], 0.5)[1]
    assert filtered == {sample_id for sample_id in held_out if sample_id % 7 > 2}


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_fraction_that_rounds_to_0_or_1_raises(fraction):
    with pytest.raises(OptionError, match="away from 0 and 1"):
        Source("corpus").split(fraction)


@pytest.mark.parametrize("seed", range(20))
def test_mix_raises_exactly_if_a_source_reads_held_out_samples(datasets, seed):
    rng = np.random.default_rng(seed)
    path = next(iter(datasets))
    sources = {}
    read = set()
    held_out = set()
    for name in "xy":
        where = rng.choice([None, "score < 3", "score >= 3", "score != 1"])
        source = Source(path, where=where)
        size = [None, 5, 0.2, 0.2][rng.integers(4)]
        if size:
            source, validation = source.split(size, seed=int(rng.random() < 0.2))
            held_out |= read_ids(validation)
        sources[name] = source
        read |= read_ids(source)
    dataset = ShardDataset(Mix(sources), batch_size=500)
    if read & held_out:
        with pytest.raises(OptionError, match="another source holds out"):
            next(iter(dataset))
    else:
        assert {int(row[0]) for batch in dataset for row in batch["input_ids"]} == read


LEAKS = {
    "whole dataset": lambda path, copy: Source(path, fields=SWAP),
    "copy": lambda path, copy: copy,
    "shards": lambda path, copy: Source(path / "shard-*", fields=SWAP),
    "split of a subset": lambda path, copy: Source(path, indices=range(100)).split(5)[0],
    "split of a random subset": lambda path, copy: Source(path).split(0.6)[1].split(5)[0],
}


@pytest.mark.parametrize("name", LEAKS)
def test_every_reader_raises_on_a_leak(datasets, tmp_path, name):
    path = next(iter(datasets))
    training, validation = Source(path).split(50)
    other = LEAKS[name](path, shutil.copytree(path, tmp_path / "copy"))
    message = rf"reads {len(read_ids(validation) & read_ids(other))} samples .* split\(50, seed=0\)"
    mix = Mix({"inner": Mix({"other": other}), "training": training})
    with pytest.raises(OptionError, match=f"'inner/other' {message}"):
        next(iter(Loader(ShardDataset(mix, batch_size=4))))
    with pytest.raises(OptionError, match=message):
        next(iter(ShardDataset([other, training])))
    with pytest.raises(OptionError, match=message):
        RandomAccessDataset([other, training])


def test_parts_of_one_split_can_be_read_together(datasets):
    path, ids = next(iter(datasets.items()))
    training, rest = Source(path).split(0.3)
    validation, test = rest.split(20)
    assert read_ids([training, Source(training, fields=SWAP), validation, test]) == set(ids)


def test_state_of_version_2_finishes_its_epoch_before_a_leak_raises():
    saved = json.loads((ROOT / "tests/golden/v2/source_states.json").read_text())["scheduled mix"]
    mix, options = make_version_2_sources()["scheduled mix"]
    loader = Loader(ShardDataset(mix, window_bytes=6000, **options))
    loader.load_state_dict(saved["state"])
    assert list_indices(loader) == saved["rest"]
    with pytest.raises(OptionError, match="another source holds out"):
        next(iter(loader))
