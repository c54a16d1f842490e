"""Each attention backend against a loop over the segments. The fused ones need a GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from shardstream.integrations.model import kernels
from shardstream.integrations.model.kernels import AttentionCall
from shardstream.integrations.model.segments import Segments, split_shared_prompts

HAS_GPU = torch.cuda.is_available()
CASES = {
    "bidirectional": {},
    "causal": {"is_causal": True},
    "local": {"window": 4},
    "sliding": {"is_causal": True, "window": 4},
    "cross": {},
    "cross_softcap": {"softcap": 1.5},
    "shared": {"is_causal": True},
    "shared_sliding": {"is_causal": True, "window": 4},
    "softcap": {"is_causal": True, "softcap": 1.5},
    "shared_softcap": {"is_causal": True, "softcap": 1.5, "window": 9},
    "bias": {},
    "causal_bias": {"is_causal": True},
}
FLASH_CASES = [case for case in CASES if "bias" not in case and "softcap" not in case]
FLEX_CASES = [case for case in CASES if case not in FLASH_CASES and "cross" not in case]


def draw_segments(rng, choices, device):
    lengths = rng.choice(choices, 40)
    bounds = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=device)
    return Segments(bounds, max(choices), 1, int(lengths.sum()))


def make_inputs(case, seed=0, device="cpu"):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    call = AttentionCall(draw_segments(rng, [0, 1, 2, 7, 33], device), scale=0.3, **CASES[case])
    if "cross" in case:
        call = call._replace(source=draw_segments(rng, [0, 1, 20, 21], device))
    if "shared" in case:
        bounds = call.queries.bounds
        splits = [bounds[:-1] + bounds.diff() * part // 3 for part in (1, 2)]
        call = call._replace(shared_prompts=split_shared_prompts(call.queries, *splits))
    shapes = [(call.queries.token_count, 4, 16), *[(call.keys.token_count, 2, 16)] * 2, (4, 2000)]
    return call, [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def add_bias(call, bias_by_distance):
    shape = kernels.compute_block_shape(call)
    keys = torch.arange(shape.key_count) - shape.key_offset
    distances = keys - torch.arange(shape.query_count)[:, None]
    return call._replace(bias=bias_by_distance[None][:, :, distances])


def attend_to_segment(query, key, value, call, bias_by_distance=None):
    """The last query is at the position of the last key."""
    key = key.repeat_interleave(2, 1)
    value = value.repeat_interleave(2, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * call.scale
    distances = torch.arange(-len(key), 0) - torch.arange(-len(query), 0)[:, None]
    distances = distances.to(query.device)
    if call.softcap:
        scores = (scores / call.softcap).tanh() * call.softcap
    if bias_by_distance is not None:
        scores = scores + bias_by_distance[:, distances]
    if call.is_causal:
        scores = scores.masked_fill(distances > 0, -torch.inf)
    if call.window:
        scores = scores.masked_fill(distances.abs() >= call.window, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value)


def attend_in_loop(query, key, value, call, bias_by_distance=None):
    outputs = []
    for index in range(len(call.queries.bounds) - 1):
        queries = list(range(*call.queries.bounds[index : index + 2]))
        parts = [(queries, list(range(*call.keys.bounds[index : index + 2])))]
        if call.shared_prompts:
            prompt = [i for i in queries if i < call.shared_prompts.prompt_ends[index]]
            rejected = [i for i in queries if i >= call.shared_prompts.chosen_ends[index]]
            first = queries[: len(queries) - len(rejected)]
            parts = [(first, first), (rejected, prompt + rejected)]
        for rows, keys in parts:
            arguments = (query[rows], key[keys], value[keys], call, bias_by_distance)
            outputs.append(attend_to_segment(*arguments))
    return torch.cat(outputs)


def check_backend(attend, case, seed=0, device="cpu", has_gradients=True):
    call, inputs = make_inputs(case, seed, device)
    bias_by_distance = None
    if "bias" in case:
        bias_by_distance = inputs[3]
    else:
        inputs.pop()
    expected = attend_in_loop(*inputs[:3], call, bias_by_distance)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.set_grad_enabled(has_gradients):
        if "bias" in case:
            call = add_bias(call, bias_by_distance)
        states = [tensor.to(dtype) * 1 for tensor in inputs[:3]]
        actual = attend(*states, call).float()
    pairs = [(actual, expected)]
    if has_gradients:
        weights = torch.randn_like(expected)
        gradients = [torch.autograd.grad(output, inputs, weights) for output in (actual, expected)]
        pairs += zip(*gradients, strict=True)
    tolerance = 1e-5 if device == "cpu" else 0.02
    for value, reference in pairs:
        assert (value - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
@pytest.mark.parametrize("case", CASES)
def test_blocks_equal_a_loop(case, device):
    for seed in range(2):
        check_backend(kernels.attend_in_blocks, case, seed, device)


@pytest.mark.parametrize("case", CASES)
def test_length_classes_equal_a_loop(case):
    for seed in range(2):
        check_backend(kernels.attend_by_length, case, seed)


@pytest.mark.parametrize("case", FLASH_CASES)
def test_flash_equals_a_loop(case, monkeypatch):
    if HAS_GPU:
        check_backend(kernels.attend_with_flash, case, device="cuda")
        return

    # The kernel has no CPU version, so this checks the bounds, keys and window that it is given.
    def run_varlen(query, key, value, *bounds, scale, window_size, enable_gqa):
        queries = Segments(bounds[0], bounds[2], 1, len(query))
        keys = Segments(bounds[1], bounds[3], 1, len(key))
        assert all(side.bounds.diff().max() <= side.max_length for side in (queries, keys))
        left, right = window_size
        assert right in (0, left)
        call = AttentionCall(queries, keys, is_causal=right == 0, scale=scale, window=left + 1)
        return attend_in_loop(query, key, value, call)

    monkeypatch.setattr(kernels, "varlen_attn", run_varlen)
    check_backend(kernels.attend_with_flash, case)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("case", FLEX_CASES if HAS_GPU else ["shared_softcap", "bias"])
def test_flex_equals_a_loop(case):
    if HAS_GPU:
        torch.compiler.reset()
        attend = torch.compile(kernels.attend_with_flex, fullgraph=True, dynamic=False)
        check_backend(attend, case, device="cuda")
    else:  # flex attention has no backward pass on the CPU
        check_backend(kernels.attend_with_flex, case, has_gradients=False)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_compiled_cross_attention_with_a_softcap_equals_a_loop(monkeypatch):
    # T5Gemma has such layers. The patches select the backend of a compiled step on a GPU.
    monkeypatch.setattr(kernels, "_has_fused_kernels", lambda query, value: True)
    for name in ("is_compiling", "is_dynamo_compiling"):
        monkeypatch.setattr(torch.compiler, name, lambda: True)
    check_backend(kernels.compute_attention, "cross_softcap", has_gradients=False)


@pytest.mark.parametrize("case", ["bidirectional", "shared", "cross", "softcap", "bias"])
def test_dropout_removes_weights_and_keeps_their_mean(case):
    device = "cuda" if HAS_GPU else "cpu"
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    call, (query, key, value, bias_by_distance) = make_inputs(case, device=device)
    if case == "bias":
        call = add_bias(call, bias_by_distance)
    # With these values, each output is the sum of its attention weights.
    states = (query.to(dtype), key.to(dtype), torch.ones_like(value, dtype=dtype))
    attend = partial(kernels.compute_attention, *states)
    has_keys = attend(call) > 0.5
    sums = attend(call._replace(dropout=0.25))[has_keys].float()
    assert sums.std() > 0.1
    assert sums.mean().item() == pytest.approx(1, abs=0.04)
