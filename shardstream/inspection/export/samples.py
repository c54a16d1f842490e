"""Samples of a dataset by index, as plain Python values."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from shardstream.batch.collator import Collator
from shardstream.batch.layout import Layout
from shardstream.batch.model_rows import ModelRows, get_model_rows
from shardstream.batch.samples import SampleReader, add_special_tokens
from shardstream.batch.window import Window
from shardstream.format.block import Block
from shardstream.format.schema import INPUT_IDS, LOSS_MASK
from shardstream.plan.options import BatchingConfig
from shardstream.sources.concat import ConcatSource
from shardstream.text.stored import Decoder
from shardstream.text.tokenizer import Tokenizer

_CACHED_BLOCK_COUNT = 256


def read_samples_at(
    source: ConcatSource, indices: Iterable[int], decode: bool, marks_learned_tokens: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield the samples of `source` at `indices`. Ids include prefixes and special tokens.

    With `decode`, ids become text and class names where possible. With `marks_learned_tokens`
    too, guillemets around the learned text replace the loss mask.
    """
    schema = source.members[0].schema
    decoder = Decoder(source)
    ids_field = schema.get(INPUT_IDS)
    marking_tokenizer = None
    if marks_learned_tokens and decode and ids_field:
        marking_tokenizer = ids_field.tokenizer

    @lru_cache(_CACHED_BLOCK_COUNT)
    def read_block(block_index: int) -> tuple[Block, SampleReader]:
        [block] = source.read_blocks(np.array([block_index]))
        if decode:
            return block, SampleReader(schema.fields, block, copies=True)
        # Special tokens can differ between the concatenated datasets.
        member = source.members[int(source.get_member_indices(np.array(block_index)))]
        wrapped_block = add_special_tokens(member.schema, block)
        return block, SampleReader(schema.fields, wrapped_block, copies=True)

    for index in indices:
        block_index, row = _locate_sample(source, index)
        block, reader = read_block(block_index)
        values: dict[str, Any] = reader.fill_sample({}, row)
        sample = {name: _convert_to_python(value) for name, value in values.items()}
        if decode:
            for field in schema.fields:
                if field.tokenizer or field.labels:
                    column = block[field.name].slice(row, row + 1)
                    [sample[field.name]] = decoder.decode_column(field, column)
                elif field.added_count:
                    # Shards without a manifest have special tokens, but no tokenizer.
                    column = block[field.name].slice(row, row + 1)
                    wrapped = {field.name: column.wrap_rows(field.prefix, field.suffix)}
                    SampleReader([field], wrapped).fill_sample(sample, 0)
                    sample[field.name] = _convert_to_python(sample[field.name])
        if marking_tokenizer and LOSS_MASK in sample:
            tokenizer = decoder.get_tokenizer(marking_tokenizer)
            ids = values[INPUT_IDS].tolist()
            sample[INPUT_IDS] = _mark_learned_text(tokenizer, ids, sample.pop(LOSS_MASK))
        yield sample


def _convert_to_python(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_to_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def iterate_model_rows(
    source: ConcatSource, indices: Iterable[int], layout: Layout, max_length: int | None
) -> Iterator[ModelRows]:
    """Yield the rows, of up to `max_length` ids, that `layout` builds for each of `indices`."""
    config = BatchingConfig(batch_size=1, max_length=max_length)
    for index in indices:
        block_index, row = _locate_sample(source, index)
        block_indices = np.array([block_index])
        [block] = source.read_blocks(block_indices)
        member = source.members[int(source.get_member_indices(block_indices)[0])]
        sample = {name: column.slice(row, row + 1) for name, column in block.items()}
        window = Window(Collator(layout, [member.schema], config), [sample])
        yield get_model_rows(window, 0)


def _locate_sample(source: ConcatSource, index: int) -> tuple[int, int]:
    """Return the index of the block that holds sample `index`, and the row in that block."""
    block_index = int(source.first_samples.searchsorted(index, "right")) - 1
    return block_index, index - int(source.first_samples[block_index])


def _mark_learned_text(tokenizer: Tokenizer, ids: list[int], mask: list[int]) -> str:
    """Decode `ids`, with guillemets around each span where `mask` is set."""
    spans = []
    start = 0
    for is_learned, run in groupby(mask):
        stop = start + len(list(run))
        # Decoding the preceding id as context preserves the span's leading space.
        context = ids[max(start - 1, 0) : start]
        text = tokenizer.decode(context + ids[start:stop]).removeprefix(tokenizer.decode(context))
        spans.append(f"«{text}»" if is_learned else text)
        start = stop
    return "".join(spans)
