"""The code that opens large datasets, run on small ones: it must give the same batches."""

import json
import pickle
import shutil
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import msgpack
import numpy as np
import pytest
from torch.utils.data import ChainDataset, DataLoader

from shardstream import Causal, Loader, Mix, Seq2Seq, ShardDataset, Source, add_fields
from shardstream.format.wire import compute_hash, compute_hex_hash
from shardstream.loader.shared_buffers import SharedBuffers
from shardstream.plan.epoch import EpochPlanner
from shardstream.sources.mask import BitMask
from shardstream.storage import counts
from shardstream.storage.opening import Storage
from shardstream.storage.shards import Shards, Snapshot
from tests.support import make_pairs, write_samples

PACKED = {"layout": "packed", "max_length": 100}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    samples = [{**pair, "score": index % 10} for index, pair in enumerate(make_pairs(401))]
    path = tmp_path_factory.mktemp("scored")
    return write_samples(path, samples, block_samples=13, shard_bytes=6000)


@pytest.fixture
def lower_thresholds(monkeypatch, tmp_path):
    """Return a function that makes all data large, and gives the directory of its counts."""

    def lower():
        monkeypatch.setenv(counts.DIRECTORY_VARIABLE, str(tmp_path / "counts"))
        monkeypatch.setattr(counts, "MIN_STORED_SAMPLES", 0)
        monkeypatch.setattr("shardstream.storage.spool.MIN_SPOOLED_BYTES", 40)
        monkeypatch.setattr("shardstream.sources.mask.CHUNK_SAMPLES", 72)
        monkeypatch.setattr("shardstream.read.histograms._CHUNK_BINS", 50)
        return tmp_path / "counts"

    return lower


def read_epoch(source, **options):
    dataset = ShardDataset(source, max_tokens=200, window_bytes=20_000, **options)
    batches = list(dataset)
    indices = [batch.indices.tolist() for batch in batches]
    return indices, batches[0].state, dataset.num_dropped, dataset.num_truncated_tokens


def forbid_footers(monkeypatch):
    monkeypatch.setattr(Shards, "read_footers", lambda _: iter(()))


CASES = {
    "count": (lambda path: Source(path).split(3)[0], {}),
    "held-out count": (lambda path: Source(path).split(3)[1], PACKED),
    "fraction": (lambda path: Source(path).split(0.3)[0].split(0.1)[0], {}),
    "groups": (lambda path: Source(path).split(50, by="score")[0], {}),
    "where": (lambda path: Source(path, where="score > 2 and length(src) < 30").split(9)[0], {}),
    "indices": (lambda path: Source(path, indices=range(30, 300)), {}),
    "shards": (lambda path: Source(f"{path}/shard-*").split(0.2)[1], {}),
    "prompt": (lambda path: path, {"layout": "prompt"}),
    "dropped prompts": (lambda path: path, {"layout": "causal", "max_length": 30}),
    "source limit": (lambda path: path, {"layout": Seq2Seq(max_source_length=9)}),
    "mix by tokens": (
        lambda path: Mix({"a": path, "b": Source(path, where="score < 2")}, by="tokens"),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_stored_counts_give_the_same_epoch_without_a_scan(
    case, scored, lower_thresholds, monkeypatch
):
    make_source, options = CASES[case]
    expected = read_epoch(make_source(scored), **options)
    lower_thresholds()
    assert read_epoch(make_source(scored), **options) == expected
    forbid_footers(monkeypatch)
    assert read_epoch(make_source(scored), **options) == expected


def test_padding_free_windows_are_counted_once(scored, lower_thresholds, monkeypatch):
    sources = [scored, Source(scored, fields={"src": "tgt", "tgt": "src"})]
    cases = [(source, seed) for source in sources for seed in (0, 1)]

    def read_cases():
        layout = Seq2Seq(padding_free=True)
        return [read_epoch(source, layout=layout, seed=seed) for source, seed in cases]

    expected = read_cases()
    lower_thresholds()
    assert read_cases() == expected
    monkeypatch.delattr(EpochPlanner, "count_filled_batches")
    assert read_cases() == expected


def test_different_views_and_layouts_do_not_share_counts(scored, lower_thresholds):
    cases = [(Source(scored).split(40, seed=seed)[0], {}) for seed in (0, 1)]
    cases += [(Source(scored, where=f"score > {score}"), {}) for score in (3, 4)]
    cases += [(scored, {"layout": "causal", "max_length": length}) for length in (20, 21)]
    cases += [(Source(scored, fields={"src": "tgt", "tgt": "src"}), cases[-1][1])]
    expected = [read_epoch(source, **options) for source, options in cases]
    lower_thresholds()
    assert [read_epoch(source, **options) for source, options in cases] == expected


def test_counts_follow_replaced_fields_and_appends(scored, lower_thresholds, tmp_path):
    path = shutil.copytree(scored, tmp_path / "copy")
    lower_thresholds()
    for modulus in (2, 3):
        add_fields(path, {"rank": np.arange(401) % modulus}, overwrite=True)
        batches, *_ = read_epoch(Source(path, where="rank == 0"))
        assert sorted(np.concatenate(batches)) == list(range(0, 401, modulus))
    assert ShardDataset(Source(path, where="score == 0")).num_samples == 41
    write_samples(path, [{**pair, "score": 0} for pair in make_pairs(5)], mode="append")
    source = Source(path, where="score == 0", fields={"rank": None})
    assert ShardDataset(source).num_samples == 46


def test_corrupt_counts_and_an_unwritable_directory_cost_only_a_scan(
    scored, lower_thresholds, monkeypatch
):
    source = Source(scored, where="score > 2")
    expected = read_epoch(source)
    directory = lower_thresholds()
    read_epoch(source)
    first, second = directory.glob("*.counts")
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-1])
    assert read_epoch(source) == expected
    monkeypatch.setenv(counts.DIRECTORY_VARIABLE, str(first / "below a file"))
    monkeypatch.setattr("tempfile.tempdir", str(first))
    assert read_epoch(source) == expected


