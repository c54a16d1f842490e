"""DPO with stored reference log-probabilities."""

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from shardstream import (
    InputError,
    OptionError,
    Preference,
    ShardDataset,
    Source,
    Stream,
    Writer,
    add_fields,
    drop_fields,
)
from shardstream.integrations.trl import ShardDPOTrainer
from tests.processes import ROOT, run_torchrun
from tests.programs import stored_reference as program
from tests.programs import trainer_parity as parity
from tests.programs.stored_reference import NAMES, make_trainer, open_pairs

FILL = {"precompute_ref_log_probs": True}
KEEP = {"batch_size": 5, "layout": {"keep": NAMES}}


class InterruptError(Exception):
    pass


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored_reference")
    parity.write_inputs(directory)
    make_trainer(directory, open_pairs(program.copy_pairs(directory, directory / "filled")), **FILL)
    return directory


@pytest.fixture
def path(directory, tmp_path):
    return program.copy_pairs(directory, tmp_path / "pairs")


def read_values(path):
    samples = list(ShardDataset(path, shuffle=False))
    return {name: [float(sample[name]) for sample in samples] for name in NAMES}


def test_stored_values_equal_a_live_reference(directory, path, tmp_path):
    second = program.copy_pairs(directory, tmp_path / "second")
    program.check_parity(directory, path, second, program.PADDED, [True, False])


def test_two_processes_with_padding_free_batches(directory, path, tmp_path):
    second = program.copy_pairs(directory, tmp_path / "second")
    script = "tests/programs/stored_reference.py"
    run_torchrun(script, directory, path, second, env={"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ({}, {"model": "llama-reference"}),
        ({}, {"model": "llama-reference", "bf16": True}),
        ({}, {"ld_alpha": 0.5}),
        ({"max_length": 13}, FILL),
        ({"max_length": 11}, {}),
        ({"layout": {"max_prompt_length": 2}}, {}),
    ],
)
def test_stale_values_raise(directory, limits, options):
    dataset = open_pairs(directory / "filled", batch_size=5, **limits)
    with pytest.raises(InputError, match=r"reference model gives .* drop_fields"):
        make_trainer(directory, dataset, **options)


def test_bfloat16_rounding_is_not_stale(directory):
    options = {"bf16": True, "model_init_kwargs": {"dtype": torch.bfloat16}}
    assert make_trainer(directory, open_pairs(directory / "filled"), **options).ref_model is None


def test_second_round_raises_until_the_fields_are_dropped(directory, path, tmp_path):
    dataset = open_pairs(path)
    trainer = make_trainer(directory, dataset, max_steps=1, **FILL)
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    with pytest.raises(OptionError, match="initial policy is no longer available"):
        trainer.evaluate(open_pairs(path))
    with pytest.raises(InputError, match="another model"):
        make_trainer(directory, dataset, tmp_path / "tuned", **FILL)
    drop_fields(path, NAMES)
    trainer = make_trainer(directory, dataset, tmp_path / "tuned", **FILL)
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(np.log(2), abs=1e-5)


def test_values_of_another_model_need_ref_model_or_keep(directory):
    def train(dataset, has_ref_model):
        ref_model = LlamaForCausalLM.from_pretrained(directory / "llama") if has_ref_model else None
        trainer = make_trainer(
            directory, dataset, "llama-reference", ref_model=ref_model, max_steps=1
        )
        assert (trainer.ref_model is not None) == has_ref_model
        return parity.train(trainer)

    expected = train(open_pairs(directory / "preferences"), True)
    parity.assert_same_updates(train(open_pairs(directory / "filled"), True), expected)
    parity.assert_same_updates(train(open_pairs(directory / "filled", **KEEP), False), expected)


def test_interrupted_fill_continues_only_with_the_same_model(directory, path, monkeypatch):
    compute = ShardDPOTrainer.compute_ref_log_probs
    row_counts = []

    def compute_two_batches(self, model, inputs):
        if len(row_counts) == 2:
            raise InterruptError
        row_counts.append(len(inputs["input_ids"]))
        return compute(self, model, inputs)

    monkeypatch.setattr(ShardDPOTrainer, "compute_ref_log_probs", compute_two_batches)
    with pytest.raises(InterruptError):
        make_trainer(directory, open_pairs(path), **FILL)
    monkeypatch.undo()
    with pytest.raises(InputError, match="another model"):
        make_trainer(directory, open_pairs(path), "llama-reference", **FILL)
    make_trainer(directory, open_pairs(path), **FILL)
    for name, expected in read_values(directory / "filled").items():
        assert read_values(path)[name] == pytest.approx(expected, abs=1e-4)


