"""The golden dataset whose fields are lists of texts."""

import json

from shardstream import BiEncoder, ShardDataset
from tests.processes import ROOT
from tests.read.test_drawn_negatives import collect_draws

PATH = ROOT / "tests/golden/v3/lists"


def test_the_draws_of_many_epochs_are_exactly_the_stored_texts():
    samples = list(map(json.loads, PATH.with_suffix(".jsonl").read_text().splitlines()))
    expected = {
        (index, name, tuple(text))
        for index, sample in enumerate(samples)
        for name, texts in (sample | {"src": [sample["src"]]}).items()
        for text in texts
        if sample["negative"]
    }
    dataset = ShardDataset(PATH, layout=BiEncoder(negative_count=3), batch_size=40)
    assert dataset.num_dropped == 10
    drawn = set()
    for _ in range(12):
        for index, texts in collect_draws(dataset).items():
            names = ["src", "tgt"] + ["negative"] * 3
            drawn.update(
                (index, name, tuple(text)) for name, text in zip(names, texts, strict=True)
            )
    assert drawn == expected
