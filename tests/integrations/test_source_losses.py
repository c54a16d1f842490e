"""The training loss of each source of a mix, in batches that hold several sources."""

from itertools import pairwise

import pytest
import torch
from sentence_transformers.sentence_transformer.losses import CoSENTLoss, CosineSimilarityLoss

from shardstream import Mix, ShardDataset, Source
from tests.programs import trainer_parity as parity
from tests.support import write_samples

PADDED = {"batch_size": 7}
PACKED = {"batch_size": 2, "layout": {"pack": True}}
SOURCES = {"first": range(9), "second": range(9, parity.SAMPLE_COUNT)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    parity.write_inputs(directory)
    return directory


def open_mix(directory, task, one_source_per_batch=False, **options):
    path = directory / parity.LAYOUTS[task][0]
    sources = {name: Source(path, indices=indices) for name, indices in SOURCES.items()}
    mix = Mix(sources, one_source_per_batch=one_source_per_batch)
    return parity.open_dataset(directory, task, mix, **options)


def log_epoch(directory, task, dataset, **options):
    """Return a trainer whose weights have not changed, and its one log of a whole epoch."""
    steps = dict.fromkeys(["max_steps", "logging_steps"], len(dataset))
    trainer = parity.make_trainer(directory, task, dataset, learning_rate=0, **steps, **options)
    trainer.train()
    return trainer, trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("task", "dataset_options", "options"),
    [
        ("causal", PADDED, {}),
        ("causal", PACKED, {"label_smoothing_factor": 0.1}),
        ("seq2seq", PADDED, {"label_smoothing_factor": 0.1}),
        ("classifier", PADDED, {}),
        ("regressor", PADDED, {}),
        ("sft", PACKED, {}),
        ("sft", PADDED, {"loss_type": "dft"}),
        ("dpo", PADDED, {"loss_type": ["ipo", "hinge"]}),
        ("reward", PADDED, {}),
        ("kto", PADDED, {"loss_type": "apo_zero_unpaired"}),
        ("bi_encoder", PADDED, {"loss": CosineSimilarityLoss}),
        ("cross_encoder", PADDED, {}),
    ],
)
def test_source_loss_equals_its_evaluation(directory, task, dataset_options, options):
    dataset = open_mix(directory, task, **dataset_options)
    assert any(len(set(batch.sources)) > 1 for batch in dataset)
    dataset.set_epoch(0)
    trainer, log = log_epoch(directory, task, dataset, **options)
    expected = trainer.evaluate(dataset)
    for name in SOURCES:
        assert log[f"loss/{name}"] == pytest.approx(expected[f"eval_{name}_loss"], rel=1e-4)
    assert log["loss/first"] != pytest.approx(log["loss/second"], rel=1e-3)


def test_ranking_loss_of_a_source_has_the_negatives_of_the_whole_batch(directory):
    dataset = open_mix(directory, "bi_encoder", batch_size=parity.SAMPLE_COUNT)
    trainer, log = log_epoch(directory, "bi_encoder", dataset)
    anchors, positives = (
        trainer.model.encode([record[name] for record in parity.make_records()])
        for name in ("prompt", "chosen")
    )
    losses = -(20 * trainer.model.similarity(anchors, positives)).log_softmax(1).diagonal()
    for name, indices in SOURCES.items():
        assert log[f"loss/{name}"] == pytest.approx(float(losses[indices].mean()), rel=1e-4)


def test_kto_loss_of_a_source_has_the_kl_term_of_the_whole_batch(directory):
    dataset = open_mix(directory, "kto", batch_size=parity.SAMPLE_COUNT, bucket=False)
    _, log = log_epoch(directory, "kto", dataset, beta=0.5)
    assert log["kl"] > 0.01
    total = sum(log[f"loss/{name}"] * len(indices) for name, indices in SOURCES.items())
    assert total / parity.SAMPLE_COUNT == pytest.approx(log["loss"], rel=1e-5)
    assert log["loss/first"] != pytest.approx(log["loss/second"], rel=1e-3)


def compute_squared_logits(output, labels, num_items_in_batch):
    return torch.square(output.logits).mean()


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("causal", {"compute_loss_func": compute_squared_logits}),
        ("bi_encoder", {"loss": CoSENTLoss}),
    ],
)
@pytest.mark.parametrize("is_separate", [False, True])
def test_unknown_loss_is_logged_only_for_batches_of_one_source(
    directory, task, options, is_separate
):
    dataset = open_mix(directory, task, is_separate, **PADDED)
    _, log = log_epoch(directory, task, dataset, **options)
    assert ("loss/first" in log) == ("loss/second" in log) == is_separate


@pytest.mark.parametrize("task", ["causal", "sft"])
def test_source_loss_of_concatenated_documents_equals_that_of_each_piece(directory, tmp_path, task):
    sources = {}
    for index, name in enumerate(SOURCES):
        ids = [5 + position % (3 + index) for position in range(17)]
        sources[name] = write_samples(tmp_path / name, [{"input_ids": ids}] * 9)
    dataset = ShardDataset(Mix(sources), layout="concatenated", max_length=16, batch_size=3)
    pieces = {name: [] for name in SOURCES}
    for batch in dataset:
        bounds = pairwise(batch["cu_seq_lens_q"].tolist())
        for source, (start, stop) in zip(batch.sources, bounds, strict=False):
            pieces[dataset.sources[source]].append(batch["input_ids"].flatten()[None, start:stop])
    # A piece of one token has no label, like padding.
    assert any(ids.numel() == 1 for ids in pieces["first"] + pieces["second"])
    dataset.set_epoch(0)
    trainer, log = log_epoch(directory, task, dataset)
    for name, rows in pieces.items():
        logits = torch.cat([trainer.model(input_ids=ids).logits[0, :-1] for ids in rows])
        labels = torch.cat([ids[0, 1:] for ids in rows])
        expected = torch.nn.functional.cross_entropy(logits, labels).item()
        assert log[f"loss/{name}"] == pytest.approx(expected, rel=1e-4)
