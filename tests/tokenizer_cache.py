"""Loads each real tokenizer once in a test process, rather than once for each write.

A load takes up to a second, and hundreds of tests write a few samples with the same tokenizers.
Only the libraries' objects are shared. Child processes that are not forks load their own.
"""

import copy
from functools import lru_cache
from pathlib import Path

from shardstream.text import chat_tokenizer, json_tokenizer, loading, spans


def list_file_versions(name):
    """Return a value that changes if a test edits the tokenizer `name`. For a Hub name it is ()."""
    files = sorted(Path(name).absolute().rglob("*"))
    return tuple((file, file.lstat().st_size, file.lstat().st_mtime_ns) for file in files)


def cache_tokenizers():
    # An engine's results depend only on its arguments.
    # Each module has its own cache, since `chat_tokenizer` sets a missing post-processor.
    for module in (json_tokenizer, chat_tokenizer, spans):
        module.Engine = lru_cache(maxsize=16)(module.Engine)
    load_pretrained = loading.load_pretrained

    @lru_cache(maxsize=8)
    def load_version(name, arguments, file_versions):
        return load_pretrained(name, *arguments)

    def load_pretrained_once(name, *arguments):
        return copy.copy(load_version(name, arguments, list_file_versions(name)))

    loading.load_pretrained = load_pretrained_once
