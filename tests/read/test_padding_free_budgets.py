"""The widths of padding-free batches: in streams, on small data, and with drawn texts."""

from collections import Counter

import numpy as np
import pytest

from shardstream import BiEncoder, Causal, Loader, Seq2Seq, ShardDataset, Stream
from shardstream.errors import OptionError
from shardstream.plan.margin import BatchCountMargin, LengthSample
from tests.read.test_drawn_negatives import collect_draws, run_epoch
from tests.read.test_padding_free_guarantees import describe_shape
from tests.support import list_indices, list_real_indices, write_samples

STREAM_OPTIONS = {"layout": Seq2Seq(padding_free=True), "max_tokens": 512, "max_length": 64}


def make_unequal_pairs(count):
    """Return pairs whose source is twice as long as their target, but for the last one."""
    lengths = np.random.default_rng(0).integers(2, 20, count - 1)
    pairs = [{"src": [5] * 2 * length, "tgt": [6] * length} for length in lengths]
    return [*pairs, {"src": [5], "tgt": [6] * 64}]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_stream_has_proportional_widths_on_every_rank_and_after_a_resume(
    tmp_path, monkeypatch, is_stored
):
    monkeypatch.setattr("shardstream.stream.side_totals._MEASURED_ITEMS", 200)
    pairs = make_unequal_pairs(900)
    write_samples(tmp_path, pairs)

    def open_stream(rank):
        ranks = {"rank": rank, "world_size": 2}
        if is_stored:
            stream = Stream(ShardDataset(tmp_path, shuffle=False, **ranks))
        else:
            stream = Stream(pairs, **ranks)
        return stream.shuffle(50).bucket(**STREAM_OPTIONS)

    streams = [open_stream(0), open_stream(1)]
    for _ in range(2):
        batches = [batch for stream in streams for batch in stream]
        assert len(list_real_indices(batches)) == len(pairs)
        assert len(set(map(describe_shape, batches))) == 1
        assert batches[0]["input_ids"].shape == (1, 512)
        assert batches[0]["labels"].shape == (1, 256)

    loader = Loader(Stream(pairs).bucket(**STREAM_OPTIONS))
    batches = iter(loader)
    next(batches)
    resumed = Loader(Stream(pairs).bucket(**STREAM_OPTIONS))
    resumed.load_state_dict(loader.state_dict())
    expected = [batch["labels"].tolist() for batch in batches]
    assert [batch["labels"].tolist() for batch in resumed] == expected != []


def test_a_source_that_cannot_be_read_twice_loses_no_sample():
    pairs = make_unequal_pairs(100)
    queue = iter(pairs)
    for source in (iter(pairs), lambda: queue):
        batches = list(Stream(source).bucket(**STREAM_OPTIONS))
        assert sorted(list_real_indices(batches)) == list(range(100))
        assert {batch["labels"].shape for batch in batches} == {(1, 512)}


def test_a_filter_that_remembers_the_measured_samples_raises():
    pairs = [{"src": [5, index], "tgt": [6]} for index in range(100)]

    def make_duplicate_filter():
        seen_sources = set()

        def is_new(pair):
            source = tuple(pair["src"])
            is_seen = source in seen_sources
            seen_sources.add(source)
            return not is_seen

        return is_new

    with pytest.raises(OptionError, match="keeps state"):
        Stream(pairs * 2).filter(make_duplicate_filter()).bucket(**STREAM_OPTIONS)
    is_new = make_duplicate_filter()
    partly_filtered = Stream(pairs).filter(lambda pair: pair["src"][1] < 50 or is_new(pair))
    with pytest.raises(OptionError, match="keeps state"):
        partly_filtered.bucket(**STREAM_OPTIONS)
    stream = Stream(pairs * 2).apply(lambda items: filter(make_duplicate_filter(), items))
    assert len(list_real_indices(stream.bucket(**STREAM_OPTIONS))) == 100


def test_a_map_that_modifies_its_item_is_applied_once():
    def append_tag(pair):
        pair["tgt"].append(9)
        return pair

    stream = Stream(make_unequal_pairs(100)[:-1]).map(append_tag).bucket(**STREAM_OPTIONS)
    assert sum(int((batch["labels"] == 9).sum()) for batch in stream) == 99


def test_small_data_gets_narrower_rows_instead_of_a_nearly_empty_batch(tmp_path):
    lengths = np.random.default_rng(0).integers(20, 200, 2000)
    lengths = lengths[lengths.cumsum() <= 40.1 * 4096]
    write_samples(tmp_path, [{"input_ids": [5] * length} for length in lengths])
    dataset = ShardDataset(tmp_path, layout=Causal(padding_free=True), max_tokens=4096)
    epochs = [list(dataset), list(dataset)]
    [width] = {batch["input_ids"].shape[1] for batches in epochs for batch in batches}
    assert len(epochs[0]) == len(epochs[1]) == 41
    assert lengths.sum() > 0.99 * 41 * width
    # The reference fill would give every epoch the same lengths in each batch.
    first, second = (
        {tuple(sorted(lengths[indices])) for indices in list_indices(batches)} for batches in epochs
    )
    assert not first & second


@pytest.mark.parametrize("options", [{}, {"global_batches": 4}], ids=str)
def test_draws_that_exceed_the_quota_are_replaced_by_short_ones(
    tmp_path, monkeypatch, caplog, options
):
    # Without a margin, about half of all windows need more batches than planned.
    monkeypatch.setattr(LengthSample, "compute_margin", lambda *_: BatchCountMargin(1, 0, 0))
    samples = [
        {
            "src": [index + 3],
            "tgt": [[index + 3] * length for length in (2, 9)],
            "negative": [[index + 3] * length for length in (1, 4, 30)],
            "scores": [2.0, 9.0, 1.0, 4.0, 30.0],
        }
        for index in range(300)
    ]
    write_samples(tmp_path, samples, block_samples=20)
    layout = BiEncoder(negative_count=2, label="scores", padding_free=True)
    options = options | {"layout": layout, "max_tokens": 128, "window_bytes": 8000}
    negative_lengths = Counter()
    for epoch in range(2):
        batches = run_epoch(tmp_path, 2, 0, epoch, **options)
        assert sorted(list_real_indices(batches)) == list(range(300))
        assert len(set(map(describe_shape, batches))) == 1
        draws = collect_draws(batches)
        for batch in batches:
            for index, scores in zip(batch.indices, batch["labels"].tolist(), strict=False):
                assert draws[index][1:] == tuple([index + 3] * int(score) for score in scores)
                negative_lengths.update(scores[1:])
    assert "drawn texts" in caplog.text
    assert negative_lengths.keys() == {1, 4, 30}
