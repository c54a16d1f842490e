"""Huge option values mean no limit or are rejected, and `drop_last` drops less than an update."""

from itertools import islice

import pytest

from shardstream import (
    Mix,
    OptionError,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    SpanCorruption,
    Stream,
)
from tools.golden_cases import CHATS, PAIRS, PREFERENCES, TRIPLETS

LAYOUTS = [
    *[(PAIRS, layout) for layout in ("seq2seq", "pair", "causal", "fields")],
    (CHATS, "causal"),
    (PREFERENCES, "preference"),
    (TRIPLETS, "bi_encoder"),
]


def to_lists(batches):
    return [{name: value.tolist() for name, value in batch.items()} for batch in batches]


def read_random_access(path, layout, **options):
    dataset = RandomAccessDataset(path, layout=layout, **options)
    return [dataset.collate([dataset[index] for index in range(9)])]


READERS = {
    "dataset": lambda path, layout, **options: ShardDataset(
        path, layout=layout, max_tokens=200, **options
    ),
    "stream": lambda path, layout, **options: Stream(ShardDataset(path)).bucket(
        200, layout=layout, **options
    ),
    "random access": read_random_access,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("path", "layout"), LAYOUTS)
def test_huge_max_length_is_no_limit(reader, path, layout):
    expected = to_lists(READERS[reader](path, layout))
    for max_length, too_long in ((int(1e30), "truncate"), (int(1e30), "drop"), (2**31, "truncate")):
        batches = READERS[reader](path, layout, max_length=max_length, too_long=too_long)
        assert to_lists(batches) == expected


def test_huge_limit_for_a_side_is_no_limit():
    layout = Seq2Seq(max_source_length=int(1e30), max_target_length=int(1e30))
    expected = to_lists(ShardDataset(PAIRS, max_tokens=64))
    assert to_lists(ShardDataset(PAIRS, max_tokens=64, layout=layout)) == expected


def test_huge_max_length_is_no_limit_for_splitting_and_augmentation():
    split = ShardDataset(
        CHATS, layout="causal", batch_size=4, max_length=int(1e30), too_long="split"
    )
    assert split.num_samples == ShardDataset(CHATS, layout="causal", batch_size=4).num_samples
    options = {"max_tokens": 64, "augment": SpanCorruption(sentinels=range(90, 99))}
    dataset = ShardDataset(PAIRS, max_length=int(1e30), **options)
    assert to_lists(dataset) == to_lists(ShardDataset(PAIRS, **options))
    assert next(iter(dataset)).state["options"]["max_length"] == int(1e30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_multiple": 10**9}, "step_multiple=1,000,000,000"),
        ({"rank": 0, "world_size": 10**9}, "world_size=1,000,000,000"),
        ({"rank": 0, "world_size": 10**9, "global_batches": 4}, "world_size=1,000,000,000"),
        ({"layout": "packed", "max_length": 10**9}, "padded to 1,000,000,000 tokens"),
        ({"layout": "packed", "max_length": int(1e30)}, "context length"),
        ({"layout": "packed", "max_length": 64, "batch_size": 10**9}, "1,000,000,000 rows"),
        ({"layout": Seq2Seq(padding="max_length"), "max_length": int(1e30)}, "context length"),
        ({"layout": Seq2Seq(pad_to_multiple_of=10**9)}, "pad_to_multiple_of must be at most"),
    ],
)
def test_size_that_cannot_be_allocated_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(PAIRS, **{"batch_size": 2, **options})


@pytest.mark.parametrize("source", [PAIRS, Mix({"pairs": PAIRS})], ids=["dataset", "mix"])
@pytest.mark.parametrize("options", [{}, {"balance": True}, {"shuffle": False}])
@pytest.mark.parametrize("last_rank_count", [1, 3])
def test_drop_last_drops_less_than_a_step_of_the_last_topology(source, options, last_rank_count):
    options = {"batch_size": 2, "drop_last": True, "window_bytes": 2500, **options}
    delivered = []
    state = None
    for rank_count, step_count in ((13, 1), (9, 1), (7, 1), (last_rank_count, None)):
        for rank in range(rank_count):
            dataset = ShardDataset(source, rank=rank, world_size=rank_count, **options)
            if state:
                dataset.load_state_dict(state)
            batches = list(islice(dataset, step_count))
            assert {len(batch.indices) for batch in batches} == {2}
            delivered += [index for batch in batches for index in batch.indices.tolist()]
        state = batches[-1].state
    assert len(set(delivered)) == len(delivered) > 97 - 2 * last_rank_count