def test_eviction_keeps_the_latest_counts_and_foreign_files(scored, lower_thresholds, monkeypatch):
    directory = lower_thresholds()
    directory.mkdir()
    (directory / "notes.txt").write_text("mine")
    monkeypatch.setattr(counts, "_MAX_DIRECTORY_BYTES", 1)
    read_epoch(Source(scored, where="score > 2"))
    assert len(list(directory.glob("*.counts"))) == 1
    assert (directory / "notes.txt").exists()


@dataclass(frozen=True)
class LongPrompts(Causal):
    def make_length_filter(self, schema, options):
        return self.has_long_prompt

    def has_long_prompt(self, lengths):
        return lengths["src"] > 20


def test_counts_of_a_custom_layout_are_not_stored(scored, lower_thresholds):
    expected = read_epoch(scored, layout=LongPrompts())
    directory = lower_thresholds()
    assert read_epoch(scored, layout=LongPrompts()) == expected
    assert not directory.exists()


def test_index_gives_filtered_and_split_histograms(scored, lower_thresholds, monkeypatch):
    cases = [(scored, PACKED), (Source(scored).split(1)[0], PACKED)]
    expected = [read_epoch(source, **options) for source, options in cases]
    lower_thresholds()
    forbid_footers(monkeypatch)
    assert [read_epoch(source, **options) for source, options in cases] == expected


def test_compiled_passes_give_the_same_epoch(scored, lower_thresholds, monkeypatch):
    options = {"max_length": 30, "too_long": "drop"}
    expected = read_epoch(scored, **options)
    lower_thresholds()
    monkeypatch.setattr("shardstream.read.histograms._MIN_COMPILED_BINS", 0)
    assert read_epoch(scored, **options) == expected


def test_packed_batch_counts_are_stored(scored, lower_thresholds, monkeypatch):
    expected = read_epoch(scored, **PACKED)
    lower_thresholds()
    assert read_epoch(scored, **PACKED) == expected
    monkeypatch.delattr("shardstream.plan.packed.PackedShape.count_batches")
    assert read_epoch(scored, **PACKED) == expected


