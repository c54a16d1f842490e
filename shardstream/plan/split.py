"""Which samples `Source.split` holds out, as a pure function of their indices in write order.

All datasets hash their indices with one key, so neither a dataset's location nor its position in
a list has any effect.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.rng import RandomPurpose, draw_random_bits, hash_integers
from shardstream.ragged import Array, ceil_div
from shardstream.sources.mask import BitMask
from shardstream.sources.source import Split
lazy import shardstream.plan.split_kernel as split_kernel

# The hashes of one chunk fit in the CPU cache.
_CHUNK_SAMPLES = 2**15
# From this size on, the kernel saves more time than importing Numba takes.
_MIN_COMPILED_SAMPLES = 2**26
_COMPILED_CHUNK_SAMPLES = 2**20


class Candidates(NamedTuple):
    """The samples of one dataset that a split divides."""

    is_selected: BitMask  # over the stored samples
    # The sample count after the first write and after each append that the split may draw from.
    write_ends: Sequence[int]
    depth: int  # how many splits by fraction have already been applied


def choose_held_out(split: Split, datasets: Sequence[Candidates]) -> list[BitMask]:
    """Return the samples that `split` holds out of each of `datasets`. Ties go to the earlier."""
    sample_count = sum(dataset.is_selected.count() for dataset in datasets)
    held_out = []
    if isinstance(split.size, Fraction):
        held_out = [_choose_fraction(dataset, split.size, split.seed) for dataset in datasets]
    elif split.size < sample_count:
        held_out = _choose_count(datasets, split.size, split.seed)
    if not 0 < sum(mask.count() for mask in held_out) < sample_count:
        raise OptionError(
            f"{split.describe()} of {sample_count:,} samples leaves one part empty. "
            "Give a count or a fraction that leaves samples in both."
        )
    return held_out


def choose_one_per_run(start: int, stop: int, fraction: Fraction, key: np.uint64) -> Array:
    """Return one index of every `1 / fraction`, by hashing with `key`, from `start` to `stop`.

    A larger range only adds indices, so an append moves no sample.
    """
    runs = np.arange(math.floor(start * fraction), math.ceil(stop * fraction) + 1)
    bounds = ceil_div(runs * fraction.denominator, fraction.numerator)
    # The shift keeps the hashes non-negative as int64.
    hashes = (hash_integers(runs[:-1], key) >> 1).astype(np.int64)
    indices: Array = bounds[:-1] + hashes % np.diff(bounds)
    return indices[(start <= indices) & (indices < stop)]


def find_lowest_hashes(mask: BitMask, end: int, count: int, key: np.uint64) -> Array:
    """Return up to `count` indices before `end` in `mask`: the lowest hashes under `key`."""
    lowest = np.zeros(0, np.int64)
    max_hash = np.uint64(2**64 - 1)
    is_compiled = end >= _MIN_COMPILED_SAMPLES
    chunk_size = max(_COMPILED_CHUNK_SAMPLES if is_compiled else _CHUNK_SAMPLES, count)
    buffer = np.empty(min(chunk_size, end), np.int64)
    for start in range(0, end, chunk_size):
        stop = min(start + chunk_size, end)
        if is_compiled:
            indices = buffer[: split_kernel.find_hashes_below(start, stop, key, max_hash, buffer)]
        else:
            indices = start + np.flatnonzero(hash_integers(np.arange(start, stop), key) <= max_hash)
        lowest = np.append(lowest, indices[mask.take(indices)])
        if len(lowest) > count:
            hashes = hash_integers(lowest, key)
            max_hash = np.partition(hashes, count - 1)[count - 1]
            lowest = lowest[hashes <= max_hash]  # one key gives no two indices the same hash
    return lowest


def make_split_key(seed: int, depth: int = 0) -> np.uint64:
    """Return the hash key of a split that is nested in `depth` others."""
    key: np.uint64 = draw_random_bits(1, seed, 0, RandomPurpose.SPLIT, depth)[0]
    return key


def _choose_fraction(dataset: Candidates, fraction: Fraction, seed: int) -> BitMask:
    # With the key of the split before it, a nested split would choose the same samples again.
    key = make_split_key(seed, dataset.depth)

    def mark_range(start: int, stop: int) -> Array:
        is_chosen = np.zeros(stop - start, bool)
        is_chosen[choose_one_per_run(start, stop, fraction, key) - start] = True
        return is_chosen

    return BitMask.from_ranges(dataset.is_selected.size, mark_range).intersect(dataset.is_selected)


def _choose_count(datasets: Sequence[Candidates], count: int, seed: int) -> list[BitMask]:
    key = make_split_key(seed)
    lowest = [
        find_lowest_hashes(dataset.is_selected, end, count, key)
        for dataset, end in zip(datasets, find_candidate_ends(datasets, count), strict=True)
    ]
    hashes = hash_integers(np.concatenate(lowest), key)
    is_chosen = np.zeros(len(hashes), bool)
    is_chosen[np.argsort(hashes, kind="stable")[:count]] = True
    masks = np.split(is_chosen, np.cumsum([len(indices) for indices in lowest[:-1]], dtype=int))
    return [
        BitMask.from_indices(dataset.is_selected.size, indices[mask])
        for dataset, indices, mask in zip(datasets, lowest, masks, strict=True)
    ]


def find_candidate_ends(datasets: Sequence[Candidates], count: int) -> list[int]:
    """Return the index before which a split by count draws from each of `datasets`.

    No append changes it.
    """
    ends = [dataset.write_ends[0] for dataset in datasets]
    # Several datasets do not record which of them was appended to first, so any rule that drew
    # from their appends could be changed by the next one.
    if len(datasets) == 1:
        for end in datasets[0].write_ends[1:]:
            if datasets[0].is_selected.count(ends[0]) > count:
                break
            ends = [end]
    candidate_count = sum(
        dataset.is_selected.count(end) for dataset, end in zip(datasets, ends, strict=True)
    )
    if candidate_count < count:
        raise OptionError(
            f"split({count}) of a list draws from each dataset's first write, so that an append "
            f"moves no sample, and those writes have only {candidate_count:,} of the source's "
            "samples. Split by a fraction, or split each dataset separately."
        )
    return ends
