import json
import random
from collections import Counter

import numpy as np
import pytest
import sentencepiece

from shardstream import (
    Corpus,
    InputError,
    Loader,
    Mix,
    OptionError,
    ShardDataset,
    Source,
    SpanCorruption,
    StateError,
    SubwordSampling,
    learn_subwords,
)
from tests.processes import ROOT
from tests.seeds import AUGMENT_SEEDS
from tests.support import (
    assert_each_once,
    make_pairs,
    read_samples,
    simulate_workers,
    unpad_batch,
    write_samples,
)

PAIRS = make_pairs(600, max_length=30)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("pairs"), PAIRS, block_samples=25)


def repeat_tokens(sample, rng):
    return {**sample, "src": sample["src"].repeat(rng.integers(0, 4, len(sample["src"])))}


def crop_sample(sample, rng):
    return {name: ids[: rng.integers(1, 6)] for name, ids in sample.items()}


def get_rows_by_index(batches):
    real = (batch for batch in batches if not batch.is_filler)
    return {i: row for b in real for i, row in zip(b.indices.tolist(), unpad_batch(b), strict=True)}


OPTIONS = [
    {"max_tokens": 200},
    {"batch_size": 7},
    {"max_tokens": 300, "global_batches": 5},
    {"max_tokens": 200, "balance": True},
    {"max_tokens": 200, "shuffle": False},
    {"layout": "packed", "max_length": 128, "batch_size": 2},
]


