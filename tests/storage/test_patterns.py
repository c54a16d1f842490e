"""Braces that name too many files raise an error before they are expanded."""

import random
import tracemalloc

import pytest
from braceexpand import UnbalancedBracesError, braceexpand

from shardstream import Corpus, InputError, ShardDataset, Stream
from shardstream.storage import patterns
from shardstream.storage.opening import Storage

READERS = [
    ShardDataset,
    Stream.from_webdataset,
    Corpus.records,
    lambda pattern: Corpus.parallel(pattern, pattern),
]


@pytest.mark.parametrize(
    "pattern",
    [
        "shard-{000000..999999999}.tar.zst",
        "{a,{b,c{9999999999..0..2}}}",
        "x{{0..999}{0..999}{0..999}}",
        "{a,b}" * 40,
    ],
)
def test_huge_pattern_raises_without_being_expanded(pattern):
    for open_reader in READERS:
        with pytest.raises(InputError, match="names over 1,000,000 files"):
            open_reader(pattern)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            patterns.expand_pattern(pattern, Storage())
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_limit_applies_to_the_number_of_names(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_NAMES", 12)
    rng = random.Random(0)
    pieces = [
        "{",
        "}",
        ",",
        "a",
        "{1..4}",
        "{09..-3..5}",
        "{x..C..9}",
        "{1..b}",
        "{a,}",
        "{2..2..0}",
    ]
    for _ in range(1000):
        pattern = "name" + "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        if rng.random() < 0.5:
            pattern = f"{{{pattern}}}"
        try:
            expected = list(braceexpand(pattern, escape=False))
        except UnbalancedBracesError:
            continue
        if len(expected) > 12:
            with pytest.raises(InputError):
                patterns.expand_pattern(pattern, Storage())
        elif pattern.find("{") < pattern.find("}"):
            assert patterns.expand_pattern(pattern, Storage()) == expected
