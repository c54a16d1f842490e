"""The guarantees under padding-free batches, over seeded skewed corpora, options and topologies."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest

from shardstream import (
    BiEncoder,
    Causal,
    Mix,
    OptionError,
    Pair,
    Preference,
    Seq2Seq,
    ShardDataset,
    Source,
    Stream,
)
from shardstream.plan.fill import FillSamples, count_reference_batches, fill_batches
from shardstream.plan.padding_free import Budgets
from shardstream.storage.directory import Directory
from tests.support import (
    assert_each_once,
    list_indices,
    list_real_indices,
    make_pairs,
    simulate_workers,
    write_samples,
)

MAX_TOKENS = 96
SEQ2SEQ = Seq2Seq(padding_free=True)
# By layout: its fields, and for each side its keys and the fields that it joins.
LAYOUTS = [
    (SEQ2SEQ, {("input_ids", ""): ["src"], ("labels", "decoder_"): ["tgt"]}),
    (Causal(padding_free=True), {("input_ids", ""): ["input_ids"]}),
    (
        BiEncoder(padding_free=True),
        {(f"{name}_input_ids", f"{name}_"): [name] for name in ("src", "tgt", "negative")},
    ),
    (Pair(padding_free=True), {("input_ids", ""): ["src", "tgt"]}),
    (Preference(padding_free=True), {("input_ids", ""): ["prompt", "chosen", "rejected"]}),
]


def draw_lengths(rng, count, field_count, limit):
    """Return lengths from 2 to `limit`, by sample and field, of a random skewed distribution."""
    shape = (count, field_count)
    distributions = {
        "uniform": rng.integers(2, limit + 1, shape),
        "over half": np.full(shape, limit * 6 // 10),
        "near a third": limit // 3 + rng.integers(-2, 3, shape),
        "anti-correlated": np.where(rng.random(shape).argsort(1) == 0, limit * 6 // 10, 2),
        "tiny with outliers": np.where(rng.random(shape) < 0.01, limit, 2),
        "unequal sides": rng.geometric(np.linspace(0.05, 0.6, field_count), shape),
    }
    lengths = distributions[rng.choice(list(distributions))].clip(2, limit)
    if rng.random() < 0.4:
        lengths = lengths[np.argsort(lengths[:, 0], kind="stable")]
    return lengths


@dataclass
class Case:
    source: object
    options: dict
    sides: dict
    samples: list  # by source and index
    is_selected: bool

    def open_ranks(self, rank_count):
        return [
            ShardDataset(self.source, rank=rank, world_size=rank_count, **self.options)
            for rank in range(rank_count)
        ]

    def check_batches(self, batches):
        """Assert one shape, and that each segment is the sample that `indices` names."""
        assert len({describe_shape(batch) for batch in batches}) <= 1
        for batch in batches:
            assert 0 < len(batch.indices) <= self.options.get("batch_size", MAX_TOKENS)
            samples = [self.samples[source][index] for source, index in list_keys(batch)]
            if getattr(self.source, "one_source_per_batch", False):
                assert len(set(batch.sources.tolist())) == 1
            for (key, prefix), fields in self.sides.items():
                [ids] = batch[key].tolist()
                bounds = batch[f"{prefix}cu_seq_lens_q"].tolist()
                assert len(ids) == bounds[-1] <= MAX_TOKENS
                assert np.diff(bounds).max() <= batch[f"{prefix}max_length_q"]
                expected = [[id_ for name in fields for id_ in sample[name]] for sample in samples]
                segments = [ids[start:stop] for start, stop in pairwise(bounds)]
                assert segments[: len(samples)] == expected


def describe_shape(batch):
    return tuple((key, getattr(value, "shape", value)) for key, value in batch.items())


def list_keys(batch):
    sources = getattr(batch, "sources", None)
    if sources is None:
        sources = np.zeros(len(batch.indices), int)
    return list(zip(sources.tolist(), batch.indices.tolist(), strict=True))


def count_keys(batches):
    return Counter(key for batch in batches if not batch.is_filler for key in list_keys(batch))


def make_case(directory, seed, monkeypatch, source_count=1):
    rng = np.random.default_rng(seed)
    layout, sides = LAYOUTS[seed % len(LAYOUTS)]
    names = [name for fields in sides.values() for name in fields]
    limit = MAX_TOKENS // max(map(len, sides.values()))
    if rng.random() < 0.3:  # the plan of data that is too large to measure
        monkeypatch.setattr("shardstream.read.side_lengths.MAX_MEASURED_SAMPLES", 0)
    samples_by_source = []
    sources = {}
    is_selected = rng.random() < 0.3
    for index in range(source_count):
        lengths = draw_lengths(rng, rng.choice([3, 40, 250]), len(names), limit)
        samples = [
            {
                name: rng.integers(3, 999, length).tolist()
                for name, length in zip(names, row, strict=True)
            }
            | {"parity": number % 2}
            for number, row in enumerate(lengths)
        ]
        path = write_samples(directory / str(index), samples, block_samples=17)
        sources[str(index)] = Source(path, where="parity == 0") if is_selected else path
        samples_by_source.append(samples)
    options = {
        "layout": layout,
        "max_tokens": MAX_TOKENS,
        "seed": seed,
        "shuffle": bool(rng.random() < 0.8),
        "window_bytes": int(rng.choice([4000, 2**25])),
    }
    for name, value in (("batch_size", 5), ("global_batches", 4), ("balance", True)):
        if rng.random() < 0.25 and "global_batches" not in options:
            options[name] = value
    source = sources["0"]
    if source_count > 1:
        weights = dict(zip(sources, rng.integers(1, 6, source_count).tolist(), strict=True))
        if options["shuffle"] and rng.random() < 0.3:
            weights = {0: weights, 1: dict(zip(sources, reversed(weights.values()), strict=True))}
        source = Mix(
            sources,
            **{"schedule" if 0 in weights else "weights": weights},
            epoch_samples=int(rng.choice([60, 400])),
            one_source_per_batch=bool(rng.random() < 0.3),
        )
    return Case(source, options, sides, samples_by_source, is_selected), rng


def read_epoch(datasets, epoch, worker_count):
    """Return each rank's batches, after checking that their number is its `len`."""
    batches_by_rank = []
    for dataset in datasets:
        dataset.set_epoch(epoch)
        batches_by_rank.append(simulate_workers(dataset, worker_count))
        assert len(batches_by_rank[-1]) == len(dataset) == len(datasets[0])
    return batches_by_rank


