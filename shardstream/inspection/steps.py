"""Loading the batch of one rank at one step."""

from shardstream.plan.schedule import Schedule
from shardstream.plan.updates import UpdateSchedule
from shardstream.read.windows import LoadedWindow, WindowReader


def load_batch(
    window_reader: WindowReader,
    schedule: Schedule | UpdateSchedule,
    rank: int,
    step: int,
    lane_count: int,
) -> tuple[LoadedWindow, bool]:
    """Return the samples of `rank` at `step` of `schedule`, and whether they are a filler."""
    [task] = next(window_reader.iterate_tasks(schedule, rank, step, lane_count)).tasks
    loaded = window_reader.load_window(task.window_index, task.window)
    # The next call may read the same window.
    window_reader.retain_windows({task.window_index})
    return loaded.take_ranges(task.starts[:1], task.sizes[:1]), bool(task.is_filler[0])
