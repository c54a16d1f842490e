"""The features of torch that shardstream needs, and that have no public interface."""

import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, dataloader, get_worker_info

from shardstream.integrations import iterate_callers
from shardstream.integrations.private_names import check_private_names

check_private_names(
    "torch",
    torch,
    "_utils.ExceptionWrapper",
    "utils._pytree.MappingKey",
    "utils._pytree.register_pytree_node",
    "utils.data._utils.collate.default_collate_fn_map",
    "utils.data._utils.worker._generate_state",
    "utils.data.dataloader._BaseDataLoaderIter",
    "utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers",
)
check_private_names(
    "torch", dataloader._BaseDataLoaderIter, "_index_sampler", "_num_workers", "_num_yielded"
)
check_private_names(
    "torch", dataloader._MultiProcessingDataLoaderIter, "_in_order", "_prefetch_factor"
)
if dist.is_available():
    check_private_names("torch", dist, "distributed_c10d._world.pg_map")

_pytree = torch.utils._pytree
_utils = torch.utils.data._utils

# To move or cast a dict, these modules call that method of it, and build a new dict of its class.
_REBUILDING_MODULES = {
    "keys": ("torch.distributed.utils",),
    "items": (
        "accelerate.utils.operations",
        "lightning_utilities.core.apply_func",
        "torch.distributed.utils",
        "torch.nn.parallel.scatter_gather",
        "transformers.trainer",
    ),
}
# True while a `Loader` starts the workers of its internal DataLoader.
_is_starting_loader = ContextVar("is_starting_ours", default=False)
# By DataLoader iterator.
_launch_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# By launch id: the `__dict__` of its iterator, which does not keep the iterator alive.
_iterator_attributes: dict[int, dict[str, Any]] = {}
ExceptionWrapper: Any = torch._utils.ExceptionWrapper


class DataLoaderSettings(NamedTuple):
    """The settings of a user's DataLoader.

    Attributes:
        worker_count: Its `num_workers`.
        batch_size: Its batch size, or 1 if it does not batch.
        prefetch_factor: Its option of that name, or 0 without workers.
        launch_id: Identifies one start of workers in this process, from 1. It is 0 without one.
        in_order: Its option of that name.
    """

    worker_count: int
    batch_size: int
    prefetch_factor: int
    launch_id: int = 0
    in_order: bool = True


def find_enclosing_data_loader() -> DataLoaderSettings | None:
    """Return the settings of the DataLoader that is calling, or that forked this worker.

    The one inside a `Loader` does not count. Other workers are sent the result by their parent.
    """
    if _is_starting_loader.get():
        return None
    for module, frame in iterate_callers():
        if not module.endswith("dataloader"):
            continue
        caller = frame.f_locals.get("self")
        if isinstance(caller, DataLoader):
            return DataLoaderSettings(
                caller.num_workers, caller.batch_size or 1, caller.prefetch_factor or 0
            )
        if isinstance(caller, dataloader._BaseDataLoaderIter):
            return _read_iterator_settings(caller)
    return None


def _read_iterator_settings(iterator: Any) -> DataLoaderSettings:
    launch_id = 0
    if iterator._num_workers:
        launch_id = _get_launch_id(iterator)
    # Only an iterator with workers has `_prefetch_factor` and `_in_order`.
    return DataLoaderSettings(
        worker_count=iterator._num_workers,
        batch_size=getattr(iterator._index_sampler, "batch_size", 1),
        prefetch_factor=getattr(iterator, "_prefetch_factor", 0),
        launch_id=launch_id,
        in_order=getattr(iterator, "_in_order", True),
    )


def _get_launch_id(iterator: Any) -> int:
    if iterator not in _launch_ids:
        launch_id = len(_iterator_attributes) + 1
        attributes = vars(iterator)
        _launch_ids[iterator] = launch_id
        _iterator_attributes[launch_id] = attributes
        # After the iterator is collected only its count is kept, so that its queues are freed.
        finalizer = weakref.finalize(iterator, _keep_only_count, launch_id, attributes)
        finalizer.atexit = False
    return _launch_ids[iterator]


def _keep_only_count(launch_id: int, attributes: dict[str, Any]) -> None:
    _iterator_attributes[launch_id] = {"_num_yielded": attributes.get("_num_yielded", 0)}


