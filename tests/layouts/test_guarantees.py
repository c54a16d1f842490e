"""Every layout, on seeded corpora and topologies, against rows that plain Python builds."""

import json
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from shardstream import (
    BiEncoder,
    Causal,
    Fields,
    Layout,
    Pair,
    Seq2Seq,
    ShardDataset,
    Template,
    Tokenization,
    Vocabulary,
)
from tests.support import list_indices, list_real_indices, simulate_workers, write_samples

PAD = 0
EOS = 2
BOS = 7
SEP = 9
WORDS = Vocabulary()
WORDS.extend(str(n) for n in range(3, 400))  # so that each word is its own id
TEMPLATE = [(BOS, 0), ("A", 0), (SEP, 0), (SEP, 2), ("B", 1), (EOS, 1)]


@dataclass(frozen=True)
class Backwards(Layout):
    """A user-defined layout."""

    def templates(self, schema):
        return {"both": Template(("tgt", (SEP,), "src"), truncate=("src", "tgt"))}

    def collate(self, rows):
        return {"ids": rows.padded("both", -1), "class": rows.values("label")}


def wrap_and_truncate(ids, max_length):
    return [BOS, *ids[: max_length - 2], EOS]


def truncate_longest_first(first, second, capacity):
    first = list(first)
    second = list(second)
    was_first_longer = len(first) > len(second)
    while len(first) + len(second) > capacity:
        if len(first) > len(second) or (len(first) == len(second) and not was_first_longer):
            first.pop()
        else:
            second.pop()
    return first, second


def build_seq2seq_rows(sample, max_length):
    src = wrap_and_truncate(sample["src"], max_length)
    tgt = wrap_and_truncate(sample["tgt"], max_length)
    return {"input_ids": (src, PAD), "attention_mask": ([1] * len(src), 0), "labels": (tgt, -100)}


def build_bi_encoder_rows(sample, max_length):
    rows = {"labels": sample["label"]}
    for side in ("src", "tgt"):
        ids = wrap_and_truncate(sample[side], max_length)
        rows |= {f"{side}_input_ids": (ids, PAD), f"{side}_attention_mask": ([1] * len(ids), 0)}
    return rows


def build_pair_rows(sample, max_length):
    first, second = truncate_longest_first(sample["src"], sample["tgt"], max_length - 4)
    ids = [BOS, *first, SEP, SEP, *second, EOS]
    return {
        "input_ids": (ids, PAD),
        "attention_mask": ([1] * len(ids), 0),
        "token_type_ids": ([0] * (len(first) + 2) + [2] + [1] * (len(second) + 1), 0),
        "labels": sample["label"],
    }


def build_causal_rows(sample, max_length):
    prompt = [BOS, *sample["src"], SEP]
    if len(prompt) + 1 >= max_length:
        return None
    response = [*sample["tgt"], EOS][: max_length - len(prompt)]
    return {
        "input_ids": (prompt + response, PAD),
        "attention_mask": ([1] * len(prompt + response), 0),
        "labels": ([-100] * len(prompt) + response, -100),
    }


def build_masked_rows(sample, max_length):
    ids = sample["input_ids"][:max_length]
    mask = sample["loss_mask"][:max_length]
    labels = [i if m else -100 for i, m in zip(ids, mask, strict=True)]
    rows = {
        "input_ids": (ids, PAD),
        "attention_mask": ([1] * len(ids), 0),
        "labels": (labels, -100),
    }
    return rows if any(mask[1:]) else None


def build_fields_rows(sample, max_length):
    frames = sample["frames"][:max_length].tolist()
    tgt = wrap_and_truncate(sample["tgt"], max_length)
    lengths = {"frames_lengths": len(frames), "tgt_lengths": len(tgt)}
    return {"frames": (frames, [0, 0]), "tgt": (tgt, PAD), "label": sample["label"], **lengths}


def build_backwards_rows(sample, max_length):
    src, tgt = truncate_longest_first(sample["src"], sample["tgt"], max_length - 1)
    return {"ids": ([*tgt, SEP, *src], -1), "class": sample["label"]}


LAYOUTS = {
    build_seq2seq_rows: Seq2Seq,
    build_bi_encoder_rows: BiEncoder,
    build_pair_rows: lambda **options: Pair(template=TEMPLATE, **options),
    build_causal_rows: lambda **options: Causal("src", "tgt", separator=[SEP], **options),
    build_masked_rows: lambda **options: Causal(mask="loss_mask", **options),
    build_fields_rows: lambda **options: Fields(
        "frames", only=["frames", "tgt", "label"], **options
    ),
    build_backwards_rows: Backwards,
}


