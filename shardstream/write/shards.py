"""The last stage of a pipeline: stores encoded samples as blocks, shards and checkpoints."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from shardstream.encode.encoder import EncodeResult
from shardstream.errors import DamagedDataError
from shardstream.format.block import Block, Column, count_samples, get_lengths, take_samples
from shardstream.format.lengths import Histograms, LengthSummary, get_stored_length_functions
from shardstream.format.manifest import MAX_SHARD_SAMPLES, ShardEntry
from shardstream.format.schema import LEARNED_TOKENS_KEY, LOSS_MASK, Schema
from shardstream.format.shard import Footer, ShardBuilder
from shardstream.format.wire import compute_hex_hash
from shardstream.storage.shards import Span, fetch_spans
from shardstream.write.blocks import BLOCK_BYTES, BlockSplitter
from shardstream.write.names import make_shard_name
from shardstream.write.result import WriteResult
from shardstream.write.resume import Checkpoint
from shardstream.write.uploader import Uploader


@dataclass(frozen=True)
class Output:
    """Where and how a write stores its samples.

    Attributes:
        uploader: Stores the files.
        schema: The schema of the encoded samples.
        block_samples: The maximum number of samples in a block.
        shard_bytes: The size at which a shard ends.
        base_hash: The hash of the index of the dataset that is being appended to, if any.
    """

    uploader: Uploader
    schema: Schema
    block_samples: int
    shard_bytes: int
    base_hash: str | None


@dataclass(frozen=True)
class Numbering:
    """Names the shards and the blocks of one pipeline.

    An input split is written before the preceding ones have finished, so their shard and block
    counts are unknown. It therefore has no `first_block`, and all of its shards share the index
    `first_shard`.
    """

    first_shard: int
    first_block: int | None = None

    def make_shard_id(self, index: int, is_last: bool) -> str:
        """Return the part of a file name that identifies the pipeline's shard `index`."""
        is_only_shard = is_last and index == 0
        if self.first_block is not None or is_only_shard:
            return f"{self.first_shard + index:06d}"
        return f"{self.first_shard:06d}_{index:06d}"

    def make_block_name(self, index: int, generation: int) -> str:
        """Return the name of the pipeline's block `index`, which is unique in the dataset."""
        if self.first_block is not None:
            return f"{self.first_block + index:06d}"
        return f"{generation:04d}-{self.first_shard:06d}-{index:06d}"


def _find_last_ids(column: Column) -> set[int | None]:
    """Return the one id that ends all rows, or else two different values."""
    if not len(column):
        return set()
    if not np.all(column.lengths):
        # An empty row has no last id.
        return {None, -1}
    last_ids = column.values[column.bounds[1:] - 1]
    return {int(last_ids.min()), int(last_ids.max())}


