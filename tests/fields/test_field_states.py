"""What added fields do to orders and saved states."""

import shutil

import numpy as np
import pytest

from shardstream import (
    Causal,
    Mix,
    Seq2Seq,
    ShardDataset,
    Source,
    StateError,
    add_fields,
    drop_fields,
)
from tests.support import list_indices, write_samples

OPTIONS = {"max_tokens": 200, "window_bytes": 9000}


@pytest.fixture
def path(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


def describe_epoch(dataset):
    return [(batch.indices.tolist(), batch.state, sorted(batch)) for batch in dataset]


def add_large_fields(path, sample_count=503):
    add_fields(
        path,
        {
            "score": np.arange(sample_count) / 3,
            "hypothesis": [[5] * 300] * sample_count,
            "note": ["text" * 100] * sample_count,
            "vector": np.ones((sample_count, 64)),
        },
    )


def test_unread_fields_change_no_order_and_no_state(path, corpus):
    def describe_runs():
        swapped = Source(path, fields={"src": "tgt", "tgt": "src"}, indices=range(0, 503, 2))
        sources = [path, swapped, [path, corpus], Mix({"a": path, "b": corpus})]
        return [describe_epoch(ShardDataset(source, **OPTIONS)) for source in sources]

    expected = describe_runs()
    add_large_fields(path)
    assert describe_runs() == expected


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["src"], {}),
        (["text"], {"layout": "causal"}),
        (["text"], {"layout": "packed", "max_length": 20, "too_long": "split"}),
        (["src", "tgt"], {"layout": "bi_encoder"}),
        (["anchor", "positive"], {"layout": "bi_encoder"}),
    ],
)
def test_a_layout_does_not_infer_an_added_field(tmp_path, pairs, names, options):
    samples = [dict(zip(names, pair.values(), strict=False)) for pair in pairs[:50]]
    path = write_samples(tmp_path, samples)
    expected = describe_epoch(ShardDataset(path, **OPTIONS, **options))
    add_large_fields(path, 50)
    assert describe_epoch(ShardDataset(path, **OPTIONS, **options)) == expected


def test_a_run_over_all_fields_survives_an_added_number(path):
    def open_dataset(source=path):
        return ShardDataset(source, layout="fields", **OPTIONS)

    first, *rest = open_dataset()
    add_fields(path, {"weight": range(503)})
    resumed = open_dataset()
    resumed.load_state_dict(first.state)
    batches = list(resumed)
    assert list_indices(batches) == list_indices(rest)
    assert batches[0]["weight"].tolist() == batches[0].indices.tolist()

    add_fields(path, {"note": ["text" * 100] * 503})
    with pytest.raises(StateError, match="'note' here"):
        open_dataset().load_state_dict(first.state)
    resumed = open_dataset(Source(path, fields={"note": None}))
    resumed.load_state_dict(first.state)
    assert list_indices(resumed) == list_indices(rest)


@pytest.mark.parametrize(
    ("name", "source_options", "layout"),
    [
        ("score", {}, Seq2Seq(keep=["score"])),
        ("score", {"where": "score > 9"}, Seq2Seq()),
        ("ids", {"fields": {"tgt": "ids"}}, Seq2Seq()),
        ("ids", {}, Causal(response="ids")),
    ],
)
def test_a_changed_field_that_is_read_raises(path, pairs, name, source_options, layout):
    def open_dataset():
        return ShardDataset(Source(path, **source_options), layout=layout, **OPTIONS)

    def make_values(indices):
        return {"score": list(indices), "ids": [[7, 8, index] for index in indices]}

    add_fields(path, make_values(range(503)))
    first, *rest = open_dataset()
    # Neither other fields nor the values of appended samples concern the saved epoch.
    write_samples(path, pairs[:5], mode="append")
    add_fields(path, make_values(range(503, 508)))
    add_fields(path, {"other": range(508)})
    resumed = open_dataset()
    resumed.load_state_dict(first.state)
    assert list_indices(resumed) == list_indices(rest)

    drop_fields(path, name)
    add_fields(path, {name: make_values([502, *range(1, 508)])[name]})
    with pytest.raises(StateError):
        open_dataset().load_state_dict(first.state)


def test_a_large_field_that_is_read_counts_in_the_window_size(path):
    def count_window_bytes(layout):
        return ShardDataset(path, batch_size=1, layout=layout)._reader.stats.block_bytes.sum()

    add_large_fields(path)
    assert count_window_bytes(Seq2Seq(keep=["note"])) >= 503 * 400 > count_window_bytes(Seq2Seq())
