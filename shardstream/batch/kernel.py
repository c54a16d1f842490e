"""The compiled kernels that fill a batch's tensors. Use them through `batch/segments.py`.

Importing this module imports Numba and loads every specialization, from the disk cache if
possible. A fork server that has imported it therefore leaves no work for its workers.

The loops that Numba vectorizes by itself are slow for a few dozen ids, so the kernel uses vector
instructions directly. They are in this file because Numba's cache notices changes to no other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from shardstream.plan.jit import compile_kernel, define_intrinsic, get_element_pointer, prefetch
from shardstream.ragged import Array

# Samples are in random order, so each is a cache miss unless it is requested this far ahead.
_PREFETCH_SAMPLE_COUNT = 16
# A source of this size, such as the ones of a mask, stays in the CPU cache.
_MAX_CACHED_ELEMENTS = 2**16
# The size of a vector in the output. LLVM splits it into the registers that a CPU has.
_VECTOR_BYTES = 64


def _make_vector_type(context: Any, array_type: Any, output_type: Any) -> Any:
    """Return the vector of as many elements of `array_type` as an output vector has."""
    width = 8 * _VECTOR_BYTES // output_type.dtype.bitwidth
    return ir.VectorType(context.get_data_type(array_type.dtype), width)


def _store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@define_intrinsic
def _copy_vector(_: Any, output: Any, output_index: Any, source: Any, source_index: Any) -> Any:
    """Copy one vector from `source[source_index]` on to `output[output_index]` on."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source_vector = _make_vector_type(context, source, output)
        pointer = get_element_pointer(context, builder, source, *values[2:])
        pointer = builder.bitcast(pointer, source_vector.as_pointer())
        vector = builder.load(pointer, align=1, typ=source_vector)
        vector = builder.zext(vector, _make_vector_type(context, output, output))
        _store_vector(builder, vector, get_element_pointer(context, builder, output, *values[:2]))

    return types.void(output, types.uint64, source, types.uint64), generate_code


@define_intrinsic
def _fill_vector(_: Any, output: Any, index: Any, fill: Any) -> Any:
    """Write one vector of `fill` from `output[index]` on."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.Constant(_make_vector_type(context, output, output), None)
        element = builder.trunc(values[2], vector.type.element)
        for lane in range(vector.type.count):
            vector = builder.insert_element(vector, element, ir.IntType(32)(lane))
        _store_vector(builder, vector, get_element_pointer(context, builder, output, *values[:2]))

    return types.void(output, types.uint64, types.int64), generate_code


def _copy_segments(
    source: Array,
    source_starts: Array,
    lengths: Array,
    output_starts: Array,
    first_sample: np.uint64,
    stop_sample: np.uint64,
    item_size: np.uint64,
    output: Array,
    fill: int,
) -> int:
    """Copy each sample's segments end to end into `output`, and write `fill` everywhere else.

    `source_starts` and `lengths` are indexed by part and sample, and `output_starts` by sample.
    All three count items of `item_size` elements. Indices are unsigned because Numba tests a
    signed index for wraparound. A negative value is therefore too large, and fails the checks.

    Returns:
        -1, or the first sample that is outside `source` or `output`, or overlaps the previous one.
    """
    source_size = np.uint64(len(source))
    output_size = np.uint64(len(output))
    # A vector may extend past its range. `output` is written in order, so that is overwritten.
    width = np.uint64(_VECTOR_BYTES // output.itemsize)
    is_large_source = source_size > _MAX_CACHED_ELEMENTS
    last_sample = np.uint64(len(output_starts) - 1)
    position = np.uint64(0)
    for sample in range(first_sample, stop_sample):
        output_start = output_starts[sample] * item_size
        if not position <= output_start <= output_size:
            return int(sample)
        while position < output_start and position + width <= output_size:
            _fill_vector(output, position, fill)
            position += width
        for index in range(position, output_start):
            output[index] = fill
        position = output_start

        later_sample = min(sample + np.uint64(_PREFETCH_SAMPLE_COUNT), last_sample)
        for part in range(len(lengths)):
            if is_large_source:
                later_start = source_starts[part, later_sample] * item_size
                later_length = lengths[part, later_sample] * item_size
                prefetch(source, later_start)
                prefetch(source, later_start + later_length // np.uint64(2))
                prefetch(source, later_start + later_length)

            start = source_starts[part, sample] * item_size
            length = lengths[part, sample] * item_size
            capacity = min(source_size - start, output_size - position)
            if start > source_size or length > capacity:
                return int(sample)
            offset = np.uint64(0)
            while offset < length and offset + width <= capacity:
                _copy_vector(output, position + offset, source, start + offset)
                offset += width
            for index in range(offset, length):
                output[position + index] = source[start + index]
            position += length
    for index in range(position, output_size):
        output[index] = fill
    return -1


def _number_segments(lengths: Array, bounds: Array, output: Array) -> int:
    """Fill `output` with `lengths[i]` copies of each `i`, and `bounds` with their offsets.

    Returns:
        0, or -1 if `lengths` are not a partition of `output`.
    """
    size = np.uint64(len(output))
    position = np.uint64(0)
    bounds[0] = 0
    for segment in range(len(lengths)):
        length = np.uint64(lengths[segment])
        if length > size - position:
            return -1
        for index in range(position, position + length):
            output[index] = segment
        position += length
        bounds[segment + 1] = position
    return 0 if position == size else -1


def _compile_kernel(source_type: str, output_type: str) -> Callable[..., int]:
    signature = (
        f"int64({source_type}[::1], uint64[:, ::1], uint64[:, ::1], uint64[::1], uint64, uint64, "
        f"uint64, {output_type}[::1], int64)"
    )
    return compile_kernel(_copy_segments, signature)


number_segments = compile_kernel(_number_segments, "int64(int64[::1], int32[::1], int32[::1])")
copy_bytes = _compile_kernel("uint8", "uint8")
# By source dtype: the kernel that widens ids to int64 while it copies them.
COPY_TO_INT64 = {
    np.dtype(name): _compile_kernel(name, "int64") for name in ("uint8", "uint16", "uint32")
}
