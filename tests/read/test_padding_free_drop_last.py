"""`drop_last` with padding-free batches: whole steps, and no text twice in one."""

from collections import Counter

import numpy as np
import pytest

from shardstream import BiEncoder, Mix, OptionError, Seq2Seq, ShardDataset
from tests.read.test_padding_free_guarantees import (
    count_keys,
    describe_shape,
    flatten,
    list_keys,
    make_case,
    read_epoch,
)
from tests.support import list_real_indices, make_pairs, write_samples


def open_ranks(source, rank_count, **options):
    return [
        ShardDataset(source, rank=rank, world_size=rank_count, drop_last=True, **options)
        for rank in range(rank_count)
    ]


def resume_ranks(datasets, state):
    for dataset in datasets:
        dataset.load_state_dict(state)
    return list(map(list, datasets))


@pytest.mark.parametrize("seed", range(15))
def test_only_the_batches_of_an_incomplete_update_are_omitted(tmp_path, monkeypatch, seed):
    case, _ = make_case(tmp_path, seed, monkeypatch, source_count=1 + seed % 2)
    update_size = case.options.get("global_batches", 2)
    all_options = {name: value for name, value in case.options.items() if name != "global_batches"}
    all_batches = list(ShardDataset(case.source, **all_options))
    if len(all_batches) < update_size:
        with pytest.raises(OptionError, match="drop_last leaves no steps"):
            open_ranks(case.source, 2, **case.options)
        return
    batches_by_rank = read_epoch(open_ranks(case.source, 2, **case.options), 0, 2)
    batches = flatten(batches_by_rank)
    case.check_batches(batches)
    assert len(batches) == len(all_batches) // update_size * update_size
    assert not any(batch.is_filler for batch in batches)
    assert count_keys(batches) <= count_keys(all_batches)
    omitted_count = count_keys(all_batches).total() - count_keys(batches).total()
    assert bool(omitted_count) == (len(batches) < len(all_batches))
    if "global_batches" not in case.options:
        # One rank has steps for every batch, so it delivers the omitted ones too.
        [rest] = resume_ranks(open_ranks(case.source, 1, **case.options), batches[0].state)
        delivered = [rank_batches[0] for rank_batches in batches_by_rank]
        if len(batches) > 2:
            assert count_keys(delivered + rest) == count_keys(all_batches)


def test_no_sample_is_omitted_in_every_epoch(tmp_path):
    path = write_samples(tmp_path, make_pairs(600, max_length=20), block_samples=10)
    options = {"layout": Seq2Seq(padding_free=True), "max_tokens": 128, "window_bytes": 12_000}
    batch_count = len(ShardDataset(path, **options))
    # Almost half of the batches are omitted, which is more than the small window has.
    [dataset] = open_ranks(path, 1, step_multiple=batch_count // 2 + 1, **options)
    seen = set()
    for epoch in range(20):
        dataset.set_epoch(epoch)
        seen.update(list_real_indices(dataset))
    assert seen == set(range(600))


def write_repeated_texts(path, seed, copy_count):
    rng = np.random.default_rng(seed)
    samples = make_pairs(1200, seed=seed, min_length=4, max_length=16)
    for index, sample in enumerate(samples[:600]):
        sample["tgt"] = samples[index - index % copy_count]["tgt"]
    rng.shuffle(samples)
    return write_samples(path, samples), samples


@pytest.mark.parametrize("global_batches", [None, 4])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_no_text_occurs_twice_in_a_step_also_after_a_resume(tmp_path, global_batches, is_mixed):
    source, samples = write_repeated_texts(tmp_path / "a", 0, 3)
    samples_by_source = [samples]
    if is_mixed:
        other_path, other_samples = write_repeated_texts(tmp_path / "b", 1, 3)
        samples_by_source.append(other_samples)
        source = Mix({"a": source, "b": other_path}, one_source_per_batch=True)
    options = {"layout": BiEncoder(padding_free=True), "max_tokens": 128}
    options["global_batches"] = global_batches
    before = list(zip(*open_ranks(source, 4, **options), strict=True))[:3]
    resumed = resume_ranks(open_ranks(source, 2, **options), before[-1][0].state)
    steps = before + list(zip(*resumed, strict=True))
    assert len(set(map(describe_shape, flatten(steps)))) == 1
    assert max(count_keys(flatten(steps)).values()) == 1
    for step in steps:
        texts = Counter(
            tuple(text)
            for batch in step
            for source_index, index in list_keys(batch)
            for text in samples_by_source[source_index][index].values()
        )
        assert max(texts.values()) == 1
        assert not is_mixed or all(len(set(batch.sources.tolist())) == 1 for batch in step)


def test_a_text_with_more_copies_than_steps_stays_once_in_a_batch(tmp_path, caplog):
    path, samples = write_repeated_texts(tmp_path, 0, 20)
    datasets = open_ranks(path, 8, layout=BiEncoder(padding_free=True), max_tokens=128)
    assert len(datasets[0]) < 20
    for batch in flatten(datasets):
        assert len({tuple(samples[index]["tgt"]) for index in batch.indices}) == len(batch.indices)
    assert "repeat within a step" in caplog.text
