"""Lists of positives and negatives under `BiEncoder`, over seeded corpora and topologies."""

import json
from collections import Counter

import numpy as np
import pytest

from shardstream import (
    BiEncoder,
    Mix,
    OptionError,
    RandomAccessDataset,
    ShardDataset,
    Source,
    StateError,
    Stream,
)
from tests.processes import run_cli
from tests.support import list_real_indices, simulate_workers, write_samples

# The first id of a text identifies it, and determines its score.
TEXTS_PER_SAMPLE = 32


def make_samples(count, seed=0, max_negatives=9, min_negatives=0, first_index=0):
    rng = np.random.default_rng(seed)
    samples = []
    for index in range(first_index, first_index + count):
        positive_count = rng.integers(1, 4)
        # The first sample determines the fields, so it has a negative.
        negative_count = rng.integers(min_negatives, max_negatives + 1) if samples else 1
        lengths = rng.geometric(0.2, 1 + positive_count + negative_count).clip(max=24)
        query, *texts = (
            [index * TEXTS_PER_SAMPLE + number + 1] + [7] * length
            for number, length in enumerate(lengths)
        )
        samples.append(
            {
                "src": query,
                "tgt": texts[:positive_count],
                "negative": texts[positive_count:],
                "scores": [text[0] / 4 for text in texts],
            }
        )
    return samples


def unpack_texts(batch):
    """Return, by sample, its texts in the order of the batch's keys."""
    columns = []
    for key in batch:
        if not key.endswith("input_ids"):
            continue
        prefix = key.removesuffix("input_ids")
        if "sample_mask" in batch:
            bounds = batch[f"{prefix}cu_seq_lens_q"].tolist()
            rows = [batch[key][0, bounds[i] : bounds[i + 1]] for i in range(len(batch.indices))]
        else:
            masks = batch[f"{prefix}attention_mask"].bool()
            rows = [ids[mask] for ids, mask in zip(batch[key], masks, strict=True)]
        columns.append([row.tolist() for row in rows])
    return list(zip(*columns, strict=True))


def collect_draws(batches):
    return {
        index: texts
        for batch in batches
        if not batch.is_filler
        for index, texts in zip(batch.indices.tolist(), unpack_texts(batch), strict=True)
    }


def run_epoch(source, rank_count, worker_count, epoch, **options):
    by_rank = []
    for rank in range(rank_count):
        dataset = ShardDataset(source, rank=rank, world_size=rank_count, **options)
        dataset.set_epoch(epoch)
        by_rank.append(simulate_workers(dataset, worker_count))
        assert len(by_rank[-1]) == len(by_rank[0]) == len(dataset)
    return [batch for batches in by_rank for batch in batches]


