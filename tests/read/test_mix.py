import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from shardstream import Mix, OptionError, ShardDataset, StateError, Tokenization
from tests.seeds import MIX_SEEDS
from tests.support import make_pairs, simulate_workers, unpad_batch, write_corpus, write_samples


def list_source_indices(items):
    """Return the source and the index of each row that is no filler."""
    real = [item for item in items if not item.is_filler]
    if real and hasattr(real[0], "indices"):
        return [
            row for b in real for row in zip(b.sources.tolist(), b.indices.tolist(), strict=True)
        ]
    return [(sample.source, sample.index) for sample in real]


def sentences(path, count, seed, scale=1.0, **options):
    rng = np.random.default_rng(seed)
    src = np.exp(rng.normal(3.0, 0.58, count)) * scale
    sides = {"src": src, "tgt": src * np.exp(rng.normal(-0.19, 0.2, count))}
    bounds = {k: np.append(0, v.clip(1, 200).astype(int).cumsum()) for k, v in sides.items()}
    lists = {k: pa.ListArray.from_arrays(b, np.full(b[-1], 300, "u2")) for k, b in bounds.items()}
    return write_corpus(path, pa.table(lists), **options)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    directory, sources = tmp_path_factory.mktemp("small"), {}
    for name, count, max_length, block in (("a", 3, 9, 9), ("b", 70, 60, 16), ("c", 420, 30, 3)):
        pairs = sorted(make_pairs(count, count, max_length), key=lambda pair: len(pair["src"]))
        sources[name] = write_samples(directory / name, pairs, block_samples=block), pairs
    return sources


@pytest.mark.parametrize("seed", MIX_SEEDS)
def test_a_mix_keeps_every_guarantee_and_uses_samples_evenly(small, seed):
    rng = np.random.default_rng(seed)
    weights = dict(zip(small, rng.choice([1, 3, 10], 3).tolist(), strict=True))
    total = int(rng.choice([50, 493, 1100]))
    tags = {"b": {"src": [1, 2]}} if seed % 2 else {}
    mix = Mix(
        {n: path for n, (path, _) in small.items()}, weights=weights, epoch_samples=total, tags=tags
    )
    sizes = [
        {"max_tokens": 64},
        {"max_tokens": 500},
        {"batch_size": 7},
        {"max_tokens": 200, "batch_size": 6},
    ]
    options = {**sizes[seed % 4], "seed": seed, "window_bytes": rng.choice([1, 9000, 2**25])}
    options |= {"max_length": 50, "too_long": "drop"} if seed % 3 == 0 else {}
    stored = [
        {i: {**p, "src": tags.get(name, {}).get("src", []) + p["src"]} for i, p in enumerate(pairs)}
        for name, (_, pairs) in small.items()
    ]
    limit = options.get("max_length", 99)
    stored = [
        {i: p for i, p in source_samples.items() if max(map(len, p.values())) <= limit}
        for source_samples in stored
    ]

    def run(epoch, ranks, workers, state=None):
        for rank in range(ranks):
            dataset = ShardDataset(mix, rank=rank, world_size=ranks, **options)
            dataset.set_epoch(epoch)
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
            batches = simulate_workers(dataset, workers)
            assert state or len(batches) == len(dataset)
            yield batches

    counts = Counter()
    for epoch in range(3):
        before = list(run(epoch, int(rng.integers(1, 4)), int(rng.integers(3))))
        stop = int(rng.integers(1, len(before[0]) + 1))
        after = list(run(epoch, 2, 2, before[0][stop - 1].state))
        assert len(after[0]) == len(after[1])
        seen = [b for batches in before for b in batches[:stop]] + after[0] + after[1]
        assert Counter(list_source_indices(seen)) == Counter(
            list_source_indices(b for batches in before for b in batches)
        )
        for batch in seen:
            assert unpad_batch(batch) == [
                stored[s][i] for s, i in zip(batch.sources, batch.indices, strict=True)
            ]
            assert max(v.numel() for v in batch.values()) <= options.get("max_tokens", np.inf)
        counts.update(list_source_indices(seen))
        for source, weight in enumerate(weights.values()):
            use_counts = [counts[source, index] for index in stored[source]]
            assert max(use_counts) - min(use_counts) <= 1
            assert abs(sum(use_counts) / (epoch + 1) - total * weight / sum(weights.values())) < 1


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    directory, sizes = (
        tmp_path_factory.mktemp("uneven"),
        {"is": 1000, "et": 30_000, "de": 1_000_000},
    )
    return {
        n: sentences(directory / n, size, size, 1 + len(str(size)) % 3 / 3)
        for n, size in sizes.items()
    }