def flatten(batches_by_rank):
    return [batch for batches in batches_by_rank for batch in batches]


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_has_each_sample_once_in_one_shape(tmp_path, monkeypatch, seed):
    case, rng = make_case(tmp_path, seed, monkeypatch)
    datasets = case.open_ranks(rng.integers(1, 4))
    step_count = len(datasets[0])
    worker_count = int(rng.choice([0, 2]))
    expected = Counter((0, index) for index in range(0, len(case.samples[0]), 1 + case.is_selected))
    epochs = [read_epoch(datasets, epoch, worker_count) for epoch in range(2)]
    for batches_by_rank in epochs:
        assert len(batches_by_rank[0]) == step_count
        assert count_keys(flatten(batches_by_rank)) == expected
    case.check_batches(flatten(epochs[0] + epochs[1]))
    reopened = read_epoch(case.open_ranks(len(datasets))[-1:], 1, worker_count)
    assert list_indices(reopened[0]) == list_indices(epochs[1][-1])


@pytest.mark.parametrize("seed", range(100, 110))
def test_every_epoch_of_a_mix_has_one_shape_and_step_count(tmp_path, monkeypatch, seed):
    case, rng = make_case(tmp_path, seed, monkeypatch, source_count=3)
    datasets = case.open_ranks(rng.integers(1, 3))
    step_count = len(datasets[0])
    batches = []
    for epoch in range(2):
        batches_by_rank = read_epoch(datasets, epoch, 0)
        assert len(batches_by_rank[0]) == step_count
        counts = count_keys(flatten(batches_by_rank))
        assert counts.total() == datasets[0].num_samples
        for source, samples in enumerate(case.samples):
            indices = range(0, len(samples), 1 + case.is_selected)
            assert np.ptp([counts[source, index] for index in indices]) <= 1
        batches += flatten(batches_by_rank)
    case.check_batches(batches)


@pytest.mark.parametrize("seed", range(200, 210))
def test_resuming_on_any_topology_yields_the_remaining_samples(tmp_path, monkeypatch, seed):
    case, rng = make_case(tmp_path, seed, monkeypatch, source_count=1 + seed % 2)
    epoch = read_epoch(case.open_ranks(2), 0, 0)
    stop_step = 1 + int(rng.integers(max(len(epoch[0]) - 1, 1)))
    state = epoch[0][stop_step - 1].state
    remaining = [batches[stop_step:] for batches in epoch]
    for rank_count in (2, 3):
        datasets = case.open_ranks(rank_count)
        for dataset in datasets:
            dataset.load_state_dict(state)
        resumed = [list(dataset) for dataset in datasets]
        if stop_step == len(epoch[0]):  # the state of an epoch's last step starts the next epoch
            case.check_batches(flatten(epoch + resumed))
            continue
        assert len(set(map(len, resumed))) == 1
        assert count_keys(flatten(resumed)) == count_keys(flatten(remaining))
        case.check_batches(flatten(epoch + resumed))
        if rank_count == 2:
            assert list_indices(flatten(resumed)) == list_indices(flatten(remaining))


