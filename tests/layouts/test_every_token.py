"""Every token of every layout equals that of a plain-Python collator, on all three paths."""

import random
from dataclasses import replace

import pytest

from shardstream import (
    BiEncoder,
    Causal,
    Fields,
    Pair,
    Preference,
    Prompt,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    Source,
    Stream,
    Vocabulary,
)
from tests.layouts.reference import ReferenceCollator
from tests.support import list_real_indices, write_samples

PAIR_TEMPLATE = [(101, 0), ("A", 0), (102, 0), ("B", 1), (103, 1)]
# By name: the layout, its token fields, and the field that a stored loss_mask marks.
CASES = {
    "seq2seq": (Seq2Seq(), ["src", "tgt"], None),
    "masked seq2seq": (Seq2Seq(decoder_start_id=5), ["src", "tgt"], "tgt"),
    "pair": (Pair(template=PAIR_TEMPLATE, special_tokens_mask=True), ["src", "tgt"], None),
    "bi_encoder": (BiEncoder(label=None), ["src", "tgt", "negative"], None),
    "causal": (Causal(separator=[7, 8]), ["src", "tgt"], None),
    "masked causal": (Causal(), ["input_ids"], "input_ids"),
    "packed": (Causal(pack=True), ["src", "tgt"], None),
    "masked packed": (Causal(pack=True), ["input_ids"], "input_ids"),
    "preference": (Preference(), ["prompt", "chosen", "rejected"], None),
    "prompt": (Prompt(separator=[7, 8]), ["src", "tgt"], None),
    "masked prompt": (Prompt(), ["input_ids"], "input_ids"),
    "fields": (Fields(), ["src", "tgt"], None),
}
PADDINGS = [
    {},
    {"pad_to_multiple_of": 8},
    {"padding": "max_length"},
    {"shapes": (4, 16, 128)},
    {"rows_multiple_of": 2},
]
LENGTHS = [(1, 2), (1, 2, 3, 9), (1, 1, 1, 2, 40), tuple(range(1, 20))]


def make_samples(rng, field_names, masked_name, eos_id):
    """Each field has its own distribution of lengths, so that one row can be much the longest."""
    length_choices = {name: rng.choice(LENGTHS) for name in field_names}
    samples = []
    for _ in range(rng.choice([1, 2, 3, 7, 30])):
        sample = {"label": rng.randrange(2, 5)}
        for name in field_names:
            sample[name] = rng.choices(range(10, 70_000), k=rng.choice(length_choices[name]))
            if eos_id and name != "prompt":
                sample[name].append(eos_id)
        if masked_name:
            sample[masked_name].insert(0, 9)
            flags = rng.choices((0, 1), k=len(sample[masked_name]))
            flags[1] = 1
            sample["loss_mask"] = flags
        samples.append(sample)
    # This sample survives every max_length, so that no dataset is empty.
    samples.append(
        {name: value[:3] if name != "label" else 2 for name, value in samples[0].items()}
    )
    return samples


def write_as_text(path, samples, field_names):
    """Write through a tokenizer, whose EOS is added on reading. It reduces the samples' ids."""
    vocabulary = Vocabulary()
    vocabulary.extend(map(str, range(3, 100)))  # each word is its own id
    records = []
    for sample in samples:
        for name in field_names:
            sample[name] = [10 + token % 90 for token in sample[name]]
        # Each word follows a space, since a prompt and its response are tokenized as one text.
        texts = {name: "".join(f" {token}" for token in sample[name]) for name in field_names}
        records.append(sample | texts)
    return write_samples(
        path, records, tokenizer=dict.fromkeys(field_names, vocabulary), block_samples=4
    )


def write_source(path, rng, samples, field_names, is_text, pad_id, eos_id):
    """Return a source with a random tag, and a function that makes its `ReferenceCollator`."""
    suffix = []
    if is_text:
        write_as_text(path, samples, field_names)
        pad_id = 0
        eos_id = None
        suffix = [2]
    else:
        write_samples(path, samples, pad_id=pad_id, eos_id=eos_id, block_samples=4)
    tag = rng.choice([[], [4], [4, 6]])
    specials = {name: ([], suffix) for name in field_names} | {field_names[0]: (tag, suffix)}

    def make_reference(layout, max_length):
        return ReferenceCollator(layout, specials, pad_id, eos_id, max_length)

    return Source(path, tags={field_names[0]: tag}), make_reference


