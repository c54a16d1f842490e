"""Deriving the limits of batches that have one shape from the lengths of the samples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.epoch import LengthStats
from shardstream.plan.fill import FillSamples, count_reference_batches, fill_reference
from shardstream.plan.margin import LengthSample
from shardstream.plan.options import BatchingConfig
from shardstream.plan.padding_free import Budgets
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, ceil_div, compute_offsets, split_by_total

# Without an index, a batch has room for samples of this mean length.
_ASSUMED_SAMPLE_LENGTH = 8
# A side's budget is a multiple of the first of these that is within `_MAX_ROUNDING` of it.
_LARGE_MULTIPLE = 64
_SMALL_MULTIPLE = 8
_MAX_ROUNDING = 0.002
# A pilot fill of this many samples shows how many a batch can have.
_PILOT_SAMPLES = 2**13
_MAX_PILOT_RANGES = 64
# Without the lengths of the sides, the limit on samples may add this fraction to the batches.
_MAX_SAMPLE_LIMIT_LOSS = 0.005
# An augmentation that can fall back on stored samples may lengthen the longest by this factor.
_MAX_AUGMENTED_GROWTH = 2
# Between these batch counts, budgets are lowered to fill the last batch. With fewer batches, that
# would lower them too much. With more, the last batch adds little padding.
_MIN_TIGHTENED_BATCHES = 32
_MAX_TIGHTENED_BATCHES = 128


class EpochSources(NamedTuple):
    """Source `i` has the blocks `bounds[i]:bounds[i + 1]`, and `shares[i]` of the first epoch."""

    bounds: Array
    shares: list[float]
    is_mix: bool


def make_default_budgets(limits: Mapping[str, int], options: BatchingConfig) -> Budgets:
    """Return budgets that depend on no data, for sides whose samples have the length `limits`."""
    max_tokens = options.max_tokens or 0
    max_sample_count = options.batch_size or ceil_div(max_tokens, _ASSUMED_SAMPLE_LENGTH)
    token_counts = dict.fromkeys(limits, max_tokens)
    return Budgets(token_counts, dict(limits), min(max_sample_count, max_tokens), is_measured=True)


def check_side_lengths(lengths: Array, options: BatchingConfig) -> None:
    """Raise `OptionError` if a sample fits no batch. `lengths` is by sample and side."""
    max_tokens = options.max_tokens or 0
    max_length = int(lengths.max(initial=0))
    if max_length <= max_tokens:
        return
    sample_count = np.count_nonzero(lengths.max(1) > max_tokens)
    raise OptionError(
        f"max_tokens={max_tokens} cannot hold {sample_count:,} of the samples: the longest takes "
        f"{max_length:,} tokens. Raise max_tokens to {max_length}, or set a max_length with which "
        'it fits, with too_long="truncate" or too_long="drop".'
    )


def derive_budgets(stats: LengthStats, sources: EpochSources) -> Budgets:
    """Return the budgets for `stats`, whose options have those of `make_default_budgets`."""
    defaults = stats.options.budgets
    assert defaults
    if stats.side_lengths is None:
        return _derive_from_costs(stats, defaults)
    values = stats.side_lengths.values
    check_side_lengths(values, stats.options)
    max_lengths = _choose_max_lengths([int(side.max()) for side in values.T], stats, defaults)

    use_counts = compute_use_counts(stats, sources)
    totals = _sum_side_tokens(stats, use_counts)
    pilots = _iterate_pilots(stats, sources, use_counts)
    budgets = _build_budgets(stats, max_lengths, totals, pilots)
    # Otherwise epochs fill their batches from other lengths than these.
    is_one_window = stats.block_bytes.sum() <= stats.options.window_bytes
    if is_one_window and not (sources.is_mix or stats.length_sample):
        return _tighten_budgets(values, budgets)
    return budgets


def derive_sampled_budgets(
    stats: LengthStats,
    sources: EpochSources,
    block_totals: Array,
    pilots: Sequence[Array],
    rows_per_side: int,
) -> Budgets:
    """Like `derive_budgets`, for data whose lengths are known only in a few blocks.

    Args:
        stats: The samples.
        sources: Their sources.
        block_totals: The tokens, by block and side.
        pilots: Lengths of the epoch and of each source, by sample and side.
        rows_per_side: How many of a sample's rows a side may join.
    """
    defaults = stats.options.budgets
    assert defaults
    max_width = int(stats.options.compute_widths(np.flatnonzero(stats.counts)[-1:])[0])
    stored = [min(max_width * rows_per_side, limit) for limit in defaults.max_lengths.values()]
    use_counts = compute_use_counts(stats, sources)
    pilots = [lengths[:: ceil_div(len(lengths), _PILOT_SAMPLES)] for lengths in pilots]
    trial = stats.length_sample
    if trial:
        totals = _sum_side_tokens(stats, use_counts)
        weights = trial.weights * use_counts[trial.blocks]
        pilots.append(trial.sides_after[_draw_weighted(weights)[0]])
    else:
        totals = [math.fsum(use_counts * side) for side in block_totals.T]
    return _build_budgets(stats, _choose_max_lengths(stored, stats, defaults), totals, pilots)


def compute_use_counts(stats: LengthStats, sources: EpochSources) -> Array:
    """Return, by block, how often the first epoch takes each sample, up to a common factor."""
    source_sizes = np.add.reduceat(stats.block_samples, sources.bounds[:-1]).clip(1)
    return np.asarray(np.divide(sources.shares, source_sizes).repeat(np.diff(sources.bounds)))


def _build_budgets(
    stats: LengthStats, max_lengths: dict[str, int], totals: list[float], pilots: Iterable[Array]
) -> Budgets:
    """Return budgets in the ratio of the sides' `totals`, with a sample limit from `pilots`."""
    max_tokens = stats.options.max_tokens or 0
    token_counts = compute_token_counts(totals, max_lengths, max_tokens)
    unlimited = Budgets(token_counts, max_lengths, max_tokens, is_measured=True)
    sample_count = max(_measure_sample_count(lengths, unlimited) for lengths in pilots)
    return replace(unlimited, max_sample_count=_limit_sample_count(sample_count, stats.options))


