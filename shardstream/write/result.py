"""The metadata of written shards, and the index and the manifest that are built from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardstream.encode.chat import DROPPED_REASONING, REJECTED_BY_TEMPLATE
from shardstream.encode.duplicates import DUPLICATE, NEAR_DUPLICATE
from shardstream.errors import InputError, format_option
from shardstream.format.lengths import Histograms, LengthSummary, get_stored_length_functions
from shardstream.format.manifest import FileEntry, Index, Manifest, ShardEntry, TokenizerEntry
from shardstream.format.schema import LEARNED_TOKENS_KEY, LOSS_MASK, Field, Schema
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.stats import ReadStats, exceeds_bad_limit
from shardstream.ragged import Array
from shardstream.storage.shards import Snapshot
from shardstream.text.tokenizer import Tokenizer
from shardstream.write.commit import Commit
from shardstream.write.names import make_file_name


@dataclass
class WriteResult:
    """The metadata of consecutive shards. A worker returns it; it is about 0.1% of their size."""

    shards: list[ShardEntry] = field(default_factory=list)
    # For each shard, the rows of its blocks in the index.
    block_tables: list[Array] = field(default_factory=list)
    # By the name of a length function, with one entry for each shard.
    histograms: dict[str, list[Histograms]] = field(default_factory=lambda: defaultdict(list))
    # By token field, with one entry for each shard.
    lengths: dict[str, list[LengthSummary]] = field(default_factory=lambda: defaultdict(list))
    # Uploads that become visible only with the commit, by file name.
    staged: dict[str, Any] = field(default_factory=dict)
    # Set only for the result of one input split.
    read_stats: ReadStats = field(default_factory=ReadStats)
    rejected_chunks: list[bytes] = field(default_factory=list)
    sample_count: int = 0
    block_count: int = 0
    # By field.
    token_counts: Counter[str] = field(default_factory=Counter)
    unknown_counts: Counter[str] = field(default_factory=Counter)
    # By reason.
    filtered_counts: Counter[str] = field(default_factory=Counter)
    # By field: the one id that ends all samples, or else at least two different values.
    last_ids: dict[str, set[int | None]] = field(default_factory=lambda: defaultdict(set))
    breaks_when_joined: bool = False
    # The learned turns whose reasoning the chat template omitted.
    dropped_reasoning_count: int = 0

    def extend(self, other: WriteResult) -> None:
        """Append the result of the shards that follow these."""
        self.shards += other.shards
        self.block_tables += other.block_tables
        self.staged |= other.staged
        self.sample_count += other.sample_count
        self.block_count += other.block_count
        self.breaks_when_joined |= other.breaks_when_joined
        self.dropped_reasoning_count += other.dropped_reasoning_count
        for name, histograms in other.histograms.items():
            self.histograms[name] += histograms
        for name, summaries in other.lengths.items():
            self.lengths[name] += summaries
        for name, ids in other.last_ids.items():
            self.last_ids[name] |= ids
        self.token_counts.update(other.token_counts)
        self.unknown_counts.update(other.unknown_counts)
        self.filtered_counts.update(other.filtered_counts)

    def refine_schema(self, schema: Schema, is_appended: bool) -> Schema:
        """Return `schema` with what the written samples show. An append keeps its fields."""
        if self.breaks_when_joined:
            schema = replace(schema, is_joined=False)
        # One sample is no evidence that its last id is an EOS.
        if is_appended or self.sample_count < 2:
            return schema
        return replace(schema, fields=tuple(map(self._infer_eos, schema.fields)))

    def _infer_eos(self, schema_field: Field) -> Field:
        """If one id ends every pre-tokenized sample, make it the EOS, which truncation keeps."""
        if schema_field.eos_id is not None or schema_field.tokenizer:
            return schema_field
        last_ids = self.last_ids.get(schema_field.name, ())
        if schema_field.name == LOSS_MASK or len(last_ids) != 1:
            return schema_field
        return replace(schema_field, eos_id=next(iter(last_ids)))


def make_all_filtered_error(filtered_counts: Counter[str]) -> InputError:
    """Return the error for a write that kept no sample. `filtered_counts` is by reason."""
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in filtered_counts.items())
    return InputError(
        f"All {filtered_counts.total():,} samples were left out ({reasons}). "
        "Nothing was written. Check the input and the filters."
    )


def check_unknown_fraction(result: WriteResult, max_fraction: float) -> None:
    """Raise InputError if more than `max_fraction` of any field's tokens are unknown."""
    for name, unknown_count in result.unknown_counts.items():
        token_count = result.token_counts[name]
        if unknown_count > max_fraction * token_count:
            option = format_option("Filters(max_unknown=1)", flag="--max-unknown 1")
            raise InputError(
                f"{unknown_count / token_count:.0%} of the tokens of {name} are unknown, so the "
                "tokenizer or dictionary does not match the text. Nothing was written. Check that "
                "it is for this language, and whether the text must first be split into subwords. "
                f"To write it anyway, pass {option}."
            )


