"""Padding-free batches: every token, one shape for all batches, and each layout keyword."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardstream import (
    BiEncoder,
    Causal,
    Loader,
    Mix,
    OptionError,
    Pair,
    Preference,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    StateError,
    Stream,
)
from tests.layouts.reference import PaddingFreeReference
from tests.layouts.test_every_token import (
    CASES,
    list_expected_indices,
    make_samples,
    write_source,
)
from tests.support import list_real_indices, make_pairs, write_samples

PADDING_FREE_CASES = [
    case
    for case, (layout, *_) in CASES.items()
    if "packed" not in case and hasattr(layout, "padding_free")
]


def to_lists(batch):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


def get_signature(batch):
    """Return what `torch.compile(dynamic=False)` specializes on."""
    return tuple(
        (key, value.shape, value.dtype) if torch.is_tensor(value) else (key, value)
        for key, value in batch.items()
        if key != "label"
    )


@pytest.mark.parametrize("case", PADDING_FREE_CASES)
def test_batches_have_one_shape_and_equal_those_of_a_plain_python_collator(tmp_path, case):
    base_layout, field_names, masked_name = CASES[case]
    layout = replace(base_layout, padding_free=True)
    # The length of a kept field is the only sign of the sample limit in every layout.
    has_keep = hasattr(layout, "keep")
    if has_keep:
        layout = replace(layout, keep=["label"])
    for seed in range(5):
        rng = random.Random(f"padding-free {case} {seed}")
        eos_id = rng.choice([None, 1])
        samples = make_samples(rng, field_names, masked_name, eos_id)
        # A first id that all samples share is taken for BOS, which a tag must not precede.
        for sample in samples[::2]:
            sample[field_names[0]][0] += 10
        is_text = seed == 0 and not masked_name
        source, make_reference = write_source(
            tmp_path / str(seed), rng, samples, field_names, is_text, 3, eos_id
        )
        max_length = [9, 16, None, 9, 50][seed]
        padded = make_reference(layout, max_length)
        options = {"layout": layout, "max_length": max_length, "max_tokens": 130}
        options["batch_size"] = rng.choice([None, 3])

        ranks = [ShardDataset(source, rank=rank, world_size=3, **options) for rank in range(3)]
        stream = Stream(ShardDataset(source, shuffle=False)).bucket(**options)
        for batches in ([batch for rank in ranks for batch in rank], list(stream)):
            assert sorted(list_real_indices(batches)) == list_expected_indices(padded, samples)
            assert len({get_signature(batch) for batch in batches}) == 1
            for batch in batches:
                batch_samples = [samples[index] for index in batch.indices]
                entry_count = len(batch["label" if has_keep else "sample_mask"])
                reference = PaddingFreeReference(padded, batch, entry_count)
                expected = reference.collate(batch_samples)
                if has_keep:
                    labels = [sample["label"] for sample in batch_samples]
                    expected["label"] = reference.pad_entries(labels, 0)
                assert to_lists(batch) == expected
                token_count = len(batch_samples)
                if "sample_mask" not in batch:
                    token_count = np.count_nonzero(np.array(expected["labels"]) != -100)
                assert batch.num_tokens == (0 if batch.is_filler else token_count)


def split_samples(batch, key, prefix=""):
    """Return each real sample's part of the row `key`."""
    parts = batch[key][0].split(batch[f"{prefix}cu_seq_lens_q"].diff().tolist())
    return [part.tolist() for part in parts[: len(batch.indices)]]


def test_seq2seq_keywords_apply_to_each_sample(tmp_path):
    samples = [
        {"src": [3, 4, 5, 6], "tgt": [7, 8, 9], "note": "a"},
        {"src": [], "tgt": [10], "note": "b"},
        {"src": [11], "tgt": [], "note": "c"},
        {"src": [12], "tgt": [13, 14], "note": "d"},
    ]
    layout = Seq2Seq(
        padding_free=True,
        decoder_start_id="last",
        lengths=True,
        keep=["note"],
        max_source_length=3,
        max_target_length=2,
    )
    [batch] = ShardDataset(write_samples(tmp_path, samples), layout=layout, max_tokens=64)
    rows = zip(
        batch["note"],
        split_samples(batch, "input_ids"),
        split_samples(batch, "labels", "decoder_"),
        split_samples(batch, "decoder_input_ids", "decoder_"),
        batch["input_lengths"].tolist(),
        batch["label_lengths"].tolist(),
        strict=False,
    )
    assert sorted(rows) == [
        ("a", [3, 4, 5], [7, 8], [8, 7], 3, 2),
        ("b", [], [10], [10], 0, 1),
        ("c", [11], [], [], 1, 0),
        ("d", [12], [13, 14], [14, 13], 1, 2),
    ]
    assert len(batch["note"]) == len(batch["input_lengths"])
    assert (batch["max_length_q"], batch["decoder_max_length_q"], batch.num_tokens) == (3, 2, 5)


