"""Every trainer on padding-free batches, against the same samples in padded batches."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers.sentence_transformer import losses

from shardstream import Mix, OptionError, Source
from shardstream.integrations.transformers import prepare_model
from shardstream.integrations.trl import ShardSFTTrainer
from tests.programs import trainer_parity as parity

PADDING_FREE = {"max_tokens": 100, "layout": {"padding_free": True}}
DPO_LOSSES = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"]
DPO_LOSSES += ["apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("padding_free")
    parity.write_inputs(directory)
    return directory


def make_matryoshka_loss(model):
    return losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [16, 8])


def make_guided_loss(model):
    return losses.GISTEmbedLoss(model, type(model)(model.tokenizer.name_or_path), temperature=1)


def make_adaptive_loss(model):
    return losses.AdaptiveLayerLoss(model, losses.MultipleNegativesRankingLoss(model))


def compute_absolute_error(output, labels, num_items_in_batch):
    return (output.logits[:, 0] - labels).abs().mean()


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("causal", {"label_smoothing_factor": 0.1}),
        ("seq2seq", {"label_smoothing_factor": 0.1}),
        ("classifier", {}),
        ("regressor", {"compute_loss_func": compute_absolute_error}),
        ("sft", {"gradient_checkpointing": True}),
        ("dpo", {"loss_type": DPO_LOSSES, "label_smoothing": 0.1}),
        ("dpo", {"use_weighting": True, "ld_alpha": 0.5, "beta": 1000.0}),
        ("reward", {}),
        ("kto", {}),
        ("cross_encoder", {}),
        ("bi_encoder", {"loss": losses.CoSENTLoss}),
        ("bi_encoder", {"loss": make_matryoshka_loss}),
        ("bi_encoder", {"loss": make_guided_loss}),
    ],
)
def test_training_and_evaluation_equal_padded_batches(directory, task, options):
    options = options | {"max_steps": 1}
    # One batch, with unused rows and several segments of padding.
    source = Source(directory / parity.LAYOUTS[task][0], indices=range(7))
    limits = PADDING_FREE | {"max_tokens": 200, "shuffle": False}
    dataset = parity.open_dataset(directory, task, source, **limits)
    (batch,) = dataset
    if task == "kto":  # its loss depends on the order of the rows
        padded_trainer = parity.make_base_trainer(directory, task, [batch.indices], **options)
    else:
        padded = parity.open_dataset(directory, task, source, batch_size=7)
        padded_trainer = parity.make_trainer(directory, task, padded, **options)
    expected = parity.train(padded_trainer)
    trainer = parity.make_trainer(directory, task, dataset, **options)
    eval_loss = trainer.evaluate(dataset)["eval_loss"]
    parity.assert_same_updates(parity.train(trainer), expected)
    assert eval_loss == pytest.approx(expected[0]["loss"], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_load_balancing_loss_under_trl_skips_padding(directory, is_prepared):
    def train_experts(dataset):
        def make_expert_trainer(model, **keywords):
            sizes = transformers.AutoConfig.from_pretrained(model).to_diff_dict()
            del sizes["model_type"], sizes["architectures"]
            torch.manual_seed(0)
            config = transformers.MixtralConfig(**sizes, router_aux_loss_coef=1.0)
            experts = transformers.MixtralForCausalLM(config)
            if is_prepared:
                prepare_model(experts, dataset)
            tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            return ShardSFTTrainer(experts, processing_class=tokenizer, **keywords)

        trainer = parity.make_trainer(directory, "sft", dataset, make_expert_trainer, max_steps=1)
        return parity.train(trainer)

    source = Source(directory / parity.LAYOUTS["sft"][0], indices=range(7))
    dataset = parity.open_dataset(directory, "sft", source, **PADDING_FREE | {"max_tokens": 200})
    expected = train_experts(parity.open_dataset(directory, "sft", source, batch_size=7))
    parity.assert_same_updates(train_experts(dataset), expected, ["loss", "aux_loss"])


@pytest.mark.parametrize("task", ["seq2seq", "dpo", "bi_encoder"])
def test_an_epoch_of_a_mix_compiles_once_and_logs_each_source(directory, task, monkeypatch):
    graphs = []

    def record_graph(graph, inputs, **_):
        graphs.append(graph)
        return graph.forward

    compile_module = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda model, dynamic=None, **_: compile_module(
            model, backend=record_graph, dynamic=dynamic, fullgraph=True
        ),
    )
    torch.compiler.reset()
    path = directory / parity.LAYOUTS[task][0]
    mix = Mix({"a": Source(path, indices=range(9)), "b": Source(path, indices=range(9, 23))})
    dataset = parity.open_dataset(directory, task, mix, **PADDING_FREE | {"max_tokens": 48})
    assert len({len(batch.indices) for batch in dataset}) > 1
    options = {"torch_compile_mode": "reduce-overhead", "gradient_accumulation_steps": 2}
    trainer = parity.make_trainer(directory, task, dataset, max_steps=3, **options)
    logs = parity.train(trainer)
    assert all({"loss/a", "loss/b"} & log.keys() for log in logs)
    # One graph for each kind of call: each text column, or the policy and the reference.
    assert 1 <= len(graphs) <= {"dpo": 2, "bi_encoder": 2}.get(task, 1)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("seq2seq", {"predict_with_generate": True, "generation_max_length": 12}),
        ("regressor", {}),
    ],
)
def test_predictions_have_a_row_for_each_sample(directory, task, options):
    dataset = parity.open_dataset(directory, task, **PADDING_FREE)
    trainer = parity.make_trainer(directory, task, dataset, **options)
    trainer.train()
    actual = trainer.predict(dataset)
    expected = trainer.predict(parity.open_dataset(directory, task, batch_size=parity.SAMPLE_COUNT))
    assert len(actual.predictions) == parity.SAMPLE_COUNT
    np.testing.assert_allclose(actual.predictions, expected.predictions, atol=1e-5)
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize("loss", [losses.CachedMultipleNegativesRankingLoss, make_adaptive_loss])
def test_loss_that_needs_padded_batches_raises(directory, loss):
    dataset = parity.open_dataset(directory, "bi_encoder", **PADDING_FREE)
    with pytest.raises(OptionError, match="leave out padding_free"):
        parity.make_trainer(directory, "bi_encoder", dataset, loss=loss).train()
