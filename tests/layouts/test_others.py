import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from examples.tiny_model import tiny_t5
from shardstream import (
    BiEncoder,
    Causal,
    Fields,
    OptionError,
    Pair,
    Seq2Seq,
    ShardDataset,
    StateError,
)
from shardstream.storage.shards import Shards
from tests.support import assert_each_once, list_indices, unpad_batch, write_samples


def test_t5_accepts_decoder_input_ids_and_fixed_shapes(corpus):
    model = tiny_t5(1000).eval()
    layout = Seq2Seq(decoder_start_id=0)
    batch = next(iter(ShardDataset(corpus, batch_size=9, layout=layout)))
    expected = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    assert torch.equal(batch["decoder_input_ids"], expected)

    @torch.no_grad()
    def sum_losses(layout):
        batches = ShardDataset(corpus, max_tokens=2000, layout=layout)
        return sum(model(**batch).loss * batch.num_tokens for batch in batches)

    torch.testing.assert_close(sum_losses(Seq2Seq(shapes=(20, 40))), sum_losses(layout))


def test_the_last_label_can_start_the_decoder_and_lengths_are_optional(tmp_path):
    write_samples(
        tmp_path, [{"src": [5], "tgt": [6, 7, 2]}, {"src": [5, 5], "tgt": [8, 3]}], pad_id=1
    )
    layout = Seq2Seq(decoder_start_id="last", lengths=True)
    [batch] = ShardDataset(tmp_path, batch_size=2, shuffle=False, layout=layout)
    assert batch["decoder_input_ids"].tolist() == [[2, 6, 7], [3, 8, 3]]
    assert (batch["input_lengths"].tolist(), batch["label_lengths"].tolist()) == ([1, 2], [3, 2])


def test_any_two_fields_translate_in_either_direction(tmp_path):
    write_samples(tmp_path, [{"de": [5], "en": [6, 6], "is": [7] * 99}])
    for source, target, row in (("de", "en", ([5], [6, 6])), ("en", "de", ([6, 6], [5]))):
        [batch] = ShardDataset(tmp_path, max_tokens=2, layout=Seq2Seq(source, target))
        assert tuple(unpad_batch(batch)[0].values()) == row


def test_torch_compile_sees_only_the_fixed_shapes(corpus):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    step = torch.compile(
        lambda b: b["input_ids"].sum() + b["labels"].sum(), backend=record_graph, dynamic=False
    )
    dataset = ShardDataset(corpus, max_tokens=400, layout=Seq2Seq(shapes=(16, 32, 40)))
    for batch in dataset:
        step(batch)
    assert len(graphs) == 3 < len(dataset)


def test_fields_returns_every_field_and_buckets_by_the_named_one(tmp_path):
    rng = np.random.default_rng(0)
    samples = [
        {"frames": np.ones((n, 3), "f2"), "text": [4] * (30 - n), "who": f"é{n}", "score": n / 3}
        for n in rng.permutation(np.arange(1, 21)).tolist()
    ]
    write_samples(tmp_path, samples)
    dataset = ShardDataset(tmp_path, batch_size=5, layout=Fields("frames"))
    batches = sorted(DataLoader(dataset, None, num_workers=1), key=lambda b: b["frames"].shape[1])
    expected_lengths = np.arange(1, 21).reshape(4, 5).tolist()
    assert [sorted(b["frames_lengths"].tolist()) for b in batches] == expected_lengths
    for batch in batches:
        assert batch["frames"].dtype == torch.float16
        assert torch.equal(batch["frames"].sum((1, 2)).long(), 3 * batch["frames_lengths"])
        assert batch["who"] == [samples[i]["who"] for i in batch.indices]
        assert batch["score"].tolist() == [samples[i]["score"] for i in batch.indices]


@pytest.mark.parametrize("layout", ["seq2seq", "pair", "bi_encoder", "fields"])
def test_common_layouts_open_without_reading_footers(corpus, monkeypatch, layout):
    monkeypatch.delattr(Shards, "read_footers")
    assert_each_once(ShardDataset(corpus, max_tokens=200, layout=layout), 503)


