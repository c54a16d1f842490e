"""Streams of files: corpora, and WebDataset shards."""

import logging
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.batch.samples import iter_block_samples
from shardstream.encode.columns import convert_array, infer_array_field
from shardstream.encode.config import EncoderConfig
from shardstream.encode.encoder import Encoder
from shardstream.errors import OptionError
from shardstream.format.schema import Field
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.column_checks import check_profiles
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.webdataset import (
    create_handler,
    decode_sample,
    read_grouped_samples,
)
from shardstream.loader.items import Sample
from shardstream.plan.rng import RandomPurpose, draw_random_bits, make_permutation
from shardstream.plan.rules import OrderRules
from shardstream.plan.streams import assign_files, interleave_readers
from shardstream.read.fingerprints import format_value
from shardstream.read.legacy_orders import adapt_encoder_config
from shardstream.storage.patterns import check_no_duplicates
from shardstream.storage.threads import map_in_threads
from shardstream.stream.sources import Partition, Split, StreamSource
from shardstream.stream.stages import Items, Lane

# The groups that a shuffled lane interleaves.
_MAX_OPEN_GROUPS = 8
_log = logging.getLogger("shardstream")

# Takes the index of a group, and returns one partition of its records.
type _GroupReader = Callable[[int, Partition], Items]


class _FileSource(StreamSource):
    """Each of `groups` is files that must be read together, such as the sides of parallel text."""

    def __init__(self, groups: Sequence[Sequence[InputFile]]) -> None:
        super().__init__()
        check_no_duplicates([file.qualified_path for file in group] for group in groups)
        self._groups = groups
        self._files = [file for group in groups for file in group]
        self.is_split_by_size = any(
            file.size_bytes is None or file.is_member for file in self._files if not file.is_pipe
        )
        # By group. It is None until they are fetched, and empty if any is unavailable.
        self._sizes: list[int] | None = None
        pipe_names = [file.name for file in self._files if file.is_pipe]
        if pipe_names:
            self.is_single_pass = True
            self.is_pipe = True
            self.name = f"The data from {pipe_names[0]}"

    @abstractmethod
    def _create_reader(self, lane: Lane) -> _GroupReader:
        """Return the function that reads groups for one pass of `lane`."""

    def describe(self, rules: OrderRules) -> str:
        # Without the directories, a state stays valid when the files move.
        files = [(os.path.basename(file.name), file.size_bytes) for file in self._files]
        return f"{len(files)} files {compute_hex_hash(repr(files).encode())}"

    def prepare(self, lane: Lane, split: Split) -> Partition:
        partition = super().prepare(lane, split)
        # Sizes can take requests, and matter only if every lane could get a whole group.
        if self._sizes is None and 1 < partition.count <= len(self._groups):
            is_local = all(file.size_bytes for file in self._files)
            sizes = map_in_threads(_fetch_group_size, self._groups, is_local)
            self._sizes = [] if None in sizes else [size or 0 for size in sizes]
        return partition

    def _read(self, lane: Lane, partition: Partition, split: Split) -> Items:
        order = list(range(len(self._groups)))
        open_count = 1
        if lane.is_shuffled:
            bits = draw_random_bits(len(order), lane.seed, lane.epoch, RandomPurpose.FILES)
            order = make_permutation(bits).tolist()
            open_count = _MAX_OPEN_GROUPS
        sizes = self._sizes
        if not lane.rules.measures_remote_files:
            sizes = self._get_known_sizes()
        lane_index, lane_count = partition
        group_lanes = None
        if sizes and lane_count > 1:
            group_lanes = assign_files(sizes, order, lane_count)
        read_group = self._create_reader(lane)
        if group_lanes:
            order = [index for index in order if group_lanes[index] == lane_index]
            readers = (read_group(index, Partition(0, 1)) for index in order)
        else:
            # Each group starts with a different lane, so that no lane gets all first records.
            readers = (
                read_group(index, Partition((lane_index - index) % lane_count, lane_count))
                for index in order
            )
        return interleave_readers(readers, open_count)

    def _get_known_sizes(self) -> list[int]:
        """Return each group's size in bytes, or 1 for all if any size would take a request."""
        if any(file.size_bytes is None for file in self._files):
            return [1] * len(self._groups)
        return [sum(file.size_bytes or 0 for file in group) for group in self._groups]


def _fetch_group_size(group: Sequence[InputFile]) -> int | None:
    sizes = [file.fetch_size() for file in group]
    if None in sizes:
        return None
    return sum(size or 0 for size in sizes)


class WebDatasetFiles(_FileSource):
    """Each of `groups` is one tar file. `decode` is the argument of `Stream.from_webdataset`."""

    def __init__(self, groups: Sequence[Sequence[InputFile]], decode: Any) -> None:
        super().__init__(groups)
        self._decode: Callable[[Any], Any] = decode_sample
        if decode:
            self._decode = partial(decode_sample, handle=create_handler(decode))

    def _create_reader(self, lane: Lane) -> _GroupReader:
        def read_group(group_index: int, partition: Partition) -> Items:
            samples = read_grouped_samples(self._groups[group_index][0])
            return map(self._decode, islice(samples, partition.index, None, partition.count))

        return read_group


