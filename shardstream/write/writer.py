"""`Writer`, the public interface for creating a dataset or appending to one."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self, get_args

import pyarrow as pa

from shardstream.encode.columns import (
    MAX_SLICE_BYTES,
    SampleBuffer,
    convert_array,
    convert_table,
    infer_array_field,
    infer_value_field,
    split_table,
)
from shardstream.encode.config import EncoderConfig, SpecialIds
from shardstream.encode.encoder import Encoder
from shardstream.encode.filters import Filters
from shardstream.errors import (
    CommitConflictError,
    InputError,
    OptionError,
    ShardstreamError,
    StorageError,
    check_choice,
    validate_int,
)
from shardstream.format.block import Block, count_samples
from shardstream.format.manifest import MAX_BLOCK_SAMPLES, Manifest
from shardstream.format.schema import Field
from shardstream.ingest.chat import assemble_chats, find_chat_parts
from shardstream.ingest.column_checks import check_profiles
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.readers import to_arrow_batches
from shardstream.ingest.stats import ReadStats
from shardstream.sources.concat import ConcatSource
from shardstream.sources.source import Source
from shardstream.storage.directory import Directory, Location
from shardstream.storage.opening import Storage
from shardstream.storage.retries import Retries
from shardstream.text.chat import Chat, RejectedChatError
from shardstream.version import __version__
from shardstream.write.chat_locations import locate_chat_error
from shardstream.write.commit import Commit, Mode
from shardstream.write.coordinator import Coordinator
from shardstream.write.directory_commit import DirectoryCommit
from shardstream.write.pipeline import Job
from shardstream.write.pool import ParallelPool, Pool
from shardstream.write.provenance import (
    check_chat_settings,
    check_inherited_settings,
    copy_chat_template,
    get_base_provenance,
)
from shardstream.write.rejected import (
    RejectedFile,
    attach_locations,
    number_samples,
    split_locations,
)
from shardstream.write.result import make_all_filtered_error
from shardstream.write.shards import Output
from shardstream.write.source_input import check_keeps_tokenizers, read_source_tables
lazy from shardstream.read.opening import open_source
lazy from shardstream.read.reader import find_dataset_reader
lazy from shardstream.storage.hub import HubDirectory
lazy from shardstream.write.hub_commit import HubCommit


def begin_commit(directory: Directory, mode: Mode) -> Commit:
    """Start the transaction that suits the storage of `directory`."""
    # The URL is tested first, so that other writes do not import the Hub's client, which is slow.
    if not directory.url.startswith("hf://"):
        return DirectoryCommit(directory, mode)
    if not isinstance(directory, HubDirectory):
        raise StorageError(
            f"{directory.name} is a bucket of the Hub, which has no create-only writes. Write to a "
            "repository, or to a local directory that you then copy, with the manifest files last."
        )
    return HubCommit(directory, mode)


class Writer:
    """Writes samples to a dataset, which is published atomically when the `with` block ends.

    The first sample determines the fields. When `write` or `write_table` raises `InputError` for an
    invalid value, it has added nothing, and the writer stays usable. A write that is killed, or
    fails to store its shards, resumes from the finished ones when it is run again.

    Args:
        url: A directory, or any fsspec URL.
        mode: If a dataset exists, "create" raises, "overwrite" replaces it, "append" adds to it.
        tokenizer: A `Tokenization` or the source of one, for `src` and `tgt`; or a dict of those
            by field. Strings in these fields are stored as ids.
        pad_id: The padding id, or a dict of them by field. By default the tokenizer's, or else 0.
        eos_id: The id that is appended to text and that truncation keeps, or a dict of them.
        padding: "keep" stores input ids unchanged. By default their padding is removed.
        filters: Which samples to drop. By default, only those with an empty text.
        rejected: A local file that is replaced by a line of JSON for each dropped record, with
            its `file`, `line` and `reason`, and its `sample` or `error`.
        keep_text: Tokenized fields whose text is also stored, as `FIELD_text`.
            For chats, "messages" keeps the conversations.
        separator: Tokenize `src`, this text and `tgt` as one text, for a causal model.
        chat: Render conversations with the chat template, to `input_ids` and `loss_mask`; or
            `chosen` and `rejected` conversations to a preference. Pass a `Chat` to set options.
        shuffle: Store the samples in random order. They are buffered in a temporary file.
        seed: The seed for `shuffle`.
        processes: The number of concurrent tasks. With more than 1, guard a script's `__main__`.
        executor: Runs the tasks, instead of local processes.
        shard_bytes: The size at which a shard ends, at the latest. Each process buffers one shard.
        block_samples: The maximum number of samples in a block, the unit of reading and shuffling.
        provenance: JSON values to store in the manifest, such as the origin of the data.
        storage_options: Passed to the fsspec file system.
        retries: The retry policy for remote requests.
    """

    def __init__(
        self,
        url: Location,
        *,
        mode: Mode = "create",
        tokenizer: Any = None,
        pad_id: SpecialIds = None,
        eos_id: SpecialIds = None,
        padding: Literal["keep"] | None = None,
        filters: Filters | None = None,
        rejected: Location | None = None,
        keep_text: Sequence[str] = (),
        separator: str | None = None,
        chat: bool | Chat = False,
        shuffle: bool = False,
        seed: int = 0,
        processes: int = 1,
        executor: Executor | None = None,
        shard_bytes: int = 64 * 2**20,
        block_samples: int = 2048,
        provenance: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retries: Retries | None = None,
    ) -> None:
        check_choice("mode", mode, get_args(Mode))
        self._block_samples = validate_int("block_samples", block_samples, 1, MAX_BLOCK_SAMPLES)
        self._shard_bytes = validate_int("shard_bytes", shard_bytes, 1)
        self._shuffle_seed = validate_int("seed", seed, 0) if shuffle else None
        self._pool = Pool()
        if validate_int("processes", processes, 1) > 1 or executor:
            self._pool = ParallelPool(processes, executor)
        self._encoder_config = EncoderConfig.create(
            tokenizer, pad_id, eos_id, filters, keep_text, separator, chat
        )
        if padding is not None:
            check_choice("padding", padding, ("keep",))
            self._encoder_config = replace(self._encoder_config, keeps_padding=True)
        # The round trip copies the values, and converts those that JSON lacks to strings.
        user_provenance = json.loads(json.dumps(dict(provenance or {}), default=str))
        self._provenance = {"shardstream": __version__, **user_provenance}
        if shuffle:
            # A `Context` must not take adjacent samples for consecutive sentences.
            self._provenance["shuffled"] = True
        self._storage_options = storage_options
        self._retries = retries
        self._directory = Storage(storage_options, retries).open_directory(url)
        self._rejected_file = None
        if rejected is not None:
            self._rejected_file = RejectedFile(rejected)
            exclude = self._encoder_config.filters.exclude
            test_sets = exclude if isinstance(exclude, list | tuple) else [exclude]
            self._rejected_file.check_not_input(test_sets)
        # None once the writer is closed or aborted.
        self._commit: Commit | None = begin_commit(self._directory, mode)
        # None until the first valid sample has determined the fields.
        self._coordinator: Coordinator | None = None
        self._buffer: SampleBuffer | None = None
        self._sample_count = 0
        # The corpora written so far, in which an error about a conversation is located.
        self._corpora: list[Corpus] = []
        # Lists the ignored keys of the messages that do not come from a corpus.
        self._chat_stats = ReadStats(has_ignore_option=False)
        self._is_aborted = False
        self.manifest: Manifest | None = None
        """The published manifest, once the writer is closed."""

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add `sample`, a mapping from field names to ids, numbers, strings or float arrays."""
        # The exact type is tested first, since `isinstance` with an ABC is slow.
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise InputError(
                f"Sample {self._sample_count:,} is a {type(sample).__name__}. "
                'Pass a dict such as {"src": [5, 6], "tgt": [7]}.'
            )
        if self._encoder_config.chat:
            chats, other_values = self._assemble_chats(sample, lambda value: [value])
            sample = {name: column[0].as_py() for name, column in chats.items()} | other_values
        coordinator = self._coordinator or self._create_coordinator_for_sample(sample)
        if sample.keys() != coordinator.encoder.input_names:
            self._check_field_names(coordinator, sample.keys())
        buffer = self._buffer or SampleBuffer(coordinator.encoder.input_fields)
        buffer.add(sample, self._sample_count)
        # Assigned only now, so that an invalid first sample does not determine the fields.
        self._coordinator = coordinator
        self._buffer = buffer
        self._sample_count += 1
        if buffer.size_bytes >= MAX_SLICE_BYTES:
            with self._abort_on_error():
                self._flush_buffer(coordinator)

    def write_table(self, table: pa.Table | pa.RecordBatch) -> None:
        """Add every row of the Arrow `table`, without a Python loop over the rows."""
        if isinstance(table, pa.RecordBatch):
            table = pa.Table.from_batches([table])
        if not isinstance(table, pa.Table):
            raise InputError(f"write_table takes a pyarrow.Table, not a {type(table).__name__}.")
        table, locations = split_locations(table)
        if self._encoder_config.chat:
            columns = dict(zip(table.column_names, table.columns, strict=True))
            chats, other_columns = self._assemble_chats(columns, list)
            if chats:
                table = pa.table(chats | other_columns)
        self._write_rows(table, locations)

    def write_all(self, source: Source | Iterable[Any]) -> None:
        """Add all samples of `source`. Any error aborts the writer.

        Args:
            source: A `Corpus`, a `Source`, a shardstream or Hugging Face dataset, or an iterable
                of samples or of Arrow tables. A `Source` is opened with this writer's
                `storage_options`.
        """
        with self._abort_on_error() as commit:
            if isinstance(source, Corpus):
                self._write_corpus(source, commit)
                return
            if isinstance(source, Source):
                self._write_source(source, commit)
                return
            reader = find_dataset_reader(source)
            if reader:
                self._inherit_fields(reader.data, commit)
            for item in to_arrow_batches(source) or source:
                if isinstance(item, pa.Table | pa.RecordBatch):
                    self.write_table(item)
                else:
                    self.write(item)

    def close(self) -> None:
        """Publish the dataset."""
        if self.manifest or self._is_aborted:
            return
        with self._abort_on_error():
            coordinator = self._coordinator
            if not coordinator:
                raise InputError(
                    f"No samples were given, so {self._directory.name} was not written."
                )
            check_profiles(self._chat_stats, is_complete=True)
            if self._chat_stats.ignored_keys:
                self._provenance["ignored"] = sorted(self._chat_stats.ignored_keys)
            self._flush_buffer(coordinator)
            self.manifest = coordinator.publish(self._provenance)
        self._release_resources()

    def abort(self) -> None:
        """Delete what was written so far. An existing dataset stays unchanged."""
        if self._commit:
            self._pool.close(wait=True)
            self._commit.abort(keep_shards=False)
        self._is_aborted = True
        self._release_resources()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error:
            self._abort_after_error(error)
        else:
            self.close()

    def _describe_row(self, row: int) -> str:
        return f"Sample {self._sample_count + row:,}"

    def _assemble_chats(
        self, columns: Mapping[str, Any], to_list: Callable[[Any], Sequence[Any]]
    ) -> tuple[dict[str, pa.Array], dict[str, Any]]:
        check_profiles(self._chat_stats, is_complete=False)
        parts = find_chat_parts(columns)
        return assemble_chats(
            columns, parts, self._describe_row, stats=self._chat_stats, to_list=to_list
        )

    def _write_rows(self, table: pa.Table, locations: Block | None = None) -> None:
        if not len(table):
            return
        coordinator = self._get_coordinator_for_table(table)
        # Convert all rows first, so that an invalid value adds nothing.
        blocks = list(convert_table(coordinator.encoder.input_fields, table, self._sample_count))
        self._coordinator = coordinator
        with self._abort_on_error():
            self._flush_buffer(coordinator)
            if self._rejected_file and not locations:
                locations = number_samples(self._sample_count, len(table))
            self._sample_count += len(table)
            for block in attach_locations(blocks, locations):
                coordinator.push(block)

    def _write_corpus(self, source: Corpus, commit: Commit) -> None:
        records = (*get_base_provenance(commit), self._provenance)
        source.set_earlier_corpora(
            corpus for record in records for corpus in record.get("corpora", ())
        )
        # Joint tokenization of prompt and response must apply to all samples of a dataset.
        has_unjoined_base = commit.base and not commit.base.schema.is_joined
        can_join = not (self._coordinator or has_unjoined_base)
        self._encoder_config, corpus = self._encoder_config.adapt_to_corpus(source, can_join)
        if self._encoder_config.chat:
            check_inherited_settings(self._encoder_config.chat.settings, self._provenance)
        self._corpora.append(corpus)
        if self._rejected_file:
            self._rejected_file.check_not_input(file.path for file in corpus.input_files)
            corpus.track_locations()
        source_schema = self._encoder_config.source_schema
        if source.stored_input and source_schema and source_schema.tokenizers:
            copy_chat_template(source.stored_input[0], self._provenance)

        if self._encoder_config.chat and corpus.input_files:
            # Workers can read only a corpus that is known to assemble its own conversations.
            corpus.infer_field_names()
        if self._encoder_config.chat and not corpus.has_chats:
            # `write_table` assembles the conversations.
            for table in corpus:
                self.write_table(table)
        elif not self._try_write_splits(corpus):
            for table in corpus:
                self._write_rows(*split_locations(table))

        if self._rejected_file:
            self._rejected_file.add_records(corpus.read_stats.dropped_records or ())
        if self._coordinator:
            self._coordinator.add_filtered_counts(corpus.read_stats.counts)
        elif corpus.read_stats.counts:
            if self._rejected_file:
                self._rejected_file.save()
            raise make_all_filtered_error(corpus.read_stats.counts)
        self._provenance.setdefault("corpora", []).append(corpus.get_provenance())

    def _try_write_splits(self, corpus: Corpus) -> bool:
        """Write `corpus` as independent splits. Return False if it must be read sequentially."""
        pool = self._pool
        if self._shuffle_seed is not None or not pool.can_send(corpus.input_files[:1]):
            return False
        plan = corpus.plan_splits(self._shard_bytes, pool.run_all, pool.is_remote)
        if not plan:
            return False
        first_row, splits = plan
        # A worker returns the signatures of a whole split, so its size must be bounded.
        if self._encoder_config.filters.near_duplicates and any(s.is_oversized for s in splits):
            return False
        coordinator = self._get_coordinator_for_table(split_locations(first_row)[0])
        self._coordinator = coordinator
        self._flush_buffer(coordinator)
        self._sample_count += corpus.track_splits(splits, coordinator.write_splits(splits))
        return True

    def _write_source(self, source: Source, commit: Commit) -> None:
        data = open_source(source, self._storage_options, self._retries)
        check_keeps_tokenizers(data, self._encoder_config)
        self._inherit_fields(data, commit)
        for table in read_source_tables(data):
            self._write_rows(table)

    def _inherit_fields(self, data: ConcatSource, commit: Commit) -> None:
        """Keep the tokenizers, special tokens and classes of the input datasets `data`."""
        copy_chat_template(data, self._provenance)
        if self._coordinator or self._encoder_config.keeps_padding:
            return
        # A base without affixes or class names stores ids unchanged, so the append must too.
        base = commit.base
        if not base or any(field.added_count or field.labels for field in base.schema.fields):
            self._encoder_config = self._encoder_config.adapt_to_samples(data)

    def _abort_after_error(self, error: BaseException) -> None:
        """Abort, keeping finished shards if a rerun may succeed or an earlier run wrote them."""
        commit = self._commit
        if commit:
            is_permanent = isinstance(error, InputError | OptionError | CommitConflictError)
            # Some errors in reading input are also an OSError, and those may be transient.
            keep_shards = not is_permanent or isinstance(error, OSError)
            if commit.checkpoints and not isinstance(error, CommitConflictError):
                keep_shards = True
            # Shards can be deleted only after all tasks have stopped creating them.
            self._pool.close(wait=not keep_shards)
            note = commit.abort(keep_shards)
            if note:
                error.add_note(note)
        self._release_resources()

    def _release_resources(self) -> None:
        coordinator = self._coordinator
        self._commit = None
        self._coordinator = None
        self._buffer = None
        self._pool.close(wait=False)
        if coordinator:
            coordinator.close()
        if self._rejected_file:
            self._rejected_file.close()

    def _require_commit(self) -> Commit:
        if not self._commit:
            state = "is closed" if self.manifest else "was aborted, and wrote nothing"
            raise ShardstreamError(f"The writer of {self._directory.name} {state}. Open a new one.")
        return self._commit

    @contextmanager
    def _abort_on_error(self) -> Iterator[Commit]:
        """Abort if the block raises: an unknown number of its samples may have been stored."""
        try:
            yield self._require_commit()
        except BaseException as error:
            self._abort_after_error(error)
            chat = self._encoder_config.chat
            if chat and isinstance(error, RejectedChatError) and not error.location:
                raise locate_chat_error(error, self._corpora, chat) from error.__cause__
            raise

    def _flush_buffer(self, coordinator: Coordinator) -> None:
        buffer = self._buffer
        self._buffer = None
        if not buffer:
            return
        samples = buffer.to_block()
        if self._rejected_file:
            buffered_count = count_samples(samples)
            samples |= number_samples(self._sample_count - buffered_count, buffered_count)
        coordinator.push(samples)

    def _create_coordinator_for_sample(self, sample: Mapping[str, Any]) -> Coordinator:
        index = self._sample_count
        fields = [infer_value_field(name, value, index) for name, value in sample.items()]
        buffer = SampleBuffer(tuple(fields))
        buffer.add(sample, index)
        return self._create_coordinator(fields, buffer.to_block())

    def _get_coordinator_for_table(self, table: pa.Table) -> Coordinator:
        """Return the coordinator, or a new one for the fields of `table`, and check their names."""
        coordinator = self._coordinator
        if not coordinator:
            first_slice = next(split_table(table))
            fields = [
                infer_array_field(name, column, self._sample_count)
                for name, column in zip(table.column_names, first_slice.columns, strict=True)
            ]
            first_ids = {
                field.name: convert_array(field, table.column(index)[:1].combine_chunks(), 0)
                for index, field in enumerate(fields)
                if field.kind == "tokens"
            }
            coordinator = self._create_coordinator(fields, first_ids)
        self._check_field_names(coordinator, table.column_names)
        return coordinator

    def _create_coordinator(self, input_fields: list[Field], first_sample: Block) -> Coordinator:
        commit = self._require_commit()
        if not input_fields or not all(isinstance(field.name, str) for field in input_fields):
            raise InputError("A sample needs at least one field, and names must be strings.")
        base = commit.base
        config = replace(self._encoder_config, base_schema=base.schema if base else None)
        encoder = Encoder(tuple(input_fields), config, first_sample)
        if config.chat:
            self._provenance |= config.chat.provenance
            check_chat_settings(config.chat.settings, commit)
        schema = encoder.schema
        base_hash = None
        if base:
            self._encoder_config.check_appendable(schema, base.schema, self._directory.name)
            schema = base.schema
            base_hash = base.manifest.index.hash
        output = Output(commit.uploader, schema, self._block_samples, self._shard_bytes, base_hash)
        return Coordinator(
            Job(encoder, output), commit, self._pool, self._shuffle_seed, self._rejected_file
        )

    def _check_field_names(self, coordinator: Coordinator, names: Collection[str]) -> None:
        expected = coordinator.encoder.input_names
        if len(names) != len(expected) or set(names) != expected:
            raise InputError(
                f"Sample {self._sample_count:,} has the fields {list(names)}, but every sample "
                f"must have {sorted(expected)}, once each."
            )