def test_a_state_does_not_resume_under_a_layout_that_orders_differently(corpus):
    options = {"max_tokens": 400, "max_length": 80}
    layouts = ["seq2seq", "pair", "causal", "packed", Seq2Seq(shapes=[40])]
    for saved in layouts:
        state = next(iter(ShardDataset(corpus, layout=saved, **options))).state
        for layout in (other for other in layouts if other != saved):
            with pytest.raises(StateError):
                ShardDataset(corpus, layout=layout, **options).load_state_dict(state)
    equivalent = BiEncoder(no_duplicates=False)
    assert list_indices(
        ShardDataset(corpus, layout=equivalent, bucket=True, **options)
    ) == list_indices(ShardDataset(corpus, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "packed"}, "Packing needs max_length"),
        ({"layout": "packed", "max_length": 999}, "no more than max_tokens"),
        ({"layout": Causal(pack=True, shapes=[8]), "max_length": 99}, "one shape"),
        ({"layout": Pair(padding="max_length")}, "needs a max_length"),
        ({"layout": Pair(shapes=(8, 16))}, "the widest shape=16 cannot hold"),
        ({"layout": Pair(shapes=16)}, "lists widths"),
        ({"layout": Pair(label="gold")}, "'gold' must be a number"),
        ({"layout": Pair(truncation="shortest")}, "truncation must be"),
        ({"layout": Pair(template=[101, "A", "B"])}, "its token type"),
        ({"layout": Fields("label")}, "names a field that is missing"),
        ({"layout": Causal(response="tgt", separator=[9])}, "needs a prompt"),
        ({"layout": "bert"}, "layout must be"),
    ],
)
def test_an_invalid_layout_raises_with_the_reason(corpus, options, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(corpus, max_tokens=200, **options)


def test_seq2seq_keeps_numbers_and_limits_each_side(tmp_path):
    samples = [{"src": [5] * n, "tgt": [6] * (9 - n), "weight": n / 2} for n in range(1, 9)]
    layout = Seq2Seq(keep=["weight"], max_source_length=6, max_target_length=7)
    [batch] = dataset = ShardDataset(write_samples(tmp_path, samples), layout=layout, batch_size=8)
    order = batch.indices.argsort()
    assert batch["weight"][order].tolist() == [n / 2 for n in range(1, 9)]
    assert batch["attention_mask"].sum(1)[order].tolist() == [1, 2, 3, 4, 5, 6, 6, 6]
    assert (batch["labels"] > 0).sum(1)[order].tolist() == [7, 7, 6, 5, 4, 3, 2, 1]
    assert (dataset.num_truncated, batch["weight"].dtype) == (3, torch.float32)
    layout = Seq2Seq(max_source_length=6)
    [batch] = dataset = ShardDataset(tmp_path, layout=layout, batch_size=8, too_long="drop")
    assert (sorted(batch.indices), dataset.num_dropped) == (list(range(6)), 2)


def test_whisper_trains_on_stored_features(tmp_path):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    rng = np.random.default_rng(0)
    samples = [{"mel": rng.random((n, 8), "f4"), "tgt": [5] * (n // 9)} for n in range(20, 70, 7)]
    limits = {"max_source_length": 60, "max_target_length": 10}
    layout = Seq2Seq("mel", "tgt", channels_first=True, padding="max_length", **limits)
    [batch] = ShardDataset(
        write_samples(tmp_path, samples), layout=layout, batch_size=8, shuffle=False
    )
    assert (batch["input_features"].shape, batch["labels"].shape) == ((8, 8, 60), (8, 10))
    assert np.array_equal(batch["input_features"][0, :, :20].T, samples[0]["mel"])
    sizes = {
        f"{part}_{n}": 1 for part in ("encoder", "decoder") for n in ("layers", "attention_heads")
    }
    config = WhisperConfig(num_mel_bins=8, d_model=8, max_source_positions=30, **sizes)
    assert WhisperForConditionalGeneration(config)(**batch).loss.isfinite()


@pytest.mark.parametrize("options", [{}, {"window_bytes": 9000}, {"bucket": False}])
def test_row_counts_are_multiples_within_the_budget(corpus, options):
    layout = Seq2Seq(rows_multiple_of=8, pad_to_multiple_of=8)
    batches = []
    for rank in range(3):
        batches += ShardDataset(
            corpus, layout=layout, max_tokens=700, rank=rank, world_size=3, **options
        )
    assert_each_once(batches, 503)
    for batch in batches:
        assert len(batch["labels"]) % 8 == 0
        assert max(tensor.numel() for tensor in batch.values()) <= 700
        assert 0 <= len(batch["labels"]) - len(batch.indices) < 8
