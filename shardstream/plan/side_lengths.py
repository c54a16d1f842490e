"""The length of each side of each sample, from which padding-free batches are counted."""

from dataclasses import dataclass, replace

import numpy as np

from shardstream.ragged import Array, concatenate_ranges


@dataclass(frozen=True)
class SideLengths:
    """The kept samples of some blocks, in the order that `WindowContents.indices` refers to.

    Attributes:
        values: By sample and side.
        block_starts: By block, the index in `values` of its first sample.
    """

    values: Array
    block_starts: Array

    def select_blocks(self, blocks: Array) -> SideLengths:
        """Return the lengths with block `i` standing for `blocks[i]`."""
        return replace(self, block_starts=self.block_starts[blocks])

    def take(self, blocks: Array, sample_counts: Array) -> Array:
        """Return the values of the first `sample_counts[i]` samples of each of `blocks`."""
        indices = concatenate_ranges(self.block_starts[blocks], sample_counts)
        return np.asarray(self.values.take(indices, 0))
