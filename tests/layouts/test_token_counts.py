"""`num_tokens` of packed causal batches, which is computed from lengths where possible."""

from dataclasses import dataclass

import pytest

from shardstream import Causal, ShardDataset
from tests.support import write_samples


@dataclass(frozen=True)
class IgnoreSevens(Causal):
    def collate(self, rows):
        batch = super().collate(rows)
        batch["labels"][batch["labels"] == 7] = -100
        return batch


@pytest.mark.parametrize(("layout_class", "expected_count"), [(Causal, 5), (IgnoreSevens, 3)])
@pytest.mark.parametrize("options", [{"pack": True}, {"padding_free": True}])
def test_num_tokens_counts_the_labels(tmp_path, layout_class, expected_count, options):
    path = write_samples(tmp_path / "data", [{"src": [7, 7, 8, 9]}, {"src": [5, 6, 7]}])
    [batch] = ShardDataset(path, layout=layout_class(**options), max_length=16, max_tokens=32)
    assert batch.num_tokens == (batch["labels"] != -100).sum() == expected_count