def list_layouts(layout):
    """Return the layout under every padding option that it accepts."""
    if getattr(layout, "pack", False):
        return [layout] * 4
    unsupported = {
        Preference: {"shapes", "rows_multiple_of"},
        BiEncoder: {"rows_multiple_of"},
    }
    return [
        replace(layout, padding_side=side, **padding)
        for padding in PADDINGS
        for side in ("right", "left")
        if not padding.keys() & unsupported.get(type(layout), set())
    ]


def assert_batch_equals_reference(batch, reference, samples):
    row_count = len(
        batch["src_input_ids"] if "src_input_ids" in batch else next(iter(batch.values()))
    )
    expected = reference.collate([samples[index] for index in batch.indices], row_count)
    assert {key: batch[key].tolist() for key in expected} == expected, reference


def list_expected_indices(reference, samples):
    """Only a causal sample can be dropped: if a label and its stored EOS, if any, do not fit."""
    if not isinstance(reference.layout, Causal):
        return list(range(len(samples)))
    indices = []
    for index, sample in enumerate(samples):
        label_count = sum(label != -100 for label in reference.make_causal_row(sample)[1][1:])
        if label_count > (bool(reference.eos_id) and "tgt" in sample):
            indices.append(index)
    return indices


@pytest.mark.parametrize("case", CASES)
def test_batches_equal_those_of_a_plain_python_collator(tmp_path, case):
    base_layout, field_names, masked_name = CASES[case]
    for seed in range(4):
        rng = random.Random(f"{case} {seed}")
        eos_id = rng.choice([None, 1])
        samples = make_samples(rng, field_names, masked_name, eos_id)
        if case == "masked prompt":
            # A mask that starts with ones has no prompt, which raises.
            for sample in samples:
                length = len(sample[masked_name])
                prompt_length = rng.randrange(2, length + 1)
                # A tag must not precede a first id that all samples share, as BOS would be.
                sample[masked_name] = [rng.randrange(10, 70_000), *sample[masked_name]]
                later_flags = rng.choices((0, 1), k=length - prompt_length)
                sample["loss_mask"] = [0] * prompt_length + [1, *later_flags]
        is_text = seed == 0 and not masked_name
        source, make_reference = write_source(
            tmp_path / str(seed), rng, samples, field_names, is_text, rng.choice([0, 3]), eos_id
        )
        for layout in list_layouts(base_layout):
            needs_limit = layout.padding == "max_length" or getattr(layout, "pack", False)
            max_length = rng.choice([9, 16, 50] + [None] * 2 * (not needs_limit))
            reference = make_reference(layout, max_length)
            expected_indices = list_expected_indices(reference, samples)
            options = {"layout": layout, "max_length": max_length}
            size = rng.choice([{"batch_size": 2}, {"batch_size": 4}, {"max_tokens": 256}])

            dataset = ShardDataset(source, shuffle=rng.random() < 0.5, **size, **options)
            stream = Stream(ShardDataset(source, shuffle=False)).bucket(**size, **options)
            for batches in (list(dataset), list(stream)):
                assert sorted(list_real_indices(batches)) == expected_indices
                for batch in batches:
                    assert_batch_equals_reference(batch, reference, samples)

            by_index = RandomAccessDataset(source, **options)
            assert len(by_index) == len(expected_indices)
            for count in (1, 2, 5):
                chosen = [by_index[i] for i in rng.choices(range(len(by_index)), k=count)]
                assert_batch_equals_reference(by_index.collate(chosen), reference, samples)


@pytest.mark.parametrize("side", ["left", "right"])
def test_short_preference_row_is_padded_to_a_much_longer_one(tmp_path, side):
    samples = [
        {"prompt": [1, 2], "chosen": [3], "rejected": list(range(4, 12))},
        {"prompt": [21, 22], "chosen": [23, 24], "rejected": [25]},
    ]
    layout = Preference(padding_side=side)
    [batch] = ShardDataset(
        write_samples(tmp_path, samples), layout=layout, batch_size=2, shuffle=False
    )
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    assert [ids[mask].tolist() for ids, mask in rows] == [
        [1, 2, 3],
        [21, 22, 23, 24],
        [1, 2, *range(4, 12)],
        [21, 22, 25],
    ]
