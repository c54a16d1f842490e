"""A bi-encoder's batches give each sample fresh negatives, none of which is a right answer."""

from collections import Counter
from itertools import combinations, islice

import numpy as np
import pytest

from shardstream import BiEncoder, Mix, ShardDataset, Stream, Writer
from shardstream.inspection.replay import open_reader_for_state, replay_last_steps
from shardstream.loader.dataset import get_cursor, get_epoch_reader
from shardstream.loader.ranks import Worker

SAMPLE_COUNT = 2003


def draw_texts(rng, count):
    lengths = np.clip(rng.lognormal(2.3, 0.5, count), 3, 60).astype(int)
    return [tuple(rng.integers(3, 30_000, length).tolist()) for length in lengths]


def write_records(path, records):
    with Writer(path, block_samples=64) as writer:
        for record in records:
            writer.write(record)
    return path


@pytest.fixture(scope="module")
def records():
    """An anchor has five consecutive rows, and a row's negative is another row's positive."""
    rng = np.random.default_rng(0)
    anchors = draw_texts(rng, SAMPLE_COUNT)
    positives = draw_texts(rng, SAMPLE_COUNT)
    negatives = rng.permutation(SAMPLE_COUNT)
    return [
        {"src": anchors[row // 5], "tgt": positives[row], "negative": positives[negatives[row]]}
        for row in range(SAMPLE_COUNT)
    ]


@pytest.fixture(scope="module")
def triplets(records, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("triplets"), records)


def double_anchor(sample, rng):
    return {**sample, "src": np.tile(sample["src"], int(rng.integers(1, 3)))}


def measure_repeated_negatives(dataset):
    epochs = [
        {pair for batch in dataset for pair in combinations(sorted(batch.indices.tolist()), 2)}
        for _ in range(2)
    ]
    return len(epochs[0] & epochs[1]) / len(epochs[1])


def open_dataset(path, **options):
    return ShardDataset(path, layout="bi_encoder", **options)


def open_stream(path, **options):
    return Stream(ShardDataset(path)).bucket(layout="bi_encoder", **options)


@pytest.mark.parametrize("open_batches", [open_dataset, open_stream])
@pytest.mark.parametrize(
    ("size", "max_fraction"), [({"batch_size": 16}, 0.012), ({"max_tokens": 384}, 0.02)]
)
def test_negatives_change_each_epoch_unless_bucketed(triplets, open_batches, size, max_fraction):
    assert measure_repeated_negatives(open_batches(triplets, **size)) < max_fraction
    assert measure_repeated_negatives(open_batches(triplets, bucket=True, **size)) > 0.1


@pytest.mark.parametrize(
    "options", [{}, {"window_bytes": 60_000}, {"batch_size": 20}, {"augment": double_anchor}]
)
def test_random_batches_keep_and_fill_the_token_budget(triplets, options):
    batches = list(open_dataset(triplets, max_tokens=384, **options))
    cells = [max(tensor.numel() for tensor in batch.values()) for batch in batches]
    assert max(cells) <= 384
    assert np.mean(cells) > 0.7 * 384
    assert sorted(i for batch in batches for i in batch.indices.tolist()) == [*range(SAMPLE_COUNT)]


@pytest.mark.parametrize("bucket", [None, True, False])
@pytest.mark.parametrize("size", [{"batch_size": 16}, {"max_tokens": 384}])
def test_state_alone_identifies_its_batch(triplets, size, bucket):
    batch = next(iter(open_dataset(triplets, bucket=bucket, **size)))
    [replayed] = replay_last_steps(*open_reader_for_state(triplets, batch.state), 1)
    assert replayed.indices == batch.indices.tolist()


@pytest.mark.parametrize("size", [{"batch_size": 16}, {"max_tokens": 384}])
def test_shapes_add_no_blank_rows(triplets, size):
    layout = BiEncoder(shapes=(16, 32, 64))
    for batch in ShardDataset(triplets, layout=layout, rank=4, world_size=5, **size):
        [(height, width)] = {tensor.shape for tensor in batch.values()}
        assert height == len(batch.indices)
        assert width in layout.shapes
        assert batch["tgt_attention_mask"].any(1).all()


def read_steps(source, rank_count, lane_count, state=None, step_count=None, **options):
    """Return each step's batches on all ranks, as that many workers of each would give them."""
    by_rank = []
    for rank in range(rank_count):
        dataset = open_dataset(source, rank=rank, world_size=rank_count, **options)
        if state:
            dataset.load_state_dict(state)
        reader = get_epoch_reader(dataset)
        rank_info = reader.ranks.resolve()
        topology = reader.get_topology(rank_info, lane_count)
        start = get_cursor(dataset).get_next_start().with_topology(topology)
        lanes = [
            reader.read_lane(start, rank_info, Worker(lane, lane_count))
            for lane in range(lane_count)
        ]
        step_count = step_count or reader.count_steps(start)
        by_rank.append([next(lanes[step % lane_count]) for step in range(step_count)])
    return list(zip(*by_rank, strict=True))


def get_indices(batches):
    return [index for batch in batches if not batch.is_filler for index in batch.indices.tolist()]


def count_repeats(records, batches):
    texts = [text for index in get_indices(batches) for text in set(records[index].values())]
    return len(texts) - len(set(texts))


GATHERING = {"batch_size": 6, "drop_last": True}


@pytest.mark.parametrize(
    ("rank_count", "lane_count", "options"),
    [
        (8, 1, {}),
        (8, 3, {"step_multiple": 2}),
        (3, 2, {"window_bytes": 70_000}),
        (5, 1, {"balance": True, "bucket": True}),
        (4, 1, {"global_batches": 8}),
    ],
)
def test_no_text_repeats_in_a_step(triplets, records, rank_count, lane_count, options, caplog):
    steps = read_steps(triplets, rank_count, lane_count, **GATHERING, **options)
    assert [count_repeats(records, step) for step in steps] == [0] * len(steps)
    assert {len(batch.indices) for step in steps for batch in step} == {6}
    delivered = [index for step in steps for index in get_indices(step)]
    assert len(set(delivered)) == len(delivered) > SAMPLE_COUNT - 6 * 16
    assert not caplog.records


def test_no_text_repeats_in_a_step_after_changes_of_topology(triplets, records):
    steps = []
    for rank_count, lane_count, step_count in ((4, 2, 9), (1, 1, 7), (7, 3, 8), (3, 1, None)):
        state = steps[-1][0].state if steps else None
        steps += read_steps(triplets, rank_count, lane_count, state, step_count, **GATHERING)
    assert sum(count_repeats(records, step) for step in steps) == 0
    delivered = [index for step in steps for index in get_indices(step)]
    assert len(set(delivered)) == len(delivered) > SAMPLE_COUNT - 6 * 3


@pytest.mark.parametrize("one_source_per_batch", [False, True])
def test_no_text_repeats_in_a_step_of_a_mix(triplets, records, one_source_per_batch):
    mix = Mix({"a": triplets, "b": triplets}, one_source_per_batch=one_source_per_batch)
    steps = read_steps(mix, 4, 2, **GATHERING)
    assert sum(count_repeats(records, step) for step in steps) == 0
    batches = [batch for step in steps for batch in step]
    assert {len(batch.indices) for batch in batches} == {6}
    is_single_source = all(len(set(batch.sources.tolist())) == 1 for batch in batches)
    assert is_single_source == one_source_per_batch


def test_text_with_more_copies_than_steps_is_spread_evenly_and_reported(tmp_path, caplog):
    rng = np.random.default_rng(1)
    texts = draw_texts(rng, 480)
    records = [{"src": texts[row * (row >= 20)], "tgt": texts[240 + row]} for row in range(240)]
    steps = read_steps(write_records(tmp_path, records), 4, 1, **GATHERING)
    assert [count_repeats(records, step) for step in steps] == [1] * 10
    assert {count_repeats(records, [batch]) for step in steps for batch in step} == {0}
    assert Counter(i for step in steps for i in get_indices(step)) == Counter(range(240))
    [record] = caplog.records
    assert "10 texts in a window of 240 samples repeat" in record.message


@pytest.mark.parametrize("size", [{"max_tokens": 2000}, {"batch_size": 90, "drop_last": True}])
def test_global_batches_are_not_split_on_any_number_of_ranks(triplets, size):
    def read_updates(rank_count):
        steps = iter(read_steps(triplets, rank_count, 1, global_batches=3, **size))
        updates = []
        while update := list(islice(steps, -(-3 // rank_count))):
            batches = [batch for step in update for batch in step if not batch.is_filler]
            updates.append(sorted(batch.indices.tolist() for batch in batches))
        return updates

    assert read_updates(1) == read_updates(2) == read_updates(7)