def test_only_the_pairs_that_are_not_dropped_need_values(directory, path):
    limits = {"batch_size": 5, "too_long": "drop"}
    make_trainer(directory, open_pairs(path, **limits), **FILL)
    dataset = open_pairs(path, **limits)
    assert dataset.num_dropped
    metrics = make_trainer(directory, dataset).evaluate(dataset)
    assert metrics["eval_loss"] == pytest.approx(np.log(2), abs=1e-5)
    with pytest.raises(OptionError, match=f"{dataset.num_dropped} of 24 pairs lack"):
        make_trainer(directory, open_pairs(path))


@pytest.mark.parametrize("is_in_shards", [False, True])
def test_resume_from_a_run_with_a_live_reference(directory, path, tmp_path, is_in_shards):
    if is_in_shards:
        path = tmp_path / "written"
        values = read_values(directory / "filled")
        with Writer(path, tokenizer=parity.make_tokenizer(False)) as writer:
            for index, record in enumerate(parity.make_records()):
                texts = {name: record[name] for name in ("prompt", "chosen", "rejected")}
                writer.write(texts | {name: values[name][index] for name in NAMES})
    options = {"output_dir": str(tmp_path / "run"), "save_strategy": "steps", "save_steps": 1}
    with pytest.MonkeyPatch.context() as context:
        # Earlier releases ignored the fields in the shards.
        context.setattr("shardstream.integrations.trl.reference.find_stored_names", lambda *_: [])
        expected = parity.train(make_trainer(directory, open_pairs(path), **options))
    # The second run resumes from a checkpoint of the first.
    for step, fills in ((1, not is_in_shards), (2, False)):
        trainer = make_trainer(
            directory, open_pairs(path), precompute_ref_log_probs=fills, **options
        )
        assert trainer.ref_model is None
        checkpoint = str(tmp_path / f"run/checkpoint-{step}")
        logs = parity.train(trainer, resume_from_checkpoint=checkpoint)
        parity.assert_same_updates(logs, expected[step:], ["loss"])


def test_setups_that_contradict_stored_values_raise(directory, path):
    filled = directory / "filled"
    stream = Stream(ShardDataset(filled)).bucket(batch_size=5, layout=Preference()).endless(3)
    augmented = open_pairs(filled, batch_size=5, augment=lambda sample, rng: sample)
    for dataset, options, message in [
        (open_pairs(filled), {"sync_ref_model": True}, "sync_ref_model"),
        (open_pairs(filled), {"precompute_ref_batch_size": 2}, "precompute_ref_batch_size"),
        (open_pairs(filled), {"eval_dataset": open_pairs(path)}, "another dataset lacks them"),
        (open_pairs([filled, path]), {}, "24 of 24 pairs lack"),
        (open_pairs(filled, batch_size=5, layout={"keep": NAMES[:1]}), {}, "keep has only"),
        (open_pairs(sorted(path.glob("shard-*"))), FILL, "cannot add them"),
        (stream, {}, "in a Stream"),
        (augmented, {}, "augment"),
    ]:
        with pytest.raises(OptionError, match=message):
            make_trainer(directory, dataset, **options)
    omitted = open_pairs(Source(filled, fields=dict.fromkeys(NAMES)))
    assert make_trainer(directory, omitted, sync_ref_model=True).ref_model is not None


def test_value_that_is_not_finite_raises(directory, path):
    values = read_values(directory / "filled")
    values[NAMES[1]][7] = -np.inf
    add_fields(path, values)
    with pytest.raises(InputError, match="sample 7 has ref_rejected_logps=-inf"):
        make_trainer(directory, open_pairs(path))


def test_kto_rejects_stored_values(directory):
    add_fields(directory / "answers", {"ref_logps": np.zeros(parity.SAMPLE_COUNT)})
    dataset = parity.open_dataset(directory, "kto", batch_size=4, bucket=False)
    with pytest.raises(OptionError, match=r"cannot use the stored fields \['ref_logps'\]"):
        parity.make_trainer(directory, "kto", dataset)
