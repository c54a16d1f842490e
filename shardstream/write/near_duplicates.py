"""An index of MinHash signatures in temporary files, which finds near-duplicates in order.

A signature is divided into bands. Samples that are equal in a band are candidates, and a candidate
is a near-duplicate if enough slots of the whole signatures are equal. The result depends only on
the order of the samples, and not on how they are batched.
"""

import math
import os
import tempfile
from collections import defaultdict
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from shardstream.encode.signatures import SIGNATURE_SLOTS
from shardstream.errors import OptionError
from shardstream.ragged import Array

# The probability that two samples whose similarity is exactly the threshold become candidates.
_MIN_CANDIDATE_PROBABILITY = 0.95
# Only the first kept samples with one band are candidates. Otherwise, the time would be quadratic
# in the number of samples that share a template.
_MAX_BUCKET_SAMPLES = 16
_BATCH_SAMPLES = 2**15
_MERGE_ENTRIES = 2**20
# An entry of the index has a band's key in its high 32 bits, and a sample's id in the low ones.
_KEY_MASK = np.uint64(0xFFFF_FFFF_0000_0000)
_MAX_SAMPLES = 2**32


class _ArrayFile:
    """An append-only array in a temporary file."""

    def __init__(self, dtype: type) -> None:
        self._dtype: np.dtype = np.dtype(dtype)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0

    def append(self, values: Array) -> None:
        # Mapping the file moves its position.
        self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self._file.flush()
        self.size += values.size

    def map(self, start: int, stop: int) -> Array:
        """Return a range of the array. Its pages are resident only while the result is alive."""
        offset = start * self._dtype.itemsize
        return np.asarray(np.memmap(self._file, self._dtype, "r", offset, (stop - start,)))

    def close(self) -> None:
        self._file.close()


class _Run(_ArrayFile):
    """For each band in turn, the sorted entries of `sample_count` consecutive samples."""

    def __init__(self, sample_count: int) -> None:
        super().__init__(np.uint64)
        self.sample_count = sample_count

    def map_band(self, band: int) -> Array:
        return self.map(band * self.sample_count, (band + 1) * self.sample_count)


