"""Prepared models give padding-free batches the loss and the gradients of padded batches.

With a GPU, the comparisons also run on it in bfloat16, which uses the fused kernels.
"""

import copy
import inspect
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from shardstream import (
    BiEncoder,
    Causal,
    OptionError,
    Pair,
    Preference,
    Seq2Seq,
    ShardDataset,
    Stream,
    sum_response_log_probs,
)
from shardstream.integrations.model import kernels
from shardstream.integrations.transformers import prepare_model
from tests.support import write_samples

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
TOKEN_IDS = {"vocab_size": 40, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Large weights make attention matter. The positions are fewer than the tokens of a batch.
COMMON = {"intermediate_size": 16, "initializer_range": 0.2, "max_position_embeddings": 64}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 2, "num_heads": 2}
BART = {"d_model": 32, "max_position_embeddings": 64, "init_std": 0.2}
for stack in ("encoder", "decoder"):
    BART |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 16}
    BART[f"{stack}_layerdrop"] = 0.0
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
WINDOWED = {**GROUPED, "sliding_window": 5}
LAYER_TYPES = ["sliding_attention", "full_attention"]
SEQ2SEQ_FAMILIES = ["T5", "MT5", "Bart", "MBart", "Marian", "M2M100"]
ENCODERS = {
    "Bert": {},
    "Roberta": {},
    "XLMRoberta": {},
    "DistilBert": {"hidden_dim": 16},
    "ModernBert": {"local_attention": 6, "cls_token_id": 2, "sep_token_id": 1},
}
DECODERS = {
    "GPT2": {},
    "Llama": GROUPED,
    "Mistral": WINDOWED,
    "Qwen2": {**WINDOWED, "use_sliding_window": True, "layer_types": LAYER_TYPES},
    "Qwen3": GROUPED,
    "Gemma2": {**WINDOWED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "Gemma3Text": {**WINDOWED, "layer_types": LAYER_TYPES},
    "Phi3": {"sliding_window": 5},
    "GPTNeoX": {},
    "OPT": {"ffn_dim": 16, "word_embed_proj_dim": 32, "init_std": 0.2},
}


def make_model(family, model_class, **options):
    if family in ("T5", "MT5"):
        sizes = {**T5, "decoder_start_token_id": 0}
    elif family in SEQ2SEQ_FAMILIES:
        sizes = {**BART, "decoder_start_token_id": 1}
    else:
        sizes = SIZES | COMMON | (ENCODERS | DECODERS).get(family, {})
    config = getattr(transformers, f"{family}Config")(**TOKEN_IDS | sizes | options)
    torch.manual_seed(0)
    if family == "Gemma2":  # sdpa has no softcap
        return model_class.from_config(config, attn_implementation="eager").eval()
    return model_class.from_config(config).eval()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("padding_free_models")
    rng = np.random.default_rng(0)

    def draw_ids():
        # The pad id occurs in samples too, and RoBERTa and M2M100 skip it in their positions.
        ids = rng.choice([0, *range(3, 40)], rng.choice([1, 2, 5, 9, 17]))
        return [int(rng.integers(3, 40)), *ids.tolist()]

    pairs = [{"src": draw_ids(), "tgt": draw_ids(), "label": index % 3} for index in range(23)]
    write_samples(directory / "pairs", pairs, pad_id=0, eos_id=1)
    names = ("prompt", "chosen", "rejected")
    preferences = [{name: draw_ids() for name in names} for _ in range(9)]
    write_samples(directory / "preferences", preferences, pad_id=0, eos_id=1)
    return directory


def open_dataset(directory, layout_class, **options):
    name = "preferences" if layout_class is Preference else "pairs"
    if layout_class is Causal:
        options["drop_undesirable"] = False
    layout = layout_class(padding_free=True, **options)
    return ShardDataset(directory / name, layout=layout, max_tokens=160)


def move_batch(batch, device):
    return {
        key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()
    }


def split_samples(batch, key, sample_count, prefix=""):
    bounds = batch[f"{prefix}cu_seq_lens_q"][: sample_count + 1].tolist()
    return [batch[key].flatten()[start:end] for start, end in pairwise(bounds)]


def pad_batch(batch, sample_count):
    """Return the padded batch of the same samples."""
    ids = split_samples(batch, "input_ids", sample_count)
    padded = {"input_ids": pad_sequence(ids, True)}
    padded["attention_mask"] = pad_sequence([torch.ones_like(row) for row in ids], True)
    if "token_type_ids" in batch:
        types = split_samples(batch, "token_type_ids", sample_count)
        padded["token_type_ids"] = pad_sequence(types, True)
    if "sample_mask" in batch:
        padded["labels"] = batch["labels"][:sample_count]
    else:
        prefix = "decoder_" if "decoder_cu_seq_lens_q" in batch else ""
        labels = split_samples(batch, "labels", sample_count, prefix)
        padded["labels"] = pad_sequence(labels, True, -100)
    return padded


def compute_gradients(model, compute_loss, dtype=None):
    model.zero_grad()
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        loss = compute_loss(model)
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach().float(), torch.cat(gradients)


def assert_equal_training(model, stock_model, compute_loss, compute_stock_loss):
    """Compare with float32. On a GPU, allow a multiple of the stock model's bfloat16 error."""
    expected = compute_gradients(stock_model, compute_stock_loss)
    if model.device.type == "cpu":
        actual = compute_gradients(model, compute_loss)
        tolerance = 1e-5
    else:
        actual = compute_gradients(model, compute_loss, torch.bfloat16)
        _, rounded = compute_gradients(stock_model, compute_stock_loss, torch.bfloat16)
        tolerance = 0.01 + 3 * (rounded - expected[1]).norm() / expected[1].norm()
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() <= tolerance * reference.norm()


def check_first_and_last_batch(model, dataset, device, change_batch=lambda batch: None):
    stock_model = copy.deepcopy(model).to(device)
    prepare_model(model.to(device), dataset)
    batches = list(dataset)
    for batch in (batches[0], batches[-1]):
        inputs = move_batch(batch, device)
        change_batch(inputs)
        padded = pad_batch(inputs, len(batch.indices))
        assert_equal_training(
            model,
            stock_model,
            lambda model, inputs=inputs: model(**inputs).loss,
            lambda model, padded=padded: model(**padded).loss,
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", SEQ2SEQ_FAMILIES)
def test_encoder_decoders_equal_padded_batches(directory, family, device):
    model = make_model(family, AutoModelForSeq2SeqLM)
    check_first_and_last_batch(model, open_dataset(directory, Seq2Seq), device)


def test_t5_equals_padded_batches_in_the_block_kernel(directory, monkeypatch):
    # A GPU takes this kernel for a position bias with dropout.
    monkeypatch.setattr(kernels, "attend_by_length", kernels.attend_in_blocks)
    model = make_model("T5", AutoModelForSeq2SeqLM)
    check_first_and_last_batch(model, open_dataset(directory, Seq2Seq), "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_decoder_input_ids_of_the_layout_are_used(directory, device):
    dataset = open_dataset(directory, Seq2Seq, decoder_start_id=1)
    assert "decoder_input_ids" in next(iter(dataset))
    check_first_and_last_batch(make_model("Marian", AutoModelForSeq2SeqLM), dataset, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", DECODERS)
def test_decoders_equal_padded_batches(directory, family, device):
    model = make_model(family, AutoModelForCausalLM)
    check_first_and_last_batch(model, open_dataset(directory, Causal), device)
    # Without the adapter, a decoder gives the same result through a mask for the whole row.
    assert any("forward" in vars(module) for module in model.modules())


def test_the_load_balancing_loss_of_experts_skips_padding(directory):
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    model = make_model("Mixtral", AutoModelForCausalLM, **GROUPED, **options)
    check_first_and_last_batch(model, open_dataset(directory, Causal), "cpu")


@pytest.mark.parametrize(
    ("layout_class", "family", "model_class"),
    [(Seq2Seq, "Bart", AutoModelForSeq2SeqLM), (Causal, "GPT2", AutoModelForCausalLM)],
)
def test_padding_may_be_longer_than_the_positions_of_the_model(
    tmp_path, layout_class, family, model_class
):
    # A stream has no index, so its segments are bounded only by max_tokens.
    samples = [{"src": [5, 6], "tgt": [7, 8, 9]}] * 2
    dataset = ShardDataset(write_samples(tmp_path, samples, pad_id=0, eos_id=1))
    stream = Stream(dataset).bucket(160, layout=layout_class(padding_free=True))
    assert next(iter(stream))["position_ids"].max() >= 64
    model = make_model(family, model_class)
    prepare_model(model, stream)
    batch = next(iter(stream))
    torch.testing.assert_close(model(**batch).loss, model(**pad_batch(batch, 2)).loss)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_rows_equal_those_of_the_stock_model(directory, device):
    layout = Causal(pack=True, drop_undesirable=False)
    dataset = ShardDataset(directory / "pairs", layout=layout, max_length=48, batch_size=3)
    model = make_model("Mistral", AutoModelForCausalLM).to(device)
    stock_model = copy.deepcopy(model)
    prepare_model(model, dataset)
    assert "forward" in vars(model.model)
    batch = move_batch(next(iter(dataset)), device)

    def compute_loss(model):
        return model(**batch).loss

    assert_equal_training(model, stock_model, compute_loss, compute_loss)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["GPT2", "Llama", "Mistral", "Gemma2", "OPT"])
def test_a_shared_prompt_equals_two_padded_rows(directory, family, device):
    dataset = open_dataset(directory, Preference)
    model = make_model(family, AutoModelForCausalLM).to(device)
    stock_model = copy.deepcopy(model)
    prepare_model(model, dataset)
    original = next(iter(dataset))
    batch = move_batch(original, device)

    def compute_loss(model):
        chosen, rejected = sum_response_log_probs(model(**batch).logits, batch)
        return -(chosen + 2 * rejected).sum()

    def compute_stock_loss(model):
        ids = batch["input_ids"][0]
        loss = 0
        for index in range(len(original.indices)):
            start, end = batch["cu_seq_lens_q"][index : index + 2]
            prompt_end = batch["prompt_ends"][index]
            chosen_end = batch["chosen_ends"][index]
            for weight, response in ((1, ids[prompt_end:chosen_end]), (2, ids[chosen_end:end])):
                logits = model(torch.cat([ids[start:prompt_end], response])[None]).logits[0]
                logits = logits[-len(response) - 1 : -1].float()
                loss += weight * torch.nn.functional.cross_entropy(logits, response) * len(response)
        return loss

    assert_equal_training(model, stock_model, compute_loss, compute_stock_loss)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ENCODERS),
        ("ModernBert", {"classifier_pooling": "mean"}),
        ("Llama", {}),
        ("Llama", {"pad_token_id": 0, "num_labels": 1}),
        ("Bert", {"num_labels": 1}),
        ("Bert", {"problem_type": "multi_label_classification"}),
    ],
)
def test_classifiers_equal_padded_batches(directory, family, options, device):
    model = make_model(family, AutoModelForSequenceClassification, **{"num_labels": 3} | options)

    def change_labels(batch):
        if family != "Bert":
            batch.pop("token_type_ids", None)
        if "num_labels" in options:
            batch["labels"] = batch["labels"].float()
        if "problem_type" in options:
            batch["labels"] = torch.nn.functional.one_hot(batch["labels"] % 3, 3).float()

    check_first_and_last_batch(model, open_dataset(directory, Pair), device, change_labels)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "ModernBert", "Qwen3"])
