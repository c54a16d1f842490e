"""The guarantees under `pack="concatenate"`, over seeded skewed corpora, options and topologies."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest

from shardstream import (
    Causal,
    DamagedDataError,
    Mix,
    OptionError,
    RandomAccessDataset,
    ShardDataset,
    Source,
    StateError,
    Stream,
    Tokenization,
    Vocabulary,
    collect_outputs,
)
from shardstream.inspection.forecast import forecast_epoch, measure_windows
from shardstream.inspection.replay import open_reader_for_state, replay_last_steps
from shardstream.read.reader import get_dataset_reader
from shardstream.storage.directory import Directory
from tests.support import simulate_workers, write_samples

LAYOUT = Causal(pack="concatenate")
WIDTH = 32
# Every token has an id of its own, which gives its source, its document and its position.
POSITIONS = 2**10
DOCUMENTS = 2**10


def make_document(source, index, length):
    first_id = ((source + 1) * DOCUMENTS + index) * POSITIONS
    return list(range(first_id, first_id + length))


def write_documents(path, lengths, source=0, field="input_ids"):
    samples = [
        {field: make_document(source, index, length), "parity": index % 2}
        for index, length in enumerate(lengths)
    ]
    return write_samples(path, samples, block_samples=7)


def draw_lengths(rng, count):
    distributions = [
        rng.integers(2, 2 * WIDTH, count),
        np.full(count, WIDTH * 6 // 10),
        np.full(count, WIDTH + 1),
        np.where(rng.random(count) < 0.1, 9 * WIDTH, 2),
        rng.integers(3 * WIDTH, 8 * WIDTH, count),
    ]
    return distributions[rng.integers(len(distributions))].tolist()


def list_pieces(batch):
    ids = batch["input_ids"].flatten().tolist()
    segments = [ids[start:stop] for start, stop in pairwise(batch["cu_seq_lens_q"].tolist())]
    return [segment for segment in segments if any(segment)]


def list_real_pieces(batches):
    return [piece for batch in batches if not batch.is_filler for piece in list_pieces(batch)]


def count_tokens(batches):
    return Counter(token for piece in list_real_pieces(batches) for token in piece)


def check_batches(batches, height):
    """Assert one shape, and that every key follows from the pieces in `input_ids`."""
    shapes = {
        tuple(getattr(value, "shape", value) for value in batch.values()) for batch in batches
    }
    assert len(shapes) <= 1
    for batch in batches:
        assert batch["input_ids"].shape == (height, WIDTH)
        assert batch["max_length_q"] == WIDTH
        bounds = batch["cu_seq_lens_q"].tolist()
        assert set(bounds) >= set(range(0, (height + 1) * WIDTH, WIDTH))
        pieces = list_pieces(batch)
        ids = [token for piece in pieces for token in piece]
        padding_count = height * WIDTH - len(ids)
        assert batch["input_ids"].flatten().tolist() == ids + [0] * padding_count
        labels = [token for piece in pieces for token in [-100, *piece[1:]]]
        assert batch["labels"].flatten().tolist() == labels + [-100] * padding_count
        positions = [position for length in np.diff(bounds) for position in range(length)]
        assert batch["position_ids"].flatten().tolist() == positions
        assert len(ids) > len(pieces)
        assert batch.num_tokens == (0 if batch.is_filler else len(ids) - len(pieces))
        assert all(piece == list(range(piece[0], piece[-1] + 1)) for piece in pieces)
        sources, indices = np.divmod([piece[0] // POSITIONS for piece in pieces], DOCUMENTS)
        assert batch.indices.tolist() == indices.tolist()
        if getattr(batch, "sources", None) is not None:
            assert batch.sources.tolist() == (sources - 1).tolist()


@dataclass
class Case:
    source: object
    options: dict
    height: int
    documents: list  # by source: the selected ones

    def read_ranks(self, rank_count, worker_count, epoch=0, state=None):
        batches_by_rank = []
        for rank in range(rank_count):
            dataset = ShardDataset(self.source, rank=rank, world_size=rank_count, **self.options)
            step_count = len(dataset)
            dataset.set_epoch(epoch)
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
            batches_by_rank.append(simulate_workers(dataset, worker_count))
            assert state or len(batches_by_rank[-1]) == step_count
        assert len(set(map(len, batches_by_rank))) == 1
        check_batches(flatten(batches_by_rank), self.height)
        return batches_by_rank


def flatten(batches_by_rank):
    return [batch for batches in batches_by_rank for batch in batches]


def make_case(directory, seed, source_count=1):
    rng = np.random.default_rng(seed)
    is_selected = rng.random() < 0.3
    sources = {}
    documents = []
    for index in range(source_count):
        lengths = draw_lengths(rng, rng.choice([1, 9, 40]))
        path = write_documents(directory / str(index), lengths, index, rng.choice(["a", "b"]))
        sources[str(index)] = Source(path, where="parity == 0") if is_selected else path
        selected = list(enumerate(lengths))[:: 1 + is_selected]
        documents.append([make_document(index, *document) for document in selected])
    height = int(rng.choice([1, 3, 4]))
    sizes = [{"batch_size": height}, {"max_tokens": height * WIDTH + 5}]
    steps = [{}, {}, {"global_batches": 4}, {"balance": True}, {"step_multiple": 2}]
    options = {
        "layout": LAYOUT,
        "max_length": WIDTH,
        "seed": seed,
        "shuffle": bool(rng.random() < 0.8),
        "window_bytes": int(rng.choice([2000, 2**25])),
        **rng.choice(sizes),
        **rng.choice(steps),
    }
    source = sources["0"]
    if source_count > 1:
        weights = dict(zip(sources, rng.integers(1, 6, source_count).tolist(), strict=True))
        schedule = {}
        if options["shuffle"] and rng.random() < 0.4:
            schedule = {1: dict(zip(sources, reversed(weights.values()), strict=True))}
        source = Mix(
            sources,
            weights=weights,
            schedule=schedule,
            epoch_samples=int(rng.choice([25, 50])),
            one_source_per_batch=bool(rng.random() < 0.3),
        )
    return Case(source, options, height, documents), rng


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_has_each_token_once_in_one_shape(tmp_path, seed):
    case, rng = make_case(tmp_path, seed)
    topology = (int(rng.integers(1, 4)), int(rng.choice([0, 2])))
    epochs = [flatten(case.read_ranks(*topology, epoch)) for epoch in range(2)]
    for batches in epochs:
        assert count_tokens(batches) == Counter(flatten(case.documents[0]))
    if not case.options["shuffle"]:
        assert list_real_pieces(epochs[0]) == list_real_pieces(epochs[1])
    elif len(case.documents[0]) > 5:
        assert list_real_pieces(epochs[0]) != list_real_pieces(epochs[1])


@pytest.mark.parametrize("seed", range(100, 116))
def test_a_mix_takes_whole_documents_equally_often(tmp_path, seed):
    case, rng = make_case(tmp_path, seed, source_count=3)
    rank_count = int(rng.integers(1, 3))
    counts = Counter()
    for epoch in range(3):
        batches = flatten(case.read_ranks(rank_count, 0, epoch))
        if not case.options["shuffle"]:
            counts.clear()
        counts += count_tokens(batches)
        for documents in case.documents:
            assert all(len({counts[token] for token in ids}) == 1 for ids in documents)
            assert np.ptp([counts[ids[0]] for ids in documents]) <= 1
        if case.source.one_source_per_batch:
            assert all(len(set(batch.sources.tolist())) == 1 for batch in batches)


@pytest.mark.parametrize("seed", range(200, 214))
def test_resuming_on_any_topology_yields_the_remaining_pieces(tmp_path, seed):
    case, rng = make_case(tmp_path, seed, source_count=1 + seed % 2)
    epoch = case.read_ranks(2, 2)
    stop_step = 1 + int(rng.integers(max(len(epoch[0]) - 1, 1)))
    state = epoch[0][stop_step - 1].state
    expected = list_real_pieces(flatten(batches[stop_step:] for batches in epoch))
    assert list_real_pieces(flatten(case.read_ranks(2, 2, state=state))) == expected
    assert sorted(list_real_pieces(flatten(case.read_ranks(3, 0, state=state)))) == sorted(expected)


@pytest.mark.parametrize("height", [1, 3])
def test_updates_have_the_same_pieces_on_any_number_of_ranks(tmp_path, height):
    path = write_documents(tmp_path, range(2, 70))
    options = {"layout": LAYOUT, "max_length": WIDTH, "batch_size": height, "global_batches": 4}
    case = Case(path, {**options, "window_bytes": 3000}, height, [])

    def list_updates(rank_count, update_steps):
        ranks = case.read_ranks(rank_count, 0)
        return [
            sorted(list_real_pieces(flatten(rank[step : step + update_steps] for rank in ranks)))
            for step in range(0, len(ranks[0]), update_steps)
        ]

    assert list_updates(1, 4) == list_updates(3, 2)


@pytest.mark.parametrize("extra_count", [0, 1, 7, WIDTH + 1])
def test_unshuffled_rows_are_the_stored_tokens_in_order(tmp_path, extra_count):
    lengths = [19] * 10 + [2 * WIDTH + 2 + extra_count]
    path = write_documents(tmp_path, lengths)
    options = {"layout": LAYOUT, "max_length": WIDTH, "batch_size": 2, "shuffle": False}
    [batches] = Case(path, options, 2, []).read_ranks(1, 0)
    expected = flatten(make_document(0, *document) for document in enumerate(lengths))
    assert flatten(list_real_pieces(batches)) == expected
    assert len(batches) == -(-len(expected) // (2 * WIDTH))
    assert all(batch["input_ids"].all() for batch in batches[:-2])


def test_documents_of_any_length_fill_all_rows_but_the_last(tmp_path):
    lengths = [614] * 300 + [70_000, 200_000]
    write_samples(tmp_path, [{"input_ids": np.full(length, 5)} for length in lengths])
    dataset = ShardDataset(tmp_path, layout="concatenated", max_length=1024, batch_size=2)
    assert len(dataset) == -(-sum(lengths) // 2048)
    assert (dataset.num_truncated, dataset.num_dropped, dataset.num_samples) == (0, 0, 302)
    batches = list(dataset)
    row_lengths = sorted(flatten((batch["input_ids"] == 5).sum(1).tolist() for batch in batches))
    assert sum(row_lengths) == sum(lengths)
    assert row_lengths[1:] == [1024] * (len(row_lengths) - 1)
    # Rows are shuffled, so the longest document shares most of its batches.
    assert sum(set(batch.indices) == {301} for batch in batches) < 60
    reader = get_dataset_reader(dataset)
    forecast = forecast_epoch(reader, measure_windows(reader), 2, 1, 1)
    assert forecast.padding == pytest.approx(1 - sum(lengths) / (len(dataset) * 2048))
    assert (forecast.shapes, forecast.steps) == (1, len(dataset) // 2)


def test_special_tokens_and_kept_values_follow_their_pieces(tmp_path):
    vocabulary = Vocabulary()
    vocabulary.extend(str(number) for number in range(3, 99))
    documents = [[10 + index] * (5 + 3 * index) for index in range(20)]
    samples = [{"src": " ".join(map(str, ids)), "size": len(ids)} for ids in documents]
    write_samples(tmp_path, samples, tokenizer={"src": Tokenization(vocabulary, bos_id=7)})
    layout = Causal(pack="concatenate", keep=["size"])
    options = {"max_length": WIDTH, "batch_size": 2, "shuffle": False}
    batches = list(ShardDataset(tmp_path, layout=layout, **options))
    assert flatten(list_real_pieces(batches)) == flatten([7, *ids, 2] for ids in documents)
    for batch in batches:
        expected_sizes = [len(documents[index]) for index in batch.indices]
        blank_count = len(batches[0]["size"]) - len(expected_sizes)
        assert batch["size"].tolist() == expected_sizes + [0] * blank_count
        assert 7 not in batch["labels"]


def test_a_state_replays_its_step_and_records_the_row_length(tmp_path):
    path = write_documents(tmp_path, range(2, 70))
    batch = list(ShardDataset(path, layout=LAYOUT, max_length=WIDTH, max_tokens=100))[4]
    [replayed] = replay_last_steps(*open_reader_for_state(path, batch.state), 1)
    assert [rows["input_ids"] for rows in replayed.model_rows] == list_pieces(batch)
    assert replayed.indices == batch.indices.tolist()
    for layout, max_length in ((LAYOUT, WIDTH + 1), ("packed", WIDTH)):
        dataset = ShardDataset(path, layout=layout, max_length=max_length, max_tokens=100)
        with pytest.raises(StateError, match="row_length is 32"):
            dataset.load_state_dict(batch.state)


def test_a_job_reads_about_one_copy_and_detects_damage(tmp_path, monkeypatch):
    path = write_documents(tmp_path, [40] * 700)
    request_sizes = []
    read_checked = Directory.read_checked

    def count_bytes(self, file, start, stop, *arguments):
        request_sizes.append(stop - start)
        return read_checked(self, file, start, stop, *arguments)

    options = {"layout": LAYOUT, "max_length": 256, "batch_size": 1, "window_bytes": 6000}
    datasets = [ShardDataset(path, rank=rank, world_size=3, **options) for rank in range(3)]
    monkeypatch.setattr(Directory, "read_checked", count_bytes)
    assert count_tokens(flatten(datasets)).total() == 700 * 40
    [shard] = path.glob("*.tar.zst")
    assert 0.8 < sum(request_sizes) / shard.stat().st_size < 1.3
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DamagedDataError, match=shard.name):
        flatten(datasets)


def test_a_mix_raises_if_one_document_exceeds_an_epoch(tmp_path):
    path = write_documents(tmp_path, [2] * 30 + [1000])
    mix = Mix({"skewed": path}, epoch_samples=1)
    dataset = ShardDataset(mix, layout=LAYOUT, max_length=WIDTH, batch_size=1)
    with pytest.raises(OptionError, match="Raise epoch_samples"):
        flatten(dataset for _ in range(31))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": None}, "needs max_length"),
        ({"max_length": 8}, "max_length of 16 or more"),
        ({"max_tokens": 16}, "no more than max_tokens"),
        ({"too_long": "drop"}, "Omit too_long"),
        ({"too_long": "split"}, "Omit too_long"),
        ({"bucket": True}, "Omit bucket"),
        ({"drop_last": True}, "Omit drop_last"),
        ({"augment": lambda sample, rng: sample}, "omit augment"),
        ({"layout": Causal("src", "tgt", pack="concatenate")}, "is for plain text"),
        ({"layout": Causal(response="src", mask="tgt", pack="concatenate")}, "is for plain text"),
        ({"layout": Causal(pack="concatenate", padding_free=True)}, "alternatives"),
        ({"layout": Causal(pack="concat")}, "pack must be"),
    ],
)
def test_options_that_cannot_apply_raise_at_construction(tmp_path, options, message):
    write_samples(tmp_path, [{"src": [5, 6], "tgt": [1, 1]}])
    layout = Causal(response="src", pack="concatenate")
    defaults = {"layout": layout, "max_length": WIDTH, "batch_size": 2}
    with pytest.raises(OptionError, match=message):
        ShardDataset(tmp_path, **(defaults | options))


def test_interfaces_that_need_whole_samples_raise(tmp_path):
    path = write_documents(tmp_path, [40])
    options = {"layout": LAYOUT, "max_length": WIDTH}
    with pytest.raises(OptionError, match="Use a ShardDataset"):
        RandomAccessDataset(path, **options)
    with pytest.raises(OptionError, match="is for a ShardDataset"):
        Stream([{"input_ids": [5, 6]}]).bucket(batch_size=2, **options)
    with pytest.raises(OptionError, match="one for each piece"):
        collect_outputs(ShardDataset(path, batch_size=2, **options), lambda batch: batch.indices)