@pytest.mark.parametrize("seed", range(12))
def test_epoch_keeps_every_guarantee(tmp_path, seed):
    rng = np.random.default_rng(seed)
    samples = make_samples(rng.choice([2, 40, 150]), seed)
    write_samples(tmp_path, samples, block_samples=int(rng.choice([3, 50])), shard_bytes=3000)
    negative_count = int(rng.choice([1, 4]))
    layout = BiEncoder(
        negative_count=negative_count,
        label="scores",
        max_first_length=3,
        padding_free=seed % 3 == 0,
    )
    options = {"batch_size": 6} if seed % 3 == 1 else {"max_tokens": 100}
    options |= {"layout": layout, "shuffle": seed % 4 > 0, "window_bytes": 2 ** (12 + seed)}
    batches = run_epoch(tmp_path, int(rng.integers(2, 4)), int(rng.integers(3)), 1, **options)

    usable_indices = [index for index, sample in enumerate(samples) if sample["negative"]]
    assert Counter(list_real_indices(batches)) == Counter(usable_indices)
    for batch in batches:
        sizes = [batch[key].numel() for key in batch if key.endswith("input_ids")]
        assert max(sizes) <= options.get("max_tokens", 6 * 25)
        assert not batch["labels"][len(batch.indices) :].any()
        rows = zip(batch.indices, unpack_texts(batch), batch["labels"].tolist(), strict=False)
        for index, (query, positive, *negatives), scores in rows:
            sample = samples[index]
            assert query == sample["src"][:3]
            assert positive in sample["tgt"]
            counts = [negatives.count(text) for text in sample["negative"]]
            assert sum(counts) == len(negatives) == negative_count
            assert max(counts) - min(counts) <= 1
            assert scores == [text[0] / 4 for text in (positive, *negatives)]
    if layout.padding_free:
        shapes = {tuple(np.shape(value) for value in batch.values()) for batch in batches}
        assert len(shapes) == 1

    # Neither the topology nor a resume changes a draw.
    dataset = ShardDataset(tmp_path, **options)
    assert dataset.num_dropped == len(samples) - len(usable_indices)
    dataset.set_epoch(1)
    single_batches = list(dataset)
    assert collect_draws(single_batches) == collect_draws(batches)
    stop_step = (len(single_batches) + 1) // 2
    remaining_batches = []
    if stop_step < len(single_batches):
        for rank in range(2):
            resumed = ShardDataset(tmp_path, rank=rank, world_size=2, **options)
            resumed.load_state_dict(single_batches[stop_step - 1].state)
            remaining_batches += resumed
    assert collect_draws(remaining_batches) == collect_draws(single_batches[stop_step:])


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    samples = make_samples(400, min_negatives=5)
    return write_samples(tmp_path_factory.mktemp("lists"), samples, block_samples=64), samples


def test_draws_are_uniform_and_depend_only_on_seed_epoch_and_sample(lists):
    path, samples = lists

    def draw(epoch=0, source=path, **options):
        options = {"batch_size": 64} | options
        layout = BiEncoder(negative_count=2)
        return collect_draws(run_epoch(source, 1, 0, epoch, layout=layout, **options))

    draws = draw()
    assert draw(batch_size=None, max_tokens=300, shuffle=False) == draws
    assert draw(source=Source(path, indices=[5, 300])) == {5: draws[5], 300: draws[300]}
    all_draws = [draws, draw(epoch=1), draw(seed=1)]
    for other in all_draws[1:]:
        assert sum(other[index] == draws[index] for index in draws) < 30
    quantiles = [
        (sample[name].index(texts[index][column]) + 0.5) / len(sample[name])
        for name, column in (("tgt", 1), ("negative", 2), ("negative", 3))
        for texts in all_draws
        for index, sample in enumerate(samples)
    ]
    assert np.reshape(quantiles, (3, -1)).mean(1) == pytest.approx([0.5] * 3, abs=0.03)


def test_state_of_another_negative_count_is_rejected(lists):
    def open_dataset(count):
        return ShardDataset(lists[0], layout=BiEncoder(negative_count=count), batch_size=64)

    with pytest.raises(StateError):
        open_dataset(3).load_state_dict(next(iter(open_dataset(2))).state)


def test_padding_free_rows_are_filled_by_the_drawn_lengths(lists):
    layout = BiEncoder(negative_count=1, padding_free=True)
    batches = list(ShardDataset(lists[0], layout=layout, max_tokens=128))
    token_count = sum(len(texts[2]) for batch in batches for texts in unpack_texts(batch))
    # The longest negative of a sample has about twice the mean length.
    assert token_count > 0.6 * sum(batch["negative_1_input_ids"].numel() for batch in batches)
    assert batches[0]["negative_1_max_length_q"] <= 25


@pytest.mark.parametrize(("padding_free", "bucket"), [(False, True), (True, None)])
def test_blocks_outside_the_trial_fit_the_planned_batches(tmp_path, padding_free, bucket):
    # All samples have the same longest candidate, so the trial takes every second block.
    short_lists = [[7] * length for length in [40] + [1] * 15]
    samples = []
    for index in range(63 * 16):
        negatives = [[7] * 40] if index // 16 % 2 else short_lists
        samples.append({"src": [5], "tgt": [6], "negative": negatives})
    write_samples(tmp_path, samples, block_samples=16)
    layout = BiEncoder(negative_count=1, no_duplicates=False, padding_free=padding_free)
    batches = ShardDataset(tmp_path, layout=layout, max_tokens=160, bucket=bucket)
    assert sorted(list_real_indices(batches)) == list(range(len(samples)))


