"""The array that holds one template's values for a whole window."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from shardstream.format.block import Block, Column
from shardstream.ragged import Array

# Leaves space for constant ids, which are appended last.
_SPARE_ELEMENTS = 1024
# Memory that is never written costs nothing, but a reallocation copies all values.
_CAPACITY_MARGIN = 1.5


class ValueBuffer:
    """A growing array, whose dtype is promoted to hold all values that are appended.

    Attributes:
        offsets: By field, the index in `values` of each of its columns.
    """

    def __init__(self, field_names: Sequence[str]) -> None:
        self.offsets: dict[str, list[int]] = {name: [] for name in field_names}
        self._array = np.empty(0, np.uint8)
        self._size = 0

    @classmethod
    def from_columns(
        cls, field_names: Sequence[str], columns: Mapping[str, Sequence[Column]]
    ) -> ValueBuffer:
        """Return a buffer with all `columns` of `field_names`."""
        buffer = cls(field_names)
        buffer.add_columns(columns)
        return buffer

    @property
    def values(self) -> Array:
        return self._array[: self._size]

    def add_columns(self, columns: Mapping[str, Sequence[Column]], growth: float = 1) -> None:
        """Append those of `columns` that belong to its fields. `growth` is as for `append`."""
        arrays = []
        offset = self._size
        for name, offsets in self.offsets.items():
            for column in columns[name]:
                arrays.append(column.values)
                offsets.append(offset)
                offset += len(column.values)
        self.append(arrays, growth)

    def append(self, arrays: Sequence[Array], growth: float = 1) -> None:
        """Append `arrays`. A reallocation makes the capacity `growth` times the new size."""
        size = self._size + sum(map(len, arrays))
        dtype = np.result_type(self._array.dtype, *{array.dtype for array in arrays})
        if size >= len(self._array) or dtype != self._array.dtype:
            item_shape = arrays[0].shape[1:]
            capacity = int(size * growth) + _SPARE_ELEMENTS // max(math.prod(item_shape), 1) + 2
            array = np.empty((capacity, *item_shape), dtype)
            if self._size:
                array[: self._size] = self.values
            self._array = array
        np.concatenate(arrays, out=self._array[self._size : size])
        self._size = size


def move_to_buffers(
    blocks: Iterable[Block], block_bytes: Array, buffers: Collection[ValueBuffer]
) -> list[Block]:
    """Append `blocks` to `buffers`, and return blocks whose columns are views of those.

    If `blocks` decodes lazily, each block reuses the memory of the previous one. That halves the
    page faults of a window. The estimates `block_bytes` determine the capacities.
    """
    cumulative_bytes = block_bytes.clip(1).cumsum()
    growths = _CAPACITY_MARGIN * cumulative_bytes[-1] / cumulative_bytes
    moved_blocks = []
    for block, growth in zip(blocks, growths.tolist(), strict=True):
        columns = {name: [column] for name, column in block.items()}
        moved_block = dict(block)
        for buffer in buffers:
            buffer.add_columns(columns, growth)
            for name, offsets in buffer.offsets.items():
                column = block[name]
                values = buffer.values[offsets[-1] : offsets[-1] + len(column.values)]
                moved_block[name] = Column(values, column.lengths, column.items)
        moved_blocks.append(moved_block)
    return moved_blocks
