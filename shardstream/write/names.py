"""The names of the files that a write creates."""

import re
from collections.abc import Iterable

from shardstream.format.shard import SHARD_SUFFIX

_OPTIONAL_ALT = r"(?:-alt\d+)?"
# Each alternative captures the generation in its only group.
_GENERATION_FILE = re.compile(
    rf"shard-(\d{{4,}})-\d{{6,}}(?:_\d{{6,}})?{_OPTIONAL_ALT}\.tar\.zst"
    rf"|index-(\d{{4,}}){_OPTIONAL_ALT}\.mp"
    rf"|(?:manifest|tokenizer)-(\d{{4,}})-[0-9a-f]{{16}}{_OPTIONAL_ALT}\.json"
    rf"|field-(\d{{4,}})-[0-9a-f]{{16}}{_OPTIONAL_ALT}\.bin"
    r"|unfinished-(\d{4,})-[\w-]+"
)
_ALTERNATIVE_SUFFIX = re.compile(r"-alt\d+(?=\.)")


def parse_generation(file: str) -> int:
    """Return the generation that `file` belongs to, or 0 if no write creates such a name."""
    match = _GENERATION_FILE.fullmatch(file)
    if not match:
        return 0
    return int(match[match.lastindex or 0])


def make_file_name(file_type: str, generation: int, suffix: str) -> str:
    """Return a name such as `index-0001.mp`."""
    return f"{file_type}-{generation:04d}{suffix}"


def make_shard_name(generation: int, shard_id: str) -> str:
    """Return a name such as `shard-0001-000000.tar.zst`."""
    return make_file_name("shard", generation, f"-{shard_id}{SHARD_SUFFIX}")


def make_unfinished_name(generation: int, suffix: str) -> str:
    """Return the name of a file that only writers read."""
    return make_file_name("unfinished", generation, f"-{suffix}")


def filter_by_prefix(files: Iterable[str], prefix: str) -> list[str]:
    """Return those of `files` that start with `prefix`."""
    return [file for file in files if file.startswith(prefix)]


def make_alternative_name(file: str, collision_count: int) -> str:
    """Return the name to try for `file` after `collision_count` names turned out to exist."""
    if not collision_count:
        return file
    return file.replace(".", f"-alt{collision_count}.", 1)


def strip_alternative_suffix(file: str) -> str:
    """Return the name that `make_alternative_name` derived `file` from."""
    return _ALTERNATIVE_SUFFIX.sub("", file)