def count_delivered_batches(launch_id: int) -> int:
    """Return the number of batches that the latest iteration of `launch_id` has yielded."""
    return int(_iterator_attributes.get(launch_id, {}).get("_num_yielded", 0))


@contextmanager
def run_workers(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Start a DataLoader's workers, and end them without waiting for the garbage collector."""
    # Forked workers inherit this context, while the caller's stays unchanged.
    context = copy_context()
    context.run(_is_starting_loader.set, True)
    iterator: Any = context.run(iter, loader)
    try:
        yield iterator
    finally:
        iterator._shutdown_workers()


def seed_as_worker(seed: int, worker_id: int) -> None:
    """Seed the global generators as a DataLoader with a `generator` of `seed` seeds `worker_id`."""
    generator = torch.Generator().manual_seed(seed)
    base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(_utils.worker._generate_state(base_seed, worker_id))  # type: ignore[no-untyped-call]


def fetch_with_worker_check(items: Iterator[Any]) -> tuple[list[Any], bool]:
    """Return a list of the next of `items`, if any, and whether that called `get_worker_info`."""
    has_called = False
    previous_profiler = sys.getprofile()

    def record_call(frame: FrameType, *_: object) -> None:
        nonlocal has_called
        has_called |= frame.f_code is get_worker_info.__code__

    # Patching the function would miss modules that have imported it by name.
    sys.setprofile(record_call)
    try:
        next_items = list(islice(items, 1))
        return next_items, has_called
    finally:
        sys.setprofile(previous_profiler)


def get_default_store() -> Any:
    """Return torch.distributed's rendezvous store, or None. The MPI backend has none."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_backend() == "mpi":
        return None
    world: Any = dist.group.WORLD
    return world.get_group_store()


def get_mesh_groups() -> dict[str, tuple[int, ...]]:
    """Return the global ranks of this process's group in each named dimension of a device mesh."""
    return {
        group.group_desc.removeprefix("mesh_"): tuple(dist.get_process_group_ranks(group))
        for group in dist.distributed_c10d._world.pg_map
        if group.group_desc.startswith("mesh_")
    }


def find_process_group(members: tuple[int, ...]) -> Any:
    """Return a process group of exactly the global ranks `members`, or None for the default."""
    if len(members) >= dist.get_world_size() or not members:
        return None
    for group in dist.distributed_c10d._world.pg_map:
        if tuple(dist.get_process_group_ranks(group)) == members:
            return group
    return None


def get_collective_device(group: Any) -> torch.device:
    """Return the device for small tensors in the collectives of `group`: the CPU if supported."""
    backends = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    device_types = [backend.partition(":")[0] for backend in backends]
    if "cpu" in device_types:
        return torch.device("cpu")
    return torch.device(device_types[0])


def is_rebuilding(method: str) -> bool:
    """Return whether the caller's caller builds a new dict from the result of `method`."""
    # Dynamo cannot trace `sys._getframe`.
    if torch.compiler.is_compiling():
        return False
    module_name = str(sys._getframe(2).f_globals.get("__name__"))
    return module_name.startswith(_REBUILDING_MODULES[method])


class _Attributes:
    """A batch's attributes in a pytree context. All are equal, so batches share one structure."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes)

    def __hash__(self) -> int:
        return 0


def register_batch_type(batch_type: type[dict[str, Any]], collate: Callable[..., Any]) -> None:
    """Register `batch_type` as a pytree node that keeps its attributes, and with `collate`."""

    def flatten(batch: Any) -> tuple[list[Any], Any]:
        return list(batch.values()), (tuple(batch), _Attributes(batch.__dict__))

    def flatten_with_keys(batch: Any) -> tuple[list[Any], Any]:
        values, context = flatten(batch)
        return list(zip(map(_pytree.MappingKey, batch), values, strict=True)), context

    def unflatten(values: Any, context: Any) -> Any:
        keys, attributes = context
        batch = batch_type(zip(keys, values, strict=True))
        batch.__dict__.update(attributes.values)
        return batch

    _pytree.register_pytree_node(
        batch_type,
        flatten,
        unflatten,
        serialized_type_name=f"shardstream.{batch_type.__name__}",
        to_dumpable_context=lambda context: context[0],
        from_dumpable_context=lambda keys: (tuple(keys), _Attributes({})),
        flatten_with_keys_fn=flatten_with_keys,
    )
    _utils.collate.default_collate_fn_map[batch_type] = collate
