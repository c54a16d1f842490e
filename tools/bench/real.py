"""Real corpora, from the directory that SHARDSTREAM_TEST_DATA names. Without it there are none."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import shardstream
from shardstream.ragged import compute_offsets, downcast_unsigned
from tools.bench.corpus import Corpus
from tools.bench.environments import lock_cache_entry

_GPT2 = "openai-community/gpt2"


def get_data_directory() -> Path | None:
    name = os.environ.get("SHARDSTREAM_TEST_DATA")
    return Path(name) if name else None


def extract_text_files(name: str, directory: Path) -> dict[str, Any]:
    """Decompress the sentence pairs `multi` or `cjk`."""
    files = {side: directory / f"{name}.{side}" for side in ("src", "tgt")}
    for file in files.values():
        with zstandard.open(
            Path(get_data_directory() or "", f"real-text/{file.name}.zst")
        ) as compressed_file:
            text = compressed_file.read()
        file.write_bytes(text)
    return {**files, "pairs": text.count(b"\n")}


def learn_model(files: dict[str, Any], kind: str) -> Path:
    """Return the model that `shardstream vocab` learns from the files. It is kept between runs."""
    with lock_cache_entry(f"{Path(files['src']).stem}-{kind}") as directory:
        if not directory.exists():
            corpus = shardstream.Corpus.parallel(files["src"], files["tgt"])
            shardstream.learn_subwords(corpus, directory, kind=kind, sample=200_000)
    return directory / "tokenizer.model"


def write_gsm8k(out: Path) -> bool:
    data = get_data_directory()
    if not data:
        return False
    with shardstream.Writer(out, tokenizer=_GPT2, separator="\n") as writer:
        writer.write_all(shardstream.Corpus.records(data / "gsm8k/train.jsonl"))
    return True


def load_corpora() -> dict[str, Corpus]:
    if not get_data_directory():
        return {}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as scratch:
        write_gsm8k(Path(directory, "GSM8K"))
        files = extract_text_files("multi", Path(scratch))
        with shardstream.Writer(
            Path(directory, "real pairs"), tokenizer=learn_model(files, "bpe")
        ) as writer:
            writer.write_all(shardstream.Corpus.parallel(files["src"], files["tgt"]))
        return {path.name: _read_ids(path) for path in sorted(Path(directory).iterdir())}


def _read_ids(path: Path) -> Corpus:
    sides = zip(
        *(s.values() for s in shardstream.ShardDataset(path, shuffle=False, max_length=1024)),
        strict=True,
    )
    return Corpus(
        *(
            (downcast_unsigned(np.concatenate(s)), compute_offsets(list(map(len, s))).astype("i4"))
            for s in sides
        )
    )