class NearDuplicateIndex:
    """The signatures of the kept samples. `threshold` is the minimum Jaccard similarity."""

    def __init__(self, threshold: float) -> None:
        self._min_equal_slots = math.ceil(threshold * SIGNATURE_SLOTS)
        self._band_slots = _choose_band_slots(threshold)
        self._band_count = SIGNATURE_SLOTS // self._band_slots
        self._signatures = _ArrayFile(np.uint16)
        # From the oldest to the newest. Each is several times the size of the next.
        self._runs: list[_Run] = []

    def add(self, signatures: Array, keeps_all: bool = False) -> Array:
        """Return which `signatures` are similar to an earlier kept one, and keep the others.

        A signature of zeros is neither compared nor kept. With `keeps_all`, none is compared.
        """
        is_duplicate = np.zeros(len(signatures), bool)
        all_rows = np.flatnonzero(signatures.any(axis=1))
        for start in range(0, len(all_rows), _BATCH_SAMPLES):
            rows = all_rows[start : start + _BATCH_SAMPLES]
            batch = signatures[rows]
            keys = self._compute_band_keys(batch)
            is_kept = np.ones(len(rows), bool)
            if not keeps_all:
                bucket_sizes = self._drop_indexed_duplicates(batch, keys, is_kept)
                self._drop_batch_duplicates(batch, keys, bucket_sizes, is_kept)
            self._insert(batch[is_kept], keys[:, is_kept])
            is_duplicate[rows] = ~is_kept
        return is_duplicate

    def close(self) -> None:
        """Delete the temporary files."""
        for file in (self._signatures, *self._runs):
            file.close()

    def _compute_band_keys(self, signatures: Array) -> Array:
        """Return the keys, indexed by band and sample."""
        keys = np.zeros((len(signatures), self._band_count), np.uint64)
        for slot in range(self._band_slots):
            keys += signatures[:, slot :: self._band_slots][:, : self._band_count]
            keys *= np.uint64(0x9E3779B97F4A7C15)
        return np.ascontiguousarray(keys.T) & _KEY_MASK

    def _are_similar(self, first: Array, second: Array) -> Array:
        return np.asarray(np.count_nonzero(first == second, axis=-1) >= self._min_equal_slots)

    def _drop_indexed_duplicates(self, signatures: Array, keys: Array, is_kept: Array) -> Array:
        """Clear `is_kept` for the duplicates of earlier batches. Return the buckets' sizes."""
        bucket_sizes = np.zeros(keys.shape, np.int64)
        if not self._runs:
            return bucket_sizes
        for band, band_keys in enumerate(keys):
            stored = self._signatures.map(0, self._signatures.size).reshape(-1, SIGNATURE_SLOTS)
            sizes = bucket_sizes[band]
            # Sorted queries read each run from its start to its end.
            sorted_rows = band_keys.argsort()
            for run in self._runs:
                entries = run.map_band(band)
                rows = sorted_rows
                positions = entries.searchsorted(band_keys[rows])
                # Each iteration compares the remaining rows with the next entry of their bucket.
                while len(rows):
                    candidates = entries[positions.clip(max=len(entries) - 1)]
                    has_candidate = (candidates & _KEY_MASK) == band_keys[rows]
                    has_candidate &= positions < len(entries)
                    has_candidate &= is_kept[rows] & (sizes[rows] < _MAX_BUCKET_SAMPLES)
                    rows = rows[has_candidate]
                    positions = positions[has_candidate] + 1
                    sizes[rows] += 1
                    ids = candidates[has_candidate] & ~_KEY_MASK
                    is_kept[rows] = ~self._are_similar(stored[ids], signatures[rows])
        return bucket_sizes

    def _drop_batch_duplicates(
        self, signatures: Array, keys: Array, bucket_sizes: Array, is_kept: Array
    ) -> None:
        """Clear `is_kept` for the duplicates of earlier samples of the same batch."""
        # Most samples share no band with another, and need no Python loop.
        is_shared = np.zeros(keys.shape, bool)
        for band, band_keys in enumerate(keys):
            rows = np.flatnonzero(is_kept & (bucket_sizes[band] < _MAX_BUCKET_SAMPLES))
            _, key_indices, counts = np.unique(
                band_keys[rows], return_inverse=True, return_counts=True
            )
            is_shared[band, rows] = counts[key_indices] > 1
        rows, bands = np.nonzero(is_shared.T)
        bucket_ids = keys[bands, rows] | bands.astype(np.uint64)
        capacities = _MAX_BUCKET_SAMPLES - bucket_sizes[bands, rows]
        memberships = zip(rows.tolist(), bucket_ids.tolist(), capacities.tolist(), strict=True)

        kept_rows: dict[int, list[int]] = defaultdict(list)
        for row, row_memberships in groupby(memberships, itemgetter(0)):
            buckets = [
                (kept_rows[bucket_id], capacity) for _, bucket_id, capacity in row_memberships
            ]
            candidates = list({candidate for bucket, _ in buckets for candidate in bucket})
            if candidates and self._are_similar(signatures[candidates], signatures[row]).any():
                is_kept[row] = False
                continue
            for bucket, capacity in buckets:
                if len(bucket) < capacity:
                    bucket.append(row)

    def _insert(self, signatures: Array, keys: Array) -> None:
        if not len(signatures):
            return
        first_id = self._signatures.size // SIGNATURE_SLOTS
        if first_id + len(signatures) > _MAX_SAMPLES:
            raise OptionError(
                f"Near-duplicates can be found among at most {_MAX_SAMPLES:,} samples.",
                remedy="Write the corpus as several datasets.",
            )
        self._signatures.append(signatures)
        run = _Run(len(signatures))
        ids = np.arange(first_id, first_id + len(signatures), dtype=np.uint64)
        run.append(np.sort(keys | ids, axis=1))
        # Merging runs of similar size keeps their number logarithmic in the number of samples.
        while self._runs and self._runs[-1].sample_count < 4 * run.sample_count:
            run = self._merge_runs(self._runs.pop(), run)
        self._runs.append(run)

    def _merge_runs(self, first: _Run, second: _Run) -> _Run:
        merged = _Run(first.sample_count + second.sample_count)
        for band in range(self._band_count):
            # Between two pivots, each run has at most `_MERGE_ENTRIES`.
            pivots = np.union1d(
                first.map_band(band)[::_MERGE_ENTRIES], second.map_band(band)[::_MERGE_ENTRIES]
            )
            first_bounds, second_bounds = (
                pairwise([*run.map_band(band).searchsorted(pivots), run.sample_count])
                for run in (first, second)
            )
            for first_range, second_range in zip(first_bounds, second_bounds, strict=True):
                first_entries = first.map_band(band)[slice(*first_range)]
                second_entries = second.map_band(band)[slice(*second_range)]
                merged.append(np.sort(np.concatenate([first_entries, second_entries])))
        first.close()
        second.close()
        return merged


def _choose_band_slots(threshold: float) -> int:
    """Return the widest bands that still find the pairs at `threshold`, with fewest candidates."""
    for slot_count in range(16, 1, -1):
        miss_probability = (1 - threshold**slot_count) ** (SIGNATURE_SLOTS // slot_count)
        if 1 - miss_probability >= _MIN_CANDIDATE_PROBABILITY:
            return slot_count
    return 1
