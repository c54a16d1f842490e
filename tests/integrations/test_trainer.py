from itertools import chain, islice
from types import SimpleNamespace

import pytest
import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from examples.tiny_model import tiny_t5
from shardstream import Mix, OptionError, ShardDataset, Source, StateError
from shardstream.integrations.transformers import ShardSeq2SeqTrainer, ShardTrainer
from tests.processes import run_torchrun
from tests.programs import trainer_results as program
from tests.support import list_indices, make_pairs, write_samples


def compute_summed_loss(model, pair):
    """Return one unpadded pair's loss, with mBART's shift: the last label comes first."""
    source, labels = torch.tensor([pair["src"]]), torch.tensor([pair["tgt"]])
    logits = model(input_ids=source, decoder_input_ids=labels.roll(1)).logits
    return torch.nn.functional.cross_entropy(
        logits[0], labels[0], reduction="sum", label_smoothing=program.SMOOTHING
    )


def compute_mean_loss(model, pairs):
    return sum(compute_summed_loss(model, p) for p in pairs) / sum(len(p["tgt"]) for p in pairs)


def test_two_ranks_train_and_evaluate_as_one_plain_loop_over_samples_does(tmp_path):
    train, valid = (
        make_pairs(41, max_length=20, min_length=2),
        make_pairs(23, 1, max_length=20, min_length=2),
    )
    paths = [
        write_samples(tmp_path / n, p, pad_id=1) for n, p in (("train", train), ("valid", valid))
    ]
    run_torchrun("tests/programs/trainer_results.py", *paths, tmp_path)
    results, model = torch.load(tmp_path / "results.pt"), program.make_tiny_mbart()

    ranks = [ShardDataset(paths[0], rank=r, world_size=2, **program.OPTIONS) for r in range(2)]
    steps = zip(*map(list_indices, ranks), strict=True)
    optimizer = torch.optim.SGD(model.parameters(), program.RATE)
    while update := list(islice(steps, program.ACCUMULATION)):
        compute_mean_loss(model, [train[i] for rows in chain(*update) for i in rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(results["weights"], model.state_dict(), rtol=1e-4, atol=1e-5)

    def strip_padding(rows):
        return [[i for i in row if i not in (1, -100)] for row in rows]

    model.eval()
    generated = [
        model.generate(torch.tensor([p["src"]]), max_new_tokens=program.NEW_TOKENS)[0].tolist()
        for p in valid
    ]
    assert len(set(map(tuple, generated))) > 3  # else their order would not be tested
    for loss, predictions, labels in (results["budget"], results["filler"]):
        assert loss == pytest.approx(compute_mean_loss(model, valid).item(), rel=1e-4)
        assert strip_padding(predictions) == strip_padding(generated)
        assert strip_padding(labels) == [p["tgt"] for p in valid]


def make_trainer(dataset, output_directory, **options):
    seen = []

    class RecordingTrainer(ShardSeq2SeqTrainer):
        def training_step(self, model, inputs, *arguments):
            seen.append(inputs.indices.tolist())
            return super().training_step(model, inputs, *arguments)

    options = {"num_train_epochs": 2, "save_steps": 1, "disable_tqdm": True, **options}
    args = Seq2SeqTrainingArguments(output_directory, use_cpu=True, **options)
    return RecordingTrainer(tiny_t5(999), args, train_dataset=dataset), seen


@pytest.mark.parametrize("limit", [{}, {"max_steps": 5}])
def test_trainer_resumes_from_every_checkpoint_under_accumulation(tmp_path, limit):
    path = write_samples(tmp_path / "data", make_pairs(50))
    options = {"gradient_accumulation_steps": 2, **limit}
    trainer, expected = make_trainer(ShardDataset(path, batch_size=10), tmp_path / "run", **options)
    trainer.train()
    assert len(expected) == (9 if limit else 10)
    options["save_strategy"] = "no"  # nothing reads the checkpoints of the resumed runs
    for step, batches in enumerate([2, 4, 5, 7], 1):
        resumed, seen = make_trainer(
            ShardDataset(path, batch_size=10), tmp_path / "again", **options
        )
        resumed.train(resume_from_checkpoint=str(tmp_path / f"run/checkpoint-{step}"))
        assert seen == expected[batches:]
        assert resumed.state.global_step == trainer.state.global_step


def test_a_checkpoint_from_other_options_raises_with_a_remedy(tmp_path):
    path = write_samples(tmp_path / "data", make_pairs(20))
    make_trainer(ShardDataset(path, batch_size=10), tmp_path, max_steps=1)[0].train()
    other = ShardDataset(path, batch_size=5)
    with pytest.raises(StateError, match=r"batch_size is 10 .* 5 here.*ignore_data_skip"):
        make_trainer(other, tmp_path)[0].train(resume_from_checkpoint=True)
    trainer, seen = make_trainer(other, tmp_path, ignore_data_skip=True)
    trainer.train(resume_from_checkpoint=True)
    assert sorted(chain(*seen[:4])) == list(range(20))


@pytest.mark.parametrize("options", [{}, {"batch_size": 2, "rank": 0, "world_size": 2}])
def test_a_dataset_that_does_not_fit_the_trainer_is_rejected(corpus, tmp_path, options):
    with pytest.raises(OptionError, match=r"max_tokens or batch_size|split 2 way"):
        make_trainer(ShardDataset(corpus, **options), tmp_path)[0].train()


def test_a_subclass_with_a_custom_loss_gets_the_same_weighting(tmp_path):
    class CustomLossTrainer(ShardSeq2SeqTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    path, losses = write_samples(tmp_path / "data", make_pairs(50)), []
    for trainer_class in (ShardSeq2SeqTrainer, CustomLossTrainer):
        options = {"gradient_accumulation_steps": 4, "max_steps": 1, "save_strategy": "no"}
        args = Seq2SeqTrainingArguments(tmp_path, use_cpu=True, **options)
        torch.manual_seed(0)
        trainer = trainer_class(
            tiny_t5(999), args, train_dataset=ShardDataset(path, max_tokens=200)
        )
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1])
    assert losses[0] < 10  # a mean over tokens, near log(999), and not a sum over batches


@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_context_and_sequence_parallelism_are_rejected(corpus, tmp_path, monkeypatch, size):
    trainer, _ = make_trainer(ShardDataset(corpus, batch_size=9), tmp_path)
    # Accelerate sets these up only on several GPUs.
    config = SimpleNamespace(**{"tp_size": 1, "cp_size": 1, "sp_size": 1, size: 2})
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", config)
    with pytest.raises(OptionError, match="without context and sequence parallelism"):
        trainer.get_train_dataloader()


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_data_parallel_over_several_gpus_raises(corpus, tmp_path, monkeypatch, method):
    dataset = ShardDataset(corpus, layout="packed", max_length=128, batch_size=2)
    trainer, trained_batches = make_trainer(dataset, tmp_path)
    trainer.eval_dataset = dataset
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(OptionError, match=r"n_gpu=2.*torchrun --nproc-per-node=2"):
        getattr(trainer, method)()
    assert not trained_batches


def test_state_is_saved_before_older_checkpoints_are_deleted(corpus, tmp_path, monkeypatch):
    def interrupt(**_):
        raise InterruptedError

    trainer, _ = make_trainer(ShardDataset(corpus, batch_size=9), tmp_path)
    monkeypatch.setattr("transformers.trainer.rotate_checkpoints", interrupt)
    with pytest.raises(InterruptedError):
        trainer.train()
    trainer.save_model(tmp_path / "final")
    assert [path.parent.name for path in tmp_path.glob("*/shardstream*")] == ["checkpoint-1"]


def test_evaluating_on_the_training_dataset_reads_every_sample(tmp_path):
    dataset = ShardDataset(write_samples(tmp_path / "data", make_pairs(50)), batch_size=10)
    trainer, _ = make_trainer(dataset, tmp_path, max_steps=3, save_strategy="no")
    trainer.train()
    assert len(trainer.predict(dataset).label_ids) == 50


def test_a_mix_is_evaluated_by_source(tmp_path):
    pairs = write_samples(tmp_path / "pairs", make_pairs(23))
    sources = {"forth": pairs, "back": Source(pairs, fields={"src": "tgt", "tgt": "src"})}
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    trainer = ShardTrainer(tiny_t5(999), arguments)
    mix = Mix(sources, weights={"forth": 9, "back": 1})
    metrics = trainer.evaluate(ShardDataset(mix, max_tokens=200))
    source_losses = [
        trainer.evaluate(ShardDataset(source, batch_size=5))["eval_loss"]
        for source in sources.values()
    ]
    mix_losses = [metrics[f"eval_{name}loss"] for name in ("forth_", "back_", "")]
    assert mix_losses == pytest.approx([*source_losses, sum(source_losses) / 2], rel=1e-5)
    assert len(trainer.predict(ShardDataset(mix, max_tokens=200)).label_ids["back"]) == 23
