"""Epochs whose batch counts are estimated, as those of large packed and padding-free data are."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Causal, Mix, Preference, Seq2Seq, ShardDataset, Source, Writer
from shardstream.errors import OptionError
from shardstream.plan.cursor import Cursor
from shardstream.plan.estimate import BatchEstimator

SAMPLE_COUNT = 48_000
PADDING_FREE = {"layout": Seq2Seq(padding_free=True), "max_tokens": 2048}
PACKED = {"layout": "packed", "max_length": 512, "max_tokens": 4096}
CONCATENATED = {**PACKED, "layout": Causal(response="src", pack="concatenate")}


def write_lengths(path, source_lengths, target_lengths):
    def make_column(lengths):
        bounds = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return pa.ListArray.from_arrays(bounds, np.arange(bounds[-1]) % 97 + 3)

    table = pa.table({"src": make_column(source_lengths), "tgt": make_column(target_lengths)})
    with Writer(path, block_samples=200, shard_bytes=10**5) as writer:
        writer.write_table(table)
    return path


def draw_lengths(count, scale, ratio):
    rng = np.random.default_rng(count)
    lengths = scale * rng.lognormal(0, 0.5, count)
    target_lengths = lengths * ratio * rng.lognormal(0, 0.2, count)
    return [side.clip(2, 60).astype(int) for side in (lengths, target_lengths)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_lengths(tmp_path_factory.mktemp("large"), *draw_lengths(SAMPLE_COUNT, 14, 0.7))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_lengths(tmp_path_factory.mktemp("small"), *draw_lengths(3000, 8, 1.5))


@pytest.fixture(autouse=True)
def estimate_small_data(monkeypatch):
    monkeypatch.setattr("shardstream.read.counts.MAX_COUNTED_SAMPLES", 1000)
    monkeypatch.setattr("shardstream.read.counts.MAX_COUNTED_MIX_SAMPLES", 1000)
    monkeypatch.setattr("shardstream.read.side_lengths.MAX_MEASURED_SAMPLES", 1000)


def is_estimated(dataset):
    return dataset._reader.planners.get_planner(Cursor(0)).stats.estimator is not None


def read_whole_epoch(dataset):
    batches = list(dataset)
    assert len(batches) == len(dataset)
    shapes = {tuple(getattr(value, "shape", value) for value in b.values()) for b in batches}
    assert len(shapes) == 1
    return batches


def get_indices(batches):
    return np.concatenate([batch.indices for batch in batches]).tolist()


@pytest.mark.parametrize("options", [PADDING_FREE, PACKED], ids=["padding-free", "packed"])
def test_each_sample_comes_once_with_little_padding(large, options):
    dataset = ShardDataset(large, window_bytes=2**20, **options)
    assert is_estimated(dataset)
    batches = read_whole_epoch(dataset)
    assert sorted(get_indices(batches)) == list(range(SAMPLE_COUNT))
    width = batches[0]["input_ids"].numel()
    if options is PADDING_FREE:
        width += batches[0]["labels"].numel()
    token_count = sum(side.sum() for side in draw_lengths(SAMPLE_COUNT, 14, 0.7))
    # The slack of each window is 1% or 2% of windows that are this small.
    assert token_count / (width * len(batches)) > 0.965


def test_index_and_footers_give_one_order(large):
    by_index = ShardDataset(large, **PADDING_FREE)
    by_footers = ShardDataset(f"{large}/shard-*", **PADDING_FREE)
    assert len(by_index) == len(by_footers)
    assert by_index.batch_at(5).indices.tolist() == by_footers.batch_at(5).indices.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {**PADDING_FREE, "max_length": 20},
        {**PADDING_FREE, "max_length": 20, "too_long": "drop"},
        {"layout": Preference("src", "tgt", "tgt", padding_free=True), "max_tokens": 8192},
    ],
    ids=["truncated", "dropped", "joined"],
)
def test_selections_and_limits_are_estimated_from_footers(large, options):
    dataset = ShardDataset(Source(large).split(0.2)[1], **options)
    assert is_estimated(dataset)
    indices = get_indices(read_whole_epoch(dataset))
    assert len(set(indices)) == len(indices) == SAMPLE_COUNT // 5 - dataset.num_dropped


@pytest.mark.parametrize(
    "options", [PADDING_FREE, PACKED, CONCATENATED], ids=["padding-free", "packed", "concatenated"]
)
def test_a_mix_continues_its_sources_at_any_epoch(large, small, options):
    weights = {"large": 4, "small": 1}
    mix = Mix({"large": large, "small": small}, weights=weights, epoch_samples=20_000)
    dataset = ShardDataset(mix, **options)
    assert is_estimated(dataset)
    use_counts = Counter()
    # These are beyond the epochs that an exact count can reach, and are three whole passes.
    for epoch in range(30_000, 30_003):
        dataset.set_epoch(epoch)
        batches = read_whole_epoch(dataset)
        keys = [zip(b.sources.tolist(), b.indices.tolist(), strict=True) for b in batches]
        use_counts.update({key for batch_keys in keys for key in batch_keys if key[0] == 0})
    assert use_counts == {(0, index): 1 for index in range(SAMPLE_COUNT)}


def test_a_measured_mix_is_estimated_in_each_phase(large, small, monkeypatch):
    monkeypatch.setattr("shardstream.read.counts.MAX_COUNTED_SAMPLES", 10**6)
    monkeypatch.setattr("shardstream.read.side_lengths.MAX_MEASURED_SAMPLES", 10**6)
    schedule = {0: {"large": 1, "small": 0}, 5: {"large": 1, "small": 3}}
    mix = Mix({"large": large, "small": small}, schedule=schedule, epoch_samples=47_000)
    dataset = ShardDataset(mix, **PADDING_FREE)
    assert is_estimated(dataset)
    dataset.set_epoch(20_000)
    sample_count = dataset.num_samples
    assert len(get_indices(read_whole_epoch(dataset))) == sample_count


def test_data_with_a_few_blocks_that_pack_badly_is_counted_exactly(tmp_path):
    # Full rows leave nothing with which to fill the gaps of one block.
    lengths = np.full(8000, 16)
    lengths[4000:4200] = 9
    dataset = ShardDataset(
        write_lengths(tmp_path, lengths, lengths), layout="packed", max_length=32, batch_size=50
    )
    assert not is_estimated(dataset)
    assert len(dataset) == 8000 // 50


def test_blocks_of_few_long_samples_have_their_weight_in_the_pilot(tmp_path, monkeypatch):
    # The long samples are 20% of all, but 71% of the blocks. Too few short ones fill their gaps.
    monkeypatch.setattr("shardstream.write.shards.BLOCK_BYTES", 1600)
    lengths = np.repeat([2, 20], [8000, 2000])
    dataset = ShardDataset(
        write_lengths(tmp_path, lengths, lengths), layout="packed", max_length=64, batch_size=50
    )
    assert sorted(get_indices(read_whole_epoch(dataset))) == list(range(len(lengths)))


def test_a_rare_task_with_long_targets_fits_its_padding_free_batch_count(tmp_path):
    parts = [(30_000, 5, 0.4), (1000, 40, 0.1), (400, 30, 1.5)]
    lengths = np.concatenate([draw_lengths(*part) for part in parts], 1)
    dataset = ShardDataset(
        write_lengths(tmp_path, *lengths), layout=Seq2Seq(padding_free=True), max_tokens=128
    )
    assert sorted(get_indices(read_whole_epoch(dataset))) == list(range(lengths.shape[1]))


def test_a_window_over_its_estimate_raises(large, monkeypatch):
    count_batches = BatchEstimator.count_batches

    def underestimate(estimator, loads):
        return count_batches(replace(estimator, max_sample_load=0), loads * 9 // 10)

    monkeypatch.setattr(BatchEstimator, "count_batches", underestimate)
    with pytest.raises(OptionError, match="were estimated from other blocks"):
        next(iter(ShardDataset(large, **PACKED)))
