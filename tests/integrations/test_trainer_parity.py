"""The reward, KTO and cross-encoder trainers, against their base classes."""

import pytest
from sentence_transformers import CrossEncoderTrainer
from sentence_transformers.cross_encoder.losses import MultipleNegativesRankingLoss
from trl import KTOTrainer, RewardTrainer

from shardstream import OptionError, Source
from shardstream.integrations.transformers import ShardTrainerMixin
from tests.processes import ROOT, run_torchrun
from tests.programs import trainer_parity as parity


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parity")
    parity.write_inputs(directory)
    return directory


@pytest.mark.parametrize(("task", "options"), parity.CASES)
def test_loss_gradients_and_metrics_equal_the_base_trainer(directory, task, options):
    logs = parity.check_parity(directory, task, options)
    if "undesirable_weight" in options:
        assert any(log["kl"] > 0.01 for log in logs)


def test_two_processes_equal_the_base_trainer_and_resume_exactly(directory):
    parity.write_retrieval_input(directory)
    script = "tests/programs/trainer_parity.py"
    env = {"PYTHONPATH": str(ROOT)}
    killed = run_torchrun(script, directory, "start", env=env, check=False)
    assert "SIGKILL" in killed.stderr, killed.stdout + killed.stderr
    run_torchrun(script, directory, "resume", env=env)


@pytest.mark.parametrize("task", ["reward", "cross_encoder"])
def test_unequal_batches_and_fillers_equal_one_batch_of_the_base_trainer(directory, task):
    indices = list(range(7))
    expected = parity.train(parity.make_base_trainer(directory, task, [indices], max_steps=1))
    source = Source(directory / parity.LAYOUTS[task][0], indices=indices)
    for limit in ({"batch_size": 5}, {"batch_size": 1, "step_multiple": 9}):
        dataset = parity.open_dataset(directory, task, source, **limit)
        options = {"max_steps": 1, "gradient_accumulation_steps": len(dataset)}
        actual = parity.train(parity.make_trainer(directory, task, dataset, **options))
        parity.assert_same_updates(actual, expected)


@pytest.mark.parametrize(
    ("task", "base_class"),
    [("reward", RewardTrainer), ("kto", KTOTrainer), ("cross_encoder", CrossEncoderTrainer)],
)
def test_mixin_adapts_a_subclass_of_a_library_trainer(directory, task, base_class):
    class ScaledTrainer(base_class):
        def compute_loss(self, *arguments, **keywords):
            return 2 * super().compute_loss(*arguments, **keywords)

    class MixedTrainer(ShardTrainerMixin, ScaledTrainer):
        pass

    def train_once(trainer_class):
        dataset = parity.open_dataset(directory, task, batch_size=5, bucket=False)
        return parity.train(
            parity.make_trainer(directory, task, dataset, trainer_class, max_steps=1)
        )[0]

    assert train_once(MixedTrainer)["loss"] == pytest.approx(2 * train_once(None)["loss"])


@pytest.mark.parametrize(
    ("task", "dataset_options", "options", "message"),
    [
        ("kto", {"bucket": None}, {}, "similar length"),
        ("kto", {"batch_size": 1}, {}, "must hold two samples"),
        ("kto", {"layout": {"keep": []}}, {}, "needs the label"),
        ("reward", {"layout": {"keep": []}}, {}, "'margin', which the loss would ignore"),
        ("cross_encoder", {"max_length": None}, {}, "max_seq_length=512"),
        ("cross_encoder", {"layout": {"label": None}}, {}, "with a label"),
        ("cross_encoder", {}, {"loss": MultipleNegativesRankingLoss}, "into new pairs"),
    ],
)
def test_setup_with_a_wrong_loss_raises(directory, task, dataset_options, options, message):
    dataset_options = {"batch_size": 4, "bucket": False} | dataset_options
    dataset = parity.open_dataset(directory, task, **dataset_options)
    with pytest.raises(OptionError, match=message):
        parity.make_trainer(directory, task, dataset, **options).train()