def test_bare_encoders_give_the_hidden_states_of_single_texts(directory, family):
    dataset = open_dataset(directory, BiEncoder)
    model = make_model(family, AutoModel)
    prepare_model(model, dataset)
    batch = next(iter(dataset))
    side = {key[4:]: value for key, value in batch.items() if key.startswith("src_")}
    output = model(**side)
    texts = [model(ids[None]) for ids in split_samples(side, "input_ids", len(batch.indices))]
    expected = torch.cat([text.last_hidden_state for text in texts], 1)
    torch.testing.assert_close(output.last_hidden_state[:, : expected.shape[1]], expected)
    if "pooler_output" in output:
        expected = torch.cat([text.pooler_output for text in texts])
        torch.testing.assert_close(output.pooler_output[: len(texts)], expected)


def describe_modules(model):
    return [
        (sorted(vars(module)), len(module._forward_pre_hooks), module.training)
        for module in model.modules()
    ]


@pytest.mark.parametrize(
    ("family", "options", "layout_class", "message"),
    [
        ("MPNet", {}, Pair, "attention interface"),
        ("DebertaV2", {}, Pair, "attention interface"),
        ("Bloom", {}, Preference, "attention interface"),
        ("Bloom", {}, Causal, "see each other"),
        ("Mamba", {}, Causal, "see each other"),
        ("Lfm2", {"layer_types": ["conv", "full_attention"], **GROUPED}, Preference, "cannot take"),
        ("GptOss", {"num_local_experts": 4, **GROUPED}, Preference, "s_aux"),
        ("Roberta", {"is_decoder": True}, Preference, "each other|other outputs"),
        ("Bart", {}, Pair, "fails on a test batch"),
    ],
)
def test_unsupported_models_raise_and_stay_unchanged(
    directory, family, options, layout_class, message
):
    model_class = AutoModelForCausalLM
    if layout_class is Pair:
        model_class = AutoModelForSequenceClassification
    model = make_model(family, model_class, num_labels=3, **options).train()
    modules = describe_modules(model)
    config = model.config.to_dict()
    with pytest.raises(OptionError, match=message):
        prepare_model(model, open_dataset(directory, layout_class))
    assert describe_modules(model) == modules
    assert model.config.to_dict() == config


