"""Checks that swaps and tags leave each prefix and special token in its position."""

import numpy as np

from shardstream.batch.layout import Layout
from shardstream.errors import format_option
from shardstream.format.schema import SOURCE, TARGET, Field
from shardstream.layouts.seq2seq import Seq2Seq
from shardstream.read.fields import StoredTokenizers
from shardstream.sources.view import View
from shardstream.text.roles import find_misplaced_task

# Fewer rows may start with the same ids by chance, and fewer ids may be a frequent phrase.
_MIN_ROW_COUNT = 8
_MIN_TASK_LENGTH = 3
_MAX_START_LENGTH = 32
_REWRITE_ADVICE = (
    f"Write the ids again with the {format_option('tokenizer')} and any "
    f"{format_option('prefix')} that made them."
)


def find_misplaced_tokens(
    view: View, tokenizers: StoredTokenizers, layout: Layout | None
) -> str | None:
    """Return an error message if the view's batches would have a prefix or a tag misplaced."""
    for field in view.schema.token_fields:
        stored_name = view.stored_names[field.name]
        task = find_misplaced_task(
            field, stored_name, view.stored.schema, tokenizers.load_for_field
        )
        if task:
            return (
                f"{view.directory.name} was written with the prefix {task!r}, which may be wrong "
                f"for {stored_name!r} read as {field.name!r}. Name the prefix to use, as in "
                f'Source(url, fields=..., prefixes={{"{field.name}": TEXT}}), or "" for none.'
            )
        if not field.tag:
            continue
        start_ids = _find_stored_bos(view, field, tokenizers)
        if start_ids:
            return (
                f"The stored ids of {stored_name!r} in {view.directory.name} start with "
                f"{start_ids}, which a tag would precede. {_REWRITE_ADVICE} For chats, put the tag "
                "in the text."
            )
    return _find_swapped_prefix(view, layout)


def _find_swapped_prefix(view: View, layout: Layout | None) -> str | None:
    """Return an error message if swapping the sides would move a task prefix into the labels."""
    sides = [SOURCE, TARGET]
    if isinstance(layout, Seq2Seq) and layout.target:
        sides = [layout.source, layout.target]
    if [view.stored_names.get(name) for name in sides] != [TARGET, SOURCE]:
        return None
    source = view.stored.schema.get(SOURCE)
    target = view.stored.schema.get(TARGET)
    # Without a tokenizer, a task prefix cannot be told from the special tokens before it.
    if source and target and not source.tokenizer and len(source.prefix) > len(target.prefix):
        return (
            f"{SOURCE!r} in {view.directory.name} has the prefix {list(source.prefix)}, which a "
            "swap would move into the labels. Name the dataset, not its shards."
        )
    # In pretokenized data, a task prefix shows only as ids that start every source row.
    start_ids = _read_common_start(view, SOURCE, _MIN_TASK_LENGTH)
    if start_ids and not _read_common_start(view, TARGET, _MIN_TASK_LENGTH):
        return (
            f"The stored ids of {SOURCE!r} in {view.directory.name} start with {start_ids}, which "
            f"looks like a task prefix that a swap would move into the labels. {_REWRITE_ADVICE}"
        )
    return None


def _find_stored_bos(view: View, field: Field, tokenizers: StoredTokenizers) -> list[int]:
    """Return the opening special tokens within the stored ids of a pretokenized `field`."""
    stored_field = view.stored.schema.get(view.stored_names[field.name])
    if not stored_field or stored_field.added_count or not any(field.tag):
        return []  # a mask's tag is zeros
    if field.tokenizer not in view.stored.tokenizers:
        return _read_common_start(view, stored_field.name, 1)
    template_ids = list(tokenizers.load_for_field(field).get_affixes()[0])
    if template_ids and _read_common_start(view, stored_field.name, 1, 1)[:1] == template_ids[:1]:
        return template_ids
    return []


def _read_common_start(
    view: View, stored_name: str, min_length: int, min_row_count: int = _MIN_ROW_COUNT
) -> list[int]:
    """Return the ids that start all rows of a field in the first and the last block.

    The result is empty if it has under `min_length` ids, or the data under `min_row_count` rows.
    """
    field = view.stored.schema.get(stored_name)
    if not field or field.kind != "tokens" or view.stored.sample_count < min_row_count:
        return []
    common_ids: list[int] | None = None
    for block_index in sorted({0, len(view.blocks) - 1}):
        [block] = view.stored.read_blocks(np.array([block_index]))
        column = block[stored_name]
        # The last id of a row is excluded: it is EOS, or else the row's only content.
        width = min(int(np.diff(column.bounds).min()) - 1, _MAX_START_LENGTH)
        row_heads = column.values[column.bounds[:-1, None] + np.arange(width)]
        if common_ids is None:
            common_ids = row_heads[0].tolist()
        width = min(row_heads.shape[1], len(common_ids))
        is_common = (row_heads[:, :width] == common_ids[:width]).all(0)
        # The cumulative product is 1 up to the first column that differs.
        common_ids = common_ids[: int(is_common.cumprod().sum())]
        if len(common_ids) < min_length:
            return []
    return common_ids or []
