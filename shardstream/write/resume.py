"""Skips the input that an interrupted write has already stored as shards."""

import pickle
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardstream.write.names import make_unfinished_name

_CHECKPOINT_NAME = re.compile(r"unfinished-\d+-checkpoint-(\d+)-(\d+)-(\d+)-([0-9a-f]{32})")


class Checkpoint(NamedTuple):
    """Identifies a finished shard. These fields form its file's name, so a listing shows them.

    Attributes:
        first_shard: The index of the pipeline's first shard, which identifies the pipeline.
        shard_index: The index of the shard within the pipeline.
        task_index: The task in which the shard ended.
        input_hash: A hash of the settings, and of all tasks up to and including that one.
    """

    first_shard: int
    shard_index: int
    task_index: int
    input_hash: str

    def to_file_name(self, generation: int) -> str:
        return make_unfinished_name(generation, "checkpoint-" + "-".join(map(str, self)))


def group_checkpoints(files: Iterable[str]) -> dict[int, list[Checkpoint]]:
    """Parse the checkpoint names among `files` into a `defaultdict` by `first_shard`."""
    checkpoints_by_pipeline = defaultdict(list)
    for file in files:
        match = _CHECKPOINT_NAME.fullmatch(file)
        if match:
            checkpoint = Checkpoint(int(match[1]), int(match[2]), int(match[3]), match[4])
            checkpoints_by_pipeline[checkpoint.first_shard].append(checkpoint)
    return checkpoints_by_pipeline


class TaskSkipper[T]:
    """Defers tasks while a later checkpoint may make them unnecessary.

    Only a checkpoint's hash shows that the input is unchanged, and a pipe cannot be read twice. So
    the tasks since the last matching checkpoint are kept in a temporary file.

    Args:
        checkpoints: The checkpoints of one pipeline.
        restore: Adds a checkpoint's shard to the write. Returns False if it is missing or corrupt.
    """

    def __init__(
        self, checkpoints: Iterable[Checkpoint], restore: Callable[[Checkpoint], bool]
    ) -> None:
        # Writes of different input can leave several checkpoints for one shard.
        self._checkpoints_by_shard: dict[int, list[Checkpoint]] = defaultdict(list)
        for checkpoint in checkpoints:
            self._checkpoints_by_shard[checkpoint.shard_index].append(checkpoint)
        self._restore = restore
        self._next_shard_index = 0
        self._deferred_count = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def restore_shards(self, task_index: int, input_hash: str) -> bool:
        """Restore the shards that ended in a task. Return whether there were any."""
        first_shard_index = self._next_shard_index
        while self._restore_next_shard(task_index, input_hash):
            self._next_shard_index += 1
            # The restored shards contain all samples of the earlier tasks.
            self._spool.seek(0)
            self._spool.truncate()
            self._deferred_count = 0
        return self._next_shard_index > first_shard_index

    def _restore_next_shard(self, task_index: int, input_hash: str) -> bool:
        for checkpoint in self._checkpoints_by_shard[self._next_shard_index]:
            is_match = checkpoint.task_index == task_index and checkpoint.input_hash == input_hash
            if is_match and self._restore(checkpoint):
                return True
        return False

    def has_checkpoint_after(self, task_index: int) -> bool:
        """Return whether the next shard may still be restored, at a task after `task_index`."""
        checkpoints = self._checkpoints_by_shard[self._next_shard_index]
        return any(checkpoint.task_index > task_index for checkpoint in checkpoints)

    def defer(self, task: T) -> None:
        """Keep `task` until a shard is restored or `iter_deferred` is called."""
        pickle.dump(task, self._spool, pickle.HIGHEST_PROTOCOL)
        self._deferred_count += 1

    def iter_deferred(self) -> Iterator[T]:
        """Yield the task in which the last restored shard ended, and all later ones."""
        self._spool.seek(0)
        for _ in range(self._deferred_count):
            # Unpickling is safe: this process wrote the file, which has no name.
            yield pickle.load(self._spool)

    def close(self) -> None:
        """Delete the temporary file."""
        self._spool.close()
