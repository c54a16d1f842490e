"""`BlockSource`: the one interface through which blocks of samples are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardstream.format.block import Block
from shardstream.format.lengths import Histograms, LengthFunction, Lengths
from shardstream.format.schema import Schema
from shardstream.format.shard import Footer
from shardstream.format.wire import wrap_parse_errors
from shardstream.ragged import Array, compute_offsets


class BlockSource(ABC):
    """An indexed sequence of blocks, whose sample lengths are known before they are read.

    `Shards` reads stored blocks. Every other implementation derives its blocks from other block
    sources: `View` selects and renames, `SplitView` splits, and `ConcatSource` concatenates.

    Attributes:
        schema: The fields of the samples.
        blocks: The block table, with each block's sample count, sizes in bytes and hash.
    """

    schema: Schema
    blocks: Array

    @abstractmethod
    def read_blocks(self, block_indices: Array) -> Iterable[Block]:
        """Return the blocks `block_indices`, in that order. They must be distinct and not empty."""

    @abstractmethod
    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        """Yield each shard's name, and a footer with the lengths of this source's samples."""

    @abstractmethod
    def get_request_sizes(self, block_indices: Array) -> list[int]:
        """Return the size in bytes of each request that `read_blocks(block_indices)` makes."""

    def get_stored_histograms(self, length_function: LengthFunction) -> Histograms | None:
        """Return each block's histogram of `length_function`, if the index determines it."""
        return None

    def sum_stored_costs(self, length_function: LengthFunction) -> Array | None:
        """Return each block's sum of `length_function`, if the index has its histograms."""
        histograms = self.get_stored_histograms(length_function)
        if not histograms:
            return None
        return histograms.sum_by_block()

    def read_histograms(self, length_function: LengthFunction) -> Histograms:
        """Return each block's histogram of `length_function`, from the index or the footers."""
        stored_histograms = self.get_stored_histograms(length_function)
        if stored_histograms:
            return stored_histograms
        return Histograms.join(list(self.iter_shard_histograms(length_function)))

    def iter_shard_histograms(self, length_function: LengthFunction) -> Iterator[Histograms]:
        """Yield the histograms of `length_function` for each shard, from its footer."""
        for shard_name, footer in self.read_footers():
            with wrap_parse_errors(shard_name):
                histograms = footer.compute_histograms(length_function)
            yield histograms

    def sum_by_block(self, compute_values: Callable[[Lengths, int], Array]) -> Array:
        """Return each block's sum of `compute_values(lengths, sample_count)` over its samples."""
        sums = []
        for _, footer in self.read_footers():
            bounds = compute_offsets(footer.blocks["samples"])
            values = compute_values(footer.lengths, int(bounds[-1]))
            # Unlike `reduceat`, differences of a cumulative sum give 0 for an empty block.
            sums.append(np.diff(compute_offsets(values)[bounds]))
        return np.concatenate(sums)