MODELS_BY_LAYOUT = [
    (Seq2Seq, "Marian", AutoModelForSeq2SeqLM),
    (Seq2Seq, "T5", AutoModelForSeq2SeqLM),
    (Pair, "Roberta", AutoModelForSequenceClassification),
    (Preference, "Llama", AutoModelForCausalLM),
]


@pytest.mark.parametrize(("layout_class", "family", "model_class"), MODELS_BY_LAYOUT)
def test_only_padding_free_batches_need_and_notice_preparation(
    directory, tmp_path, layout_class, family, model_class
):
    dataset = open_dataset(directory, layout_class)
    batch = next(iter(dataset))
    model = make_model(family, model_class, num_labels=3).train()
    stock_model = copy.deepcopy(model)
    with pytest.raises(OptionError, match="Call prepare_model"):
        model(**batch)

    rng_state = torch.get_rng_state()
    for _ in range(2):
        prepare_model(model, dataset)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert inspect.signature(model.forward) == inspect.signature(stock_model.forward)
    for name, saved_model in (("prepared", model), ("stock", stock_model)):
        saved_model.eval().save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "prepared" / path.name).read_bytes()

    ids = torch.tensor([[5, 6, 7], [0, 8, 9]])
    padded = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if model.can_generate():
        padded |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        actual = model.generate(**padded).logits
        torch.testing.assert_close(actual, stock_model.generate(**padded).logits, rtol=0, atol=0)
    else:
        assert torch.equal(model(**padded).logits, stock_model(**padded).logits)

    expected = model(**batch).logits
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.detach().zero_()  # a copy must not run the original's modules
    for model_copy in copies:
        assert torch.equal(model_copy(**batch).logits, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("layout_class", "family", "model_class"), MODELS_BY_LAYOUT)