@pytest.fixture(scope="module")
def stored_samples(tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = []
    lengths = np.exp(rng.normal(2, 0.8, (400, 4))).clip(1, 50).astype(int)
    for src_length, tgt_length, id_count, frame_count in lengths:
        samples.append(
            {
                "src": rng.integers(10, 400, src_length).tolist(),
                "tgt": rng.integers(10, 400, tgt_length).tolist(),
                "input_ids": rng.integers(10, 70_000, id_count).tolist(),
                "loss_mask": (rng.random(id_count) < 0.3).astype(int).tolist(),
                "frames": rng.random((frame_count, 2), np.float32),
                "label": int(rng.integers(3)),
            }
        )
    texts = (
        {**sample, **{k: " ".join(map(str, sample[k])) for k in ("src", "tgt")}}
        for sample in samples
    )
    tokenizer = Tokenization(WORDS, bos_id=BOS)
    path = tmp_path_factory.mktemp("tasks")
    return write_samples(
        path, texts, tokenizer=tokenizer, block_samples=11, shard_bytes=9000
    ), samples


def assert_padded_batch(batch, rows, layout, options):
    for key, first in rows[0].items():
        values = batch[key].tolist()
        blank_count = len(values) - len(rows)
        if not isinstance(first, tuple):
            assert (
                values
                == [row[key] for row in rows] + [0 if "length" in key else -100] * blank_count
            )
            continue
        width = batch[key].shape[1]
        longest = max(len(row[key][0]) for row in rows)
        assert len(values) * width <= options.get("max_tokens", np.inf)
        if layout.shapes:
            widest = max(len(v[0]) for row in rows for v in row.values() if isinstance(v, tuple))
            assert width == min(shape for shape in layout.shapes if shape >= widest)
            max_height = options.get("max_tokens", 10**9) // width
            height = min(max_height, options.get("batch_size", max_height))
            assert len(values) == (len(rows) if isinstance(layout, BiEncoder) else height)
        else:
            min_width = options["max_length"] if layout.padding == "max_length" else longest
            assert (blank_count, width) == (0, min_width + -min_width % layout.pad_to_multiple_of)
        on_left = layout.padding_side == "left" and (type(layout), key) != (Seq2Seq, "labels")
        expected = []
        for ids in [row[key][0] for row in rows] + [[]] * blank_count:
            if on_left and isinstance(layout, Causal) and key == "labels" and ids:
                ids = [-100, *ids[1:]]
            padding = [first[1]] * (width - len(ids))
            expected.append(padding + ids if on_left else ids + padding)
        assert values == expected, key


def assert_packed_batch(batch, rows, layout, options):
    width = options["max_length"]
    height = min(options.get("max_tokens", 10**9) // width, options.get("batch_size", 10**9))
    keys = ("input_ids", "labels", "position_ids")
    assert set(batch) == {
        *keys,
        "use_cache",
        "seq_idx",
        *(f"{n}_{side}" for n in ("cu_seq_lens", "max_length") for side in "qk"),
    }
    assert {batch[key].shape for key in keys} == {(height, width)}
    packed_rows = [[]]
    for row in rows:
        ids = row["input_ids"][0]
        labels = [-100, *row["labels"][0][1:]]
        if len(packed_rows[-1]) + len(ids) > width:
            packed_rows.append([])
        packed_rows[-1] = packed_rows[-1] + list(zip(ids, labels, range(len(ids)), strict=True))
    packed_rows += [[]] * (height - len(packed_rows))
    expected = [
        cells + [(PAD, -100, n) for n in range(width - len(cells))] for cells in packed_rows
    ]
    assert np.array_equal(np.stack([batch[key] for key in keys], 2), expected)


def draw_options(rng, reference):
    options = {"window_bytes": rng.choice([20_000, 2**25]), "seed": int(rng.integers(99))}
    paddings = [{}, {"pad_to_multiple_of": 8}, {"padding_side": "left"}, {"padding": "max_length"}]
    paddings += [{"shapes": (16, 24, 40, 112)}]
    if reference in (build_causal_rows, build_masked_rows):
        paddings += [{"pack": True}] * 3
    padding = paddings[rng.integers(len(paddings))]
    if rng.random() < 0.5 or padding.keys() & {"padding", "pack"}:
        options["max_length"] = int(rng.choice([13, 30, 111]))
    sizes = [{"max_tokens": 112}, {"max_tokens": 500}, {"batch_size": 3}]
    sizes.append({"max_tokens": 300, "batch_size": 5})
    return LAYOUTS[reference](**padding), options | sizes[rng.integers(4)]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("reference", LAYOUTS)
def test_a_layout_keeps_every_guarantee_through_a_change_of_topology(
    stored_samples, reference, seed
):
    path, samples = stored_samples
    rng = np.random.default_rng([seed, list(LAYOUTS).index(reference)])
    layout, options = draw_options(rng, reference)
    expected = [reference(sample, options.get("max_length", 999)) for sample in samples]

    def read_ranks(rank_count, worker_count, state=None):
        for rank in range(rank_count):
            dataset = ShardDataset(path, layout=layout, rank=rank, world_size=rank_count, **options)
            dataset.set_epoch(seed % 3)
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
            assert dataset.num_dropped == expected.count(None)
            batches = simulate_workers(dataset, worker_count)
            assert state or len(batches) == len(dataset)
            yield batches

    rank_count = int(rng.choice([1, 2, 5]))
    worker_count = int(rng.integers(3))
    before = list(read_ranks(rank_count, worker_count))
    stop = int(rng.integers(1, len(before[0]) + 1))
    state = before[0][stop - 1].state
    assert list_indices(next(read_ranks(rank_count, worker_count, state))) == list_indices(
        before[0][stop:]
    )
    after = list(read_ranks(3, 2, state))
    assert len(set(map(len, after))) == 1
    seen = [b for batches in before for b in batches[:stop]] + [b for rest in after for b in rest]
    assert Counter(list_real_indices(seen)) == Counter(i for i, row in enumerate(expected) if row)
    for batch in seen:
        rows = [expected[index] for index in batch.indices]
        check = assert_packed_batch if getattr(layout, "pack", False) else assert_padded_batch
        check(batch, rows, layout, options)
        token_count = len(rows)
        if isinstance(layout, Seq2Seq | Causal):
            first_column = 1 if isinstance(layout, Causal) else 0
            token_count = (batch["labels"][:, first_column:] != -100).sum()
        assert batch.num_tokens == (0 if batch.is_filler else token_count)
