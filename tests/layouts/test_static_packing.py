"""Packed batches have one shape also where the index does not give the samples of a batch."""

import pytest

from shardstream import Causal, ShardDataset, Stream
from tests.layouts.test_padding_free import get_signature
from tests.support import write_samples


def make_texts(lengths):
    """Return samples whose ids all identify the sample."""
    return [{"input_ids": [index + 3] * length} for index, length in enumerate(lengths)]


def list_segments(batches):
    """Return the sample index and the length of each segment that is not padding."""
    segments = []
    for batch in batches:
        for ids in batch["input_ids"].flatten().split(batch["cu_seq_lens_q"].diff().tolist()):
            if ids.any():
                [token_id] = set(ids.tolist())
                segments.append((token_id - 3, len(ids)))
    return sorted(segments)


@pytest.mark.parametrize("path_name", ["dataset", "stream"])
def test_kept_values_have_one_length_and_end_in_zeros(tmp_path, path_name):
    samples = make_texts([2 + index * 7 % 30 for index in range(60)])
    for index, sample in enumerate(samples):
        sample["weight"] = index + 0.5
    options = {"layout": Causal(pack=True, keep=["weight"]), "max_length": 32, "batch_size": 2}
    if path_name == "dataset":
        batches = list(ShardDataset(write_samples(tmp_path, samples), **options))
    else:
        batches = list(Stream(samples).bucket(**options))
    assert len({len(batch.indices) for batch in batches}) > 1
    assert len(set(map(get_signature, batches))) == 1
    for batch in batches:
        sample_count = len(batch.indices)
        assert batch["weight"][:sample_count].tolist() == (batch.indices + 0.5).tolist()
        assert not batch["weight"][sample_count:].any()


@pytest.mark.parametrize(("max_length", "row_count"), [(2048, 1), (512, 4)])
def test_a_stream_with_very_short_samples_has_one_shape(max_length, row_count):
    lengths = [max_length // 2] * 200 + [2] * 3000
    stream = Stream(make_texts(lengths)).bucket(
        layout="packed", max_length=max_length, batch_size=row_count, window_bytes=2**17
    )
    batches = list(stream)
    assert len(set(map(get_signature, batches))) == 1
    assert list_segments(batches) == list(enumerate(lengths))


def shorten_all(sample, rng):
    return {"input_ids": sample["input_ids"][:4]}


def shorten_rarely(sample, rng):
    if sample["input_ids"][0] % 50:
        return sample
    return {"input_ids": sample["input_ids"][:2]}


@pytest.mark.parametrize("augment", [shorten_all, shorten_rarely])
@pytest.mark.parametrize("trial_size", [2048, 1])
def test_an_augmentation_that_shortens_samples_keeps_one_shape(
    tmp_path, monkeypatch, augment, trial_size
):
    # A trial of one sample misses the rare short ones, as a full trial does in a large dataset.
    monkeypatch.setattr("shardstream.read.augmenting._TRIAL_SAMPLE_COUNT", trial_size)
    monkeypatch.setattr("shardstream.read.augmenting._MIN_TRIAL_SAMPLES_PER_BLOCK", 1)
    samples = make_texts([32] * 600)
    path = write_samples(tmp_path, samples)
    dataset = ShardDataset(path, layout="packed", max_length=128, batch_size=1, augment=augment)
    expected = list(enumerate(len(augment(sample, None)["input_ids"]) for sample in samples))
    signatures = set()
    for epoch in range(2):
        dataset.set_epoch(epoch)
        batches = list(dataset)
        assert list_segments(batches) == expected
        signatures.update(map(get_signature, batches))
    assert len(signatures) == 1
