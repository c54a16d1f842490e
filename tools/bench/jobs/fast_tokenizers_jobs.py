"""Dedicated tokenizers, each by its fastest call: from loading it to flat arrays of ids."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import awkward
import fastokens
import gigatoken
import numpy as np

from tools.bench.jobs import Figures, measure_rate


def _encode_gigatoken(file: str, sides: list[list[str]]) -> list[Any]:
    encode = gigatoken.Tokenizer.from_json(Path(file).read_bytes()).encode_batch
    return [np.asarray(awkward.flatten(encode(lines))) for lines in sides]


def _encode_fastokens(file: str, sides: list[list[str]]) -> list[Any]:
    encode = fastokens.Tokenizer.from_file(file).encode_batch_flat
    return [np.frombuffer(encode(lines)[0], np.uint32) for lines in sides]


def encode(engine: str, tokenizer: str, expected: str, src: str, tgt: str, pairs: int) -> Figures:
    call = {"gigatoken": _encode_gigatoken, "fastokens": _encode_fastokens}[engine]
    ids = []

    def read_and_encode() -> None:
        sides = [Path(file).read_bytes().decode().split("\n")[:-1] for file in (src, tgt)]
        with suppress(OSError, RuntimeError, ValueError):  # it refuses the tokenizer
            ids.extend(call(tokenizer, sides))

    figures = measure_rate(read_and_encode, pairs)
    return {
        **figures,
        "is_same": bool(ids) and all(map(np.array_equal, ids, np.load(expected).values())),
    }