def test_draw_that_widens_a_length_class_fits_the_planned_batches(tmp_path):
    # The classes end at 20, 40 and 80. Only a draw gives the second a sample that is wider than 21.
    list_lengths = [[20]] * 3000 + [[21]] * 140 + [[40] * 9 + [41]] * 3
    samples = [
        {"src": [5], "tgt": [6], "negative": [[7] * length for length in lengths]}
        for lengths in list_lengths
    ]
    write_samples(tmp_path, samples)
    layout = BiEncoder(negative_count=1, no_duplicates=False)
    batches = ShardDataset(tmp_path, layout=layout, max_tokens=63)
    assert sorted(list_real_indices(batches)) == list(range(len(samples)))


@pytest.mark.parametrize("flags", [[], ["--ids"]])
@pytest.mark.parametrize("label", ["scores", None])
def test_head_replays_the_drawn_texts_and_scores(tmp_path, lists, label, flags):
    layout = BiEncoder(negative_count=2, label=label)
    dataset = ShardDataset(lists[0], layout=layout, batch_size=100)
    dataset.set_epoch(1)
    batch = list(dataset)[1]
    (tmp_path / "state.json").write_text(json.dumps(batch.state))
    module_name = f"drawn_{label}_{len(flags)}"
    (tmp_path / f"{module_name}.py").write_text(
        "from shardstream import BiEncoder, ShardDataset\n"
        f"dataset = ShardDataset({str(lists[0])!r}, layout={layout!r}, batch_size=100)\n"
    )
    arguments = ["--state=state.json", "--json", *flags]
    output = run_cli("head", f"{module_name}:dataset", *arguments, cwd=tmp_path).stdout
    names = ("src", "tgt", "negative_1", "negative_2")
    expected = [dict(zip(names, texts, strict=True)) for texts in unpack_texts(batch)]
    if label:
        for sample, scores in zip(expected, batch["labels"].tolist(), strict=True):
            sample["scores"] = scores
    assert [json.loads(line)["sample"] for line in output.splitlines()] == expected
    result = run_cli("head", lists[0], *arguments, cwd=tmp_path, check=False)
    assert "draws negatives" in result.stderr


def test_shared_negatives_are_separated_after_the_draw(tmp_path):
    samples = make_samples(200)
    for index, sample in enumerate(samples):
        sample["negative"] = [[9000 + (index + offset) % 100, 7] for offset in range(4)]
    write_samples(tmp_path, samples)

    def count_repeats(**options):
        dataset = ShardDataset(
            tmp_path, layout=BiEncoder(negative_count=2, **options), batch_size=5
        )
        batches = ([text[0] for texts in unpack_texts(b) for text in texts] for b in dataset)
        return sum(len(ids) - len(set(ids)) for ids in batches)

    assert count_repeats() == 0 < count_repeats(no_duplicates=False)


def test_too_few_negatives_are_reported(tmp_path, caplog):
    samples = make_samples(30, max_negatives=3)
    counts = Counter(len(sample["negative"]) for sample in samples)
    write_samples(tmp_path, samples)
    ShardDataset(tmp_path, layout=BiEncoder(negative_count=3), batch_size=4)
    assert f"{counts[0]} samples have no negative" in caplog.text
    assert f"{counts[1] + counts[2]} samples have fewer than negative_count=3" in caplog.text
    pairs = ShardDataset(
        tmp_path, layout=BiEncoder(negative_count=0, label="scores"), batch_size=30
    )
    assert [batch["labels"].shape for batch in pairs] == [(30, 1)]


