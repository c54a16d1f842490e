import random

import numpy as np
import pytest
import torch

from shardstream import Batch, Loader, Mix, ShardDataset, Stream
from tests.processes import run_code
from tests.support import get_item_indices, list_indices


def draw_random_values():
    return torch.rand(1).item(), np.random.randn(), random.random()


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def add_draws(item):
    return {**item, "draws": draw_random_values()}


def get_draws_by_batch(loader):
    return {str(get_item_indices(item)): item["draws"] for item in loader}


@pytest.mark.parametrize("options", [{"max_tokens": 300}, {}])
def test_transform_randomness_depends_only_on_the_seed_the_epoch_and_the_batch(corpus, options):
    def make_loader(workers=0, **dataset_options):
        dataset = ShardDataset(corpus, window_bytes=9000, **options, **dataset_options)
        return Loader(dataset, num_workers=workers, transform=add_draws)

    seed_all(1)
    expected = get_draws_by_batch(first := make_loader())
    seed_all(2)
    assert get_draws_by_batch(make_loader(2)) == expected
    all_draws = [*expected.values(), *get_draws_by_batch(first).values()]
    all_draws += get_draws_by_batch(make_loader(seed=1)).values()
    assert len({value for draws in all_draws for value in draws[1:]}) == 2 * len(all_draws)
    assert len({draws[0] for draws in all_draws}) > 0.99 * len(all_draws)  # of 24 bits each
    list(zip(range(7), stopped := make_loader(), strict=False))
    (resumed := make_loader(3)).load_state_dict(stopped.state_dict())
    remaining = get_draws_by_batch(resumed)
    assert len(remaining) == len(expected) - 7
    assert remaining.items() <= expected.items()


def test_copies_in_a_mix_and_stream_items_get_distinct_draws(corpus):
    mix = ShardDataset(Mix({"a": corpus}, epoch_samples=1200))
    assert len({sample["draws"] for sample in Loader(mix, transform=add_draws)}) == 1200
    stream = Stream([{"n": n} for n in range(99)]).endless(40)
    loaders = [Loader(stream, num_workers=n, transform=add_draws) for n in (0, 3)]
    items = [*loaders[0], *loaders[0]]
    stream.set_epoch(1)
    assert list(loaders[1]) == items[40:]
    assert len({item["draws"] for item in items}) == 80


@pytest.mark.parametrize("options", [{"max_tokens": 300}, {}])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_draws_as_if_there_were_no_transform(corpus, options, workers):
    seed_all(0)
    loader = Loader(ShardDataset(corpus, **options), num_workers=workers, transform=add_draws)
    draws = [draw_random_values() for _ in loader]
    seed_all(0)
    assert draws == [draw_random_values() for _ in draws]


def mask_labels(batch):
    batch["labels"][:, 1::2] = -100
    return batch


def learn_everything(batch):
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def set_num_tokens(batch):
    mask_labels(batch).num_tokens = 7
    return batch


def count_labels(batch, first=0):
    return int((batch["labels"][:, first:] != -100).sum())


@pytest.mark.parametrize(
    ("layout", "transform", "count"),
    [
        ("seq2seq", mask_labels, count_labels),
        ("seq2seq", lambda batch: dict(mask_labels(batch)), count_labels),
        ("seq2seq", lambda batch: Batch(mask_labels(batch)), count_labels),
        (
            "seq2seq",
            lambda batch: {"y": batch["labels"]},
            lambda b: count_labels({"labels": b["y"]}),
        ),
        ("seq2seq", set_num_tokens, lambda _: 7),
        ("causal", learn_everything, lambda batch: count_labels(batch, 1)),
        ("packed", mask_labels, count_labels),
        ("pair", learn_everything, count_labels),
        ("pair", lambda batch: {k: v[:1] for k, v in batch.items()}, lambda _: 1),
    ],
)
def test_the_result_is_a_batch_with_a_correct_num_tokens(corpus, layout, transform, count):
    options = {"layout": layout, "max_tokens": 400, "max_length": 100}
    untransformed = list(ShardDataset(corpus, **options))
    for dataset in (
        ShardDataset(corpus, **options),
        Stream(ShardDataset(corpus)).bucket(**options),
    ):
        batches = list(Loader(dataset, transform=transform))
        assert [batch.num_tokens for batch in batches] == list(map(count, batches))
    batches = list(Loader(ShardDataset(corpus, **options), num_workers=1, transform=transform))
    assert [(b.state, b.num_tokens) for b in batches] == [
        (before.state, count(after)) for before, after in zip(untransformed, batches, strict=True)
    ]
    assert list_indices(batches) == list_indices(untransformed)


def test_a_filler_still_counts_no_tokens(corpus):
    dataset = ShardDataset(corpus, batch_size=1, layout="causal", rank=599, world_size=600)
    [batch] = Loader(dataset, transform=learn_everything)
    assert (batch.is_filler, batch.num_tokens) == (True, 0)


def test_workers_need_few_file_descriptors_for_any_item(corpus):
    program = f"""if True:
        import resource, torch
        from shardstream import Loader, ShardDataset
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        def convert(item):
            ids = torch.as_tensor(item.get("labels", item.get("tgt")))
            dtypes = (torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.complex64)
            return [{{"ids": ids, "as": ids.to(dtype), "none": ids[:0]}} for dtype in dtypes]
        def add_half(item):
            item["half"] = torch.full((2,), 0.5, dtype=torch.float16)
            return item
        for options in ({{"batch_size": 1}}, {{}}):
            dataset = ShardDataset({str(corpus)!r}, **options)
            items = [x for item in Loader(dataset, num_workers=4, transform=convert) for x in item]
            assert all(torch.equal(x["ids"].to(x["as"].dtype), x["as"]) for x in items)
            kept = list(Loader(dataset, num_workers=4, transform=add_half))
            total = float(sum(x["half"][0] for x in kept))
            print(len(items), len({{x["as"].dtype for x in items}}), total)
    """
    assert run_code(program).stdout == "2515 5 251.5\n" * 2


def test_a_random_stage_and_a_random_transform_do_not_race():
    def run_seeded():
        seed_all(0)
        stream = Stream(range(3000)).map(lambda _: {"stage": draw_random_values()})
        return list(Loader(stream, transform=add_draws))

    assert run_seeded() == run_seeded() == run_seeded()