class CorpusFiles(_FileSource):
    """The samples of `corpus`, encoded and filtered as a writer with `config` would."""

    def __init__(self, corpus: Corpus, config: EncoderConfig) -> None:
        if config.filters.compares_samples:
            raise OptionError(
                "Dropping duplicates requires the whole corpus, so a Stream cannot do it. "
                "Write the corpus with that filter."
            )
        if config.chat and not corpus.has_chats:
            raise OptionError("Name the column of conversations: Corpus.records(..., chat=COLUMN).")
        self._encoding, corpus = config.adapt_to_corpus(corpus)
        # One corpus for each group.
        self._corpora = corpus.split()
        super().__init__([part.input_files for part in self._corpora])
        self.runs_user_code = not corpus.input_files
        if corpus.is_single_pass and not self.is_single_pass:
            self.is_single_pass = True
            self.name = "The corpus's iterator"

    def describe(self, rules: OrderRules) -> str:
        config = adapt_encoder_config(self._encoding, rules)
        fields = ", ".join(format_value(encoder.field) for encoder in config.encoders.values())
        # Saved states contain the hash of this text, so its format must not change.
        text = (
            f"[[{fields}], {config.special_ids!r}, {config.filters!r}, {config.separator!r}, "
            f"{bool(config.chat)}]"
        )
        return f"{super().describe(rules)}, encoding {compute_hex_hash(text.encode())[:8]}"

    def _read(self, lane: Lane, partition: Partition, split: Split) -> Items:
        if self.runs_user_code:
            self._require_explicit_split(lane, split)
        # By reason. `_create_reader` takes the attribute, which an overlapping pass may replace.
        skipped_counts: Counter[str] = Counter()
        self._skipped_counts = skipped_counts
        yield from super()._read(lane, partition, split)
        reasons = [f"{count:,} {reason}" for reason, count in skipped_counts.items() if count]
        if reasons:
            _log.warning("A stream skipped samples on %s: %s.", lane, ", ".join(reasons))

    def _create_encoder(
        self, fields: tuple[Field, ...], first_row: pa.Table, group_index: int, rules: OrderRules
    ) -> Encoder:
        """Return a lane's encoder. `first_row` is that of the first group that the lane reads."""
        config = adapt_encoder_config(self._encoding, rules)
        if not rules.encodes_like_writer:
            return Encoder(fields, config, has_version_2_conditions=True)
        token_fields = [field for field in fields if field.kind == "tokens"]
        # As in a writer, the corpus's first sample shows whether ids have their special tokens.
        if token_fields and group_index > 0 and not self.is_single_pass:
            tables = (
                table for part in self._corpora for table in part.read_tables(part.create_stats())
            )
            first_row = next(table for table in tables if len(table)).slice(0, 1)
        first_sample = {
            field.name: convert_array(field, first_row[field.name].combine_chunks(), 0)
            for field in token_fields
        }
        return Encoder(fields, config, first_sample)

    def _create_reader(self, lane: Lane) -> _GroupReader:
        # All groups of the lane share one encoder, which the first non-empty table defines.
        encoder: Encoder | None = None
        skipped_counts = self._skipped_counts
        unread_groups = set(range(len(self._corpora)))
        matched_ignore: set[str] = set()

        def read_group(group_index: int, partition: Partition) -> Items:
            nonlocal encoder
            corpus = self._corpora[group_index]
            stats = corpus.create_stats()
            row_count = 0
            first_row = None
            for table in corpus.read_tables(stats):
                check_profiles(stats, is_complete=False)
                table_start = row_count
                row_count += len(table)
                if table_start == 0:
                    first_row = table.slice(0, 1)
                if partition.count > 1:
                    offset = (partition.index - table_start) % partition.count
                    table = table.take(np.arange(offset, len(table), partition.count))
                if not len(table):
                    continue
                columns = {name: table[name].combine_chunks() for name in table.column_names}
                if encoder is None:
                    fields = tuple(infer_array_field(name, columns[name], 0) for name in columns)
                    encoder = self._create_encoder(fields, first_row, group_index, lane.rules)
                    lane.schemas[:] = [encoder.schema]
                yield from _encode_samples(encoder, columns, table_start, skipped_counts, lane)
            stats.check_bad_fraction()
            check_profiles(stats, is_complete=True)
            # Every lane that shares a group sees its bad records, so only one reports them.
            if partition.index == 0:
                skipped_counts.update(stats.counts)
            unread_groups.discard(group_index)
            matched_ignore.update(stats.matched_ignore)
            # Only a lane that has read every group knows that no record has the key. An error
            # would end a training run after a complete epoch.
            unmatched_names = sorted(set(stats.ignore) - matched_ignore)
            if unmatched_names and not unread_groups and partition.index == 0:
                _log.warning("ignore names %s, but no record has such a key.", unmatched_names)

        return read_group


def _encode_samples(
    encoder: Encoder,
    columns: dict[str, Any],
    first_index: int,
    skipped_counts: Counter[str],
    lane: Lane,
) -> Iterable[Sample]:
    block = {
        field.name: convert_array(field, columns[field.name], first_index)
        for field in encoder.input_fields
    }
    encoded = encoder.encode(block)
    skipped_counts.update(encoded.filtered)
    # `bucket` reads the schema after the first samples, so its layout raises as for a dataset.
    if encoded.breaks_when_joined and lane.rules.checks_schemas:
        lane.schemas[:] = [replace(encoder.schema, is_joined=False)]
    if not encoded.samples:
        return ()
    return iter_block_samples(encoder.schema, encoded.samples, Sample)