def compute_token_counts(
    totals: Sequence[float], max_lengths: Mapping[str, int], max_tokens: int
) -> dict[str, int]:
    """Return each side's budget, in proportion to its total. The largest total has `max_tokens`."""
    token_counts = {}
    for (side, max_length), total in zip(max_lengths.items(), totals, strict=True):
        token_count = max_tokens
        if total < max(totals):
            token_count = _round_budget(max_tokens * total / max(totals), max_length)
        token_counts[side] = min(token_count, max_tokens)
    return token_counts


def _tighten_budgets(lengths: Array, budgets: Budgets) -> Budgets:
    """Return narrower budgets for as many batches, if that removes the padding of a last batch."""
    max_tokens = max(budgets.token_counts.values())
    totals = lengths.sum(0, np.int64).tolist()
    if not _MIN_TIGHTENED_BATCHES < max(totals) / max_tokens < _MAX_TIGHTENED_BATCHES:
        return budgets
    samples = FillSamples(lengths)
    batch_count = count_reference_batches(samples, budgets)
    max_reduction = max_tokens // _MIN_TIGHTENED_BATCHES
    min_width = max(max_tokens - max_reduction, *budgets.max_lengths.values())
    first_width = (max_tokens - 1) // _SMALL_MULTIPLE * _SMALL_MULTIPLE
    fitting = [budgets, budgets]
    for width in range(first_width, min_width - 1, -_SMALL_MULTIPLE):
        token_counts = compute_token_counts(totals, budgets.max_lengths, width)
        narrower = replace(budgets, token_counts=token_counts)
        if count_reference_batches(samples, narrower) > batch_count:
            break
        fitting.append(narrower)
    # Random fills would rarely fit the narrowest, and every epoch would take the reference fill.
    return fitting[-2]


def _choose_max_lengths(stored: list[int], stats: LengthStats, defaults: Budgets) -> dict[str, int]:
    """Return each side's length limit, given the length of its longest `stored` sample."""
    trial = stats.length_sample
    max_lengths = {}
    for index, (side, limit) in enumerate(defaults.max_lengths.items()):
        max_length = max(stored[index], 1)
        if trial and trial.can_lengthen:
            # A longer sample would be an error, unless its stored form can replace it.
            augmented_length = limit
            if trial.allows_stored:
                longest = max(max_length, int(trial.sides_after[:, index].max()))
                augmented_length = min(_MAX_AUGMENTED_GROWTH * longest, limit)
            max_length = max(max_length, augmented_length)
        max_lengths[side] = max_length
    return max_lengths


def _sum_side_tokens(stats: LengthStats, use_counts: Array) -> list[float]:
    """Return each side's tokens in an epoch. `fsum` gives the same result on every machine."""
    trial = stats.length_sample
    if trial:
        weights = trial.weights * use_counts[trial.blocks]
        return [math.fsum(weights * side) for side in trial.sides_after.T]
    assert stats.side_lengths
    blocks = np.flatnonzero(stats.block_samples)
    starts = stats.side_lengths.block_starts[blocks]
    return [
        math.fsum(use_counts[blocks] * np.add.reduceat(side, starts, dtype=np.int64))
        for side in stats.side_lengths.values.T
    ]


def _round_budget(token_count: float, max_length: int) -> int:
    """Return a multiple of 8 or 64, on which GPUs are fastest, of at least `max_length`."""
    rounded = round(token_count / _LARGE_MULTIPLE) * _LARGE_MULTIPLE
    if abs(rounded - token_count) > _MAX_ROUNDING * token_count:
        rounded = round(token_count / _SMALL_MULTIPLE) * _SMALL_MULTIPLE
    return max(rounded, ceil_div(max_length, _SMALL_MULTIPLE) * _SMALL_MULTIPLE)