def check_rejected_chats(result: WriteResult, max_fraction: float) -> None:
    """Raise InputError if the chat template rejected more than `max_fraction` of the samples."""
    rejected_count = result.filtered_counts[REJECTED_BY_TEMPLATE]
    total = result.sample_count + result.filtered_counts.total()
    if exceeds_bad_limit(rejected_count, total, max_fraction):
        raise InputError(
            f"The chat template refuses {rejected_count:,} of {total:,} conversations, which is "
            f"more than {max_fraction:.3g} of them. To see why, omit {format_option('skip_bad')}, "
            f"or else raise {format_option('skip_bad', flag='--max-bad')}."
        )


def build_manifest(
    result: WriteResult,
    schema: Schema,
    commit: Commit,
    tokenizers: Iterable[Tokenizer],
    provenance: Mapping[str, Any],
) -> Manifest:
    """Upload the index and the tokenizers, and return the manifest to publish.

    Args:
        result: The shards of this write.
        schema: Their schema.
        commit: The transaction. If it has a `base`, the manifest lists those shards first.
        tokenizers: The tokenizers to store. An append keeps those of the base instead.
        provenance: The record of this write.
    """
    base = commit.base
    # An append whose samples are all stored already has reached its goal.
    duplicate_count = result.filtered_counts[DUPLICATE] + result.filtered_counts[NEAR_DUPLICATE]
    if not result.sample_count and not (base and duplicate_count):
        raise make_all_filtered_error(result.filtered_counts)
    schema = result.refine_schema(schema, is_appended=bool(base))
    if result.dropped_reasoning_count:
        provenance = {**provenance, DROPPED_REASONING: result.dropped_reasoning_count}
    combined = WriteResult()
    if base:
        combined.extend(_read_base_result(base, schema))
    combined.extend(result)
    if base and LEARNED_TOKENS_KEY not in base.manifest.tokens:
        # The base has no such count, so the sum would cover only the appended samples.
        del combined.token_counts[LEARNED_TOKENS_KEY]

    def upload(file_type: str, suffix: str, data: bytes) -> tuple[str, int, str]:
        file = commit.uploader.upload(make_file_name(file_type, commit.generation, suffix), data)
        return file, len(data), compute_hex_hash(data)

    histograms = {
        name: Histograms.join(shard_histograms).pack()
        for name, shard_histograms in combined.histograms.items()
    }
    lengths = {name: LengthSummary.join(parts) for name, parts in combined.lengths.items()}
    if base:
        # A summary must cover the base too, which an earlier release may have written.
        lengths = {name: lengths[name] for name in base.index.lengths}
    index_data = Index(schema, np.concatenate(combined.block_tables), histograms, lengths).pack()
    if base:
        all_provenance = (*base.manifest.provenance, provenance)
        tokenizer_entries = dict(base.manifest.tokenizers)
    else:
        all_provenance = (provenance,)
        tokenizer_entries = {}
        for tokenizer in tokenizers:
            stored = upload("tokenizer", f"-{tokenizer.key}.json", tokenizer.data)
            entry = TokenizerEntry(*stored, tokenizer.kind, tokenizer.name)
            tokenizer_entries[tokenizer.key] = entry
    manifest = Manifest(
        commit.generation,
        schema,
        dict(combined.token_counts),
        dict(combined.unknown_counts),
        dict(sorted(combined.filtered_counts.items())),
        all_provenance,
        tokenizer_entries,
        FileEntry(*upload("index", ".mp", index_data)),
        tuple(combined.shards),
        commit.first_generation,
    )
    if not base:
        return manifest
    # The appended samples have no value in these fields.
    return replace(
        manifest,
        added_fields=base.manifest.added_fields,
        retained_files=base.manifest.retained_files,
    )


def _read_base_result(base: Snapshot, schema: Schema) -> WriteResult:
    """Return what the manifest and the index of an append need from its `base`."""
    histograms = {
        length_function.name: [base.read_histograms(length_function)]
        for length_function in get_stored_length_functions(schema)
    }
    return WriteResult(
        shards=list(base.manifest.shards),
        block_tables=[base.blocks],
        histograms=histograms,
        lengths={name: [summary] for name, summary in base.index.lengths.items()},
        token_counts=Counter(base.manifest.tokens),
        unknown_counts=Counter(base.manifest.unknown),
        filtered_counts=Counter(base.manifest.filtered),
    )
