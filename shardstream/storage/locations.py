"""Resolving the paths, URLs and patterns that a user passes into opened datasets."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

lazy from huggingface_hub import constants as hub_constants

from shardstream.errors import DamagedDataError, OptionError
from shardstream.format.shard import SHARD_SUFFIX
from shardstream.storage.cache import Cache
from shardstream.storage.directory import HTTP_SCHEMES, Location
from shardstream.storage.manifest_chain import find_latest_manifest
from shardstream.storage.messages import redact_secrets
from shardstream.storage.opening import Storage
from shardstream.storage.patterns import check_no_duplicates, expand_pattern, normalize_url
from shardstream.storage.retries import Retries
from shardstream.storage.shard_list import ShardList
from shardstream.storage.shards import Shards, Snapshot
from shardstream.storage.threads import map_in_threads

Locations = Location | Sequence[Location]
# A part that fills several shards gives them a second number, the subindex.
_SHARD_NAME = re.compile(
    r"(?P<prefix>.*shard-\d+-)(?P<index>\d{6})(?:_(?P<subindex>\d{6}))?(?:-alt\d+)?"
    + re.escape(SHARD_SUFFIX)
)


class _DatasetKey(NamedTuple):
    url: str  # of the directory
    shard_files: tuple[str, ...]  # empty for a dataset that is opened by its manifest


def open_datasets(
    sources: Sequence[Locations],
    options: Mapping[str, Any] | None = None,
    cache: Cache | Location | None = None,
    retries: Retries | None = None,
) -> list[list[Shards]]:
    """Return the datasets of each source. Consecutive shards of a directory count as a dataset.

    A dataset that several sources name is opened once, so that all see the same snapshot.

    Args:
        sources: For each source, a path, URL or pattern, or a list of those.
        options: The storage options for fsspec.
        cache: A cache or its directory. Datasets on the Hub have a default cache.
        retries: The retry policy for remote requests.
    """
    storage = Storage(options, retries)
    user_cache = cache if isinstance(cache, Cache | None) else Cache(cache)
    keys_by_source = [list(_group_by_dataset(_expand_urls(source, storage))) for source in sources]
    keys = list(dict.fromkeys(chain.from_iterable(keys_by_source)))

    # The Hub limits the number of requests, which one for each shuffled block would exceed.
    hub_cache = None
    if any(_is_on_hub(key.url) for key in keys):
        hub_cache = user_cache or Cache(os.path.join(hub_constants.HF_ASSETS_CACHE, "shardstream"))

    def open_dataset(key: _DatasetKey) -> Shards:
        directory = storage.open_directory(key.url)
        dataset_cache = hub_cache if _is_on_hub(key.url) else user_cache
        if key.shard_files:
            return ShardList(directory, key.shard_files, dataset_cache)
        return Snapshot(directory, dataset_cache)

    is_local = all("://" not in key.url for key in keys)
    datasets = map_in_threads(open_dataset, keys, is_local)
    if hub_cache:
        hub_datasets = [dataset for dataset in datasets if _is_on_hub(dataset.directory.url)]
        _enable_read_ahead(hub_datasets, hub_cache)
    datasets_by_key = dict(zip(keys, datasets, strict=True))
    return [[datasets_by_key[key] for key in source_keys] for source_keys in keys_by_source]


def _is_on_hub(url: str) -> bool:
    return url.startswith("hf://")


def _enable_read_ahead(datasets: Sequence[Shards], cache: Cache) -> None:
    """Enable it only for data that fits in `cache`: an evicted neighbour is a wasted download."""
    total_bytes = sum(entry.bytes for dataset in datasets for entry in dataset.files)
    if cache.can_hold(total_bytes):
        for dataset in datasets:
            dataset.enable_read_ahead()


def _expand_urls(source: Locations, storage: Storage) -> list[str]:
    """Return the datasets and shards that `source` names. Raise if it names one twice."""
    patterns: Any = source if isinstance(source, list | tuple) else [source]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise OptionError(
            "A source is a directory, a URL, a pattern, a Source or a list of those, got "
            f"{source!r:.80}."
        )
    patterns = [os.fspath(pattern) for pattern in patterns]
    urls = []
    for pattern in patterns:
        urls += expand_pattern(pattern, storage, partial(_check_no_gaps, storage))

    # A glob over a directory of datasets also matches files such as its README.
    other_files = {url for url in urls if os.path.isfile(url) and not url.endswith(SHARD_SUFFIX)}
    other_files -= set(patterns)
    urls = [url for url in urls if url not in other_files] or urls

    # A dataset's directory includes all its shards, so naming both is a duplicate too.
    shard_directories = {os.path.dirname(url) or "." for url in urls if url.endswith(SHARD_SUFFIX)}
    shard_directories = {normalize_url(directory) for directory in shard_directories}
    check_no_duplicates([url] for url in (*urls, *shard_directories))
    return urls


def _check_no_gaps(storage: Storage, pattern: str, urls: Sequence[str]) -> None:
    """Raise if the numbering of `urls` shows that a shard that `pattern` matches is missing."""
    indices_by_prefix = defaultdict(set)
    for url in urls:
        match = _SHARD_NAME.fullmatch(url)
        if not match:
            continue
        prefix, index, subindex = match.groups()
        indices_by_prefix[prefix].add(int(index))
        if subindex:
            indices_by_prefix[f"{prefix}{index}_"].add(int(subindex))

    for prefix, indices in indices_by_prefix.items():
        for index in range(max(indices)):
            if index in indices:
                continue
            url = f"{prefix}{index:06d}{SHARD_SUFFIX}"
            would_match = fnmatch(os.path.basename(url), os.path.basename(pattern))
            if would_match and not _is_gap_in_manifest(url, storage):
                raise DamagedDataError(
                    f"{redact_secrets(url)} is missing, although later shards exist. Restore it "
                    "from a copy or, to read the others without it, name them in a list."
                )


def _is_gap_in_manifest(shard_url: str, storage: Storage) -> bool:
    """Return whether the manifest lists the generation of `shard_url`, but not that shard."""
    # A part that kept no sample has no shard.
    directory_url, _, file = shard_url.rpartition("/")
    latest = find_latest_manifest(storage.open_directory(directory_url or "."))
    text = (latest and latest.text) or b""
    stem = file.removesuffix(SHARD_SUFFIX)
    generation_prefix = stem.rpartition("-")[0]
    return generation_prefix.encode() in text and stem.encode() not in text


def _group_by_dataset(urls: list[str]) -> Iterator[_DatasetKey]:
    """Yield a key for each dataset directory, and for each run of shards in one directory."""
    for directory_url, run in groupby(map(_split_shard_url, urls), lambda pair: pair[0]):
        yield _DatasetKey(directory_url, tuple(file for _, file in run if file))


def _split_shard_url(url: str) -> tuple[str, str]:
    """Return the directory and the file name of a shard, or `(url, "")` for any other URL."""
    path = url
    separator = query = ""
    if url.startswith(HTTP_SCHEMES):
        path, separator, query = url.partition("?")
    if not path.endswith(SHARD_SUFFIX):
        return url, ""
    parent, slash, file = path.rpartition("/")
    directory = (parent + slash) or "."
    return directory + separator + query, file
