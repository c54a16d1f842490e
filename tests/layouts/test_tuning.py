"""Layouts for instructions, preferences and embeddings."""

from collections import Counter

import numpy as np
import pytest
import torch

from shardstream import BiEncoder, Mix, OptionError, RandomAccessDataset, ShardDataset
from tests.support import assert_each_once, simulate_workers, write_samples


def test_a_truncated_response_has_no_eos_and_lost_tokens_are_reported(tmp_path, caplog):
    pairs = [{"src": "a", "tgt": " b" * n} for n in (2, 3, 9)]
    write_samples(tmp_path, pairs, tokenizer="openai-community/gpt2")
    [batch] = dataset = ShardDataset(
        tmp_path, layout="causal", batch_size=3, max_length=4, shuffle=False
    )
    assert batch["labels"].tolist() == [[-100, 275, 275, 50256], *[[-100, 275, 275, 275]] * 2]
    assert (dataset.num_truncated, dataset.num_truncated_tokens) == (2, 8)
    assert "loses 8 of 20 tokens (40%)" in caplog.text


def test_both_rows_of_a_preference_have_the_same_truncated_prompt(tmp_path):
    rng = np.random.default_rng(0)
    starts = {"prompt": 100, "chosen": 200, "rejected": 300}
    samples = [
        {k: list(range(s, s + rng.integers(1, 25))) for k, s in starts.items()} for _ in range(99)
    ]
    options = {"layout": "preference", "max_tokens": 130, "max_length": 20}
    batches = list(ShardDataset(write_samples(tmp_path, samples), **options))
    assert_each_once(batches, 99)
    for batch in batches:
        assert batch["input_ids"].numel() <= 130
        assert batch.num_tokens == len(batch.indices) == len(batch["input_ids"]) / 2
        for row, ids in enumerate(batch["input_ids"]):
            prompt, *sides = samples[batch.indices[row % batch.num_tokens]].values()
            kept = prompt[-max(20 - max(map(len, sides)), 10) :]
            response = sides[row >= batch.num_tokens][: 20 - len(kept)]
            assert ids[batch["attention_mask"][row] > 0].tolist() == kept + response
            assert ids[batch["completion_mask"][row] > 0].tolist() == response
    with pytest.raises(OptionError, match="takes 40 tokens in 2 rows"):
        ShardDataset(tmp_path, **{**options, "max_tokens": 30})