def test_index_summarizes_lengths_unless_its_base_does_not(tmp_path):
    pairs = make_pairs(50)
    write_samples(tmp_path, pairs[:30], block_samples=10)
    write_samples(tmp_path, pairs[30:], block_samples=10, mode="append")
    summary = Snapshot(Storage().open_directory(tmp_path)).index.lengths["tgt"]
    lengths = np.array([len(pair["tgt"]) for pair in pairs])
    assert summary[:2] == (lengths.min(), lengths.max())
    assert summary.block_totals.tolist() == lengths.reshape(5, 10).sum(1).tolist()

    old = write_samples(tmp_path / "old", pairs[:30])
    manifest = json.loads((old / "manifest.json").read_text())
    index_path = old / manifest["index"]["file"]
    index = msgpack.unpackb(index_path.read_bytes())
    del index["lengths"]
    data = msgpack.packb(index)
    index_path.write_bytes(data)
    manifest["index"] |= {"bytes": len(data), "hash": compute_hex_hash(data)}
    (old / "manifest.json").write_text(json.dumps(manifest))
    write_samples(old, pairs[30:], mode="append")
    assert Snapshot(Storage().open_directory(old)).index.lengths == {}


@pytest.mark.parametrize("size", [1, 63, 64, 72, 144, 145, 500])
def test_bit_mask_matches_a_boolean_array(size, lower_thresholds):
    lower_thresholds()
    rng = np.random.default_rng(size)
    first, second = rng.random((2, size)) < [[0.9], [0.3]]
    mask = BitMask.from_chunks(size, np.array_split(first, 7))
    other = BitMask.from_indices(size, np.flatnonzero(second))
    assert mask.intersect(other).to_array().tolist() == (first & second).tolist()
    assert BitMask(size).subtract(other).count() == (~second).sum()
    assert mask.take(np.arange(size)).tolist() == first.tolist()
    bounds = np.unique([0, size, *rng.integers(0, size, size // 3)])
    parts = np.split(first, bounds[1:-1])
    range_counts = mask.count_ranges(bounds)
    assert range_counts.tolist() == [part.sum() for part in parts]
    hashes = mask.hash_ranges(bounds, range_counts)
    assert hashes.tolist() == [compute_hash(part.tobytes()) for part in parts]


def test_workers_map_large_arrays_from_one_file(scored, lower_thresholds, monkeypatch):
    source = Source(scored, where="score > 2")
    expected = [batch.indices.tolist() for batch in ShardDataset(source, max_tokens=200)]
    lower_thresholds()
    monkeypatch.setattr("shardstream.loader.shared_buffers.MIN_SHARED_BYTES", 1)
    monkeypatch.setattr("shardstream.loader.shared_buffers._MIN_BUFFER_BYTES", 1)
    monkeypatch.setattr(SharedBuffers, "_latest", None)
    loader = Loader(ShardDataset(source, max_tokens=200), num_workers=1)
    assert [batch.indices.tolist() for batch in loader] == expected
    assert SharedBuffers._latest


def test_one_worker_receives_the_shared_buffers_of_several_datasets(scored, monkeypatch):
    monkeypatch.setattr("shardstream.loader.shared_buffers.MIN_SHARED_BYTES", 1)
    monkeypatch.setattr("shardstream.loader.shared_buffers._MIN_BUFFER_BYTES", 1)
    sources = [Source(scored, where=f"score == {score}") for score in (1, 2, 3, 3)]
    datasets = [ShardDataset(source, max_tokens=200) for source in sources]
    loader = DataLoader(ChainDataset(datasets), batch_size=None, num_workers=1, timeout=60)
    indices = np.concatenate([batch.indices for batch in loader])
    expected = [index for score in (1, 2, 3, 3) for index in range(score, 401, 10)]
    assert sorted(indices) == sorted(expected)


def test_shared_buffers_are_small_in_transit_and_private_when_written():
    values = np.arange(2**21)
    buffers = SharedBuffers()
    payload = pickle.dumps(values, 5, buffer_callback=buffers.add)
    copies = []
    for _ in range(2):
        message = ForkingPickler.dumps(buffers)
        assert len(payload) + len(message) < 1000
        copies.append(pickle.loads(payload, buffers=pickle.loads(message)))
    copies[0][:] = 0
    assert np.array_equal(copies[1], values)
