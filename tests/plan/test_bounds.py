"""The bounds that make `len` the same in every epoch, against the epochs' actual batches."""

import numpy as np
import pytest

from shardstream.format.lengths import Histograms
from shardstream.format.manifest import BLOCK_ROW
from shardstream.plan.batcher import Batcher
from shardstream.plan.cycles import CostModel, Cycles
from shardstream.plan.epoch import LengthStats, PlainEpochPlanner
from shardstream.plan.options import BatchingConfig
from shardstream.plan.phases import Phases
from shardstream.plan.rng import compute_spread_order
from shardstream.sources.mix import Mix, SourceSize


def plan_unmeasured(plan, window_index):
    """Return a window's plan, which must request no measurement without augmentation."""
    with pytest.raises(StopIteration) as stop:
        next(plan.plan_window(window_index))
    return stop.value.value


def make_random_blocks(rng, block_count):
    """Return each block's costs: constant, at two extremes, or log-normal."""

    def generate_extremes(size):
        probability = rng.random()
        return rng.choice([1, 100], size, p=[probability, 1 - probability])

    generators = [
        lambda size: np.full(size, rng.integers(1, 100)),
        generate_extremes,
        lambda size: np.exp(rng.normal(2.5, 1, size)).clip(1, 100).astype(int),
    ]
    generate_costs = generators[rng.integers(3)]
    return [np.sort(generate_costs(rng.integers(1, 300))) for _ in range(block_count)]


def make_stats(blocks, **options):
    table = np.zeros(len(blocks), BLOCK_ROW)
    table["samples"] = list(map(len, blocks))
    histograms = Histograms.join(list(map(Histograms.from_block, blocks)))
    return LengthStats(table, histograms, BatchingConfig(**options), 0)


@pytest.mark.parametrize("seed", range(60))
def test_no_run_of_a_cycle_exceeds_its_weight_bound(seed):
    rng = np.random.default_rng(seed)
    blocks = make_random_blocks(rng, rng.integers(1, 6))
    stats = make_stats(blocks, max_tokens=int(rng.choice([100, 1000])))
    weights = Batcher(stats.counts, stats.options, stats.sample_count).weights
    model = CostModel(stats, weights)
    cycle, _ = Cycles(stats, np.array([0, len(stats.block_samples)])).get_cycle(0, weights)
    costs = np.concatenate(
        [blocks[b][compute_spread_order(len(blocks[b]))] for b in cycle.slices.blocks]
    )
    prefix_sums = np.append(0, np.tile(weights[costs], 4).cumsum())
    starts = np.arange(len(costs))
    assert (
        model.compute_prefix_weights(cycle, starts + len(costs)).tolist()
        == prefix_sums[starts + len(costs)].tolist()
    )
    for length in rng.integers(1, 3 * len(costs), 20).tolist():
        max_weight = (prefix_sums[starts + length] - prefix_sums[starts]).max()
        assert max_weight <= model.compute_max_weight(cycle, length, stats.counts)


@pytest.mark.parametrize("seed", range(60))
def test_window_quotas_suffice_in_every_epoch(seed):
    rng = np.random.default_rng(seed)
    blocks = make_random_blocks(rng, 12)
    max_tokens = int(rng.choice([100, 700]))
    stats = make_stats(
        blocks, max_tokens=max_tokens, seed=seed, window_bytes=int(rng.choice([9e3, 4e4]))
    )
    planner = PlainEpochPlanner(stats)
    if seed % 3:
        mix = Mix(dict.fromkeys("abc"), temperature=3, epoch_samples=int(rng.integers(99, 4000)))
        cycles = Cycles(stats, np.array([0, 1, 4, 12]))
        planner = Phases(mix, cycles, list(map(SourceSize, cycles.sizes.tolist()))).first_planner
    for epoch in range(4):
        plan = planner.plan_epoch(epoch, planner.batch_count)
        windows = [plan_unmeasured(plan, index) for index in range(len(plan.window_starts) - 1)]
        assert plan.window_starts[-1] == planner.batch_count
        assert sum(window.sizes.sum() for window in windows) == planner.sample_count
        for window, quota in zip(windows, np.diff(plan.window_starts), strict=True):
            assert len(window.contents.sizes) <= quota == len(window.sizes)
            assert window.sizes.min() > 0