def _iterate_pilots(
    stats: LengthStats, sources: EpochSources, use_counts: Array
) -> Iterator[Array]:
    """Yield random side lengths of the epoch, and of each part that may fill batches by itself."""
    assert stats.side_lengths
    trial = stats.length_sample
    if trial:
        weights = trial.weights * use_counts[trial.blocks]
        yield trial.sides_after[_draw_weighted(weights)[0]]

    # A later phase of a mix may have any weights, and unshuffled windows are ranges of blocks.
    ranges: list[tuple[int, int]] = []
    if len(sources.shares) > 1:
        ranges += pairwise(sources.bounds.tolist())
    total_bytes = int(stats.block_bytes.sum())
    if not stats.options.shuffle and total_bytes > stats.options.window_bytes:
        range_bytes = max(stats.options.window_bytes, total_bytes // _MAX_PILOT_RANGES)
        ranges += pairwise(split_by_total(stats.block_bytes, range_bytes).tolist())
    weighted_ranges = [(0, stats.block_samples * use_counts)]
    weighted_ranges += [(first, stats.block_samples[first:stop]) for first, stop in ranges]
    for first_block, block_weights in weighted_ranges:
        if not block_weights.any():
            continue
        indices, bits = _draw_weighted(block_weights)
        blocks = first_block + indices
        rows = stats.side_lengths.block_starts[blocks] + bits % stats.block_samples[blocks]
        yield stats.side_lengths.values[rows]


def _draw_weighted(weights: Array) -> tuple[Array, Array]:
    """Return `_PILOT_SAMPLES` indices in proportion to `weights`, and random bits for each."""
    offsets = compute_offsets((weights * (2**40 / math.fsum(weights))).astype(np.int64))
    bits = (hash_integers(np.arange(2 * _PILOT_SAMPLES), np.uint64(0)) >> 1).astype(np.int64)
    index_bits, other_bits = bits.reshape(2, -1)
    return offsets.searchsorted(index_bits % offsets[-1], "right") - 1, other_bits


def _measure_sample_count(lengths: Array, budgets: Budgets) -> int:
    """Return a limit on the samples of a batch that hardly adds padding to `lengths`."""
    sizes = fill_reference(FillSamples(lengths), budgets).sizes
    # Where the pilot has few batches, other draws are likely to have larger ones.
    return int(sizes.max()) + int(sizes.max() - np.median(sizes)) // 2


def _derive_from_costs(stats: LengthStats, defaults: Budgets) -> Budgets:
    """Return equal budgets, which is all that the cost of each sample supports."""
    options = stats.options
    max_tokens = options.max_tokens or 0
    costs = np.flatnonzero(stats.counts)
    widths = options.compute_widths(costs).clip(max=max_tokens)
    stored = [min(int(widths.max()), limit) for limit in defaults.max_lengths.values()]
    # A limit of `capacities[i]` makes each shorter sample take as much of a batch as those of `i`.
    capacities = max_tokens // widths
    counts = stats.counts[costs]
    weights = counts / capacities
    losses = counts.cumsum() / capacities - weights.cumsum()
    index = np.flatnonzero(losses <= _MAX_SAMPLE_LIMIT_LOSS * math.fsum(weights))[-1]
    return Budgets(
        defaults.token_counts,
        _choose_max_lengths(stored, stats, defaults),
        _limit_sample_count(int(capacities[index]), options),
        is_measured=False,
    )


def _limit_sample_count(sample_count: int, options: BatchingConfig) -> int:
    if sample_count > _SMALL_MULTIPLE:
        sample_count += -sample_count % _SMALL_MULTIPLE
    return min(sample_count, options.batch_size or sample_count)


def count_max_packed_samples(counts: Array, options: BatchingConfig) -> int:
    """Return how many of the shortest samples of the histogram `counts` fit one packed batch."""
    width = options.row_length or options.max_length or 0
    height = options.compute_max_rows(width)
    widths = options.compute_widths(np.arange(len(counts)))
    # By cost: the tokens that remain after all shorter samples.
    free_tokens = height * width - compute_offsets(counts * widths)[:-1]
    sample_count = int(np.minimum(counts, free_tokens.clip(0) // widths).sum())
    if options.concatenates:
        # Each row can also start and end with a piece of a sample.
        sample_count += 2 * height
    return sample_count


def count_max_augmented_samples(trial: LengthSample, options: BatchingConfig) -> int:
    """Return how many samples fit one packed batch, if all are as short as any of `trial`."""
    width = options.max_length or 0
    min_width = options.compute_widths(trial.costs_after).min()
    return int(ceil_div(options.compute_max_rows(width) * width, min_width))