@pytest.mark.parametrize("size", [{"max_tokens": 4096}, {"batch_size": 64}])
@pytest.mark.parametrize(
    ("mix_options", "shares"),
    [
        ({"temperature": 5}, np.array([1000, 30_000, 10**6]) ** 0.2),
        ({"weights": {"is": 5, "et": 150, "de": 845}}, np.array([5, 150, 845])),
    ],
)
def test_shares_hold_over_every_tenth_and_copies_seldom_share_a_batch(
    uneven, size, mix_options, shares
):
    dataset = ShardDataset(Mix(uneven, **mix_options), **size)
    batches = [(batch.sources, batch.indices) for batch in dataset]
    sources = np.concatenate([sources for sources, _ in batches])
    assert (len(sources), len(batches), dataset.sources) == (
        1_031_000,
        len(dataset),
        ("is", "et", "de"),
    )
    for source, share in enumerate(shares / shares.sum()):
        sums, tenth = np.append(0, np.cumsum(sources == source)), len(sources) // 10
        assert abs(sums[-1] / len(sources) - share) < 0.001
        assert abs((sums[tenth:] - sums[:-tenth]) / tenth - share).max() < 0.05
    repeats = [
        np.unique(rows[batch_sources == 0], return_counts=True)[1]
        for batch_sources, rows in batches
    ]
    assert sum(c[c > 1].sum() for c in repeats) / (sources == 0).sum() < 0.02


def test_200_sources_all_come_in_every_part_of_an_epoch(tmp_path):
    sources = {n: sentences(tmp_path / str(n), 20 + 3 * n, n) for n in range(200)}
    dataset = ShardDataset(Mix(sources, temperature=5), max_tokens=2048, window_bytes=2**19)
    source_ids = np.concatenate([batch.sources for batch in dataset])
    shares = (20 + 3 * np.arange(200)) ** 0.2
    assert abs(np.bincount(source_ids) - shares / shares.sum() * len(source_ids)).max() < 1
    assert all(len(set(part)) == 200 for part in np.array_split(source_ids, 10))


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "max_length": 128, "layout": "packed"}])
def test_a_mix_gives_samples_and_packed_batches_and_repeats_itself_unshuffled(small, options):
    dataset = ShardDataset(Mix({n: p for n, (p, _) in small.items()}), shuffle=False, **options)
    first = list_source_indices(dataset)
    dataset.set_epoch(1)
    assert list_source_indices(dataset) == first
    assert sorted(first) == [
        (s, i) for s, (_, p) in enumerate(small.values()) for i in range(len(p))
    ]


@pytest.mark.parametrize("size", [{}, {"batch_size": 7}, {"max_tokens": 200}])
@pytest.mark.parametrize("window_bytes", [3000, 2**25])
@pytest.mark.parametrize("counts", [(3, 70, 420), (10, 141, 100), (0, 1, 421)])
def test_without_shuffle_a_mix_comes_in_write_order(small, size, window_bytes, counts):
    sources, weights = {n: p for n, (p, _) in small.items()}, dict(zip(small, counts, strict=True))
    mix = Mix(sources, weights=weights, epoch_samples=sum(counts), tags={"b": {"src": 9}})
    dataset = ShardDataset(mix, shuffle=False, window_bytes=window_bytes, **size)
    stored, items = [pairs for _, pairs in small.values()], list(dataset)
    expected = [(s, n % len(stored[s])) for s, count in enumerate(counts) for n in range(count)]
    order = sorted if "max_tokens" in size else list  # which still buckets
    assert (order(list_source_indices(items)), len(items)) == (order(expected), len(dataset))
    for batch in items if size else ():
        assert [row["tgt"] for row in unpad_batch(batch)] == [
            stored[s][i]["tgt"] for s, i in list_source_indices([batch])
        ]
        assert batch["input_ids"].numel() <= size.get("max_tokens", np.inf)


