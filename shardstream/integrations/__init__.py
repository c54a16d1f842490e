"""One module for each framework, which holds all use of its private names and of call stacks."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FrameType
from typing import Any, NamedTuple

# By module of this package: the packages whose import shows that its framework may be in use.
_PACKAGES = {
    "accelerate": ("accelerate",),
    "lightning": ("lightning", "pytorch_lightning", "lightning_fabric"),
}


class RankInfo(NamedTuple):
    """The data-parallel rank of a process, and the number of such ranks."""

    rank: int
    world_size: int
    members: tuple[int, ...] = ()  # the global ranks of the data-parallel group; empty for all


class Framework:
    """Hooks that detect how a training framework is using a dataset. The defaults do nothing."""

    def check_use(self) -> None:
        """Raise if the framework is about to read the dataset in a way that loses samples."""

    def check_loop(self, yields_updates: bool) -> None:
        """Raise if the framework would misapply the steps of a `Loader` loop that is starting."""

    def check_len(self, yields_samples: bool) -> None:
        """Raise if the framework is asking for the length of a DataLoader that it would misread."""

    def check_resume(self, epoch: int) -> None:
        """Raise if the framework resumes at a position that a dataset at `epoch` will not get."""

    def reopen_epoch(self, count_steps: Callable[[], int]) -> None:
        """Make the framework continue an epoch that its checkpoint wrongly counts as complete.

        `count_steps` returns the steps of a full epoch.
        """

    def get_data_parallel_rank(self) -> RankInfo | None:
        """Return this process's data-parallel rank, if several ranks share one model."""
        return None

    def is_evaluating(self) -> bool:
        """Return whether the framework is calling from its validation or test loop."""
        return False

    def is_setting_epoch(self) -> bool:
        """Return whether the framework, and not the user, is calling `set_epoch`."""
        return False

    def get_upcoming_epoch(self) -> int | None:
        """Return the epoch that the framework will set, if it is reading ahead before it does."""
        return None

    def align_progress(self, done_steps: int) -> None:
        """Tell the framework, while it sets the epoch, that `done_steps` of it are complete."""

    def configure_accumulation(self, steps: int) -> int | None:
        """Make a training framework accumulate `steps` batches, and return its loss divisor."""
        return None

    def get_prefetch_buffer(self) -> list[Any] | None:
        """Return the list in which the framework keeps items that it has not yet trained on."""
        return None


def list_frameworks() -> list[Framework]:
    """Return the frameworks that the program has imported."""
    frameworks = []
    for module_name, packages in _PACKAGES.items():
        # An adapter imports its framework, which takes seconds unless the program already has.
        if any(map(sys.modules.get, packages)):
            frameworks.append(import_module(f"{__name__}.{module_name}").FRAMEWORK)
    return frameworks


def iterate_callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the call stack's frames with their modules' names, nearest first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back
