import json
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from shardstream import (
    Corpus,
    Loader,
    Mix,
    OptionError,
    RandomAccessDataset,
    ShardDataset,
    Source,
    StateError,
    Stream,
    Tokenization,
    learn_subwords,
)
from shardstream.storage.shards import Shards
from tests.processes import ROOT
from tests.support import (
    list_real_indices,
    make_pairs,
    read_samples,
    simulate_workers,
    unpad_batch,
    write_corpus,
    write_samples,
)

SWAP = {"src": "tgt", "tgt": "src"}
SAMPLES = [
    {**pair, "score": n % 10 / 10, "kind": "abc"[n % 3], "note": f"n{n % 4}"}
    for n, pair in enumerate(make_pairs(400))
]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    table = pa.Table.from_pylist(SAMPLES)
    classes = pa.DictionaryArray.from_arrays(np.arange(400) % 3, list("abc"), ordered=True)
    table = table.set_column(3, "kind", classes)
    return write_corpus(tmp_path_factory.mktemp("scored"), table, block_samples=7, shard_bytes=9000)


CHOICES = {
    "where": ({"where": "score > 0.7"}, lambda n: n % 10 > 7),
    "classes": ({"where": 'kind != "b" and score < 0.2'}, lambda n: n % 3 != 1 and n % 10 < 2),
    "strings": ({"where": 'note == "n1"'}, lambda n: n % 4 == 1),
    "indices": ({"indices": range(395, 100, -9)}, lambda n: n in range(395, 100, -9)),
    "mask": ({"indices": np.arange(400) < 9, "where": "score > 0"}, lambda n: 0 < n < 9),
    "all": ({}, lambda n: True),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_source_reads_the_same_alone_in_a_list_in_a_mix_and_by_index(scored, name):
    options, is_selected = CHOICES[name]
    source = Source(scored, fields=SWAP, tags={"src": [1, 2]}, **options)
    expected = {
        n: {"src": [1, 2, *s["tgt"]], "tgt": s["src"]}
        for n, s in enumerate(SAMPLES)
        if is_selected(n)
    }
    by_index = pickle.loads(pickle.dumps(RandomAccessDataset(source)))
    assert by_index.lengths.tolist() == [max(map(len, s.values())) for s in expected.values()]
    readers = [
        ShardDataset(variant, max_tokens=200, window_bytes=4000)
        for variant in (source, [source], Mix({"a": source}))
    ]
    readers += [
        [by_index.collate(list(by_index))],
        Loader(Stream(ShardDataset(source)).bucket(200)),
    ]
    for batches in readers:
        rows = [
            row for b in batches for row in zip(b.indices.tolist(), unpad_batch(b), strict=True)
        ]
        assert sorted(rows, key=lambda row: row[0]) == list(expected.items())


@pytest.mark.parametrize("seed", range(12))
def test_a_list_of_sources_resumes_on_other_ranks_with_each_sample_once(scored, seed):
    rng = np.random.default_rng(seed)
    chosen = np.flatnonzero(rng.random(400) < [0.03, 0.5, 0.97][seed % 3])
    sources = [Source(scored, indices=chosen), Source(scored, fields=SWAP), scored]
    options = [{"max_tokens": 150}, {"batch_size": 9}, {"max_tokens": 99, "global_batches": 6}, {}]
    options = {**options[seed % 4], "window_bytes": 5000, "seed": seed}
    seen, state = [], None
    for ranks, stop in ((3, 4), (2, None)):
        for rank in range(ranks):
            dataset = ShardDataset(sources, rank=rank, world_size=ranks, **options)
            if state:
                dataset.load_state_dict(state)
            loader = Loader(dataset)
            seen += [item for _, item in zip(range(stop or 9999), loader, strict=False)]
        state = json.loads(json.dumps(loader.state_dict()))
    assert sorted(list_real_indices(seen)) == [*chosen, *range(400, 1200)]


def test_opening_reads_no_block_for_a_condition_unless_the_data_is_older(scored):
    with mock.patch.object(Shards, "_read_blocks", side_effect=AssertionError):
        source = Source(scored, where='score > 0.7 and kind == "a"').split(5)[0]
        assert ShardDataset(source, max_tokens=99).num_samples == 27 - 5
    old = Source(ROOT / "tests/golden/v1/encoded", where="score >= 8 and label == -1")
    assert [sample.index for sample in ShardDataset(old, shuffle=False)] == [33, 36, 39]


@pytest.mark.parametrize(("size", "count"), [(30, 30), (0.1, 40), (0.75, 300)])
def test_a_split_is_seeded_disjoint_and_the_same_for_both_directions(tmp_path, size, count):
    def read_parts(source, **options):
        return [
            set(list_real_indices(ShardDataset(part))) for part in source.split(size, **options)
        ]

    write_samples(tmp_path, make_pairs(400), block_samples=50)
    train, valid = read_parts(Source(tmp_path))
    assert (len(valid), train | valid, train & valid) == (count, set(range(400)), set())
    assert (
        read_parts(Source(tmp_path, fields=SWAP))[1]
        == valid
        != read_parts(Source(tmp_path), seed=1)[1]
    )
    assert min(valid) < 100 < 300 < max(valid)
    write_samples(tmp_path, make_pairs(300), mode="append")
    assert not train & read_parts(Source(tmp_path))[1]


def test_a_state_does_not_load_under_other_indices_or_fields(scored):
    def open_dataset(**options):
        return ShardDataset(Source(scored, **options), max_tokens=99)

    state = next(iter(open_dataset(indices=range(0, 400, 2)))).state
    for other in ({"indices": range(1, 400, 2)}, {"indices": range(0, 400, 2), "fields": SWAP}):
        with pytest.raises(StateError):
            open_dataset(**other).load_state_dict(state)


def test_any_two_languages_and_monolingual_text_mix_with_pairs(tmp_path):
    many = write_samples(tmp_path / "many", [{"en": [1], "de": [2, 2], "fr": [3, 3, 3]}])
    mono, pairs = (
        write_samples(tmp_path / "a", [{"src": [4]}]),
        write_samples(tmp_path / "b", [{"src": [5], "tgt": [6]}]),
    )
    sources = [
        Source(many, fields={"src": "en", "tgt": "de"}),
        Source(many, fields={"src": "fr", "tgt": "en"}),
        Source(mono, fields={"tgt": "src"}),
        pairs,
    ]
    expected = [([1], [2, 2]), ([3, 3, 3], [1]), ([4], [4]), ([5], [6])]
    expected = [{"src": src, "tgt": tgt} for src, tgt in expected]
    assert read_samples(sources) == expected
    assert unpad_batch(next(iter(ShardDataset(sources, batch_size=4, shuffle=False)))) == expected


def test_a_renamed_field_takes_its_roles_special_tokens(tmp_path):
    name = "google-bert/bert-base-uncased"
    sides = {"src": Tokenization(name, bos_id=1), "tgt": Tokenization(name, eos_id=2)}
    write_samples(tmp_path, [{"src": "a", "tgt": "b"}], tokenizer=sides)
    assert read_samples(Source(tmp_path, fields=SWAP)) == [
        {"src": [1, 1038, 102], "tgt": [101, 1037, 2]}
    ]


@pytest.mark.parametrize("tags", [["<2de>"], ["<2de>", "<bt>"], ["to German:"]])
def test_tags_have_the_ids_of_a_prefix_and_decoding_omits_them(tmp_path, tags):
    pairs = [{"src": "ein Haus to German:", "tgt": "a house"}, {"src": "ein Baum", "tgt": "a tree"}]
    learn_subwords(
        Corpus.records(pairs), tmp_path, size=30, byte_fallback=False, reserved=["<2de>", "<bt>"]
    )
    model = tmp_path / "tokenizer.model"
    write_samples(tmp_path / "plain", pairs, tokenizer=model)
    prefixed = Tokenization(model, prefix=" ".join(tags) + " ")
    write_samples(tmp_path / "prefixed", pairs, tokenizer={"src": prefixed, "tgt": prefixed})
    source = Source(tmp_path / "plain", tags={"src": tags, "tgt": tags})
    assert read_samples(source) == read_samples(tmp_path / "prefixed")
    [batch] = dataset = ShardDataset(source, batch_size=2, shuffle=False)
    assert dataset.decode(batch) == dataset.decode(batch["labels"]) == ["a house", "a tree"]
    assert dataset.decode(batch, "src") == [pair["src"] for pair in pairs]
    assert dataset.decode([2, *batch["labels"][0]]) == "a house"  # as a model generates it


def test_an_unread_field_does_not_shrink_the_windows(tmp_path):
    pairs = make_pairs(4000, max_length=60)
    write_samples(tmp_path / "a", pairs, block_samples=100)
    write_samples(
        tmp_path / "b", [{**pair, "page": "x" * 1000} for pair in pairs], block_samples=100
    )
    plain, wide = (ShardDataset(tmp_path / n, max_tokens=512, window_bytes=2**18) for n in "ab")
    assert len(wide) < 1.03 * len(plain)
    cells = [sum(b["input_ids"].numel() + b["labels"].numel() for b in d) for d in (plain, wide)]
    assert cells[1] < 1.03 * cells[0]
    assert Counter(list_real_indices(simulate_workers(wide, 2))) == Counter(range(4000))


@pytest.mark.parametrize(
    ("make_source", "message"),
    [
        (lambda url: Source(url, fields={"src": "de"}), "Give the new name first"),
        (lambda url: Source(url, where="grade > 1"), "needs the number or string 'grade'"),
        (lambda url: Source(url, where='kind == "d"'), "the classes are"),
        (lambda url: Source(url, where="score > 5"), "takes none of the 400"),
        (lambda url: Source(url, where="score >"), "not a condition"),
        (lambda url: Source(url, indices=[400]), "from 0 to 399"),
        (lambda url: Source(url, indices=[1, 1]), "twice"),
        (lambda url: Source(url, tags={"score": 1}), "by token field"),
        (lambda url: Source(url).split(400)[0], "leaves one part empty"),
        (lambda url: Source(url).split(1.5), "between 0 and 1"),
        (lambda url: [Source(url), url], "named twice"),
        (lambda url: Source(Mix({"a": url})), "cannot hold a Mix"),
    ],
)
def test_invalid_source_options_raise(scored, make_source, message):
    with pytest.raises(OptionError, match=message):
        ShardDataset(make_source(scored), max_tokens=99)


@pytest.mark.parametrize("size", [40, 0.1])
def test_a_split_of_a_list_never_holds_out_what_is_trained_on(tmp_path, size):
    def read_parts():
        a, b = tmp_path / "a", tmp_path / "b"
        split_sources = Source([a, Source(a, fields=SWAP), b]).split(size)
        return [{min(s["src"] + s["tgt"]) for s in read_samples(part)} for part in split_sources]

    def make_id_pairs(first):
        return [{"src": [n], "tgt": [n, n]} for n in range(first, first + 200)]

    write_samples(tmp_path / "a", make_id_pairs(1))
    write_samples(tmp_path / "b", make_id_pairs(201))
    train, valid = read_parts()
    assert (len(valid), len(train), train & valid) == (40, 360, set())
    write_samples(tmp_path / "a", make_id_pairs(401), mode="append")
    assert not train & read_parts()[1]
