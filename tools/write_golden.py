"""Write golden datasets and states in the current format: `python -m tools.write_golden DIRECTORY`.

Run it once for each format version, into a new directory under tests/golden. Never rewrite an
old one: it stands for what users have stored. `--added-fields` and `--lists` each write only the
dataset that has such fields, for a version that changes nothing else.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from shardstream import (
    Corpus,
    Loader,
    ShardDataset,
    Tokenization,
    Vocabulary,
    Writer,
    add_fields,
    drop_fields,
    learn_subwords,
)
from tools.golden_orders import write_orders

_WORDS = ["<pad>", "</s>", "<unk>", "<s>", "ein", "Haus", "Baum", "a", "house", "tree"]
_TEXTS = [("ein Haus", "a house"), ("ein Baum", "a tree"), ("Baum", "tree")]


def _build_tokenizer_json() -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": _WORDS[i], "special": True, **flags} for i in range(4)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "sep": ["</s>", 1], "cls": ["<s>", 3]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(_WORDS)},
            "unk_token": "<unk>",
        },
    }


def _make_sample(i: int) -> dict[str, Any]:
    return {
        "src": [3 + i * j for j in range(i % 7)] + [2],
        "tgt": [[200, 60_000, 2**20, 2**40][i // 10] + j for j in range(i % 5)] + [2],
        "label": i % 3 - 1,
        "score": i / 4,
        "note": "é" * (i % 3),
        "frames": [[i + j / 2, -j] for j in range(i % 4)],
    }


def _iterate_states(dataset: Path) -> Iterator[dict[str, Any]]:
    """Yield states after two topologies, each with what then remains for two workers."""
    sizes = ({"max_tokens": 14}, {"batch_size": 3, "step_multiple": 2}, {})
    for size, window_bytes, ranks in product(sizes, (3000, 2**25), (1, 4)):
        options = {**size, "window_bytes": window_bytes, "seed": 5, "rank": 0}
        state = None
        for world_size, workers, steps in ((3, 0, 1), (1, 2, 3), (ranks, 2, None)):
            options["world_size"] = world_size
            loader = Loader(ShardDataset(dataset, **options), num_workers=workers)
            loader.set_epoch(1)
            if state:
                loader.load_state_dict(state)
            items = list(islice(loader, steps))
            state = loader.state_dict() if steps else state
        remaining = [item.indices.tolist() if size else [item.index] for item in items]
        yield {"options": options, "state": state, "rest": remaining}


def write_added_fields(directory: Path) -> None:
    """Write a dataset with an added field of each kind, whose last samples lack `partial`."""
    path = directory / "added_fields"
    samples = [_make_sample(i) for i in range(40)]
    for mode, part in (("create", samples[:30]), ("append", samples[30:])):
        with Writer(path, mode=mode, pad_id=1, block_samples=6, shard_bytes=300) as writer:
            for sample in part:
                writer.write({"src": sample["src"]})
        values = {name: [sample[name] for sample in part] for name in part[0] if name != "src"}
        values["frames"] = [np.array(rows, "f4").reshape(-1, 2) for rows in values["frames"]]
        add_fields(path, values)
        if mode == "create":
            add_fields(path, {"partial": np.arange(30) / 3, "dropped": range(30)})
            drop_fields(path, "dropped")
    lines = "".join(json.dumps(sample) + "\n" for sample in samples)
    (directory / "added_fields.jsonl").write_text(lines)


def write_lists(directory: Path) -> None:
    """Write a dataset with lists of texts, which include empty lists and ids of each width."""
    samples = []
    for i in range(40):
        texts = [_make_sample(j)["tgt"] for j in range(max(i - 4, 0), i + 1)]
        samples.append(
            {
                "src": _make_sample(i)["src"],
                "tgt": texts[-1 - i % 2 :],
                "negative": texts[: (i + 1) % 4],
            }
        )
    for mode, part in (("create", samples[:30]), ("append", samples[30:])):
        path = directory / "lists"
        with Writer(path, mode=mode, pad_id=1, block_samples=6, shard_bytes=600) as writer:
            for sample in part:
                writer.write(sample)
    lines = "".join(json.dumps(sample) + "\n" for sample in samples)
    (directory / "lists.jsonl").write_text(lines)


def main(directory: Path) -> None:
    write_added_fields(directory)
    write_lists(directory)
    samples = [_make_sample(i) for i in range(40)]
    for mode, part in (("create", samples[:30]), ("append", samples[30:])):
        with Writer(
            directory / "encoded", mode=mode, pad_id=1, block_samples=6, shard_bytes=600
        ) as writer:
            for sample in part:
                writer.write({**sample, "frames": np.array(sample["frames"], "f4").reshape(-1, 2)})
    lines = "".join(json.dumps(sample) + "\n" for sample in samples)
    (directory / "encoded.jsonl").write_text(lines)
    states = ",\n".join(map(json.dumps, _iterate_states(directory / "encoded")))
    (directory / "states.json").write_text(f"[\n{states}\n]\n")
    write_orders(directory)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "tokenizer.json")
        file.write_text(json.dumps(_build_tokenizer_json()))
        with Writer(directory / "text", tokenizer=file) as writer:
            for src, tgt in _TEXTS:
                writer.write({"src": src, "tgt": tgt})
    vocabulary = Vocabulary(lowercase=True)
    vocabulary.extend(word.lower() for word in _WORDS[4:])
    vocabulary.extend(["yes", "no"], "labels")
    vocabulary.save(directory / "vocabulary.json")
    records = [{"src": src, "tgt": tgt, "same": "yes"} for src, tgt in _TEXTS]
    corpus = Corpus.records(records, label="same", labels=vocabulary["labels"])
    with tempfile.TemporaryDirectory() as scratch:
        learn_subwords(corpus, scratch, size=24)
        tokenizers = {"src": vocabulary, "tgt": Tokenization(Path(scratch, "tokenizer.model"))}
        with Writer(directory / "labelled", tokenizer=tokenizers, keep_text=["tgt"]) as writer:
            writer.write_all(corpus)


if __name__ == "__main__":
    writers = {"--added-fields": write_added_fields, "--lists": write_lists}
    for write in [writers[flag] for flag in sys.argv[2:]] or [main]:
        write(Path(sys.argv[1]))
