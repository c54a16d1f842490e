"""Batches as lists of segments, which the kernel checks and copies."""

import math
from typing import Any

import numpy as np

from shardstream.plan.kernel_loading import load_kernels
from shardstream.plan.shape import Placement
from shardstream.ragged import Array, compute_offsets

KERNEL_MODULE = "shardstream.batch.kernel"


class SegmentTable:
    """The segments of one tensor, for consecutive batches.

    Part `p` of sample `s` is the `lengths[p, s]` items of `source` from `source_starts[p, s]` on.
    A sample's parts are copied end to end, to the index that `placement` gives the sample.

    Gathering raises `IndexError` if a segment is outside `source`, or if a sample is outside its
    batch or overlaps another.
    """

    def __init__(
        self, source: Array, source_starts: Array, lengths: Array, placement: Placement
    ) -> None:
        # The kernel checks the values of these tables, but not their shapes.
        if source_starts.shape != lengths.shape or lengths.shape[1:] != placement.starts.shape:
            raise IndexError(
                f"The segments of {len(placement.starts):,} samples need one column each, got the "
                f"shapes {source_starts.shape} and {lengths.shape}."
            )
        self._kernel = load_kernels(KERNEL_MODULE)
        self._source = np.ascontiguousarray(source)
        self._copy_to_int64 = None
        if source.ndim == 1:
            self._copy_to_int64 = self._kernel.COPY_TO_INT64.get(source.dtype)
        # An item is one id, or one frame of a float array.
        self._source_bytes = self._source.reshape(-1).view(np.uint8)
        self._item_shape = source.shape[1:]
        self._item_bytes = source.itemsize * math.prod(self._item_shape)
        self._source_starts = _to_uint64(source_starts)
        self._lengths = _to_uint64(lengths)
        self._output_starts = _to_uint64(placement.starts)
        bounds = placement.bounds.tolist()
        # By batch: its first sample, the sample after its last, and its shape.
        self._batches = list(zip(bounds[:-1], bounds[1:], placement.shapes.tolist(), strict=True))

    @classmethod
    def from_prefixes(cls, source: Array, placement: Placement) -> SegmentTable:
        """Return the table in which each sample is a prefix of `source`, such as ones or a ramp."""
        lengths = placement.lengths[None]
        return cls(source, np.zeros(lengths.shape, np.int64), lengths, placement)

    def supports_direct_copy(self, dtype: Any) -> bool:
        """Return whether `gather_int64` can produce `dtype` from this source."""
        return dtype is np.int64 and self._copy_to_int64 is not None

    def gather_int64(self, batch: int, fill: int) -> Array:
        """Return a batch as int64, with `fill` as padding."""
        assert self._copy_to_int64
        first, stop, shape = self._batches[batch]
        output = np.empty(shape, np.int64)
        invalid_sample = self._copy_to_int64(
            self._source,
            self._source_starts,
            self._lengths,
            self._output_starts,
            first,
            stop,
            1,
            output.ravel(),
            fill,
        )
        if invalid_sample >= 0:
            raise self._make_bounds_error(invalid_sample, shape)
        return output

    def gather_stored(self, batch: int) -> Array:
        """Return a batch in the dtype of `source`, with zeros as padding."""
        first, stop, shape = self._batches[batch]
        output = np.empty((*shape, *self._item_shape), self._source.dtype)
        # Copying bytes lets one compiled kernel serve every dtype.
        invalid_sample = self._kernel.copy_bytes(
            self._source_bytes,
            self._source_starts,
            self._lengths,
            self._output_starts,
            first,
            stop,
            self._item_bytes,
            output.ravel().view(np.uint8),
            0,
        )
        if invalid_sample >= 0:
            raise self._make_bounds_error(invalid_sample, shape)
        return output

    def _make_bounds_error(self, sample: int, shape: list[int]) -> IndexError:
        return IndexError(
            f"A segment of sample {sample:,} is outside its source of {len(self._source):,} items "
            f"or its batch of shape {shape}, or the sample overlaps the previous one."
        )


def copy_segments(source: Array, starts: Array, lengths: Array) -> Array:
    """Return the concatenation of the `lengths[i]` items of `source` from each `starts[i]` on."""
    offsets = compute_offsets(lengths)
    if not offsets[-1]:
        return source[:0]
    bounds = np.array([0, len(lengths)])
    shapes = np.array([[1, offsets[-1]]])
    placement = Placement(lengths, offsets[:-1], bounds, shapes, np.zeros(1, np.int64))
    table = SegmentTable(source, starts[None], lengths[None], placement)
    return np.asarray(table.gather_stored(0)[0])


def number_segments(lengths: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the bounds of segments of `lengths` that fill `shape`, and each cell's segment.

    Both are int32.
    """
    bounds = np.empty(len(lengths) + 1, np.int32)
    indices = np.empty(shape, np.int32)
    kernel = load_kernels(KERNEL_MODULE).number_segments
    if kernel(np.ascontiguousarray(lengths, np.int64), bounds, indices.ravel()):
        raise IndexError(f"Segments of {lengths.sum():,} tokens do not fill the shape {shape}.")
    return bounds, indices


def _to_uint64(indices: Array) -> Array:
    return np.ascontiguousarray(indices, np.int64).view(np.uint64)
