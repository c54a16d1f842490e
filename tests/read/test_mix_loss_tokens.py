"""`Mix(by="loss_tokens")`, against the labels that are counted in its batches."""

from itertools import pairwise

import numpy as np
import pytest

from shardstream import Causal, Mix, OptionError, Seq2Seq, ShardDataset, StateError
from tests.support import list_indices, write_samples

WEIGHTS = {"chats": 2, "pairs": 1, "texts": 1}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """All ids of the source at index `i` are `10 + i`."""
    directory = tmp_path_factory.mktemp("loss_tokens")
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 80, 200).tolist()
    samples_by_name = {
        "chats": [
            {"input_ids": [10] * length, "loss_mask": (np.arange(length) % 8 > 5).astype(int)}
            for length in lengths
        ],
        "pairs": [{"src": [11] * (length // 2), "tgt": [11] * 9} for length in lengths],
        "texts": [{"input_ids": [12] * (3 * length)} for length in lengths],
    }
    return {
        name: write_samples(directory / name, samples, block_samples=20)
        for name, samples in samples_by_name.items()
    }


def measure_shares(dataset, source_count=3, first_column=1):
    labels = np.concatenate([batch["labels"][:, first_column:].flatten() for batch in dataset])
    counts = np.bincount(labels[labels != -100])[10 : 10 + source_count]
    return (counts / counts.sum()).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "causal"},
        {"layout": "causal", "max_length": 30},
        {"layout": "causal", "max_length": 60, "too_long": "drop"},
        {"layout": "packed", "max_length": 50, "too_long": "split"},
        {"layout": Causal(padding_free=True), "max_length": 64},
    ],
)
def test_weights_are_shares_of_the_labels(sources, options):
    mix = Mix(sources, weights=WEIGHTS, by="loss_tokens", epoch_samples=3000)
    shares = measure_shares(ShardDataset(mix, max_tokens=2048, **options))
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.005)


def test_a_nested_mix_counts_the_labels_of_its_mixture(sources):
    inner = Mix({name: sources[name] for name in ("chats", "pairs")}, by="tokens")
    weights = {"inner": 1, "texts": 3}
    mix = Mix({"inner": inner, "texts": sources["texts"]}, weights=weights, by="loss_tokens")
    shares = measure_shares(ShardDataset(mix, layout="causal", max_tokens=2048))
    assert shares[2] == pytest.approx(0.75, abs=0.01)


def test_a_large_list_is_estimated_from_blocks_of_all_its_datasets(sources, tmp_path):
    parts = []
    for learned_count, sample_count in ((2, 200), (18, 100)):
        mask = [0] * (20 - learned_count) + [1] * learned_count
        samples = [{"input_ids": [10] * 20, "loss_mask": mask}] * sample_count
        parts.append(write_samples(tmp_path / str(learned_count), samples, block_samples=2))
    mix = Mix(
        {"list": parts, "pairs": sources["pairs"]},
        weights={"list": 1, "pairs": 1},
        by="loss_tokens",
        epoch_samples=1500,
    )
    shares = measure_shares(ShardDataset(mix, layout="causal", max_tokens=2048), 2)
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)


def shorten_target(sample, rng):
    return {**sample, "tgt": sample["tgt"][:2]}


def test_seq2seq_counts_targets_after_augmentation(tmp_path):
    sources = {
        "a": write_samples(tmp_path / "a", [{"src": [5] * 30, "tgt": [10] * 6}] * 100),
        "b": write_samples(tmp_path / "b", [{"src": [5] * 3, "tgt": [11] * 12}] * 100),
    }
    mix = Mix(sources, weights={"a": 1, "b": 3}, by="loss_tokens")
    for augment in (None, {"b": shorten_target}):
        dataset = ShardDataset(mix, max_tokens=512, augment=augment)
        assert measure_shares(dataset, 2, 0) == pytest.approx([0.25, 0.75], abs=0.005)


def test_concatenated_documents_count_all_their_tokens(tmp_path):
    sources = {
        str(index): write_samples(tmp_path / str(index), [{"text": [10 + index] * length}] * 20)
        for index, length in enumerate((10, 300))
    }
    mix = Mix(sources, weights={"0": 1, "1": 1}, by="loss_tokens", epoch_samples=700)
    dataset = ShardDataset(mix, layout="concatenated", max_length=128, batch_size=8)
    assert measure_shares(dataset, 2) == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_state_resumes_only_with_the_same_counts(tmp_path):
    sources = {}
    for index, (source_length, target_length) in enumerate(pairwise((3, 9, 4))):
        samples = [{"src": [5] * source_length, "tgt": [6] * target_length}] * 50
        sources[str(index)] = write_samples(tmp_path / str(index), samples)
    mix = Mix(sources, by="loss_tokens", temperature=2)
    batches = list(ShardDataset(mix, layout=Causal("src", "tgt"), batch_size=8))
    write_samples(sources["0"], [{"src": [5], "tgt": [6] * 30}] * 50, mode="append")
    resumed = ShardDataset(mix, layout=Causal("src", "tgt"), batch_size=8)
    resumed.load_state_dict(batches[2].state)
    assert list_indices(resumed) == list_indices(batches[3:])
    with pytest.raises(StateError, match="loss_tokens"):
        ShardDataset(mix, layout=Causal("tgt", "src"), batch_size=8).load_state_dict(
            batches[2].state
        )


def test_a_mix_without_labels_to_count_raises(tmp_path):
    write_samples(tmp_path, [{"src": [5], "tgt": [6, 7], "loss_mask": [0, 0]}])
    mix = Mix({"masked": tmp_path}, by="loss_tokens")
    with pytest.raises(OptionError, match="needs max_tokens or batch_size"):
        ShardDataset(mix)
    with pytest.raises(OptionError, match="'masked' has no token to learn"):
        ShardDataset(mix, layout=Seq2Seq(decoder_start_id=1), batch_size=2)


def test_a_prompt_over_max_length_does_not_shift_the_samples_after_it(tmp_path):
    pairs = [{"src": [5] * 20, "tgt": [6]}, {"src": [7, 8], "tgt": [9, 10]}]
    sources = {
        "pairs": write_samples(tmp_path / "pairs", pairs),
        "texts": write_samples(tmp_path / "texts", [{"input_ids": [11, 12, 13, 14]}]),
    }
    [batch] = ShardDataset(Mix(sources), layout="causal", max_length=8, batch_size=2)
    assert sorted(batch["input_ids"].tolist()) == [[7, 8, 9, 10], [11, 12, 13, 14]]
    assert sorted(batch["labels"].tolist()) == [[-100, -100, 9, 10], [11, 12, 13, 14]]