class ShardSink:
    """Collects blocks, uploads each shard when it is full, and records both in `result`."""

    def __init__(self, output: Output, numbering: Numbering) -> None:
        self.result = WriteResult()
        self._output = output
        self._numbering = numbering
        self._builder = ShardBuilder()
        # By length function, the histograms of the current shard's blocks.
        self._block_histograms: dict[Any, list[Histograms]] = {
            length_function: [] for length_function in get_stored_length_functions(output.schema)
        }

    def get_state(self, has_new_shard: bool) -> dict[str, Any]:
        """Return the JSON state for `restore`. It is valid only between two shards."""
        result = self.result
        shard = None
        if has_new_shard:
            shard = msgspec.structs.asdict(result.shards[-1])
        return {
            "shard": shard,
            "breaks": result.breaks_when_joined,
            "tokens": result.token_counts,
            "unknown": result.unknown_counts,
            "last_ids": {name: list(ids) for name, ids in result.last_ids.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> bool:
        """Add the shard of an earlier write's `state`. Return False if it is missing or corrupt."""
        result = self.result
        directory = self._output.uploader.directory
        if state["shard"]:
            entry = ShardEntry(**state["shard"])
            try:
                [footer_data] = fetch_spans(directory, [Span.from_entry(entry)]).values()
            except DamagedDataError:
                return False
            footer = Footer.unpack(footer_data, directory.describe(entry.file))
            for length_function, histograms in self._block_histograms.items():
                histograms.append(footer.compute_histograms(length_function))
            result.block_count += entry.blocks
            result.sample_count += entry.samples
            self._record_shard(entry, footer)
        # These values are cumulative, so they replace the current ones.
        result.token_counts = Counter(state["tokens"])
        result.unknown_counts = Counter(state["unknown"])
        result.last_ids.update({name: set(ids) for name, ids in state["last_ids"].items()})
        result.breaks_when_joined = state["breaks"]
        return True

    def add(self, block: Block) -> bool:
        """Add `block` to the current shard. Return whether that completed the shard."""
        result = self.result
        output = self._output
        builder = self._builder
        name = self._numbering.make_block_name(result.block_count, output.uploader.generation)
        builder.add(name, block, output.schema)
        sample_count = count_samples(block)
        result.block_count += 1
        result.sample_count += sample_count
        lengths = get_lengths(block)
        for length_function, histograms in self._block_histograms.items():
            histograms.append(Histograms.from_block(length_function(lengths, sample_count)))
        self._count_tokens(block)
        # Ending at half of the limit guarantees that the next block cannot exceed it.
        is_near_sample_limit = 2 * builder.sample_count >= MAX_SHARD_SAMPLES
        if builder.size_bytes >= output.shard_bytes or is_near_sample_limit:
            return self.finish_shard(is_last=False)
        return False

    def finish_shard(self, is_last: bool) -> bool:
        """Upload the current shard. Return False if it has no blocks."""
        builder = self._builder
        if not builder.sample_count:
            return False
        uploader = self._output.uploader
        schema = self.result.refine_schema(self._output.schema, bool(self._output.base_hash))
        data, footer = builder.finish(schema)
        shard_id = self._numbering.make_shard_id(len(self.result.shards), is_last)
        file = uploader.upload(make_shard_name(uploader.generation, shard_id), data)
        self.result.staged |= uploader.directory.take_staged([file])
        footer_offset = builder.size_bytes
        footer_hash = compute_hex_hash(data[footer_offset:])
        entry = ShardEntry(
            file, len(data), footer_hash, footer_offset, len(footer.blocks), builder.sample_count
        )
        self._record_shard(entry, footer)
        self._builder = ShardBuilder()
        return True

    def _count_tokens(self, block: Block) -> None:
        result = self.result
        for field in self._output.schema.token_fields:
            column = block[field.name]
            result.token_counts[field.name] += len(column.values)
            if field.name == LOSS_MASK:
                result.token_counts[LEARNED_TOKENS_KEY] += int(np.count_nonzero(column.values))
            if field.unk_id is not None:
                unknown_count = int(np.count_nonzero(column.values == field.unk_id))
                result.unknown_counts[field.name] += unknown_count
            last_ids = result.last_ids[field.name]
            if len(last_ids) < 2:
                last_ids |= _find_last_ids(column.flatten())

    def _record_shard(self, entry: ShardEntry, footer: Footer) -> None:
        self.result.shards.append(entry)
        self.result.block_tables.append(footer.blocks)
        for field in self._output.schema.token_fields:
            lengths = footer.lengths[field.name]
            summary = LengthSummary.from_lengths(lengths, footer.blocks["samples"])
            self.result.lengths[field.name].append(summary)
        for length_function, histograms in self._block_histograms.items():
            self.result.histograms[length_function.name].append(Histograms.join(histograms[:]))
            histograms.clear()


class ShardWriter:
    """Stores the results of consecutive tasks, and writes a checkpoint after each shard."""

    def __init__(self, output: Output, numbering: Numbering) -> None:
        self._uploader = output.uploader
        self._numbering = numbering
        self._sink = ShardSink(output, numbering)
        self._splitter = BlockSplitter(output.schema.fields, output.block_samples, BLOCK_BYTES)
        self.result = self._sink.result
        # The number of samples that the filters kept in all tasks so far.
        self._kept_count = 0

    def restore(self, checkpoint: Checkpoint) -> bool:
        """Add the shard of `checkpoint`. Return False if either file is missing or corrupt."""
        state = self._uploader.read_checkpoint(checkpoint.to_file_name(self._uploader.generation))
        if not state or not self._sink.restore(state["sink"]):
            return False
        self.result.filtered_counts = Counter(state["filtered"])
        self.result.dropped_reasoning_count = state["dropped_reasoning"]
        self._kept_count = state["kept"]
        return True

    def add(self, encoded: EncodeResult, task_index: int, input_hash: str) -> None:
        """Store the next task's samples. `task_index` and `input_hash` name its checkpoints."""
        # A resumed write repeats the task in which a shard ended, so a checkpoint has the counts
        # from before that task.
        counts_before = self._get_counts()
        self.result.breaks_when_joined |= encoded.breaks_when_joined
        self.result.filtered_counts.update(encoded.filtered)
        self.result.dropped_reasoning_count += encoded.dropped_reasoning_count
        sample_count = count_samples(encoded.samples)
        if not sample_count:
            return
        # A restored shard may already contain the first samples of this task.
        restored_count = max(0, self.result.sample_count - self._kept_count)
        self._kept_count += sample_count
        samples = take_samples(encoded.samples, np.arange(restored_count, sample_count))
        for block in self._splitter.push(samples):
            if self._sink.add(block):
                self._save_checkpoint(task_index, input_hash, counts_before, has_new_shard=True)

    def finish(self, task_count: int, input_hash: str) -> WriteResult:
        """Store the last shard, after `task_count` tasks whose hash is `input_hash`."""
        has_new_shard = False
        for block in self._splitter.flush():
            has_new_shard |= self._sink.add(block)
        if not has_new_shard:
            has_new_shard = self._sink.finish_shard(is_last=True)
        # Only an input split needs a final checkpoint. Otherwise, the commit is about to follow.
        if self._numbering.first_block is None:
            self._save_checkpoint(task_count, input_hash, self._get_counts(), has_new_shard)
        return self.result

    def _get_counts(self) -> dict[str, Any]:
        return {
            "filtered": dict(self.result.filtered_counts),
            "dropped_reasoning": self.result.dropped_reasoning_count,
            "kept": self._kept_count,
        }

    def _save_checkpoint(
        self, task_index: int, input_hash: str, counts: dict[str, Any], has_new_shard: bool
    ) -> None:
        shard_index = len(self.result.shards)
        if has_new_shard:
            shard_index -= 1
        checkpoint = Checkpoint(self._numbering.first_shard, shard_index, task_index, input_hash)
        state = {**counts, "sink": self._sink.get_state(has_new_shard)}
        self._uploader.write_checkpoint(checkpoint.to_file_name(self._uploader.generation), state)
