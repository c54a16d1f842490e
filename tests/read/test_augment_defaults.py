"""The built-in augmentations fit their plan and their limits under default settings."""

import pytest

from shardstream import ShardDataset, SpanCorruption, SubwordSampling
from tests.processes import ROOT
from tests.support import assert_each_once, read_samples, unpad_batch, write_samples


@pytest.mark.parametrize("shuffle", [False, True])
def test_span_corruption_plans_for_one_block_of_short_texts(tmp_path, shuffle):
    # Short texts do not shrink, and they fill a whole window.
    lengths = [2 if index // 512 == 1 else 20 for index in range(64 * 512)]
    write_samples(tmp_path, [{"text": range(100, 100 + n)} for n in lengths], block_samples=512)
    options = {"max_tokens": 176, "window_bytes": 2**15, "shuffle": shuffle, "layout": "causal"}
    dataset = ShardDataset(tmp_path, augment=SpanCorruption(sentinels=range(10, 40)), **options)
    assert_each_once(dataset, len(lengths))


def test_span_corruption_changes_texts_of_one_token(tmp_path):
    write_samples(tmp_path, [{"text": [token_id]} for token_id in (100, 101)])
    augment = SpanCorruption(sentinels=[10])
    [batch] = ShardDataset(tmp_path, batch_size=2, shuffle=False, augment=augment)
    assert unpad_batch(batch) == [{"src": [10], "tgt": [10, token_id]} for token_id in (100, 101)]


def test_subword_sampling_changes_texts_near_the_limit(tmp_path, caplog):
    text = " ".join((ROOT / "LICENSE").read_text().split()[:60])
    write_samples(tmp_path, [{"src": text, "tgt": "a"}] * 50, tokenizer="google-t5/t5-small")
    stored = read_samples(tmp_path)[0]["src"]
    options = {"batch_size": 8, "max_length": len(stored) + 3}
    dataset = ShardDataset(tmp_path, augment=SubwordSampling(), **options)
    rows = [sample["src"] for batch in dataset for sample in unpad_batch(batch)]
    assert {dataset.decode(row) for row in rows} == {dataset.decode(stored)}
    assert sum(row != stored for row in rows) > 40
    assert not caplog.records
