"""Every `BlockSource` has a block table, footers and histograms that agree with its blocks."""

from dataclasses import replace

import numpy as np
import pytest

from shardstream import Causal, Writer
from shardstream.format.lengths import LengthFunction, LengthTerm
from shardstream.format.schema import Schema
from shardstream.plan.options import BatchingConfig
from shardstream.read.splitting import SplitView
from shardstream.sources.concat import ConcatSource
from shardstream.sources.view import View
from shardstream.storage.locations import open_datasets

ROWS = [list(range(3 + index, 5 + index + index * 7 % 11)) for index in range(53)]
# The second and third blocks have no selected sample.
MASK = np.array([index % 3 != 1 and not 5 <= index < 15 for index in range(len(ROWS))])
SELECTED_ROWS = [row for row, is_selected in zip(ROWS, MASK, strict=True) if is_selected]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("block_sources")
    with Writer(directory, block_samples=5, shard_bytes=300) as writer:
        for row in ROWS:
            writer.write({"input_ids": row})
    [[shards]] = open_datasets([directory])
    assert len(shards.shards) > 1
    return shards


def check_rows(source, name, expected_rows):
    block_indices = np.flatnonzero(source.blocks["samples"])
    block_lengths = [[] for _ in source.blocks]
    ids = []
    for block_index, block in zip(block_indices, source.read_blocks(block_indices), strict=True):
        block_lengths[block_index] = np.diff(block[name].bounds).tolist()
        ids += block[name].values.tolist()
    expected_lengths = [len(row) for row in expected_rows]
    assert ids == [token_id for row in expected_rows for token_id in row]
    assert [length for lengths in block_lengths for length in lengths] == expected_lengths
    assert source.blocks["samples"].tolist() == [len(lengths) for lengths in block_lengths]

    footer_lengths = [footer.lengths[name] for _, footer in source.read_footers()]
    assert np.concatenate(footer_lengths).tolist() == expected_lengths
    token_counts = [sum(lengths) for lengths in block_lengths]
    assert (
        source.read_histograms(LengthFunction((LengthTerm((name,), 0),))).sum_by_block().tolist()
        == token_counts
    )
    assert source.sum_by_block(lambda lengths, _: lengths[name]).tolist() == token_counts


def test_stored_shards_have_the_written_rows(stored):
    check_rows(stored, "input_ids", ROWS)


def test_selections_intersect(stored):
    is_late = np.arange(len(ROWS)) >= 20
    view = View.from_shards(stored).select(MASK).select(is_late)
    check_rows(view, "input_ids", [ROWS[index] for index in np.flatnonzero(MASK & is_late)])


def test_rename_leaves_the_original_view_unchanged(stored):
    view = View.from_shards(stored).select(MASK)
    schema = Schema((replace(view.schema.fields[0], name="text"),))
    check_rows(view.rename(schema, {"text": "input_ids"}), "text", SELECTED_ROWS)
    check_rows(view, "input_ids", SELECTED_ROWS)


def test_split_view_has_the_pieces_of_selected_rows(stored):
    view = View.from_shards(stored).select(MASK)
    options = BatchingConfig(batch_size=1, max_length=4, too_long="split")
    pieces = []
    for row in SELECTED_ROWS:
        pieces += [row[start : start + 4] for start in range(0, len(row), 4)]
        if len(pieces[-1]) == 1:
            pieces[-1].insert(0, pieces[-2].pop())
    check_rows(SplitView.from_view(view, Causal(), options), "input_ids", pieces)


def test_concatenation_numbers_samples_through_its_members(stored):
    view = View.from_shards(stored)
    source = ConcatSource([[view.select(MASK), view]])
    check_rows(source, "input_ids", SELECTED_ROWS + ROWS)
    expected_indices = [*np.flatnonzero(MASK), *range(len(ROWS), 2 * len(ROWS))]
    assert source.get_indices(np.arange(len(source.blocks))).tolist() == expected_indices
