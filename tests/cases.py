"""Seeded corpora and options for property tests, with the samples that a reader must yield."""

from dataclasses import dataclass

import numpy as np

from shardstream import Batch, Seq2Seq
from tests.support import get_item_indices, unpad_batch, write_samples

PAD, EOS = 1, 2


@dataclass
class Case:
    rng: np.random.Generator
    options: dict
    expected: dict  # by index: each sample that is kept, as it must arrive

    def draw_topology(self, rank_counts=(*(1, 1, 2, 2, 3, 4, 7) * 4, 16, 16, 64)):
        """Return the numbers of ranks and workers. Large ones are slow, so they are drawn less."""
        return int(self.rng.choice(rank_counts)), int(self.rng.integers(6))

    def check_steps(self, by_rank):
        """Check step counts, rows, the token budget, and that no filler was avoidable."""
        assert len({len(items) for items in by_rank}) == 1
        items = [item for items in by_rank for item in items]
        for item in items:
            assert get_item_indices(item)
            if isinstance(item, Batch):
                self._check_batch(item)
            else:
                assert {k: v.tolist() for k, v in item.items()} == self.expected[item.index]
        if any(item.is_filler for item in items):
            assert all(len(get_item_indices(item)) == 1 for item in items)

    def _check_batch(self, batch):
        rows = [self.expected[index] for index in get_item_indices(batch)]
        assert unpad_batch(batch) == rows
        assert len(rows) <= self.options.get("batch_size", len(rows))
        multiple = self.options["layout"].pad_to_multiple_of
        for key, side in (("input_ids", "src"), ("attention_mask", "src"), ("labels", "tgt")):
            width = -(-max(len(row[side]) for row in rows) // multiple) * multiple
            assert batch[key].shape == (len(rows), width)
            assert len(rows) * width <= self.options.get("max_tokens", np.inf)
        assert (batch["input_ids"][batch["attention_mask"] == 0] == PAD).all()
        assert batch.num_tokens == (0 if batch.is_filler else sum(len(r["tgt"]) for r in rows))


def make_random_case(path, seed):
    """Write a random corpus to `path`, and return its options and expected samples."""
    rng = np.random.default_rng(seed)
    count = int(rng.choice([1, 2, 3, rng.integers(4, 70), rng.integers(70, 300), 700, 1201]))
    lengths = [
        rng.integers(1, 40, (count, 2)),
        np.full((count, 2), 17),
        np.exp(rng.normal(2, 1, (count, 2))).clip(1, 150).astype(int),
        np.sort(rng.integers(1, 60, (count, 2)), axis=0),
        rng.choice([1, 90], (count, 2), p=[0.1, 0.9]),
    ][rng.integers(5)]
    vocabulary_size = rng.choice([200, 60_000, 10**6])
    pairs = [
        {
            "src": [*rng.integers(3, vocabulary_size, s - 1), EOS],
            "tgt": [*rng.integers(3, vocabulary_size, t - 1), EOS],
        }
        for s, t in lengths
    ]
    sizes = {"block_samples": rng.choice([3, 20, 2048]), "shard_bytes": rng.choice([2000, 10**8])}
    write_samples(path, pairs, pad_id=PAD, eos_id=EOS, **sizes)

    multiple = int(rng.choice([1, 1, 8]))
    options = {
        "seed": seed,
        "shuffle": rng.random() < 0.8,
        "window_bytes": rng.choice([1, 6000, 30_000, 2**25]),
        "step_multiple": rng.choice([1, 1, 1, 3]),
        "layout": Seq2Seq(pad_to_multiple_of=multiple),
    }
    expected, max_length = dict(enumerate(pairs)), lengths.max()
    if rng.random() < 0.3:
        max_length = options["max_length"] = max(2, int(np.median(lengths.max(1))))
        options["too_long"] = str(rng.choice(["drop", "truncate"]))
        expected = {
            i: {side: [*ids[:-1][: max_length - 1], EOS] for side, ids in pair.items()}
            for i, pair in expected.items()
            if options["too_long"] == "truncate" or lengths[i].max() <= max_length
        }
    mode = rng.choice(["tokens", "tokens", "tokens", "both", "rows", "rows", "samples"])
    if mode in ("tokens", "both"):
        options["max_tokens"] = int(
            -(-max_length // multiple) * multiple * rng.choice([1, 1.5, 4, 20])
        )
    if mode in ("rows", "both"):
        options["batch_size"] = int(rng.choice([1, 2, 5, 32]))
    return Case(rng, options, expected)
