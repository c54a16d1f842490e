"""`compute_fields` and `collect_outputs`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from shardstream import (
    Causal,
    InputError,
    Loader,
    Mix,
    OptionError,
    Pair,
    Seq2Seq,
    ShardDataset,
    Source,
    collect_outputs,
    compute_fields,
    drop_fields,
)
from shardstream.write import field_results
from tests.processes import ROOT, run_torchrun
from tests.programs import compute_fields as program
from tests.support import list_indices, make_pairs, read_samples, write_samples

PAIR_TEMPLATE = [("A", 0), ("B", 1)]


@pytest.fixture
def path(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


class IndexScorer:
    """Scores a sample by its index, records the samples, and fails at step `failing_step`."""

    def __init__(self, failing_step=-1):
        self.steps = []
        self._failing_step = failing_step

    def __call__(self, batch):
        if len(self.steps) == self._failing_step:
            raise KeyboardInterrupt
        self.steps.append(batch.indices.tolist())
        return {"score": torch.from_numpy(batch.indices) / 4}

    @property
    def indices(self):
        return sorted(index for step in self.steps for index in step)


def read_scores(source):
    return [sample["score"] for sample in read_samples(source)]


def test_any_number_of_ranks_and_a_killed_run_store_the_same_values(tmp_path):
    def run_ranks(name, rank_count, kill_step=-1):
        script = "tests/programs/compute_fields.py"
        run_torchrun(script, tmp_path, name, kill_step, ranks=rank_count, check=kill_step < 0)
        logs = [json.loads(file.read_text()) for file in tmp_path.glob(f"{name}-*.log")]
        return [index for steps in logs for step in steps for index in step]

    pairs = make_pairs(1200)
    for name in ("one", "three", "resumed"):
        write_samples(tmp_path / name, pairs, block_samples=8, shard_bytes=30_000)
    write_samples(tmp_path / "tiny", pairs[:1])
    compute_fields(program.open_dataset(tmp_path / "one"), program.compute_values)
    assert sorted(run_ranks("three", 3)) == list(range(1200))
    killed_indices = run_ranks("killed", 3, kill_step=40)
    assert read_samples(tmp_path / "resumed") == pairs
    resumed_indices = run_ranks("resumed", 2)

    counts = Counter(killed_indices + resumed_indices)
    assert counts.keys() == set(range(1200))
    window_samples = program.WINDOW_BYTES / 80
    assert counts.total() - 1200 <= 3 * window_samples / 2 < len(killed_indices)
    expected = [
        {
            **pair,
            "score": float(np.float32(sum(pair["src"])) / len(pair["src"])),
            "hypothesis": pair["tgt"],
            "note": f"sample {index}",
        }
        for index, pair in enumerate(pairs)
    ]
    for name in ("one", "three", "resumed"):
        assert read_samples(tmp_path / name) == expected
    outputs = [{"index": index} for index in range(1200)]
    for name, rank_count in (("three", 3), ("resumed", 2)):
        for rank in range(rank_count):
            result = json.loads((tmp_path / f"{name}-{rank}.json").read_text())
            assert result["count"] == 1200
            assert result["outputs"] == result["replicated"] == outputs
            assert result["tiny"] == outputs[:1]
            assert result["tiny_count"] == (name == "three")
            # A failure on one rank reaches the others, which would otherwise wait.
            assert (result["error"] == "ZeroDivisionError") == (rank == rank_count - 1)
            assert result["error"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 200, "global_batches": 3},
        {"batch_size": 9, "drop_last": True},
        {"max_tokens": 200, "layout": Seq2Seq(shapes=(16, 64))},
        {"max_tokens": 300, "layout": Seq2Seq(padding_free=True)},
        {"max_tokens": 300, "layout": Pair(template=PAIR_TEMPLATE, padding_free=True)},
        {"max_tokens": 300, "max_length": 100, "layout": Causal(pack=True)},
    ],
)
def test_every_batch_shape_gives_each_sample_its_own_result(path, pairs, options):
    def get_first_ids(batch):
        ids = batch["input_ids"]
        if "cu_seq_lens_q" not in batch:
            return ids[:, 0]
        starts = batch["cu_seq_lens_q"][:-1].clamp(max=ids.numel() - 1)
        if getattr(options["layout"], "pack", False):
            # A packed row ends in a segment of padding.
            return [value for value in ids.ravel()[starts].tolist() if value][: len(batch.indices)]
        return ids[0, starts]

    dataset = ShardDataset(path, window_bytes=9000, **options)
    expected = [pair["src"][0] for pair in pairs]
    assert collect_outputs(dataset, get_first_ids) == expected
    assert compute_fields(dataset, lambda batch: {"score": get_first_ids(batch)}) == 503
    assert read_scores(path) == expected
    assert not list(path.glob("computed-*"))


def test_batches_of_a_fixed_size_stay_bucketed(corpus):
    def get_padding(batch):
        width = max(batch["input_ids"].shape[1], batch["labels"].shape[1])
        return width - torch.maximum(batch["attention_mask"].sum(1), (batch["labels"] > 0).sum(1))

    assert np.mean(collect_outputs(ShardDataset(corpus, batch_size=8), get_padding)) < 2


def test_a_loader_lends_its_transform_and_keeps_its_position(corpus):
    def open_loader():
        dataset = ShardDataset(corpus, max_tokens=200)
        return Loader(dataset, transform=lambda batch: {"ids": batch["input_ids"]})

    loader = open_loader()
    outputs = collect_outputs(loader, lambda batch: (batch["ids"][:, :1], list(batch.indices)))
    assert [index for _, index in outputs] == list(range(503))
    assert {ids.shape for ids, _ in outputs} == {(1,)}
    assert list_indices(loader) == list_indices(open_loader())


def test_only_samples_that_lack_the_field_are_computed(path, pairs, monkeypatch):
    def compute(source, names=None, **options):
        scorer = IndexScorer()
        count = compute_fields(ShardDataset(source, max_tokens=200, **options), scorer, names=names)
        assert count == len(scorer.indices)
        return scorer.indices

    # Small frames make the merge take several from each file.
    monkeypatch.setattr(field_results, "_FRAME_BYTES", 100)
    short = [i for i, pair in enumerate(pairs) if max(map(len, pair.values())) <= 9]
    assert compute(path, max_length=9, too_long="drop") == short
    assert read_scores(Source(path, indices=short)) == [index / 4 for index in short]
    with pytest.raises(InputError, match="has no value"):
        read_scores(path)
    assert compute(Source(path, indices=range(400, 450))) == sorted({*range(400, 450)} - {*short})
    assert len(compute(path, window_bytes=5000)) == 503 - len({*range(400, 450), *short})
    write_samples(path, pairs[:30], mode="append")
    assert compute(path) == list(range(503, 533))
    assert compute(path, names="score") == []
    assert compute_fields(ShardDataset(path, max_tokens=200), IndexScorer()) == 0
    assert read_scores(path) == [index / 4 for index in range(533)]


def test_a_new_field_is_computed_once_beside_an_incomplete_one(path):
    subset = ShardDataset(Source(path, indices=range(100)), max_tokens=200)
    compute_fields(subset, lambda batch: {"other": batch.indices})
    scorer = IndexScorer()
    assert compute_fields(ShardDataset(path, max_tokens=200), scorer) == 503
    assert scorer.indices == list(range(503))


def test_an_interrupted_run_repeats_nothing_unless_it_is_discarded(path, pairs, tmp_path):
    def interrupt(**options):
        scorer = IndexScorer(failing_step=5)
        with pytest.raises(KeyboardInterrupt):
            compute_fields(ShardDataset(path, max_tokens=200), scorer, **options)
        return scorer.indices

    done_indices = interrupt()
    assert read_samples(path) == pairs
    drop_fields(path, "score")
    assert interrupt() == done_indices
    write_samples(path, pairs[::-1], mode="overwrite")
    assert not list(path.glob("computed-*"))

    options = {"checkpoint_directory": tmp_path / "results"}
    done_indices = interrupt(**options)
    scorer = IndexScorer()
    compute_fields(ShardDataset(path, batch_size=7), scorer, **options)
    assert sorted(done_indices + scorer.indices) == list(range(503))
    assert read_scores(path) == [index / 4 for index in range(503)]


def test_generated_rows_become_a_target_with_its_own_special_tokens(tmp_path):
    # The tokenizer puts <s> (3) before a text and </s> (1) after it, and pads with 0.
    path = shutil.copytree(ROOT / "tests/golden/v2/text", tmp_path / "text")
    rows = torch.tensor([[1, 3, 7, 9, 1, 0], [0, 1, 0, 0, 0, 0], [0, 8, 8, 8, 8, 8]])
    compute_fields(
        ShardDataset(path, batch_size=2),
        lambda batch: {"hypothesis": rows[batch.indices], "raw": rows[batch.indices]},
        like={"raw": None},
    )
    samples = read_samples(Source(path, fields={"tgt": "hypothesis"}))
    assert [sample["tgt"] for sample in samples] == [[3, 7, 9, 1], [3, 1], [3, 8, 8, 8, 8, 8, 1]]
    assert [sample["raw"] for sample in samples] == rows.tolist()


def test_generated_rows_keep_an_eos_that_is_stored_in_the_ids(tmp_path):
    write_samples(tmp_path, [{"src": [5, 2], "tgt": [6, 2]}] * 3, pad_id=1)
    rows = torch.tensor([[2, 0, 7, 2, 1], [2, 9, 9, 9, 9], [2, 2, 1, 1, 1]])
    compute_fields(ShardDataset(tmp_path, batch_size=3), lambda batch: {"new": rows[batch.indices]})
    assert [row["new"] for row in read_samples(tmp_path)] == [[0, 7, 2], [9, 9, 9, 9, 2], [2]]


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda batch: batch.indices, InputError, "must return a dict"),
        (lambda batch: {"x": torch.tensor(1.0)}, InputError, "one value for each"),
        (lambda batch: {"x": batch["labels"].ravel()}, InputError, "rows, and the batch has"),
        (lambda batch: {"x": batch.indices[1:]}, InputError, "rows, and the batch has"),
        (lambda batch: {f"x{batch.indices[0]}": batch.indices}, InputError, "for every batch"),
        (lambda batch: {"tgt": batch["labels"]}, OptionError, "stored in the shards"),
        (lambda batch: {"x": batch["labels"] > 0}, InputError, "booleans"),
        (
            lambda batch: {"x": [None if index == 77 else 0.5 for index in batch.indices]},
            InputError,
            "'x' of sample 77 is None",
        ),
    ],
)
def test_an_invalid_result_raises_and_commits_nothing(path, pairs, function, error_type, message):
    with pytest.raises(error_type, match=message):
        compute_fields(ShardDataset(path, batch_size=50, shuffle=False), function)
    assert read_samples(path) == pairs


def test_a_dataset_without_one_result_for_each_sample_is_refused(path, corpus):
    split_options = {"layout": "causal", "max_length": 9, "too_long": "split"}
    for dataset, message in [
        (path, "takes a ShardDataset"),
        (ShardDataset(path), "needs batches"),
        (ShardDataset(Mix({"a": path, "b": corpus}), batch_size=9), "A Mix repeats"),
        (ShardDataset([path, corpus], batch_size=9), "to one dataset"),
        (ShardDataset(path, batch_size=9, **split_options), "for each piece"),
        (ShardDataset(path, batch_size=9, rank=0, world_size=2), "init_process_group"),
    ]:
        with pytest.raises(OptionError, match=message):
            compute_fields(dataset, IndexScorer())
