"""The fastest batched call of SentencePiece, or of either major version of tokenizers."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer


@cache
def load_batch_encoder(file: str) -> Callable[[list[str]], list[Any]]:
    if file.endswith(".model"):
        return SentencePieceProcessor(file, return_type="numpy").encode
    tokenizer = Tokenizer.from_file(file)
    compiles = hasattr(tokenizer, "compile")
    call = tokenizer.compile().encode_batch if compiles else tokenizer.encode_batch_fast
    return lambda texts: [encoding.ids for encoding in call(texts)]
