"""Writes each workload's real samples twice: as shards, and as the table that its peers take."""

import json
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from transformers import AutoTokenizer

from shardstream import Corpus, ShardDataset, Writer
from tools.bench import real
from tools.training_speed.workloads import get_workload

_PAIR_COUNT = 60_000
_TINY_PAIR_COUNT = 6000
_TINY_RECORD_COUNT = 600
# In a tiny model, the logits of a full vocabulary would take nearly all of the time.
_TINY_VOCABULARY_SIZE = 2000
# The preference file has 300 pairs. Copies make an epoch longer than a timed segment.
_PREFERENCE_COPIES = 12


def write_workload(name: str, data_directory: Path, directory: Path, is_tiny: bool) -> None:
    """Write `tokenizer`, `shards`, `table` and `token_counts.npy`, each sample's real tokens."""
    workload = get_workload(name, is_tiny)
    directory.mkdir()
    shards = directory / "shards"
    if name in ("seq2seq", "bi_encoder"):
        pair_count = _TINY_PAIR_COUNT if is_tiny else _PAIR_COUNT
        files = real.extract_text_files("multi", directory)
        texts = {side: files[side].read_text().split("\n")[:pair_count] for side in ("src", "tgt")}
        corpus: Any = datasets.Dataset.from_dict(texts)
        lines = texts["src"] + texts["tgt"]
    else:
        file = directory / "records.jsonl"
        records = _read_records(name, data_directory)
        if is_tiny:
            records = records[:_TINY_RECORD_COUNT]
        lines = [json.dumps(record) + "\n" for record in records]
        file.write_text("".join(lines))
        corpus = Corpus.records(file)
    tokenizer = AutoTokenizer.from_pretrained(workload.tokenizer)
    if is_tiny:
        tokenizer = tokenizer.train_new_from_iterator(lines[:300], _TINY_VOCABULARY_SIZE)
    tokenizer.save_pretrained(directory / "tokenizer")
    is_chat = name in ("sft", "dpo")
    with Writer(shards, tokenizer=directory / "tokenizer", chat=is_chat) as writer:
        writer.write_all(corpus)

    if name == "bi_encoder":
        # sentence-transformers tokenizes in its collator.
        table = corpus
        limits = {"truncation": True, "max_length": workload.max_length}
        token_counts = sum(
            np.array([len(ids) for ids in tokenizer(side, **limits).input_ids])
            for side in texts.values()
        )
    else:
        rows, token_counts = _read_rows(name, shards, workload.max_length)
        table = datasets.Dataset.from_list(rows)
    table.save_to_disk(directory / "table")
    np.save(directory / "token_counts.npy", token_counts)


def _read_records(name: str, data_directory: Path) -> list[Any]:
    if name == "dpo":
        file = data_directory / "llamafactory/dpo_en_demo.json"
        return json.loads(file.read_bytes()) * _PREFERENCE_COPIES
    files = sorted(data_directory.glob("gsm8k/*.jsonl"))
    pairs = [json.loads(line).values() for file in files for line in file.read_text().splitlines()]
    alpaca = json.loads((data_directory / "llamafactory/alpaca_en_demo.json").read_bytes())
    pairs += [(record["instruction"] + record["input"], record["output"]) for record in alpaca]
    return [
        {"messages": [{"role": "user", "content": user}, {"role": "assistant", "content": answer}]}
        for user, answer in pairs
    ]


def _read_rows(name: str, shards: Path, max_length: int) -> tuple[list[Any], np.ndarray]:
    """Return the truncated ids of each sample in the peer's columns, and their counts by index."""
    layout = {"seq2seq": "seq2seq", "sft": "causal", "dpo": "preference"}[name]
    dataset = ShardDataset(shards, layout=layout, max_tokens=65_536, max_length=max_length)
    rows = {}
    token_counts = {}
    for batch in dataset:
        arrays = {key: tensor.numpy() for key, tensor in batch.items()}
        for row, index in enumerate(batch.indices.tolist()):
            if name == "dpo":
                rows[index], token_counts[index] = _get_preference(arrays, row)
            else:
                rows[index], token_counts[index] = _get_sample(arrays, row, name == "seq2seq")
    counts = np.bincount(list(token_counts), list(token_counts.values())).astype(np.int64)
    return [rows[index] for index in sorted(rows)], counts


def _get_sample(arrays: Any, row: int, has_decoder: bool) -> tuple[dict[str, Any], int]:
    length = int(arrays["attention_mask"][row].sum())
    labels = arrays["labels"][row]
    token_count = length
    if has_decoder:
        labels = labels[labels != -100]
        token_count += len(labels)
    else:
        labels = labels[:length]
    ids = arrays["input_ids"][row, :length]
    return {"input_ids": ids.tolist(), "labels": labels.tolist(), "length": length}, token_count


def _get_preference(arrays: Any, row: int) -> tuple[dict[str, Any], int]:
    rows = [row, row + len(arrays["input_ids"]) // 2]
    ids = arrays["input_ids"][rows]
    is_real = arrays["attention_mask"][rows] > 0
    is_response = arrays["completion_mask"][rows] > 0
    preference = {
        "prompt_ids": ids[0][is_real[0] & ~is_response[0]].tolist(),
        "chosen_ids": ids[0][is_response[0]].tolist(),
        "rejected_ids": ids[1][is_response[1]].tolist(),
        "length": int(is_real.sum(1).max()),
    }
    return preference, int(is_real.sum())
