"""A `ShardDataset` as the source of a stream."""

import json
from contextlib import closing

from shardstream.format.wire import compute_hex_hash
from shardstream.loader.dataset import get_epoch_reader
from shardstream.plan.cursor import Cursor, Topology
from shardstream.plan.rules import OrderRules
from shardstream.read.dataset import ShardDataset
from shardstream.read.legacy_orders import get_reader_for_cursor
from shardstream.read.reader import get_dataset_reader
from shardstream.stream.sources import Partition, Split, StreamSource
from shardstream.stream.stages import Items, Lane


class DatasetSource(StreamSource):
    """A `ShardDataset`, which its plan partitions. `Loader` adds fillers where they are needed."""

    def __init__(self, dataset: ShardDataset) -> None:
        super().__init__()
        self._dataset = dataset
        self._epoch_reader = get_epoch_reader(dataset)
        self.is_shuffled = self._epoch_reader.capabilities.continues_after_break

    def describe(self, rules: OrderRules) -> str:
        state = self._epoch_reader.dump_state(Cursor(0, version=rules.state_version))
        return "dataset " + compute_hex_hash(json.dumps(state).encode())

    def _read(self, lane: Lane, partition: Partition, split: Split) -> Items:
        topology = Topology(lane.rank.world_size, lane.worker.lane_count, 1)
        start = Cursor(lane.epoch, version=lane.rules.state_version).with_topology(topology)
        reader = get_reader_for_cursor(get_dataset_reader(self._dataset), start)
        lane.schemas[:] = reader.collator.schemas
        with closing(self._epoch_reader.read_lane(start, lane.rank, lane.worker)) as items:
            # Later stages change the step counts, so the dataset's fillers would be wrong.
            yield from (item for item in items if not item.is_filler)