def test_long_documents_are_split_into_segments(tmp_path):
    texts = [list(range(100 * index, 100 * index + length)) for index, length in enumerate((40, 5))]
    write_samples(tmp_path, [{"text": text} for text in texts])
    layout = Causal(padding_free=True)
    batches = ShardDataset(tmp_path, layout=layout, max_tokens=32, max_length=16, too_long="split")
    pieces = [piece for batch in batches for piece in split_samples(batch, "input_ids")]
    assert sorted(pieces) == [texts[0][:16], texts[0][16:32], texts[0][32:], texts[1]]


def test_sources_with_different_fields_share_a_row(tmp_path):
    pairs = write_samples(tmp_path / "pairs", [{"src": [3, 4], "tgt": [5]}] * 4)
    chats = write_samples(
        tmp_path / "chats", [{"input_ids": [6, 7, 8], "loss_mask": [0, 1, 0]}] * 4
    )
    mix = Mix({"pairs": pairs, "chats": chats})
    batches = ShardDataset(mix, layout=Causal(padding_free=True), max_tokens=16)
    labels = [row for batch in batches for row in split_samples(batch, "labels")]
    assert sorted(labels) == [[-100, -100, 5]] * 4 + [[-100, 7, -100]] * 4


@pytest.mark.parametrize("layout_class", [Pair, BiEncoder])
def test_unused_scores_are_zero_and_are_not_counted(tmp_path, layout_class):
    write_samples(tmp_path, [pair | {"label": 0.5} for pair in make_pairs(30)])
    dataset = ShardDataset(tmp_path, layout=layout_class(padding_free=True), max_tokens=300)

    def drop_first_sample(batch):
        batch["sample_mask"][0] = False
        return batch

    batches = list(dataset)
    assert not all(batch["sample_mask"].all() for batch in batches)
    for batch in batches:
        assert torch.equal(batch["labels"], 0.5 * batch["sample_mask"])
    for batch in Loader(dataset, transform=drop_first_sample):
        assert batch.num_tokens == len(batch.indices) - 1


def test_workers_deliver_the_same_batches(tmp_path):
    write_samples(tmp_path, make_pairs(100))
    options = {"layout": Seq2Seq(padding_free=True), "max_tokens": 200}
    expected = list(ShardDataset(tmp_path, **options))
    batches = list(Loader(ShardDataset(tmp_path, **options), num_workers=1))
    assert list(map(to_lists, batches)) == list(map(to_lists, expected))
    assert set(map(get_signature, batches)) == {get_signature(expected[0])}


@pytest.mark.parametrize(
    ("layout", "other_layout"),
    [
        (Preference(), Preference(padding_free=True)),
        (Preference(padding_free=True), Preference(padding_free=True, max_prompt_length=3)),
        (Causal("prompt", "chosen", padding_free=True), Causal("prompt", "chosen")),
    ],
)
def test_state_of_another_order_is_rejected(tmp_path, layout, other_layout):
    write_samples(tmp_path, [{"prompt": [3] * 20, "chosen": [4] * 9, "rejected": [5]}] * 20)
    options = {"max_tokens": 64, "max_length": 24}
    state = next(iter(ShardDataset(tmp_path, layout=layout, **options))).state
    with pytest.raises(StateError):
        ShardDataset(tmp_path, layout=other_layout, **options).load_state_dict(state)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Seq2Seq(padding_free=True, padding_side="left"), "padding_side='left' does not apply"),
        (Pair(padding_free=True, shapes=[64]), "shapes"),
        (Preference(padding_free=True, rows_multiple_of=2), "rows_multiple_of=2 does not apply"),
        (BiEncoder(padding_free=True, padding="max_length"), "padding='max_length'"),
        (Causal(padding_free=True, pad_to_multiple_of=8), "pad_to_multiple_of"),
        (Causal(padding_free=True, pack=True), "alternatives"),
        (Seq2Seq("frames", padding_free=True), "holds features"),
    ],
)
def test_keywords_that_conflict_with_padding_free_raise(tmp_path, layout, message):
    write_samples(tmp_path, [{"src": [3], "tgt": [4], "frames": np.ones((2, 3), np.float32)}])
    with pytest.raises(OptionError, match=message):
        ShardDataset(tmp_path, layout=layout, max_tokens=64, max_length=32)


def test_random_access_raises_because_a_sampler_fits_no_budget(tmp_path):
    write_samples(tmp_path, make_pairs(2))
    with pytest.raises(OptionError, match="Use a ShardDataset"):
        RandomAccessDataset(tmp_path, layout=Seq2Seq(padding_free=True))
