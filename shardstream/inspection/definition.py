"""The data that a command inspects: a location, or a value that is defined in Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardstream.read.opening import open_source, select_samples
from shardstream.read.reader import DatasetReader, find_dataset_reader
from shardstream.read.views import iterate_locations
from shardstream.sources.concat import ConcatSource
from shardstream.sources.mix import Mix
from shardstream.sources.source import Source


@dataclass(frozen=True)
class DataDefinition:
    """A source and, if the user defined a dataset, that dataset's options.

    Attributes:
        source: Anything that `ShardDataset` accepts as its source.
        reader: The dataset's reader, or None if only a source was defined.
        step_multiple: The dataset's `step_multiple`.
        world_size: The dataset's `world_size`, or 1 if it has no explicit one.
    """

    source: Any
    reader: DatasetReader | None = None
    step_multiple: int = 1
    world_size: int = 1

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Return the definition of `value`, which is a dataset or a source."""
        reader = find_dataset_reader(value)
        if not reader:
            return cls(value)
        source = reader.inputs.mix or reader.inputs.sources[""]
        # A `RandomAccessDataset` has no epochs.
        epoch_reader = getattr(value, "_epoch_reader", None)
        if not epoch_reader:
            return cls(source, reader)
        rank = epoch_reader.ranks.explicit_rank
        world_size = rank.world_size if rank else 1
        return cls(source, reader, epoch_reader.capabilities.step_multiple, world_size)

    @property
    def source_names(self) -> list[str]:
        """The names of a mix's sources, or else one empty name."""
        return list(self._get_leaves())

    def open_samples(
        self, names: Sequence[str], where: str | None = None, ignores_context: bool = False
    ) -> ConcatSource:
        """Return each sample of the sources `names` that satisfies `where`, once.

        `ignores_context` is that of `select_samples`, and applies only if there is a reader.
        """
        leaves = self._get_leaves()
        # The inner `Source` keeps adjacent locations from being opened as one list.
        source = Source([Source(leaves[name]) for name in names], where=where)
        if not self.reader:
            return open_source(source)
        # The dataset has opened its locations, with storage options that only it has.
        remaining_datasets = iter(self.reader.inputs.datasets)
        datasets_by_name = {
            name: [next(remaining_datasets) for _ in iterate_locations(leaf)]
            for name, leaf in leaves.items()
        }
        datasets = [views for name in names for views in datasets_by_name[name]]
        return select_samples(source, datasets, ignores_context)

    @property
    def has_context(self) -> bool:
        """Whether some `Source` adds a context to its samples."""
        return any(map(_has_context, self._get_leaves().values()))

    def _get_leaves(self) -> dict[str, Any]:
        if isinstance(self.source, Mix):
            return dict(self.source.iter_leaves())
        return {"": self.source}


def _has_context(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return any(map(_has_context, source))
    return isinstance(source, Source) and bool(source.context or _has_context(source.location))