def test_budgets_follow_the_token_ratio_and_leave_little_padding(tmp_path):
    rng = np.random.default_rng(0)
    lengths = np.stack([rng.integers(1, 41, 4000), rng.integers(1, 21, 4000)], 1)
    write_samples(tmp_path, [{"src": [5] * src, "tgt": [6] * tgt} for src, tgt in lengths])
    dataset = ShardDataset(tmp_path, layout=SEQ2SEQ, max_tokens=1024)
    batches = list(dataset)
    source_total, target_total = lengths.sum(0)
    assert batches[0]["input_ids"].shape == (1, 1024)
    assert abs(batches[0]["labels"].shape[1] - 1024 * target_total / source_total) <= 4
    assert (batches[0]["max_length_q"], batches[0]["decoder_max_length_q"]) == (40, 20)
    assert lengths.sum() > 0.98 * len(batches) * (1024 + batches[0]["labels"].shape[1])
    # A batch is a random draw: its mean length varies as little as that of independent samples.
    assert np.std([lengths[batch.indices, 0].mean() for batch in batches]) < 2.5
    first_epoch = {frozenset(batch.indices.tolist()) for batch in batches}
    assert not first_epoch & {frozenset(batch.indices.tolist()) for batch in dataset}


@pytest.mark.parametrize("side_count", [1, 2, 4])
def test_the_counted_batches_suffice_for_any_draw_of_skewed_lengths(side_count):
    rng = np.random.default_rng(side_count)
    sides = list(map(str, range(side_count)))
    budgets = Budgets(dict.fromkeys(sides, 96), dict.fromkeys(sides, 96), 9, is_measured=True)
    for key in range(40):
        lengths = draw_lengths(rng, 200, side_count, 96)
        # Three pools that differ in length fill worse one by one than together.
        pools = (lengths[:, 0] * 3 // 97).astype(np.uint8)
        batch_count = count_reference_batches(FillSamples(lengths), budgets)
        permutation = rng.permutation(200)
        samples = FillSamples(lengths[permutation], pools[permutation])
        order, sizes = fill_batches(samples, budgets, key, batch_count)
        assert sorted(order) == list(range(200))
        assert len(sizes) <= batch_count
        assert sizes.sum() == 200
        assert sizes.max() <= 9
        assert np.add.reduceat(samples.lengths[order], sizes.cumsum() - sizes).max() <= 96


def test_a_mix_takes_its_token_ratio_from_the_weights(tmp_path):
    short = write_samples(tmp_path / "short", [{"src": [5] * 20, "tgt": [6] * 4}] * 900)
    equal = write_samples(tmp_path / "equal", [{"src": [5] * 20, "tgt": [6] * 20}] * 100)
    mix = Mix({"short": short, "equal": equal}, weights={"short": 1, "equal": 1})
    batch = next(iter(ShardDataset(mix, layout=SEQ2SEQ, max_tokens=400)))
    assert batch["labels"].shape == (1, 240)


def test_an_epoch_that_began_before_an_append_keeps_its_budgets(tmp_path):
    write_samples(tmp_path, make_pairs(200))
    batches = list(ShardDataset(tmp_path, layout=SEQ2SEQ, max_tokens=200))
    write_samples(tmp_path, [{"src": [5] * 90, "tgt": [6]}] * 200, mode="append")
    dataset = ShardDataset(tmp_path, layout=SEQ2SEQ, max_tokens=200)
    dataset.load_state_dict(batches[2].state)
    assert list_indices(dataset) == list_indices(batches[3:])
    assert_each_once(list(dataset), 400)


@pytest.mark.parametrize(("copy_count", "negative_count"), [(12, 0), (3, 5)])
def test_no_text_occurs_twice_in_a_batch(tmp_path, copy_count, negative_count):
    rng = np.random.default_rng(0)
    samples = []
    for index in range(600):
        query = index // copy_count
        sample = {"src": [3 + query] * (2 + query % 9)}
        for name in ["tgt", *(f"negative_{number + 1}" for number in range(negative_count))]:
            sample[name] = rng.integers(3, 999, rng.integers(4, 30)).tolist()
        samples.append(sample)
    write_samples(tmp_path, samples)
    options = {"layout": BiEncoder(padding_free=True), "max_tokens": 256}
    dataset = ShardDataset(tmp_path, **options)
    for batches in (list(dataset), list(dataset), list(Stream(samples).bucket(**options))):
        assert_each_once(batches, 600)
        for batch in batches:
            assert len(set(batch.indices // copy_count)) == len(batch.indices)


def repeat_tokens(sample, rng):
    return {**sample, "tgt": np.repeat(sample["tgt"], rng.integers(1, 4, len(sample["tgt"])))}


@pytest.mark.parametrize(("window_bytes", "max_measured_samples"), [(20_000, 10**6), (2**25, 0)])
def test_augmented_samples_come_once_in_one_shape(
    tmp_path, monkeypatch, window_bytes, max_measured_samples
):
    monkeypatch.setattr("shardstream.read.side_lengths.MAX_MEASURED_SAMPLES", max_measured_samples)
    pairs = make_pairs(600, max_length=20)
    write_samples(tmp_path, pairs, block_samples=50)
    options = {"max_tokens": 256, "max_length": 64, "window_bytes": window_bytes}
    dataset = ShardDataset(tmp_path, layout=SEQ2SEQ, augment=repeat_tokens, **options)
    batches = list(dataset)
    assert len(batches) == len(dataset)
    assert_each_once(batches, 600)
    assert len({describe_shape(batch) for batch in batches}) == 1
    stored_count = sum(len(pair["tgt"]) for pair in pairs)
    assert sum(batch.num_tokens for batch in batches) == pytest.approx(2 * stored_count, rel=0.05)
    if max_measured_samples:
        assert batches[0]["input_ids"].shape[1] == pytest.approx(128, abs=16)


def test_samples_that_outgrow_the_plan_come_as_stored(tmp_path):
    def lengthen_some(sample, rng):
        # The trial takes 32 of the 200 blocks, and not these.
        if sample.index // 2 in range(1, 6):
            return {**sample, "src": [7] * 16}
        return sample

    lengthen_some.allow_unaugmented = True
    write_samples(tmp_path, [{"src": [5] * 8, "tgt": [6] * 8}] * 400, block_samples=2)
    dataset = ShardDataset(tmp_path, layout=SEQ2SEQ, max_tokens=64, augment=lengthen_some)
    batches = list(dataset)
    assert len(batches) == 50
    assert_each_once(batches, 400)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_stream_has_one_shape_on_all_ranks(shuffle):
    pairs = make_pairs(300, max_length=3) + make_pairs(300, max_length=60)
    case = Case(None, {}, LAYOUTS[0][1], [pairs], False)
    batches = []
    for rank in range(2):
        stream = Stream(pairs, rank=rank, world_size=2)
        options = {"max_tokens": MAX_TOKENS, "window_bytes": 4000, "shuffle": shuffle}
        batches += stream.bucket(layout=SEQ2SEQ, **options)
    case.check_batches(batches)
    assert sorted(list_real_indices(batches)) == list(range(600))


@pytest.mark.parametrize("options", [{}, {"global_batches": 4}])
def test_a_job_reads_each_window_about_once(tmp_path, monkeypatch, options):
    write_samples(tmp_path, make_pairs(3000), block_samples=10)
    request_sizes = []
    read_checked = Directory.read_checked

    def count_bytes(self, file, start, stop, *arguments):
        if file.endswith(".tar.zst"):
            request_sizes.append(stop - start)
        return read_checked(self, file, start, stop, *arguments)

    options = {"layout": SEQ2SEQ, "max_tokens": 300, "window_bytes": 13_000, **options}
    datasets = [ShardDataset(tmp_path, rank=rank, world_size=3, **options) for rank in range(3)]
    monkeypatch.setattr(Directory, "read_checked", count_bytes)
    read_epoch(datasets, 0, 0)
    copy_count = sum(request_sizes) / sum(f.stat().st_size for f in tmp_path.glob("*.tar.zst"))
    # With global_batches, each rank reads one or both of the two lanes.
    assert 0.9 < copy_count < (2.7 if "global_batches" in options else 1.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, "needs max_tokens"),
        ({"max_tokens": 64, "bucket": True}, "Omit bucket"),
        ({"max_tokens": 25}, "max_tokens=25 cannot hold 1 of the samples: the longest takes 30 "),
    ],
)
def test_options_that_cannot_apply_raise_at_construction(tmp_path, options, message):
    write_samples(tmp_path, [{"prompt": [3] * 10, "chosen": [4] * 10, "rejected": [5] * 10}])
    with pytest.raises(OptionError, match=message):
        ShardDataset(tmp_path, layout=Preference(padding_free=True), **options)


@pytest.mark.parametrize("is_upsampled", [False, True])
def test_packed_batches_of_tiny_samples_have_one_shape(tmp_path, is_upsampled):
    source = write_samples(tmp_path / "long", [{"input_ids": [5] * 64}] * 50)
    tiny = write_samples(tmp_path / "tiny", [{"input_ids": [5, 6]}] * 20)
    if is_upsampled:
        source = Mix({"long": source, "tiny": tiny}, weights={"long": 1, "tiny": 9})
    else:
        source = [source, tiny]
    batches = list(ShardDataset(source, layout="packed", max_length=64, max_tokens=128))
    assert len({describe_shape(batch) for batch in batches}) == 1
    assert len(batches[0]["cu_seq_lens_q"]) <= (67 if is_upsampled else 24)