@pytest.mark.parametrize("negative_count", [None, 2])
def test_columns_of_negatives_keep_their_scores(tmp_path, negative_count):
    samples = []
    for index in range(20):
        names = ("src", "tgt", "negative_1", "negative_2", "negative_3")
        texts = {name: [index * 8 + n + 1] * (n + 1) for n, name in enumerate(names)}
        samples.append(texts | {"scores": [texts[name][0] / 4 for name in names[1:]]})
    write_samples(tmp_path, samples)
    layout = BiEncoder(negative_count=negative_count, label="scores")
    [batch] = ShardDataset(tmp_path, layout=layout, batch_size=20)
    rows = unpack_texts(batch)
    assert batch["labels"].tolist() == [[text[0] / 4 for text in texts[1:]] for texts in rows]
    assert {len(texts) for texts in rows} == {2 + (negative_count or 3)}
    assert {len(texts[2]) for texts in rows} == ({3, 4, 5} if negative_count else {3})


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("negative_count", [None, 3])
def test_pairs_triplets_and_lists_are_mixed(tmp_path, lists, padding_free, negative_count):
    pairs = [{"src": [20_000 + n // 2], "tgt": [21_000 + n, 7]} for n in range(120)]
    triplets = [{"src": [30_000 + n], "tgt": [31_000 + n], "neg": [32_000 + n]} for n in range(30)]
    sources = {
        "pairs": write_samples(tmp_path / "pairs", pairs),
        "triplets": write_samples(tmp_path / "triplets", triplets),
        "lists": Source(lists[0], indices=range(1, 41)),
    }
    layout = BiEncoder(negative_count=negative_count, padding_free=padding_free)
    options = {"layout": layout, "max_tokens": 100, "batch_size": 6}
    with pytest.raises(OptionError, match="one_source_per_batch=True"):
        ShardDataset(Mix(sources), **options)
    rows = []
    for batch in ShardDataset(Mix(sources, one_source_per_batch=True), **options):
        batch_rows = unpack_texts(batch)
        assert len({texts[0][0] for texts in batch_rows}) == len(batch_rows)
        rows += batch_rows
    expected = [tuple(sample.values()) for sample in pairs + triplets]
    assert sorted(texts for texts in rows if texts[0][0] >= 20_000) == sorted(expected)
    assert [len(texts) for texts in rows if texts[0][0] < 20_000] == [
        2 + (negative_count or 1)
    ] * 40


def test_mix_by_tokens_counts_the_expected_lengths(tmp_path):
    def write_source(name, lengths):
        sample = {"src": [5], "tgt": [6], "negative": [[7] * length for length in lengths]}
        return write_samples(tmp_path / name, [sample] * 100)

    sources = {"even": write_source("even", [10] * 3), "odd": write_source("odd", [1, 1, 28])}
    mix = Mix(sources, weights={"even": 1, "odd": 1}, by="tokens")
    batches = ShardDataset(mix, layout="bi_encoder", batch_size=50)
    assert np.bincount(np.concatenate([batch.sources for batch in batches])).tolist() == [100, 100]


def test_augmentation_receives_the_drawn_texts(lists):
    def reverse_negative(sample, rng):
        return sample | {"negative_2": sample["negative_2"][::-1]}

    options = {"layout": BiEncoder(negative_count=2, label="scores"), "batch_size": 64}
    source = Source(lists[0], indices=range(20))
    plain = collect_draws(ShardDataset(source, **options))
    augmented = collect_draws(ShardDataset(source, augment=reverse_negative, **options))
    assert augmented == {index: (*texts[:3], texts[3][::-1]) for index, texts in plain.items()}


@pytest.mark.parametrize("layout", ["seq2seq", "pair", "causal", "fields", None])
def test_other_layouts_reject_a_list(lists, layout):
    options = {"layout": layout, "batch_size": 4} if layout else {}
    with pytest.raises(OptionError, match="is a list of texts"):
        ShardDataset(lists[0], **options)


def test_readers_without_epoch_draws_reject_a_list(lists):
    path, samples = lists
    with pytest.raises(OptionError, match="is a list of texts"):
        RandomAccessDataset(path, layout="bi_encoder")
    with pytest.raises(OptionError, match="is a list of texts"):
        list(Stream(samples).bucket(batch_size=4, layout="bi_encoder"))
    with pytest.raises(OptionError, match="one number for each positive"):
        ShardDataset(path, layout=BiEncoder(negatives=[], label="scores"), batch_size=4)
