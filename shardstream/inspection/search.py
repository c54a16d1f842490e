"""Finding samples by their text, or by their index in write order."""

from collections.abc import Callable, Iterator

import numpy as np

from shardstream.errors import OptionError
from shardstream.ragged import compute_offsets
from shardstream.sources.concat import ConcatSource
from shardstream.text.stored import Decoder

_MAX_BLOCKS_PER_READ = 16


def search_samples(
    source: ConcatSource, text: str, report_progress: Callable[[float], None]
) -> Iterator[int]:
    """Yield the position in `source` of each sample with a field that contains `text`.

    Case is ignored. `report_progress` receives the fraction of the blocks that has been searched.
    """
    fields = [field for field in source.schema.fields if field.tokenizer or field.kind == "string"]
    if not fields:
        raise OptionError(
            f"{source.name} has no text to search: it holds {source.schema.describe()}, with no "
            "tokenizer."
        )
    # Many tokenizers store lower-case text.
    query = text.casefold()
    decoder = Decoder(source)
    block_indices = np.flatnonzero(source.blocks["samples"])
    for start in range(0, len(block_indices), _MAX_BLOCKS_PER_READ):
        chunk = block_indices[start : start + _MAX_BLOCKS_PER_READ]
        for block_index, block in zip(chunk, source.read_blocks(chunk), strict=True):
            rows: set[int] = set()
            for field in fields:
                column = block[field.name]
                if field.tokenizer:
                    values = decoder.decode_column(field, column)
                else:
                    values = column.to_strings()
                rows.update(row for row, value in enumerate(values) if _contains(value, query))
            first_position = int(source.first_samples[block_index])
            yield from (first_position + row for row in sorted(rows))
        report_progress((start + len(chunk)) / len(block_indices))


def _contains(value: str | list[str], query: str) -> bool:
    texts = [value] if isinstance(value, str) else value
    return any(query in text.casefold() for text in texts)


def find_position(source: ConcatSource, index: int) -> int | None:
    """Return the position in `source` of the stored sample `index`, or None if it is not selected.

    `index` counts as `batch.indices` does.
    """
    member_starts = compute_offsets([member.stored.sample_count for member in source.members])
    if index >= member_starts[-1]:
        return None
    member_index = int(member_starts.searchsorted(index, "right")) - 1
    stored = source.members[member_index].stored
    local_index = index - member_starts[member_index]
    local_block = stored.first_samples.searchsorted(local_index, "right") - 1
    block_index = source.member_bounds[member_index] + local_block
    rows = np.flatnonzero(source.get_indices(np.array([block_index])) == index)
    if len(rows) == 0:
        return None
    return int(source.first_samples[block_index] + rows[0])


def get_stored_index(source: ConcatSource, position: int) -> int:
    """Return the index in write order of the sample at `position` in `source`."""
    block_index = source.first_samples.searchsorted(position, "right") - 1
    row = position - source.first_samples[block_index]
    return int(source.get_indices(np.array([block_index]))[row])
