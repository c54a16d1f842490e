"""Augmented samples that exceed a limit are counted or rejected, and never become wrong data."""

import numpy as np
import pytest

from shardstream import OptionError, ShardDataset, Source, SpanCorruption, SubwordSampling
from tests.processes import ROOT
from tests.support import make_pairs, read_samples, unpad_batch, write_samples


def test_subword_sampling_truncates_no_sample_that_fits_as_stored(tmp_path):
    lines = [line for line in (ROOT / "LICENSE").read_text().splitlines() if line.strip()]
    write_samples(
        tmp_path, [{"src": line, "tgt": line} for line in lines], tokenizer="google-t5/t5-small"
    )
    stored = read_samples(tmp_path)
    dataset = ShardDataset(tmp_path, batch_size=8, max_length=20, augment=SubwordSampling())
    truncated_count = 0
    changed_count = 0
    for batch in dataset:
        for index, sample in zip(batch.indices, unpad_batch(batch), strict=True):
            is_complete = all(
                dataset.decode(sample[side]) == dataset.decode(stored[index][side])
                for side in ("src", "tgt")
            )
            assert is_complete or len(stored[index]["src"]) > 20
            truncated_count += not is_complete
            changed_count += is_complete and sample != stored[index]
    dataset.set_epoch(0)
    assert dataset.num_truncated == truncated_count > 0
    assert changed_count > 20


def repeat_source(sample, rng):
    return {**sample, "src": np.tile(sample["src"], rng.integers(1, 4))}


def test_truncation_after_a_function_is_counted_for_the_current_epoch(tmp_path):
    write_samples(tmp_path, make_pairs(200, max_length=20), block_samples=7)
    dataset = ShardDataset(tmp_path, max_tokens=200, max_length=20, augment=repeat_source)
    unlimited = ShardDataset(tmp_path, augment=repeat_source)
    for epoch in (0, 3):
        dataset.set_epoch(epoch)
        unlimited.set_epoch(epoch)
        lost_counts = [len(s["src"]) - 20 for s in unlimited if len(s["src"]) > 20]
        assert dataset.num_truncated == len(lost_counts) > 0
        assert dataset.num_truncated_tokens == sum(lost_counts)


def test_text_that_span_corruption_truncates_is_counted(tmp_path):
    write_samples(tmp_path, [{"text": range(100, 100 + length)} for length in (10, 20, 21, 50)])
    augment = SpanCorruption(sentinels=range(10, 30))
    dataset = ShardDataset(tmp_path, batch_size=2, max_length=20, augment=augment)
    assert (dataset.num_truncated, dataset.num_truncated_tokens) == (2, 31)


def open_denoising_dataset(path, function, **options):
    write_samples(path, [{"text": range(100, 110)}] * 400, block_samples=4)
    source = Source(path, fields={"src": "text", "tgt": "text"})
    return ShardDataset(source, augment=function, **options)


@pytest.mark.parametrize(
    "options", [{"max_tokens": 25}, {"batch_size": 4, "max_length": 25, "too_long": "drop"}]
)
def test_sample_that_fits_no_batch_is_drawn_again(tmp_path, options):
    def insert_noise(sample, rng):
        return {**sample, "src": np.append(sample["src"], [7] * rng.integers(1, 21))}

    batches = open_denoising_dataset(tmp_path, insert_noise, **options)
    samples = [sample for batch in batches for sample in unpad_batch(batch)]
    assert len(samples) == 400
    assert all(10 == len(sample["tgt"]) < len(sample["src"]) <= 25 for sample in samples)


@pytest.mark.parametrize(
    ("grown_indices", "length", "message"),
    [(range(4, 12), 100, "f.growth"), ([5], 101, "sample 5 "), ([0], 101, "sample 0 ")],
)
def test_stored_sample_replaces_an_augmented_one_only_if_allowed(
    tmp_path, grown_indices, length, message
):
    def grow_source(sample, rng):  # the planner measures sample 0, but none from 4 to 11
        return {**sample, "src": [7] * (length if sample.index in grown_indices else 10)}

    dataset = open_denoising_dataset(tmp_path, grow_source, max_tokens=100)
    with pytest.raises(OptionError, match=f"{message}.*allow_unaugmented"):
        list(dataset)


@pytest.mark.parametrize("layout", ["causal", "packed"])
@pytest.mark.parametrize("fields", [["text"], ["src", "tgt"], ["input_ids", "loss_mask"]])
def test_function_gets_the_stored_fields_of_each_piece(tmp_path, layout, fields):
    def shift_ids(sample, rng):
        assert sample.keys() == {*fields, "shift"}
        shifted = {name: sample[name] + sample["shift"] for name in fields if name != "loss_mask"}
        return sample | shifted

    stored = []
    for index, length in enumerate([2, 7, 8, 9, 30]):
        sample = {name: np.arange(10, 10 + length) for name in fields} | {"shift": 100 * index}
        if "loss_mask" in fields:
            sample["loss_mask"] = np.arange(length) % 3 // 2 | (np.arange(length) == 1)
        stored.append(sample)
    write_samples(tmp_path / "stored", stored, block_samples=2)
    write_samples(
        tmp_path / "shifted", [shift_ids(sample, None) for sample in stored], block_samples=2
    )

    def read_rows(name, augment):
        source = Source(tmp_path / name, tags={fields[0]: [3, 4]})
        options = {"layout": layout, "max_length": 8, "too_long": "split", "batch_size": 1}
        batches = ShardDataset(source, augment=augment, shuffle=False, **options)
        cells = (
            zip(b["input_ids"].ravel().tolist(), b["labels"].ravel().tolist(), strict=True)
            for b in batches
        )
        return [cell for batch_cells in cells for cell in batch_cells if cell[0]]

    assert sorted(read_rows("stored", shift_ids)) == sorted(read_rows("shifted", None))
    if layout == "causal":
        assert read_rows("stored", shift_ids) == read_rows("shifted", None)


def test_split_loses_no_token_to_an_augmentation(tmp_path):
    write_samples(tmp_path, [{"text": range(10, 40)}])
    options = {"layout": "causal", "max_length": 8, "too_long": "split", "batch_size": 1}
    with pytest.raises(OptionError, match="too long"):
        list(ShardDataset(tmp_path, augment=lambda s, _: {"text": s["text"].repeat(2)}, **options))
    with pytest.raises(OptionError, match='too_long="split"'):
        ShardDataset(tmp_path, augment=SpanCorruption(sentinels=[1]), **options)
