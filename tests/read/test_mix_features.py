import json
from collections import Counter

import numpy as np
import pytest

from shardstream import Mix, OptionError, ShardDataset, Source, StateError
from tests.read.test_mix import list_source_indices, sentences
from tests.seeds import SCHEDULE_SEEDS
from tests.support import make_pairs, simulate_workers, write_samples

SIZES = {"a": 37, "b": 150, "c": 420}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    return {
        name: write_samples(
            directory / name, make_pairs(count, count, max_length), block_samples=16
        )
        for (name, count), max_length in zip(SIZES.items(), (9, 60, 25), strict=True)
    }


def read_epochs(dataset, count):
    return [list(dataset) for _ in range(count)]


PACKED = {"layout": "packed", "max_length": 128, "batch_size": 2}
OPTIONS = [
    {"max_tokens": 200},
    {"batch_size": 7},
    PACKED,
    {"max_tokens": 130, "global_batches": 5},
    {"max_tokens": 300, "bucket": False},
    {**PACKED, "global_batches": 4},
    {"batch_size": 8, "drop_last": True},
]


@pytest.mark.parametrize("seed", SCHEDULE_SEEDS)
def test_a_nested_schedule_keeps_len_shares_use_counts_and_resumes(small, seed):
    rng = np.random.default_rng(seed)
    phases = [dict(zip("ab", rng.choice([1, 3, 8], 2).tolist(), strict=True)) for _ in range(2)]
    inner = Mix({name: small[name] for name in "ab"}, weights=phases[0], schedule={1: phases[1]})
    outer = [{"ab": 2, "c": 1}, {"ab": 1, "c": seed % 3}]
    is_single_source, options = seed % 4 == 1, {**OPTIONS[seed % 7], "seed": seed}
    options["window_bytes"] = int(rng.choice([6000, 2**25]))
    mix = Mix(
        {"ab": inner, "c": small["c"]},
        weights=outer[0],
        schedule={3: outer[1]},
        epoch_samples=400,
        one_source_per_batch=is_single_source,
    )

    def run(epoch, ranks, workers, state=None):
        for rank in range(ranks):
            dataset = ShardDataset(mix, rank=rank, world_size=ranks, **options)
            steps = len(dataset)
            dataset.load_state_dict(json.loads(json.dumps(state))) if state else dataset.set_epoch(
                epoch
            )
            batches = simulate_workers(dataset, workers)
            assert state or len(batches) == steps
            yield batches

    counts = Counter()
    for epoch in range(5):
        by_rank = list(run(epoch, ranks := 1 + (not options.get("drop_last")), epoch % 3))
        epoch_rows = list_source_indices(batch for batches in by_rank for batch in batches)
        if epoch % 2:
            stop = int(rng.integers(1, len(by_rank[0])))
            after = run(epoch, 2 * ranks - 1, 1, by_rank[0][stop - 1].state)
            seen = [b for batches in (*(w[:stop] for w in by_rank), *after) for b in batches]
            assert Counter(list_source_indices(seen)) == Counter(epoch_rows)
        for batch in by_rank[0]:
            assert batch["input_ids"].numel() <= options.get("max_tokens", 999)
            assert not is_single_source or len(set(batch.sources)) == 1
        counts.update(epoch_rows)
        weights, top = phases[epoch >= 1], outer[epoch >= 3]
        shares = [top["ab"] * w / sum(weights.values()) for w in weights.values()] + [top["c"]]
        source_counts = np.bincount([source for source, _ in epoch_rows], minlength=3)
        unit = 8 if is_single_source and "drop_last" in options else 1
        assert abs(source_counts - len(epoch_rows) * np.array(shares) / sum(shares)).max() < unit
        for source, size in enumerate(SIZES.values()):
            assert np.ptp([counts[source, index] for index in range(size)]) <= 1


@pytest.mark.parametrize("options", OPTIONS[:3])
def test_a_state_resumes_when_later_phases_are_edited_and_only_then(small, options):
    def open_dataset(schedule):
        return ShardDataset(Mix(small, temperature=2, schedule=schedule), **options)

    first, second = {"a": 5, "b": 1, "c": 1}, {"a": 0, "b": 1, "c": 0}
    expected = read_epochs(open_dataset({1: first, 2: first}), 2)[1]
    for edited in ({1: first}, {1: first, 2: second, 7: 3.0}):
        (resumed := open_dataset(edited)).load_state_dict(expected[2].state)
        assert (list_source_indices(resumed), len(resumed)) == (
            list_source_indices(expected[3:]),
            len(expected),
        )
    assert {source for source, _ in list_source_indices(resumed)} == {1}
    with pytest.raises(StateError, match="mix is"):
        open_dataset({1: second}).load_state_dict(expected[2].state)


