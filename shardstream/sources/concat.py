"""Concatenating datasets, and what they must have in common for that."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from shardstream.errors import OptionError
from shardstream.format.block import Block
from shardstream.format.schema import Schema
from shardstream.format.shard import Footer
from shardstream.ragged import Array, compute_offsets
from shardstream.sources.classes import check_same_classes
from shardstream.sources.view import MemberSource, View
from shardstream.storage.block_source import BlockSource
from shardstream.storage.locations import Locations, open_datasets
from shardstream.storage.retries import Retries
from shardstream.storage.threads import map_in_threads


class _MemberRequest(NamedTuple):
    member: MemberSource
    first_block: int  # the index of the member's first block in the concatenation
    block_indices: Array  # within the member


class ConcatSource(BlockSource):
    """The concatenated members of `sources`. Block indices run through all of them.

    Attributes:
        schema: The first member's. Another member may have other special tokens or extra fields.
        member_bounds: The index of each member's first block, and then the block count.
        source_bounds: The same for each source.
        member_sources: The index of each member's source.
        first_samples: The index of each block's first sample among those of its source.
    """

    def __init__(self, sources: Sequence[Sequence[MemberSource]]) -> None:
        self.members = [member for source in sources for member in source]
        self.schema = self.members[0].schema
        self.blocks = np.concatenate([member.blocks for member in self.members])
        member_counts = [len(source) for source in sources]
        self.member_bounds = compute_offsets([len(member.blocks) for member in self.members])
        self.member_sources = np.repeat(np.arange(len(sources)), member_counts)
        self.source_bounds = self.member_bounds[compute_offsets(member_counts)]

        block_starts = compute_offsets(self.blocks["samples"])
        source_starts = block_starts[self.source_bounds[:-1]]
        self.sample_count = int(block_starts[-1])
        self.first_samples = block_starts[:-1] - source_starts.repeat(np.diff(self.source_bounds))

        # For each member, the stored samples of the earlier members of its source.
        self._first_indices: list[int] = []
        for source in sources:
            stored_counts = [member.stored.sample_count for member in source]
            self._first_indices += compute_offsets(stored_counts)[:-1].tolist()
        self._is_local = all(member.directory.is_local for member in self.members)

    @classmethod
    def open(
        cls,
        location: Locations,
        options: Mapping[str, Any] | None = None,
        retries: Retries | None = None,
    ) -> Self:
        """Open all samples and fields of `location`, with the storage `options` and `retries`."""
        [datasets] = open_datasets([location], options, None, retries)
        members = [View.from_shards(dataset) for dataset in datasets]
        check_same_fields(members)
        return cls([members])

    @property
    def name(self) -> str:
        """Its name in messages."""
        name = self.members[0].directory.name
        if len(self.members) > 1:
            name += f" and {len(self.members) - 1:,} more"
        return name

    def get_member_indices(self, block_indices: Array) -> Array:
        """Return the index of the member that has each of `block_indices`."""
        return self.member_bounds.searchsorted(block_indices, "right") - 1

    def get_indices(self, block_indices: Array) -> Array:
        """Return the index within its source of each sample of `block_indices`, block by block."""
        member_indices = self.get_member_indices(block_indices)
        local_indices = (block_indices - self.member_bounds[member_indices]).tolist()
        indices = []
        for member_index, local_index in zip(member_indices.tolist(), local_indices, strict=True):
            sample_indices = self.members[member_index].get_indices(local_index)
            indices.append(sample_indices + self._first_indices[member_index])
        return np.concatenate(indices)

    def read_blocks(self, block_indices: Array) -> list[Block]:
        def read_member(request: _MemberRequest) -> dict[int, Block]:
            blocks = request.member.read_blocks(request.block_indices)
            global_indices = request.block_indices + request.first_block
            return dict(zip(global_indices.tolist(), blocks, strict=True))

        # Blocks arrive grouped by member, and are then put back in the requested order.
        blocks: dict[int, Block] = {}
        for member_blocks in map_in_threads(
            read_member, self._split_by_member(block_indices), self._is_local
        ):
            blocks |= member_blocks
        return [blocks[index] for index in block_indices.tolist()]

    def iterate_blocks(self, block_indices: Array) -> Iterable[Block]:
        """Like `read_blocks`, but lazy if all blocks are of one member."""
        requests = self._split_by_member(block_indices)
        if len(requests) != 1:
            return self.read_blocks(block_indices)
        return requests[0].member.read_blocks(requests[0].block_indices)

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        for member in self.members:
            yield from member.read_footers()

    def get_request_sizes(self, block_indices: Array) -> list[int]:
        sizes = []
        for request in self._split_by_member(block_indices):
            sizes += request.member.get_request_sizes(request.block_indices)
        return sizes

    def map_members[T, R](
        self, function: Callable[[MemberSource, T], R], values: Iterable[T]
    ) -> list[R]:
        """Call `function` with each member and its item of `values`, concurrently if remote."""
        jobs = list(zip(self.members, values, strict=True))
        return map_in_threads(lambda job: function(*job), jobs, self._is_local)

    def _split_by_member(self, block_indices: Array) -> list[_MemberRequest]:
        member_indices = self.get_member_indices(block_indices)
        requests = []
        for index in sorted(set(member_indices.tolist())):
            first_block = self.member_bounds[index]
            local_indices = block_indices[member_indices == index] - first_block
            requests.append(_MemberRequest(self.members[index], first_block, local_indices))
        return requests


def keep_common_fields(members: Sequence[MemberSource]) -> list[MemberSource]:
    """Return `members` with equal fields. A renamed member loses those that another lacks."""
    common_names = set.intersection(*(set(member.stored_names) for member in members))
    narrowed_members = []
    for member in members:
        if member.is_renamed and common_names:
            fields = tuple(field for field in member.schema.fields if field.name in common_names)
            member = member.with_schema(replace(member.schema, fields=fields))
        narrowed_members.append(member)
    for name in sorted(common_names):
        check_same_classes(narrowed_members, name)
    check_same_fields(narrowed_members)
    return narrowed_members


def check_same_fields(
    members: Sequence[MemberSource], names: Collection[str] | None = None
) -> None:
    """Raise if `members` differ in the fields `names`, or in any. Special tokens may differ."""
    first = members[0]
    expected_fields = _describe_fields(first.schema, names)
    # Thousands of members may share one schema, which needs only one comparison.
    members_by_schema = {member.schema: member for member in members[1:]}
    for member in members_by_schema.values():
        fields = _describe_fields(member.schema, names)
        prefix = f"{member.directory.name} and {first.directory.name} cannot be read together"
        if fields.keys() != expected_fields.keys():
            raise OptionError(
                f"{prefix}: one holds {member.schema.describe()}, and the other "
                f"{first.schema.describe()}. Give them the same fields, as with "
                'Source(url, fields={"new": "stored", "unwanted": None}).'
            )
        for name, field in fields.items():
            expected = expected_fields[name]
            # Another tokenizer explains any other difference, so it is reported first.
            for key in sorted(field.keys() | expected.keys(), key=lambda key: key != "tokenizer"):
                if field.get(key) != expected.get(key):
                    raise OptionError(
                        f"{prefix}: the {key} of {name!r} is {field.get(key)!r} in one and "
                        f"{expected.get(key)!r} in the other. Write them with the same tokenizer, "
                        "ids and labels."
                    )


def check_same_tokenizers(
    members: Sequence[MemberSource], names_by_member: Sequence[Collection[str]]
) -> None:
    """Raise unless all `members` use the same set of tokenizers in their `names_by_member`."""
    members_by_tokenizers = {}
    for member, names in zip(members, names_by_member, strict=True):
        keys = {field.tokenizer for field in member.schema.fields if field.name in names}
        members_by_tokenizers[frozenset(keys - {None})] = member
    if len(members_by_tokenizers) > 1:
        first, second, *_ = members_by_tokenizers.values()
        raise OptionError(
            f"{first.directory.name} and {second.directory.name} cannot be read together: they "
            "have different tokenizers. Write them with the same one."
        )


def _describe_fields(schema: Schema, names: Collection[str] | None) -> dict[str, Any]:
    """Return the fields as JSON values, without their special tokens."""
    return {
        field.name: replace(field, prefix=(), suffix=(), tag=(), eos_id=None).to_json()
        for field in schema.fields
        if names is None or field.name in names
    }
