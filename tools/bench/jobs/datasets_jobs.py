"""Hugging Face datasets: a batched `map` and `save_to_disk`; reading as Arrow tables."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import datasets
import numpy as np

from tools.bench.jobs import Figures, measure_rate, measure_read, measure_write

datasets.disable_progress_bars()
_IDS = datasets.Features(dict.fromkeys(("src", "tgt"), datasets.List(datasets.Value("int32"))))
_LOADERS = {
    "tsv": partial(datasets.Dataset.from_csv, sep="\t", quoting=3, keep_default_na=False),
    "csv": partial(datasets.Dataset.from_csv, keep_default_na=False),
    "jsonl": datasets.Dataset.from_json,
    "parquet": datasets.Dataset.from_parquet,
    "arrow": lambda file, cache_dir: datasets.Dataset.from_file(file),
    "tar": lambda file, cache_dir: datasets.load_dataset(
        "webdataset", data_files=file, cache_dir=cache_dir, split="train"
    ).rename_columns({"src.txt": "src", "tgt.txt": "tgt"}).select_columns(["src", "tgt"]),
}  # fmt: skip


def _encode_and_save(texts: Any, tokenizer: str, out: str) -> None:
    from tools.bench.jobs.encoding import load_batch_encoder

    def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {side: load_batch_encoder(tokenizer)(lines) for side, lines in batch.items()}

    cache_options = {"cache_file_name": f"{out}/cache/ids.arrow", "new_fingerprint": "x"}
    texts.map(encode, batched=True, features=_IDS, **cache_options).save_to_disk(f"{out}/saved")


def write_text(src: str, tgt: str, tokenizer: str, pairs: int, out: str) -> Figures:
    def write() -> None:
        sides = [
            datasets.Dataset.from_text(file, cache_dir=f"{out}/cache").rename_column("text", side)
            for side, file in {"src": src, "tgt": tgt}.items()
        ]
        _encode_and_save(datasets.concatenate_datasets(sides, axis=1), tokenizer, out)

    return measure_rate(write, pairs)


def write_records(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    load = partial(_LOADERS[file.rpartition(".")[2]], file, cache_dir=f"{out}/cache")
    return measure_rate(lambda: _encode_and_save(load(), tokenizer, out), pairs)


def _measure_chats(
    file: str, tokenizer: str, template: str, pairs: int, out: str, **map_options: Any
) -> Figures:
    options = {
        "chat_template": Path(template).read_text(),
        "return_assistant_tokens_mask": True,
        "return_attention_mask": False,
    }

    def encode(pretrained: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return dict(pretrained.apply_chat_template(batch["messages"], **options))

    load = partial(datasets.Dataset.from_json, file, cache_dir=f"{out}/cache")
    return _measure_map(load, encode, tokenizer, pairs, out, **map_options)


def write_chats(file: str, tokenizer: str, template: str, pairs: int, out: str) -> Figures:
    """With masks, by a template that has generation marks. The messages are not kept."""
    return _measure_chats(file, tokenizer, template, pairs, out, remove_columns="messages")


def _measure_map(
    load: Callable[[], Any],
    encode: Callable[..., Any],
    tokenizer: str,
    pairs: int,
    out: str,
    **map_options: Any,
) -> Figures:
    """Return the CPU rate of loading, a batched `map` and saving.

    `startup_rate` also counts the start of Python and all imports, so it needs a new process.
    """
    from transformers import AutoTokenizer

    pretrained = AutoTokenizer.from_pretrained(tokenizer)  # it imports modules on their first use
    function = partial(encode, pretrained)
    start = time.process_time()
    mapped = load().map(function, batched=True, new_fingerprint="x", **map_options)
    mapped.save_to_disk(f"{out}/saved")
    total_seconds = time.process_time()
    # The first load included imports, so a second one gives the time of loading alone.
    AutoTokenizer.from_pretrained(tokenizer)
    return {"rate": pairs / (time.process_time() - start), "startup_rate": pairs / total_seconds}


def write_kept_prompts(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    def encode(pretrained: Any, batch: dict[str, Any]) -> dict[str, Any]:
        options = {"add_generation_prompt": True, "return_attention_mask": False}
        return {"input_ids": pretrained.apply_chat_template(batch["prompt"], **options).input_ids}

    load = partial(datasets.Dataset.from_json, file, cache_dir=f"{out}/cache")
    return _measure_map(load, encode, tokenizer, pairs, out)


def write_lists(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    """Each column's texts are tokenized in one call for a batch, and then regrouped."""
    options = {"return_attention_mask": False, "return_token_type_ids": False}

    def encode(pretrained: Any, batch: dict[str, Any]) -> dict[str, Any]:
        columns = {"query": pretrained(batch["query"], **options).input_ids}
        for name in ("pos", "neg"):
            texts = [text for row in batch[name] for text in row]
            ids = iter(pretrained(texts, **options).input_ids)
            columns[name] = [[next(ids) for _ in row] for row in batch[name]]
        return columns

    load = partial(datasets.Dataset.from_json, file, cache_dir=f"{out}/cache")
    return _measure_map(load, encode, tokenizer, pairs, out)


def write_kept_chats(file: str, tokenizer: str, template: str, pairs: int, out: str) -> Figures:
    return _measure_chats(file, tokenizer, template, pairs, out)


def write_kept_documents(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    """datasets does not read WMT's XML, so the standard library parses it."""

    def load() -> Any:
        columns: dict[str, list[str]] = {"src": [], "ref": [], "document": []}
        for document in ElementTree.parse(file).iter("doc"):
            for side in document:
                columns[side.tag] += [segment.text or "" for segment in side]
            columns["document"] += [document.attrib["id"]] * len(document[0])
        return datasets.Dataset.from_dict(columns)

    def encode(pretrained: Any, batch: dict[str, Any]) -> dict[str, Any]:
        sides = ("src", "ref")
        return {
            side: pretrained(batch[side], return_attention_mask=False).input_ids for side in sides
        }

    return _measure_map(load, encode, tokenizer, pairs, out)


def write(corpus: str, out: str) -> Figures:
    """Uncompressed Arrow, which is its own format."""
    return measure_write(
        lambda pairs: datasets.Dataset(pairs.to_table()).save_to_disk(out), corpus, out
    )


def read(path: str, max_tokens: int) -> Figures:
    """At its best: the table in memory, and Arrow's `take` for a global shuffle."""
    from tools.bench.tail import POOL_PAIRS, bucket_tables

    def iterate_tables() -> Iterator[Any]:
        table = datasets.load_from_disk(path, keep_in_memory=True).data.table.combine_chunks()
        order = np.random.default_rng(0).permutation(len(table))
        return (table.take(order[n : n + POOL_PAIRS]) for n in range(0, len(order), POOL_PAIRS))

    return measure_read(lambda: bucket_tables(iterate_tables(), max_tokens, is_shuffled=True))


def read_random(path: str, count: int, size: int) -> Figures:
    def read_at_random() -> None:
        pairs = datasets.load_from_disk(path)
        for rows in (
            np.random.default_rng(0).integers(len(pairs), size=(count // size, size)).tolist()
        ):
            pairs.__getitems__(rows) if size > 1 else pairs[rows[0]]

    return measure_rate(read_at_random, count)


def export(path: str, dest: str, pairs: int, out: str) -> Figures:
    method = "to_json" if dest.endswith(".jsonl") else "to_parquet"
    return measure_rate(
        lambda: getattr(datasets.load_from_disk(path), method)(f"{out}/{dest}"), pairs
    )