@pytest.mark.parametrize("options", [{"max_tokens": 400}, {"max_tokens": 400, "max_length": 20}])
def test_shares_can_count_tokens(small, options):
    inner = Mix({name: small[name] for name in "ab"}, temperature=5)
    sources = {"ab": inner, "c": Source(small["c"], tags={"src": [1, 2, 3]})}
    mix = Mix(sources, weights={"ab": 3, "c": 1}, by="tokens", epoch_samples=6000)
    dataset, tokens = ShardDataset(mix, **options), np.zeros(3)
    for b in dataset:
        np.add.at(tokens, b.sources, b["attention_mask"].sum(1) + (b["labels"] != -100).sum(1))
    assert dataset.sources == ("ab/a", "ab/b", "c")
    assert tokens[2] / tokens.sum() == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize(("width", "scale"), [(256, 1), (420, 5)])
def test_a_weighted_mix_packs_as_fully_as_the_same_samples_unmixed(tmp_path, width, scale):
    def measure_fill(batches):
        return np.mean([(batch["input_ids"] > 0).float().mean() for batch in batches])

    sizes = {"a": (300, 1), "b": (3000, scale), "c": (1500, 0.5)}
    sources = {n: sentences(tmp_path / n, size, size, k) for n, (size, k) in sizes.items()}
    options = {"layout": "packed", "max_length": width, "batch_size": 2}
    mix = Mix(sources, weights={"a": 1, "b": 2, "c": 1}, epoch_samples=3500)
    mixed = read_epochs(ShardDataset(mix, **options), 12)
    unmixed_fill = measure_fill(ShardDataset(list(sources.values()), **options))
    assert min(map(measure_fill, mixed)) > unmixed_fill - 0.02
    assert np.mean([len(set(list_source_indices([b]))) == len(b.indices) for b in mixed[0]]) > 0.98


@pytest.mark.parametrize("size", [{"max_tokens": 4096}, {"batch_size": 64}])
def test_upsampled_copies_are_interleaved_with_other_sources(tmp_path, size):
    sources = {
        n: sentences(tmp_path / n, count, count) for n, count in {"is": 1000, "de": 100_000}.items()
    }
    batches = [batch.sources for batch in ShardDataset(Mix(sources, temperature=5), **size)]
    unmixed_row_count = sum(
        len(batch_sources) for batch_sources in batches if not batch_sources.any()
    )
    assert unmixed_row_count < 0.02 * sum((batch_sources == 0).sum() for batch_sources in batches)


def test_one_source_per_batch_yields_full_batches_on_all_ranks(small):
    mix = Mix(small, temperature=3, one_source_per_batch=True)
    for rank in range(3):
        options = {"batch_size": 16, "drop_last": True, "window_bytes": 9000}
        batches = list(ShardDataset(mix, rank=rank, world_size=3, **options))
        assert {(len({*b.sources}), len({*b.indices})) for b in batches} == {(1, 16)}
        assert (len(batches), len({b.sources[0] for b in batches})) == (12, 3)


@pytest.mark.parametrize("layout", ["causal", "packed"])
def test_chats_prompts_and_plain_text_mix_under_a_causal_layout(tmp_path, layout):
    sources = {
        "chat": write_samples(
            tmp_path / "a", [{"input_ids": [5, 6, 7, 8], "loss_mask": [0, 1, 0, 1]}]
        ),
        "prompt": write_samples(tmp_path / "b", [{"src": [11, 12], "tgt": [13], "score": 1.0}]),
        "text": write_samples(tmp_path / "c", [{"text": range(21, 40)}]),
    }
    mix = Mix(sources, tags={"chat": {"input_ids": 9}})
    label_counts = Counter()
    for batch in ShardDataset(mix, layout=layout, max_length=8, batch_size=3):
        pairs = zip(
            *(batch[k][:, 1:].ravel().tolist() for k in ("input_ids", "labels")), strict=True
        )
        label_counts.update(label for token, label in pairs if token == label)
        assert batch.num_tokens == (batch["labels"][:, 1:] != -100).sum()
    assert label_counts == Counter([6, 8, 13, *range(22, 29)])
    with pytest.raises(OptionError, match="need the token field"):
        ShardDataset(mix, max_tokens=99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "words"}, "by must be"),
        ({"schedule": {2: {"a": 1}}}, "by the sources' names"),
        ({"schedule": {0: 2.0}, "temperature": 3}, "1 or more"),
        ({"schedule": {2: {"a": 1, "b": 1e-9, "c": 1}}}, "less than one sample"),
    ],
)
def test_an_invalid_schedule_raises_at_construction(small, options, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(Mix(small, **options), max_tokens=99)