def test_gradient_checkpointing_keeps_the_gradients_under_dropout(
    directory, layout_class, family, model_class, use_reentrant
):
    dataset = open_dataset(directory, layout_class)
    model = make_model(family, model_class, num_labels=3).train().to(DEVICES[-1])
    batch = move_batch(next(iter(dataset)), DEVICES[-1])
    prepare_model(model, dataset)

    def compute_loss(model):
        torch.manual_seed(0)
        return model(**batch).logits.square().mean()

    expected = compute_gradients(model, compute_loss)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(compute_gradients(model, compute_loss), expected)


@pytest.mark.parametrize(("layout_class", "family", "model_class"), MODELS_BY_LAYOUT)
def test_an_epoch_compiles_into_one_graph(directory, layout_class, family, model_class):
    dataset = open_dataset(directory, layout_class)
    model = make_model(family, model_class, num_labels=3)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=record_graph, fullgraph=True, dynamic=False)
    prepare_model(compiled, dataset)
    batches = list(dataset)
    outputs = [compiled(**batch).logits for batch in batches]
    assert len(graphs) == 1
    for batch, logits in zip(batches, outputs, strict=True):
        torch.testing.assert_close(logits, model(**batch).logits)


def test_an_adapter_survives_the_removal_of_accelerates_autocast(directory):
    from accelerate.utils import convert_outputs_to_fp32, extract_model_from_parallel

    dataset = open_dataset(directory, Seq2Seq)
    model = make_model("Marian", AutoModelForSeq2SeqLM)
    # These are the steps of Accelerator.prepare, whose own state is global to the process.
    model._original_forward = model.forward
    model.forward = convert_outputs_to_fp32(model.forward)
    prepare_model(model, dataset)
    batch = next(iter(dataset))
    expected = model(**batch).loss
    assert extract_model_from_parallel(model, keep_fp32_wrapper=False)(**batch).loss == expected


def test_only_a_prepared_model_skips_cudnn_attention(directory, monkeypatch):
    dataset = ShardDataset(directory / "pairs", max_tokens=160)
    batch = next(iter(dataset))
    models = [make_model("Marian", AutoModelForSeq2SeqLM) for _ in range(2)]
    prepare_model(models[0], dataset)
    attend = torch.nn.functional.scaled_dot_product_attention
    flags = []

    def record_flag(*arguments, **keywords):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_flag)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    for model, expected in zip(models, (False, True), strict=True):
        flags.clear()
        model(**batch)
        assert set(flags) == {expected}
