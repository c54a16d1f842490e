"""`BitMask`: a set of samples, which is built and read in chunks so that no size is too large."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from shardstream.format.pages import release_pages
from shardstream.format.wire import compute_hash
from shardstream.ragged import Array, ceil_div, compute_offsets, split_by_total, unpack_bit_range
from shardstream.storage.counts import iter_stored_chunks
from shardstream.storage.spool import Spool

# A multiple of 8.
CHUNK_SAMPLES = 2**22


@dataclass(frozen=True, eq=False)
class BitMask:
    """A boolean for each of `size` samples.

    Attributes:
        bits: The result of `np.packbits`, or None if all are true.
    """

    size: int
    bits: Array | None = None

    @classmethod
    def from_array(cls, mask: Array) -> BitMask:
        return cls(len(mask), np.packbits(mask))

    @classmethod
    def from_chunks(cls, size: int, chunks: Iterable[Array]) -> BitMask:
        """Return the concatenation of the boolean `chunks`, which have `size` items in total."""
        return cls._from_packed(size, _pack_chunks(chunks))

    @classmethod
    def from_ranges(cls, size: int, get_range: Callable[[int, int], Array]) -> BitMask:
        """Return the mask whose items from `start` to `stop` are `get_range(start, stop)`."""
        return cls.from_chunks(size, (get_range(*bounds) for bounds in iter_ranges(size)))

    @classmethod
    def from_indices(cls, size: int, indices: Array) -> BitMask:
        """Return the mask that is true at the sorted `indices`."""

        def get_range(start: int, stop: int) -> Array:
            mask = np.zeros(stop - start, bool)
            mask[indices[indices.searchsorted(start) : indices.searchsorted(stop)] - start] = True
            return mask

        return cls.from_ranges(size, get_range)

    @classmethod
    def load_or_compute(cls, size: int, key: str | None, compute: Callable[[], BitMask]) -> BitMask:
        """Return `compute()`, which is stored under `key` for later opens unless that is None."""
        if key is None:
            return compute()
        chunks = iter_stored_chunks(
            key, lambda: ({"bits": bits} for bits in compute()._iter_packed())
        )
        return cls._from_packed(size, (chunk["bits"] for chunk in chunks))

    @classmethod
    def _from_packed(cls, size: int, parts: Iterable[Array]) -> BitMask:
        spool = Spool()
        for part in parts:
            spool.append(part)
        return cls(size, spool.finish())

    def get_range(self, start: int, stop: int) -> Array:
        """Return the items from `start` to `stop` as a new boolean array."""
        if self.bits is None:
            return np.ones(stop - start, bool)
        items = unpack_bit_range(self.bits, start, stop - start)
        release_pages(self.bits)
        return items

    def get_bits(self) -> Array:
        """Return `bits`, also if all items are true."""
        if self.bits is None:
            return self._from_packed(self.size, self._iter_packed()).get_bits()
        return self.bits

    def to_array(self) -> Array:
        return self.get_range(0, self.size)

    def take(self, indices: Array) -> Array:
        """Return the items at `indices`."""
        if self.bits is None:
            return np.ones(len(indices), bool)
        values = self.bits[indices >> 3] << (indices & 7).astype(np.uint8)
        release_pages(self.bits)
        return np.asarray(values >= 128)

    def count(self, stop: int | None = None) -> int:
        """Return the number of true items, or of those before `stop`."""
        if stop is None:
            stop = self.size
        return int(self.count_ranges(np.array([0, stop]))[0])

    def count_ranges(self, bounds: Array) -> Array:
        """Return the number of true items between each two of the sorted indices `bounds`."""
        if self.bits is None:
            return np.diff(bounds)
        # The true items before each bound. Those at `size` are set last.
        counts = np.zeros(len(bounds), np.int64)
        total = 0
        for (start, stop), bits in zip(iter_ranges(self.size), self._iter_packed(), strict=True):
            words = np.append(bits, np.zeros(-len(bits) % 8, np.uint8)).view(">u8")
            word_offsets = total + compute_offsets(np.bitwise_count(words.view(np.uint64)))
            chunk = slice(*bounds.searchsorted([start, stop]))
            word_indices, bit_counts = np.divmod(bounds[chunk] - start, 64)
            # A shift by 64 gives 0.
            first_bits = words[word_indices] >> (64 - bit_counts).astype(np.uint64)
            counts[chunk] = word_offsets[word_indices] + np.bitwise_count(first_bits)
            total = int(word_offsets[-1])
        counts[bounds == self.size] = total
        return np.diff(counts)

    def hash_ranges(self, bounds: Array, counts: Array) -> Array:
        """Return the hash of each range's items, as bytes. `counts` is `count_ranges(bounds)`."""
        sizes = np.diff(bounds)
        hashes = np.zeros(len(sizes), np.uint64)
        # Most ranges of a large mask may be uniform, and those of one size have one hash.
        for value in (0, 1):
            is_uniform = counts == value * sizes
            distinct_sizes, inverse = np.unique(sizes[is_uniform], return_inverse=True)
            size_hashes = [compute_hash(bytes([value]) * size) for size in distinct_sizes.tolist()]
            hashes[is_uniform] = np.array(size_hashes, np.uint64)[inverse]
        is_mixed = (counts > 0) & (counts < sizes)
        for first, stop in pairwise(split_by_total(sizes, CHUNK_SAMPLES).tolist()):
            indices = first + np.flatnonzero(is_mixed[first:stop])
            if not len(indices):
                continue
            offset = int(bounds[indices[0]])
            data = self.get_range(offset, int(bounds[indices[-1] + 1])).view(np.uint8).data
            starts = bounds[indices] - offset
            ranges = zip(starts.tolist(), (starts + sizes[indices]).tolist(), strict=True)
            range_hashes = [compute_hash(data[start:end]) for start, end in ranges]
            hashes[indices] = np.array(range_hashes, np.uint64)
        return hashes

    def intersect(self, other: BitMask) -> BitMask:
        if self.bits is None:
            return other
        if other.bits is None:
            return self
        parts = map(np.bitwise_and, self._iter_packed(), other._iter_packed())
        return self._from_packed(self.size, parts)

    def subtract(self, other: BitMask) -> BitMask:
        pairs = zip(self._iter_packed(), other._iter_packed(), strict=True)
        return self._from_packed(self.size, (bits & ~other_bits for bits, other_bits in pairs))

    def compute_digest(self) -> str:
        """Return a text that differs between masks with different items."""
        if self.bits is None:
            return str(self.size)
        hasher = xxhash.xxh3_128(str(self.size).encode())
        for bits in self._iter_packed():
            hasher.update(bits.data)
        return hasher.hexdigest()

    def _iter_packed(self) -> Iterator[Array]:
        for start, stop in iter_ranges(self.size):
            if self.bits is None:
                bits = np.full(ceil_div(stop - start, 8), 255, np.uint8)
                # `np.packbits` pads with zeros.
                bits[-1:] <<= -stop % 8
                yield bits
            else:
                yield self.bits[start // 8 : ceil_div(stop, 8)]
                release_pages(self.bits)


def iter_ranges(size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of each chunk of `size` samples."""
    for start in range(0, size, CHUNK_SAMPLES):
        yield start, min(start + CHUNK_SAMPLES, size)


def _pack_chunks(chunks: Iterable[Array]) -> Iterator[Array]:
    remainder = np.zeros(0, bool)
    for chunk in chunks:
        if len(remainder):
            chunk = np.concatenate([remainder, chunk])
        whole_count = len(chunk) - len(chunk) % 8
        yield np.packbits(chunk[:whole_count])
        remainder = chunk[whole_count:]
    yield np.packbits(remainder)
