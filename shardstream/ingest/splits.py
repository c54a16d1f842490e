"""Input splits: parts of a corpus that any process with access to the files reads independently.

The splits depend only on the files, and never on the number of workers. Finding their boundaries
requires a scan of each large file, which the workers also run.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa

from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.line_ranges import LineScan, create_scan_tasks, split_by_lines
from shardstream.ingest.readers import FileGroup, TableReader
from shardstream.ingest.stats import ReadStats
from shardstream.ragged import split_by_total
from shardstream.storage.threads import map_in_threads

# Runs tasks on the workers, and yields their results in order.
type TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]

MIN_SPLIT_BYTES = 2**23
# A corpus has about this many splits, unless they would exceed the maximum size.
_TARGET_SPLIT_COUNT = 64
_ESTIMATED_COMPRESSION_RATIO = 3


@dataclass(frozen=True)
class InputSplit:
    """Consecutive files, or excerpts of files, that one task reads.

    Attributes:
        reader: The reader, with the columns and types that the first records have determined.
        file_groups: The files or excerpts, in corpus order.
        size_bytes: The estimated uncompressed size.
        is_oversized: The split is a large file or row group that could not be divided.
    """

    reader: TableReader
    file_groups: Sequence[FileGroup]
    size_bytes: int
    is_oversized: bool

    @property
    def name(self) -> str:
        first_name = self.file_groups[0][0].name
        if len(self.file_groups) > 1:
            return f"{first_name} and further files"
        return first_name

    def create_stats(self) -> ReadStats:
        return self.reader.context.create_stats()

    def read_tables(self, stats: ReadStats) -> Iterator[tuple[str, pa.Table]]:
        """Yield each table with the start location of its file or excerpt, and update `stats`."""
        for group in self.file_groups:
            for file in group:
                file.check_unchanged()
            location = _format_start_location(group[0])
            for table in self.reader([group], stats):
                yield location, table


def _format_start_location(file: InputFile) -> str:
    if file.row_groups and file.row_groups.start:
        return f"{file.name}, counting from row group {file.row_groups.start + 1:,}"
    if file.line_offset:
        return f"{file.name}, counting from line {file.line_offset + 1:,}"
    return file.name


def pin_file_groups(file_groups: Sequence[FileGroup]) -> list[FileGroup] | None:
    """Return `file_groups` pinned to their current versions.

    The result is None if workers cannot open the files, or if they are too small to split.
    """
    files = [file for group in file_groups for file in group]
    if not all(file.is_shareable for file in files):
        return None
    # A single file that must be read from its start would give only one split.
    if len(file_groups) == 1 and not files[0].can_split:
        return None
    # Local sizes are already known, so a small local corpus needs no fingerprints.
    is_local = all(file.size_bytes is not None for file in files)
    if is_local and _estimate_total_bytes(file_groups) < 2 * MIN_SPLIT_BYTES:
        return None
    pinned_files = iter(map_in_threads(InputFile.pin_version, files, is_local))
    pinned_groups = [tuple(islice(pinned_files, len(group))) for group in file_groups]
    if any(file.stored_bytes is None for group in pinned_groups for file in group):
        return None
    if _estimate_total_bytes(pinned_groups) < 2 * MIN_SPLIT_BYTES:
        return None
    return pinned_groups


def create_splits(
    reader: TableReader, file_groups: Sequence[FileGroup], max_bytes: int, run_tasks: TaskRunner
) -> list[InputSplit]:
    """Divide large files where their format allows it, and combine small ones.

    Args:
        reader: The reader that each split uses.
        file_groups: The result of `pin_file_groups`.
        max_bytes: The upper limit on the target size of a split.
        run_tasks: Runs the scans of large files.
    """
    target_bytes = min(_estimate_total_bytes(file_groups) // _TARGET_SPLIT_COUNT, max_bytes)
    target_bytes = max(MIN_SPLIT_BYTES, target_bytes)
    tasks_by_group = [_plan_scans(reader, group, target_bytes) for group in file_groups]
    # The scans of all files are submitted together, so that they run in parallel.
    results = run_tasks(
        task for group_tasks in tasks_by_group for file_tasks in group_tasks for task in file_tasks
    )
    excerpts: list[tuple[FileGroup, int]] = []
    for group, group_tasks in zip(file_groups, tasks_by_group, strict=True):
        group_excerpts = []
        if group_tasks:
            scans = [list(islice(results, len(file_tasks))) for file_tasks in group_tasks]
            group_excerpts = _divide_group(reader, group, scans, target_bytes)
        excerpts += group_excerpts or [(group, _estimate_bytes(group))]
    return _combine_excerpts(reader, excerpts, target_bytes)


def _combine_excerpts(
    reader: TableReader, excerpts: Iterable[tuple[FileGroup, int]], target_bytes: int
) -> list[InputSplit]:
    splits = []
    groups: list[FileGroup] = []
    split_bytes = 0
    for group, group_bytes in excerpts:
        # Excerpts only approximate the target size, so a split may exceed it by a quarter.
        if groups and split_bytes + group_bytes > 1.25 * target_bytes:
            splits.append(InputSplit(reader, groups, split_bytes, split_bytes > 2 * target_bytes))
            groups = []
            split_bytes = 0
        groups.append(group)
        split_bytes += group_bytes
    splits.append(InputSplit(reader, groups, split_bytes, split_bytes > 2 * target_bytes))
    return splits


def _estimate_bytes(group: FileGroup) -> int:
    """Return the approximate uncompressed size of `group`."""
    total_bytes = 0
    for file in group:
        ratio = _ESTIMATED_COMPRESSION_RATIO if file.is_compressed else 1
        total_bytes += (file.stored_bytes or 0) * ratio
    return total_bytes


def _estimate_total_bytes(file_groups: Iterable[FileGroup]) -> int:
    return sum(_estimate_bytes(group) for group in file_groups)


def _plan_scans(
    reader: TableReader, group: FileGroup, target_bytes: int
) -> list[list[Callable[[], Any]]]:
    """Return for each file the tasks that find its boundaries, or [] if `group` stays undivided."""
    if _estimate_bytes(group) <= 1.5 * target_bytes:
        return []
    if not all(file.can_split for file in group):
        return []
    row_group_task = reader.get_row_group_task(group)
    if row_group_task:
        return [[row_group_task]]
    rule = reader.get_line_rule(group)
    if rule is None:
        return []
    return [create_scan_tasks(file, rule) for file in group]


def _divide_group(
    reader: TableReader, group: FileGroup, scans: list[list[Any]], target_bytes: int
) -> list[tuple[FileGroup, int]]:
    """Return the excerpts of `group` with their sizes. `scans` has the results of `_plan_scans`."""
    rule = reader.get_line_rule(group)
    if rule:
        line_scans = [LineScan.concatenate(file_scans) for file_scans in scans]
        return split_by_lines(group, line_scans, rule, target_bytes)
    # A format with row groups has one file in each group, and one task for that file.
    row_group_bytes = scans[0][0] * _ESTIMATED_COMPRESSION_RATIO
    if not len(row_group_bytes):
        return []
    excerpts: list[tuple[FileGroup, int]] = []
    for start, stop in pairwise(split_by_total(row_group_bytes, target_bytes).tolist()):
        if start < stop:
            excerpt = group[0].create_excerpt(row_groups=range(start, stop))
            excerpts.append(((excerpt,), int(row_group_bytes[start:stop].sum())))
    return excerpts


def read_first_rows(
    reader: TableReader, file_groups: Sequence[FileGroup], stats: ReadStats
) -> tuple[pa.Table | None, ReadContext]:
    """Return the first rows of `file_groups`, and the context that `reader` inferred from them."""
    for group in file_groups:
        for file in group:
            file.check_unchanged()
        for table in reader([group], stats):
            if not len(table):
                continue
            # One row shows the schema, except for a float array, whose shape needs a non-empty row.
            is_nested = any(str(field.type).count("list<") > 1 for field in table.schema)
            first_rows = table if is_nested else table.take([0])
            return first_rows, reader.context
    return None, reader.context