@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 1200}])
@pytest.mark.parametrize("window_bytes", [2**17, 2**25])
def test_no_text_occurs_twice_in_a_batch(tmp_path, size, window_bytes):
    rng = np.random.default_rng(0)
    anchors = [rng.integers(3, 999, rng.integers(20, 60)) for _ in range(700)]
    others = [rng.integers(3, 999, rng.integers(3, 15)) for _ in range(3000)]
    other_indices = rng.integers(3000, size=(2100, 2))
    samples = [
        {"src": anchors[n // 3], "tgt": others[a], "negative": others[b]}
        for n, (a, b) in enumerate(other_indices)
    ]
    write_samples(tmp_path, samples, block_samples=99)

    def count_duplicates(layout, bucket):
        options = {"layout": layout, "window_bytes": window_bytes, "world_size": 2, **size}
        options["bucket"] = bucket
        batches = []
        for rank in range(2):
            batches += simulate_workers(ShardDataset(tmp_path, rank=rank, **options), 2)
        assert_each_once(batches, 2100)
        assert all(b["src_input_ids"].numel() <= size.get("max_tokens", 9999) for b in batches)
        assert all(len(b["negative_input_ids"]) == len(b.indices) for b in batches)
        by_batch = (
            Counter(t for i in b.indices for t in {*map(tuple, samples[i].values())})
            for b in batches
        )
        return sum(count - 1 for texts in by_batch for count in texts.values())

    # The last of several windows is so small that it has too few batches for some texts.
    max_duplicates = 20 if window_bytes < 2**25 else 0
    assert count_duplicates("bi_encoder", bucket=True) <= max_duplicates
    assert count_duplicates("bi_encoder", bucket=None) <= max_duplicates
    assert count_duplicates(BiEncoder(no_duplicates=False), bucket=True) > 300


def test_a_third_text_is_used_or_raises(tmp_path):
    write_samples(tmp_path / "a", [{"anchor": [1], "positive": [2], "hard": [3]}])
    [batch] = ShardDataset(tmp_path / "a", layout="bi_encoder", batch_size=1)
    assert [value.item() for key, value in batch.items() if "ids" in key] == [1, 2, 3]
    with pytest.raises(OptionError, match=r"negatives=\['fr'\]"):
        ShardDataset(
            write_samples(tmp_path / "b", [{"src": [1], "tgt": [2], "fr": [3]}]),
            layout="bi_encoder",
            batch_size=1,
        )


@pytest.mark.parametrize(
    "options", [{"layout": "packed", "batch_size": 2}, {"layout": "causal", "max_tokens": 40}]
)
def test_split_samples_lose_no_token(tmp_path, options):
    texts = [
        list(range(100 * n, 100 * n + size)) for n, size in enumerate([2, 16, 17, 33, 50, 90], 1)
    ]
    chat = {"input_ids": range(1000, 1060), "loss_mask": [0] * 20 + [1] * 40}
    sources = {"text": write_samples(tmp_path / "a", [{"text": t} for t in texts], block_samples=4)}
    sources["chat"] = write_samples(tmp_path / "b", [chat])
    dataset = ShardDataset(Mix(sources), max_length=16, too_long="split", **options)
    batches = [b for b in dataset if not b.is_filler]
    ids, labels = (torch.cat([b[key].ravel() for b in batches]) for key in ("input_ids", "labels"))
    assert sorted(ids[ids > 0].tolist()) == [*sum(texts, []), *range(1016, 1060)]  # noqa: RUF017
    assert {*labels[labels > 999].tolist()} | {1032, 1048} == {*range(1020, 1060)}
    assert (dataset.num_dropped, dataset.num_truncated, len(batches)) == (1, 0, len(dataset))
    by_index = RandomAccessDataset(
        sources["text"], layout="causal", max_length=16, too_long="split"
    )
    assert [(s.index, len(s["input_ids"])) for s in by_index][2:4] == [(2, 15), (2, 2)]
    assert by_index.collate([by_index[3]])["input_ids"].tolist() == [texts[2][-2:]]


def test_packed_batches_hold_the_bounds_of_each_sample_and_padding_run(tmp_path):
    write_samples(tmp_path, [{"text": [7] * n} for n in (5, 4, 3)])
    [batch] = ShardDataset(tmp_path, layout="packed", max_length=9, batch_size=3, shuffle=False)
    lengths = batch["cu_seq_lens_q"].diff()
    parts = batch["input_ids"].ravel().split(lengths.tolist())
    parts = [part for part in parts if len(part)]
    assert sorted(len(part) for part in parts if part.all()) == [3, 4, 5]
    assert sum(not part.any() for part in parts) == (batch["input_ids"][:, -1] == 0).sum()
    assert batch["position_ids"].ravel().tolist() == [n for size in lengths for n in range(size)]
    assert (
        batch["seq_idx"].ravel().tolist()
        == torch.arange(len(lengths)).repeat_interleave(lengths).tolist()
    )
    assert (batch["max_length_q"], batch["max_length_k"], lengths.dtype) == (9, 9, torch.int32)
    assert batch["cu_seq_lens_k"].equal(batch["cu_seq_lens_q"])


@pytest.mark.parametrize("seed", range(10))
def test_packing_needs_no_more_rows_than_best_fit(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(rng.uniform(3.5, 5.5), 0.35, 900).clip(2, 512).astype(int)
    gaps = []  # the free capacity of each row, under best-fit decreasing
    for length in sorted(lengths, reverse=True):
        gap = min((gap for gap in gaps if gap >= length), default=None)
        gaps.append((gaps.pop(gaps.index(gap)) if gap else 512) - length)
    write_samples(tmp_path, [{"text": np.ones(length, int)} for length in lengths])
    batches = list(ShardDataset(tmp_path, layout="packed", max_length=512, batch_size=1))
    assert_each_once(batches, 900)
    assert sum(batch["input_ids"].sum() for batch in batches) == lengths.sum()
    assert len(batches) <= len(gaps)
