"""Lists of datasets, and shards with no manifest."""

import shutil

import pytest

from shardstream import DamagedDataError, InputError, OptionError, ShardDataset, Tokenization
from tests.processes import ROOT
from tests.servers import serve
from tests.support import (
    assert_each_once,
    list_indices,
    make_pairs,
    read_samples,
    simulate_workers,
    unpad_batch,
    write_samples,
)

OPTIONS = {"max_tokens": 300, "window_bytes": 9000}


@pytest.fixture
def shard_files(corpus, tmp_path):
    for shard_index, shard in enumerate(sorted(corpus.glob("*.tar.zst"))):
        shutil.copy(shard, tmp_path / f"my part {shard_index:02d}.tar.zst")
    return sorted(tmp_path.iterdir())


def test_shards_without_a_manifest_yield_the_datasets_batches_and_load_its_states(
    corpus, shard_files, tmp_path
):
    expected = list(ShardDataset(corpus, **OPTIONS))
    braces = f"my part {{00..{len(shard_files) - 1:02d}}}.tar.zst"
    with serve(corpus) as (url, _):
        remote = f"{url}/shard-0001-{{000000..{len(shard_files) - 1:06d}}}.tar.zst?key=1"
        for source in (shard_files, tmp_path / "*.tar.zst", tmp_path / braces, remote):
            dataset = ShardDataset(source, **OPTIONS)
            dataset.load_state_dict(expected[3].state)
            assert list(map(unpad_batch, dataset)) == list(map(unpad_batch, expected[4:]))


def test_a_subset_of_shards_keeps_every_guarantee(shard_files):
    selected, samples = (
        shard_files[::-2],
        [s for shard in shard_files[::-2] for s in read_samples(shard)],
    )
    ranks = [
        simulate_workers(ShardDataset(selected, rank=r, world_size=3, **OPTIONS), 2)
        for r in range(3)
    ]
    assert len(set(map(len, ranks))) == 1
    assert_each_once([batch for batches in ranks for batch in batches], len(samples))
    assert all(unpad_batch(b) == [samples[i] for i in b.indices] for b in ranks[0])


def test_shards_of_text_hold_their_templates():
    directory = ROOT / "tests/golden/v1/text"
    [from_shards], [from_dataset] = (
        ShardDataset(s, batch_size=3, layout="pair") for s in (directory / "*.zst", directory)
    )
    assert from_shards["input_ids"].tolist() == from_dataset["input_ids"].tolist()
    with pytest.raises(OptionError, match="hold no tokenizer"):
        ShardDataset(directory / "*.zst").decode([4])


@pytest.mark.parametrize("damage", ["end", "start", "block", "footer", "empty"])
def test_a_damaged_shard_without_a_manifest_is_named_in_the_error(shard_files, damage):
    data = bytearray(shard_files[1].read_bytes())
    data[{"block": 99, "footer": -60}.get(damage, 0)] ^= damage in ("block", "footer")
    shard_files[1].write_bytes(
        {"end": data[:-9], "start": data[9:], "empty": b""}.get(damage, data)
    )
    with pytest.raises(DamagedDataError, match="my part 01"):
        list(ShardDataset(shard_files, **OPTIONS))


def test_a_list_concatenates_its_datasets_and_resumes_after_an_append_to_any(tmp_path):
    parts = [make_pairs(count, count) for count in (90, 1, 200)]
    paths = [
        write_samples(tmp_path / str(n), part, block_samples=9) for n, part in enumerate(parts)
    ]
    assert (
        read_samples(paths) == read_samples(tmp_path / "*") == [p for part in parts for p in part]
    )
    expected = list(ShardDataset(paths, **OPTIONS))
    write_samples(paths[0], make_pairs(30, 5), mode="append")
    dataset = ShardDataset(paths, **OPTIONS)
    dataset.load_state_dict(expected[2].state)
    assert list(map(unpad_batch, dataset)) == list(map(unpad_batch, expected[3:]))
    assert sum(map(len, list_indices(dataset))) == 321


def test_each_dataset_of_a_list_keeps_its_prefix(tmp_path):
    tokenizer = "google-t5/t5-small"
    for name in ("summarize: ", "translate English to German: "):
        by_field = {"src": Tokenization(tokenizer, prefix=name), "tgt": tokenizer}
        write_samples(tmp_path / name[0], [{"src": "a house", "tgt": "b"}], tokenizer=by_field)
    [batch] = dataset = ShardDataset(tmp_path / "*", batch_size=2, shuffle=False)
    assert unpad_batch(batch) == read_samples(tmp_path / "s") + read_samples(tmp_path / "t")
    assert [dataset.decode(row, "src") for row in batch["input_ids"]] == ["a house"] * 2


def test_sources_that_differ_or_repeat_are_rejected(corpus, tmp_path):
    golden = ROOT / "tests/golden/v1"
    for source, message in (
        ([corpus, golden / "text"], "the tokenizer of 'src'"),
        ([corpus, golden / "encoded"], "the same fields"),
        ([corpus, write_samples(tmp_path, make_pairs(3), pad_id=1)], "the pad_id of 'src' is 1"),
        ([corpus, f"{corpus}/"], "named twice"),
        ([corpus, min(corpus.glob("*.zst"))], "named twice"),
        ([], "A source is"),
    ):
        with pytest.raises(OptionError, match=message):
            ShardDataset(source)
    with pytest.raises(InputError, match="No file matches"):
        ShardDataset(tmp_path / "nothing*")


@pytest.mark.parametrize("missing", [0, 1])
def test_a_glob_of_shards_with_a_gap_is_an_error_and_a_choice_of_shards_is_not(
    corpus, tmp_path, missing
):
    shards = sorted(shutil.copytree(corpus, tmp_path / "copy").glob("*.tar.zst"))
    shards.pop(missing).unlink()
    with pytest.raises(DamagedDataError, match=rf"00000{missing}\.tar\.zst is missing"):
        ShardDataset(tmp_path / "copy/*.tar.zst")
    chosen = ShardDataset(tmp_path / f"copy/*[!{missing}].tar.zst")
    assert chosen.num_samples == ShardDataset(shards).num_samples < 503
