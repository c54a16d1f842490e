import copy
import pickle
import threading

import numpy as np
import pytest
import torch

from shardstream import OptionError, Seq2Seq, ShardDataset, ShardstreamError
from tests.support import (
    assert_each_once,
    list_indices,
    list_real_indices,
    make_pairs,
    read_samples,
    unpad_batch,
    write_samples,
)


def test_a_batch_is_what_a_seq2seq_model_takes(tmp_path):
    write_samples(tmp_path, [{"src": [5, 6, 7], "tgt": [8]}, {"src": [9], "tgt": [9, 4]}], pad_id=9)
    [batch] = ShardDataset(tmp_path, batch_size=2, shuffle=False)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[5, 6, 7], [9, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[8, -100], [9, 4]],
    }
    assert all(t.dtype == torch.int64 and t.is_contiguous() for t in batch.values())
    assert (batch.indices.tolist(), batch.num_tokens, batch.is_filler) == ([0, 1], 3, False)


def test_a_real_t5_trains_on_a_batch(corpus):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=999, decoder_start_token_id=0, **sizes))
    loss = model(**next(iter(ShardDataset(corpus, max_tokens=256)))).loss
    loss.backward()
    assert loss.isfinite()


@pytest.mark.parametrize("options", [{}, {"batch_size": 7}])
@pytest.mark.parametrize("window_bytes", [4000, 2**25])
def test_without_shuffle_samples_come_in_write_order(corpus, options, window_bytes):
    dataset = ShardDataset(corpus, shuffle=False, window_bytes=window_bytes, **options)
    assert list_real_indices(dataset) == list(range(503))


def test_without_shuffle_every_epoch_is_the_same_and_indices_restore_order(corpus, pairs):
    dataset = ShardDataset(corpus, max_tokens=200, shuffle=False, window_bytes=9000)
    first = list(dataset)
    dataset.set_epoch(5)
    assert list_indices(dataset) == list_indices(first)
    rows = [row for batch in first for row in unpad_batch(batch)]
    assert [rows[i] for i in np.argsort(list_real_indices(first))] == pairs


def test_a_sample_over_the_budget_is_rejected_at_construction_with_the_remedies(corpus):
    with pytest.raises(OptionError, match=r"longest takes 40 .* max_length .*truncate.*drop"):
        ShardDataset(corpus, max_tokens=39)
    with pytest.raises(OptionError, match="longest takes 48"):
        ShardDataset(corpus, max_tokens=47, layout=Seq2Seq(pad_to_multiple_of=16))


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_long_samples_are_counted_and_reported(corpus, pairs, too_long, caplog):
    count = sum(max(map(len, pair.values())) > 30 for pair in pairs)
    dataset = ShardDataset(corpus, max_tokens=30, max_length=30, too_long=too_long)
    dropped = count * (too_long == "drop")
    assert (dataset.num_dropped, dataset.num_truncated) == (dropped, count - dropped)
    assert len(list_real_indices(dataset)) == dataset.num_samples == 503 - dropped
    assert f"{count} of 503 samples are longer" in caplog.text


def test_truncation_keeps_an_id_that_ends_every_sample_and_no_other(tmp_path):
    write_samples(tmp_path, [{"src": [5, 6, 7, 2], "tgt": [5, 6, 7, 8]}, {"src": [2], "tgt": [9]}])
    assert read_samples(tmp_path, max_length=3)[0] == {"src": [5, 6, 2], "tgt": [5, 6, 7]}


def test_empty_sequences_make_batches_of_width_one(tmp_path):
    pairs = [{"src": [], "tgt": []}, {"src": [], "tgt": [4]}]
    write_samples(tmp_path, pairs)
    batches = list(ShardDataset(tmp_path, max_tokens=1, shuffle=False))
    assert [unpad_batch(batch) for batch in batches] == [pairs[:1], pairs[1:]]


def test_a_layout_chooses_two_fields_of_many(tmp_path):
    samples = [{**pair, "fr": [7] * 99, "label": 1} for pair in make_pairs(90)]
    write_samples(tmp_path, samples, block_samples=7, shard_bytes=1000)
    batches = list(ShardDataset(tmp_path, max_tokens=80, layout=Seq2Seq("tgt", "src")))
    assert_each_once(batches, 90)
    for batch in batches:
        assert max(tensor.numel() for tensor in batch.values()) <= 80
        chosen = [samples[i] for i in batch.indices]
        assert unpad_batch(batch) == [{"src": s["tgt"], "tgt": s["src"]} for s in chosen]


def test_a_source_alone_gives_no_labels(tmp_path):
    write_samples(tmp_path, [{"src": [4, 5]}])
    [batch] = ShardDataset(tmp_path, batch_size=4)
    assert (list(batch), batch.num_tokens) == (["input_ids", "attention_mask"], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"too_long": "cut"}, "'truncate' or 'drop'"),
        ({"layout": "nope"}, "'seq2seq'"),
        ({"batch_size": 2, "layout": Seq2Seq("de")}, r"'de'.* src \(tokens\)"),
        ({"rank": 1}, "needs world_size"),
        ({"world_size": 2}, "needs this process's rank"),
        ({"rank": 2, "world_size": 2}, "must be less than"),
        ({"max_tokens": 99, "drop_last": True}, "drop_last"),
        ({"batch_size": 504, "drop_last": True}, "no steps"),
        ({"batch_size": 300, "drop_last": True, "rank": 0, "world_size": 2}, "no steps"),
    ],
)
def test_bad_options_are_rejected_at_construction(corpus, options, message):
    with pytest.raises(ShardstreamError, match=message):
        ShardDataset(corpus, **options)


def test_dropping_everything_is_an_error(tmp_path):
    write_samples(tmp_path, make_pairs(5, min_length=9))
    with pytest.raises(OptionError, match="All 5 samples"):
        ShardDataset(tmp_path, max_length=8, too_long="drop")


def test_launcher_ranks_are_read_lazily_and_arguments_override_them(corpus, monkeypatch):
    from_launcher, from_arguments = ShardDataset(corpus), ShardDataset(corpus, rank=0, world_size=1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(OptionError, match="rank is unknown"):
        len(from_launcher)
    monkeypatch.setenv("RANK", "3")
    assert list_indices(from_launcher) == list_indices(ShardDataset(corpus, rank=3, world_size=4))
    assert (len(from_launcher), len(from_arguments)) == (126, 503)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_epoch_and_then_advances_independently(corpus, clone):
    dataset = ShardDataset(corpus, batch_size=8)
    dataset.set_epoch(3)
    cloned = clone(dataset)
    assert list_indices(cloned) == list_indices(dataset)
    cloned.set_epoch(7)
    assert (dataset.epoch, cloned.epoch) == (4, 7)


def test_a_dataset_survives_a_change_of_directory(corpus, monkeypatch, tmp_path):
    monkeypatch.chdir(corpus.parent)
    dataset = ShardDataset(corpus.name)
    monkeypatch.chdir(tmp_path)
    assert_each_once(dataset, 503)


def test_exiting_a_loop_leaks_no_thread(corpus):
    before = set(threading.enumerate())
    for _ in ShardDataset(corpus, batch_size=4, window_bytes=4000):
        break
    assert set(threading.enumerate()) <= before