def test_a_tag_is_a_token_that_follows_the_prefix_in_every_layout(tmp_path):
    bert = Tokenization("google-bert/bert-base-uncased", added_special_tokens=["<bt>"])
    write_samples(tmp_path, [{"src": "a b c", "tgt": "d"}], tokenizer=bert)
    mix = Mix({"real": tmp_path, "bt": tmp_path}, tags={"bt": {"src": "<bt>", "tgt": 7}})

    def read_rows(layout, **options):
        [batch] = ShardDataset(mix, batch_size=2, layout=layout, **options)
        return [batch["input_ids"][row].tolist() for row in batch.sources.argsort()]

    a, b, c, d = range(1037, 1041)
    assert read_rows("seq2seq", max_length=4) == [[101, a, b, 102], [101, 30522, a, 102]]
    assert read_rows("pair") == [
        [101, a, b, c, 102, d, 102, 0, 0],
        [101, 30522, a, b, c, 102, 7, d, 102],
    ]
    assert read_rows("causal")[1] == [101, 30522, a, b, c, 7, d, 102]
    with pytest.raises(OptionError, match="'<2xx>' is not a token"):
        ShardDataset(Mix({"a": tmp_path}, tags={"a": {"src": "<2xx>"}}))


def test_a_state_loads_after_an_append_but_not_under_other_weights(tmp_path):
    sources = {name: write_samples(tmp_path / name, make_pairs(60, ord(name))) for name in "ab"}
    expected = list(ShardDataset(Mix(sources, temperature=2), max_tokens=200))
    write_samples(sources["a"], make_pairs(99), mode="append")
    dataset = ShardDataset(Mix(sources, temperature=2), max_tokens=200)
    dataset.load_state_dict(expected[1].state)
    assert list_source_indices(dataset) == list_source_indices(expected[2:])
    with pytest.raises(StateError, match="mix is"):
        ShardDataset(Mix(sources, temperature=3), max_tokens=200).load_state_dict(expected[1].state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1}}, "by the sources' names"),
        ({"weights": {"a": 0, "b": 0}}, "not all 0"),
        ({"weights": {"a": -1, "b": 2}}, "0 or more"),
        ({"weights": {"a": 1, "b": 1e-9}}, "less than one sample"),
        ({"weights": {"a": 1, "b": 1}, "temperature": 2}, "not both"),
        ({"temperature": 0}, "temperature must be"),
        ({"tags": {"c": {"src": 1}}}, "by the sources' names"),
        ({"tags": {"a": 1}}, "by token field"),
    ],
)
def test_invalid_mix_options_raise(corpus, options, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(Mix({"a": corpus, "b": corpus}, **options))


def test_a_source_of_weight_0_is_skipped(corpus):
    mix = Mix({"a": corpus, "b": corpus}, weights={"a": 0, "b": 1})
    assert Counter(list_source_indices(ShardDataset(mix, max_tokens=300))) == {
        (1, i): 1 for i in range(503)
    }


@pytest.mark.parametrize("seed", range(3))
def test_shares_hold_over_each_tenth_when_sources_differ_in_length(uneven, tmp_path, seed):
    mix = Mix({"de": uneven["de"], "short": sentences(tmp_path, 20_000, 1, 0.3)}, temperature=5)
    sources = np.concatenate([b.sources for b in ShardDataset(mix, max_tokens=25_000, seed=seed)])
    assert max(abs(part.mean() - sources.mean()) for part in np.array_split(sources, 10)) < 0.05


def test_a_small_upsampled_source_leaves_the_others_batches_full(uneven, tmp_path):
    unmixed_batch_count = len(ShardDataset(uneven["de"], max_tokens=25_000))
    sources = {"de": uneven["de"], "few": sentences(tmp_path, 10, 1)}
    dataset = ShardDataset(Mix(sources, weights={"de": 999, "few": 1}), max_tokens=25_000)
    assert len(dataset) < 1.02 * unmixed_batch_count + 100  # a batch for each further copy
    assert (
        len(ShardDataset(Mix(sources, weights={"de": 1, "few": 1}), max_tokens=25_000))
        < 2.5 * unmixed_batch_count
    )


def test_equal_tags_both_stay_and_a_mask_follows_its_tagged_ids(tmp_path):
    write_samples(tmp_path / "a", [{"src": [5], "tgt": [6]}])
    mix = Mix({"a": tmp_path / "a"}, tags={"a": {"src": 99, "tgt": np.array([99])}})
    assert next(iter(ShardDataset(mix, batch_size=1, layout="causal")))["input_ids"].tolist() == [
        [99, 5, 99, 6]
    ]
    write_samples(tmp_path / "b", [{"input_ids": [5, 6], "loss_mask": [0, 1]}])
    mix = Mix({"b": tmp_path / "b"}, tags={"b": {"input_ids": 9}})
    assert next(iter(ShardDataset(mix)))["loss_mask"].tolist() == [0, 0, 1]
    assert next(iter(ShardDataset(mix, batch_size=1, layout="causal")))["labels"].tolist() == [
        [-100, -100, 6]
    ]
