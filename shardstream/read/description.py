"""What a state records about a dataset: everything that determines an epoch's order."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.format.wire import compute_hex_hash
from shardstream.plan.cursor import VALUES_PREFIX, Cursor
from shardstream.read.context import ContextView
from shardstream.read.costs import SampleCosts, list_added_numbers
from shardstream.read.counts import EpochPlanners
from shardstream.read.fingerprints import get_layout_name
from shardstream.read.order_policy import OrderPolicy
from shardstream.sources.mix import Mix
from shardstream.sources.view import MemberSource


@dataclass(frozen=True, eq=False)
class StateDescription:
    """Stored states hold these keys and digests, so their format must never change."""

    costs: SampleCosts
    planners: EpochPlanners
    mix: Mix | None
    tags: Sequence[Mapping[str, tuple[int, ...]]]
    policy: OrderPolicy

    def to_json(self, cursor: Cursor) -> dict[str, Any]:
        """Return the `data` and `options` of the cursor's state."""
        options = self._describe_batching(cursor) | self._describe_fields()
        trial = self.planners.get_trial(cursor)
        if trial:
            # A function has no stable identity, so its effect on the trial identifies it.
            options["augment"] = _compute_digest([trial.costs_after.tolist(), trial.min_factor])
        loss_tokens = self.planners.get_loss_tokens(cursor)
        if loss_tokens:
            # They determine the shares, and depend on more of the layout than a state records.
            options["loss_tokens"] = _compute_digest(loss_tokens)
        # The fields that are read determine how many samples a window holds.
        members = self.costs.data.members
        if any(member.loaded_fields != sorted(member.stored_names) for member in members):
            names = set()
            for member in members:
                names |= set(member.loaded_fields) - list_added_numbers(member)
            options["reads"] = " ".join(sorted(names))
        options |= self._describe_added_fields(cursor)
        options = {key: value for key, value in options.items() if self.policy.is_recorded(key)}
        return {"data": self._describe_data(cursor), "options": options}

    def _describe_data(self, cursor: Cursor) -> dict[str, Any]:
        """Identify the data by content, so that a copy matches."""
        data = self.costs.data
        # Blocks that were appended after the epoch began do not affect its order.
        block_mask = self.planners.get_block_mask(cursor)
        blocks = data.blocks[block_mask]
        block_counts: int | list[int] = len(blocks)
        if len(data.members) > 1:
            block_counts = np.add.reduceat(block_mask, data.member_bounds[:-1]).tolist()
        return {
            "samples": int(blocks["samples"].sum()),
            "blocks": block_counts,
            "hash": compute_hex_hash(blocks["hash"].astype("<u8").tobytes()),
        }

    def _describe_added_fields(self, cursor: Cursor) -> dict[str, Any]:
        """Identify the values of the added fields that are loaded, in the blocks of the epoch."""
        data = self.costs.data
        block_masks = np.split(self.planners.get_block_mask(cursor), data.member_bounds[1:-1])
        hashes_by_name = defaultdict(list)
        sized_names = set()
        for member, block_mask in zip(data.members, block_masks, strict=True):
            for name, files in member.loaded_added_fields.items():
                is_read = (block_mask & (member.blocks["samples"] > 0))[: len(files.blocks)]
                block_hashes = files.blocks["hash"][is_read].astype("<u8")
                hashes_by_name[name].append(compute_hex_hash(block_hashes.tobytes()))
                if files.field.has_lengths:
                    sized_names.add(name)
        description = {
            VALUES_PREFIX + name: _compute_digest(hashes) for name, hashes in hashes_by_name.items()
        }
        if sized_names:
            # These count in the size of a window, so a state must agree on which are loaded.
            description["added"] = " ".join(sorted(sized_names))
        return description

    def _describe_batching(self, cursor: Cursor) -> dict[str, Any]:
        collator = self.costs.collator
        layout = collator.layout
        cost_names = [" ".join(map(str, cost.terms)) for cost in collator.costs]
        description = {**collator.options.to_json(), "fields": cost_names[0]}
        # The layout enters the state only where it affects the order, so a state survives a change
        # between layouts that batch alike.
        if collator.min_cost:
            description["layout"] = get_layout_name(layout)
        if collator.options.matches_work:
            description["work"] = get_layout_name(layout)
        if layout:
            bucketed_by = layout.get_bucketing_template(collator.options)
            if bucketed_by:
                description["bucketed_by"] = bucketed_by
        # Padding-free batches are filled by the lengths of the shortened prompts.
        max_prompt_length = getattr(layout, "max_prompt_length", None)
        if collator.options.padding_free and max_prompt_length:
            description["max_prompt_length"] = int(max_prompt_length)
        if self.mix or len(cost_names) > 1:
            member_sources = self.costs.data.member_sources.tolist()
            members = [cost_names, self.costs.variants.tolist(), member_sources]
            if self.mix:
                # The weights of epochs that have not begun may still change.
                weights = self.mix.describe(cursor.started_epoch_count)
                description["mix"] = _compute_digest([*members, weights])
            else:
                description["list"] = _compute_digest([*members, None])
        return description

    def _describe_fields(self) -> dict[str, Any]:
        members = self.costs.data.members
        # Each key is present only where it applies, so a new one invalidates no stored state.
        description = {}
        if any(member.class_ids for member in members):
            class_ids = []
            for member in members:
                class_ids.append({name: ids.tolist() for name, ids in member.class_ids.items()})
            description["labels"] = _compute_digest(class_ids)
        if any(member.is_renamed for member in members):
            description["renamed"] = _compute_digest(list(map(_get_recorded_names, members)))
        formats = [
            member.describe_format() for member in members if isinstance(member, ContextView)
        ]
        if formats:
            description["context"] = _compute_digest(formats)
        if any(self.tags):
            description["tags"] = _compute_digest(self.tags)
        return description


def _get_recorded_names(member: MemberSource) -> dict[str, str]:
    added_numbers = list_added_numbers(member)
    return {new: old for new, old in member.stored_names.items() if new not in added_numbers}


def _compute_digest(value: object) -> str:
    return compute_hex_hash(json.dumps(value).encode())
