"""Whole epochs compile once, for plain PyTorch models that read only the documented keys."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid, scaled_dot_product_attention

from shardstream import (
    BiEncoder,
    Causal,
    Pair,
    Preference,
    Seq2Seq,
    ShardDataset,
    sum_response_log_probs,
)
from tests.support import make_pairs, write_samples

WIDTH = 8
VOCABULARY_SIZE = 1000


def get_segment_indices(batch, prefix):
    columns = torch.arange(batch[f"{prefix}input_ids"].numel())
    return torch.searchsorted(batch[f"{prefix}cu_seq_lens_q"], columns, right=True) - 1


class PlainModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.positions = nn.Embedding(256, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def encode(self, batch, prefix="", is_causal=False):
        # The slice makes the graph depend on max_length_q, as an attention kernel does.
        positions = self.positions.weight[: batch[f"{prefix}max_length_q"]]
        hidden = self.tokens(batch[f"{prefix}input_ids"])
        hidden = (hidden + positions[batch[f"{prefix}position_ids"]]).view(1, -1, WIDTH)
        segments = get_segment_indices(batch, prefix)
        mask = segments[:, None] == segments
        if is_causal:
            mask = mask.tril()
        if "chosen_ends" in batch:
            columns = torch.arange(len(segments))
            is_rejected = columns >= batch["chosen_ends"][segments]
            is_chosen = (columns >= batch["prompt_ends"][segments]) & ~is_rejected
            mask = mask & ~(is_rejected[:, None] & is_chosen)
        return scaled_dot_product_attention(hidden, hidden, hidden, mask)[0]

    def pool(self, batch, prefix=""):
        starts = batch[f"{prefix}cu_seq_lens_q"][: len(batch["sample_mask"])]
        hidden = self.encode(batch, prefix)
        return hidden[starts.clamp(max=len(hidden) - 1)]

    def compute_seq2seq_loss(self, **batch):
        source = self.encode(batch)
        target = self.encode(batch, "decoder_", is_causal=True)
        mask = get_segment_indices(batch, "decoder_")[:, None] == get_segment_indices(batch, "")
        hidden = target + scaled_dot_product_attention(target, source, source, mask)
        return cross_entropy(self.head(hidden), batch["labels"][0])

    def compute_causal_loss(self, **batch):
        logits = self.head(self.encode(batch, is_causal=True))
        return cross_entropy(logits[:-1], batch["labels"].flatten()[1:])

    def compute_pair_loss(self, **batch):
        return cross_entropy(self.head(self.pool(batch)), batch["labels"])

    def compute_contrastive_loss(self, **batch):
        is_used = batch["sample_mask"]
        scores = self.pool(batch, "src_") @ self.pool(batch, "tgt_").T
        targets = torch.arange(len(is_used)).where(is_used, -100)
        return cross_entropy(scores.masked_fill(~is_used, -torch.inf), targets)

    def compute_preference_loss(self, **batch):
        logits = self.head(self.encode(batch, is_causal=True))
        chosen, rejected = sum_response_log_probs(logits[None], batch)
        is_used = batch["sample_mask"]
        return -(logsigmoid(chosen - rejected) * is_used).sum() / is_used.sum()


CASES = {
    "seq2seq": (Seq2Seq(decoder_start_id=1, padding_free=True), "compute_seq2seq_loss"),
    "causal": (Causal(padding_free=True), "compute_causal_loss"),
    "packed": (Causal(pack=True), "compute_causal_loss"),
    "pair": (Pair(padding_free=True), "compute_pair_loss"),
    "bi_encoder": (BiEncoder(padding_free=True), "compute_contrastive_loss"),
    "preference": (Preference(padding_free=True), "compute_preference_loss"),
}


@pytest.mark.parametrize("case", CASES)
def test_epochs_of_all_ranks_compile_once(tmp_path, case):
    layout, method_name = CASES[case]
    samples = [pair | {"label": 2 + index % 3} for index, pair in enumerate(make_pairs(60))]
    if case == "preference":
        samples = [
            {"prompt": sample["src"], "chosen": sample["tgt"], "rejected": sample["tgt"][::2]}
            for sample in samples
        ]
    write_samples(tmp_path, samples)
    options = {"layout": layout, "max_tokens": 200, "max_length": 100}
    datasets = [ShardDataset(tmp_path, rank=rank, world_size=2, **options) for rank in range(2)]
    # With more ranks than samples, the last rank gets a filler.
    datasets.append(ShardDataset(tmp_path, rank=63, world_size=64, **options))
    batches = []
    for dataset in datasets:
        for epoch in range(2):
            dataset.set_epoch(epoch)
            batches += dataset
    assert batches[-1].is_filler
    assert len({len(batch.indices) for batch in batches}) > 2

    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compute_loss = getattr(PlainModel(), method_name)
    step = torch.compile(compute_loss, backend=record_graph, dynamic=False, fullgraph=True)
    losses = torch.stack([step(**batch) for batch in batches])
    assert len(graphs) == 1
    assert losses.isfinite().all()