@pytest.mark.parametrize("seed", AUGMENT_SEEDS)
def test_changed_lengths_keep_the_budget_len_and_elastic_resume(pairs, seed, caplog):
    function = (repeat_tokens, crop_sample)[seed // 6 % 2]
    options = {**OPTIONS[seed % 6], "augment": function, "seed": seed}
    options["window_bytes"] = (9000, 2**25)[seed // 12]
    source = Mix({"a": pairs}) if seed % 5 == 1 else pairs

    def run(ranks, workers, state=None):
        for rank in range(ranks):
            dataset = ShardDataset(source, rank=rank, world_size=ranks, **options)
            dataset.load_state_dict(state) if state else dataset.set_epoch(3)
            batches = simulate_workers(dataset, workers)
            assert state or len(batches) == len(dataset)
            yield batches

    by_rank = list(run(2, 2))
    after = list(run(3, 0, json.loads(json.dumps(by_rank[0][2].state))))
    seen = [
        b for batches in (*(rank_batches[:3] for rank_batches in by_rank), *after) for b in batches
    ]
    assert_each_once(seen, 600)
    assert len({len(batches) for batches in after}) == 1
    for batch in seen:
        assert max(batch[k].numel() for k in ("input_ids", "labels")) <= options.get(
            "max_tokens", 999
        )
        assert batch.num_tokens == (batch["labels"] != -100).sum() * (not batch.is_filler)
    if "layout" not in options:  # other options give the samples the same changes
        (other := ShardDataset(pairs, batch_size=600, augment=function, seed=seed)).set_epoch(3)
        assert get_rows_by_index(seen) == get_rows_by_index(other) != get_rows_by_index(other)
    assert "f.growth" not in caplog.text


def test_real_workers_give_the_same_samples_and_copies_differ(pairs):
    mix = Mix({"a": pairs}, epoch_samples=1200)
    row_counts = [
        Counter(
            str(row)
            for b in Loader(ShardDataset(mix, max_tokens=300, augment=repeat_tokens), num_workers=n)
            for row in unpad_batch(b)
        )
        for n in (0, 2)
    ]
    assert row_counts[0] == row_counts[1]
    assert len(row_counts[0]) > 1150


def test_a_sample_that_exceeds_a_limit_or_the_plan_is_unaugmented_if_allowed(tmp_path, caplog):
    def grow_in_unsampled_blocks(sample, rng):  # the planner's length sample skips these blocks
        return {**sample, "src": np.ones({1: 90, 2: 999}.get(sample.index // 50, 5), int)}

    grow_in_unsampled_blocks.allow_unaugmented = True
    write_samples(tmp_path, [{"src": [7] * 5, "tgt": [8]}] * 5000, block_samples=50)
    batches = list(
        dataset := ShardDataset(tmp_path, max_tokens=100, augment=grow_in_unsampled_blocks)
    )
    assert_each_once(batches, 5000)
    assert (len(batches), max(b["input_ids"].numel() for b in batches)) == (len(dataset), 100)
    assert "f.growth" in caplog.text
    grow_in_unsampled_blocks.growth = 1.3
    rows = get_rows_by_index(
        ShardDataset(tmp_path, max_tokens=100, augment=grow_in_unsampled_blocks)
    )
    assert [rows[index]["src"] for index in (0, 60, 110)] == [[1] * 5, [1] * 90, [7] * 5]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda s, _: {**s, "src": [1] * random.randint(1, 30)}, OptionError, "second argument"),
        (lambda s, _: None, InputError, "returned None for sample"),
        (lambda s, _: {**s, "new": [1]}, InputError, "To fill a new field"),
        (lambda s, _: {**s, "src": [-1]}, InputError, "After augment: Field 'src' of sample"),
        ({"a": repeat_tokens}, OptionError, "the sources of the Mix"),
        (SubwordSampling, OptionError, "augment is a function"),
        (SubwordSampling(), OptionError, "holds no tokenizer"),
        (SpanCorruption(), OptionError, "sentinels="),
    ],
)
def test_an_invalid_augmentation_raises_at_construction(pairs, function, error, message):
    with pytest.raises(error, match=message):
        ShardDataset(pairs, max_tokens=200, augment=function)


def test_a_state_does_not_load_under_another_augmentation(pairs):
    state = next(iter(ShardDataset(pairs, batch_size=9, augment=crop_sample))).state
    with pytest.raises(StateError, match="augment is"):
        ShardDataset(pairs, batch_size=9, augment=repeat_tokens).load_state_dict(state)


TEXT = [line for line in (ROOT / "LICENSE").read_text().splitlines() if line.strip()]


@pytest.mark.parametrize(("method", "option"), [("unigram", "alpha"), ("bpe", "dropout")])
def test_subwords_are_drawn_as_sentencepiece_draws_them(tmp_path, method, option):
    learn_subwords(
        Corpus.records([{"src": t, "tgt": t} for t in TEXT]), tmp_path, size=500, kind=method
    )
    model, words = tmp_path / "tokenizer.model", ["its other notices", "the Work is", "License, 😀"]
    samples = [{"src": word} for word in words for _ in range(4000)]
    write_samples(tmp_path / "data", samples, tokenizer={"src": model})
    sampled = read_samples(tmp_path / "data", augment=SubwordSampling(**{option: 0.25}))
    library = sentencepiece.SentencePieceProcessor(str(model))
    for word_index, word in enumerate(words):
        actual_counts = Counter(
            tuple(s["src"][:-1]) for s in sampled[4000 * word_index : 4000 * (word_index + 1)]
        )
        drawn = library.encode([word] * 40_000, enable_sampling=True, alpha=0.25, nbest_size=-1)
        expected_counts = Counter(map(tuple, drawn))
        assert len(actual_counts) > 3
        assert (
            max(
                abs(actual_counts[k] / 4000 - expected_counts[k] / 40_000)
                for k in actual_counts | expected_counts
            )
            < 0.04
        )


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_sampled_subwords_decode_to_the_same_text(tmp_path, name):
    write_samples(tmp_path, [{"src": t, "tgt": t + " 東京 é"} for t in TEXT], tokenizer=name)
    stored, dataset = read_samples(tmp_path), ShardDataset(tmp_path)
    sampled = read_samples(tmp_path, augment=SubwordSampling())
    for side in ("src", "tgt"):
        before, after = ([sample[side] for sample in samples] for samples in (stored, sampled))
        assert dataset.decode(after) == dataset.decode(before)
        assert sum(map(len, after)) > 1.05 * sum(map(len, before))
    assert sum(s["src"][:5] != s["tgt"][:5] for s in sampled) > 9


def test_corrupted_spans_and_their_targets_reconstruct_the_text(tmp_path):
    texts = [[*range(100, 100 + n), 1] for n in [*range(40), *[400] * 30]]
    mono = write_samples(tmp_path / "mono", [{"text": text} for text in texts], eos_id=1)
    pair = write_samples(tmp_path / "pair", [{"src": [5, 1], "tgt": [6, 1]}], eos_id=1)
    augment = {"mono": SpanCorruption(sentinels=range(99, 9, -1))}
    mix = Mix({"mono": Source(mono), "pair": pair})
    *corrupted, untouched = read_samples(mix, augment=augment)
    assert untouched == {"src": [5, 1], "tgt": [6, 1]}
    for text, sample in zip(texts, corrupted, strict=True):
        spans = {}
        for token in sample["tgt"][:-1]:
            spans.setdefault(token, []) if token < 100 else spans[min(spans)].append(token)
        assert [t for token in sample["src"] for t in spans.get(token, [token])] == text
        assert sample["tgt"][-1] == 1
        assert all(spans.values())
        assert len(text) < 400 or (len(spans), sum(map(len, spans.values()))) == (20, 60)
    assert len({str(sample) for sample in corrupted[40:]}) == 30


def test_a_long_text_is_truncated_before_its_spans_are_chosen(tmp_path):
    write_samples(tmp_path, [{"text": [*range(100, 100 + n), 1]} for n in (300, 20, 500)], eos_id=1)
    augment = SpanCorruption(sentinels=range(99, 9, -1))
    [batch] = ShardDataset(tmp_path, augment=augment, batch_size=3, max_length=64, shuffle=False)
    for n, source, target in zip(
        (63, 20, 63), batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True
    ):
        assert [t for t in source if 0 < t < 100] == [t for t in target if 0 < t < 100]
        assert sorted(t for t in source + target if t >= 100) == list(range(100, 100 + n))
