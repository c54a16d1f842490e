"""`sum_response_log_probs` against a loop over the tokens of each response."""

import pytest
import torch

from shardstream import OptionError, Preference, ShardDataset, sum_response_log_probs
from tests.support import write_samples

SAMPLES = [
    {"prompt": [1, 2, 3], "chosen": [4, 5], "rejected": [6]},
    {"prompt": [], "chosen": [7, 8, 9], "rejected": [3, 2]},
    {"prompt": [5], "chosen": [1], "rejected": [9, 8, 7, 6, 5]},
]
LAYOUTS = [Preference(), Preference(padding_side="left"), Preference(padding_free=True)]


def sum_bigram_log_probs(table, prompt, response):
    ids = prompt + response
    log_probs = table.log_softmax(-1)
    return sum(
        log_probs[ids[index - 1], ids[index]] for index in range(max(len(prompt), 1), len(ids))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sums_and_gradients_equal_those_of_a_loop_over_tokens(tmp_path, layout):
    table = torch.randn(10, 10, generator=torch.Generator().manual_seed(0), requires_grad=True)
    [batch] = ShardDataset(write_samples(tmp_path, SAMPLES), layout=layout, max_tokens=64)
    sums = torch.stack(sum_response_log_probs(table[batch["input_ids"]], batch), 1)
    samples = [SAMPLES[index] for index in batch.indices]
    expected_sums = [
        sum_bigram_log_probs(table, sample["prompt"], sample[side])
        for sample in samples
        for side in ("chosen", "rejected")
    ]
    expected = torch.stack(expected_sums).view(-1, 2)
    torch.testing.assert_close(sums[: len(samples)], expected)
    assert not sums[len(samples) :].any()
    torch.testing.assert_close(
        torch.autograd.grad(sums.square().sum(), table),
        torch.autograd.grad(expected.square().sum(), table),
    )


def test_shifted_logits_and_other_layouts_raise(tmp_path):
    [batch] = ShardDataset(write_samples(tmp_path, SAMPLES), layout="preference", max_tokens=64)
    logits = torch.zeros(*batch["input_ids"].shape, 10)
    with pytest.raises(OptionError, match="unshifted"):
        sum_response_log_probs(logits[:, :-1], batch)
    with pytest.raises(OptionError, match="preference"):
        sum_response_log_probs(logits, {"input_ids": batch["input_ids"]})
