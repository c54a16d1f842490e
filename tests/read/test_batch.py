import re

import pytest
import torch
from torch.utils import _pytree as pytree

from shardstream import Batch, ShardDataset
from tests.processes import ROOT


def test_a_batch_is_a_pytree_node_that_keeps_its_attributes(corpus):
    first, second, *_ = ShardDataset(corpus, batch_size=4)
    assert [leaf.shape for leaf in pytree.tree_leaves(first)] == [v.shape for v in first.values()]
    doubled = pytree.tree_map(lambda tensor: 2 * tensor, first)
    assert (type(doubled), doubled.state, doubled.num_tokens) == (
        Batch,
        first.state,
        first.num_tokens,
    )
    assert torch.equal(doubled["labels"], 2 * first["labels"])
    assert pytree.tree_structure(first) == pytree.tree_structure(second)
    assert list(
        pytree.treespec_loads(pytree.treespec_dumps(pytree.tree_structure(first))).unflatten("abc")
    ) == list(first)


def compute_loss(input_ids, attention_mask, labels):
    return (input_ids * attention_mask).sum() + labels.sum()


@pytest.mark.parametrize(
    "step",
    [
        lambda batch: compute_loss(**batch) * batch.num_tokens,
        lambda batch: compute_loss(**{key: value + 1 for key, value in batch.items()}),
        lambda batch: compute_loss(**batch.to("cpu")),
        lambda batch: compute_loss(**pytree.tree_map(torch.abs, batch)),
    ],
)
def test_a_step_that_takes_a_batch_compiles_as_one_graph(corpus, step):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for batch in ShardDataset(corpus, batch_size=20):  # more than the compiler's limit of variants
        assert compiled(batch) == step(batch)


def test_only_integrations_use_other_libraries_private_names():
    private = r"torch[\w.]*\._[a-z]|import _[a-z]|_getframe|f_back|\b_worker_info"
    files = set((ROOT / "shardstream").rglob("*.py"))
    matches = [file for file in files if re.search(private, file.read_text())]
    package_names = {file.relative_to(ROOT / "shardstream").parts[0] for file in matches}
    assert package_names == {"integrations"}
    assert not [file for file in files if re.search(r"\b_worker_info", file.read_text())]
