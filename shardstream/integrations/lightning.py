"""Lightning, which offers no hook to a dataset or a loader, so this inspects the call stack."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from shardstream.errors import OptionError, StateError
from shardstream.integrations import Framework, RankInfo, iterate_callers
from shardstream.integrations.private_names import check_private_names
from shardstream.integrations.torch import find_enclosing_data_loader, get_mesh_groups

_FIT_MODULE = "loops.fit_loop"
_EVALUATION_MODULE = "loops.evaluation_loop"


def _check_private_names() -> None:
    """Check the names that this module looks for on the call stack, in each imported package."""
    packages = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}
    for library, module_name in packages.items():
        package = sys.modules.get(module_name)
        if package is None:
            continue
        check_private_names(
            library,
            package,
            "loops.evaluation_loop",
            "loops.fetchers._PrefetchDataFetcher",
            "loops.fit_loop._FitLoop.on_advance_start",
            "loops.fit_loop._FitLoop.setup_data",
            "loops.fit_loop._set_sampler_epoch",
            "utilities.combined_loader",
            "utilities.data",
        )
        loops = package.loops
        check_private_names(library, loops.fetchers._PrefetchDataFetcher, "batches")
        check_private_names(
            library,
            loops.fit_loop._FitLoop,
            "epoch_loop",
            "epoch_progress",
            "is_resuming",
            "_combined_loader",
            "_combined_loader_states_to_load",
        )


class _Call(NamedTuple):
    """A frame of Lightning's on the call stack. The defaults mean that there is none."""

    module: str = ""
    function: str = ""
    instance: Any = None  # the frame's `self`


def _find_call(module_suffixes: str | tuple[str, ...] = "") -> _Call:
    """Return Lightning's innermost call from a module whose name ends in `module_suffixes`."""
    for module, frame in iterate_callers():
        is_lightning = module.startswith(("lightning.", "pytorch_lightning."))
        if is_lightning and module.endswith(module_suffixes):
            return _Call(module, frame.f_code.co_name, frame.f_locals.get("self"))
    return _Call()


def _find_loop_call() -> _Call:
    """Return the innermost call from Lightning's training loop or evaluation loop."""
    return _find_call((_FIT_MODULE, _EVALUATION_MODULE))


def _find_fit_loop(function: str | None = None) -> Any:
    """Return the training loop if it is the innermost loop and, if given, is in `function`."""
    call = _find_loop_call()
    if call.module.endswith(_FIT_MODULE) and function in (None, call.function):
        return call.instance
    return None


class _Lightning(Framework):
    def check_len(self, yields_samples: bool) -> None:
        # Lightning calls `len` from this module. Any other caller is the user's code.
        if not _find_call().module.endswith("utilities.data"):
            return
        if _find_fit_loop("setup_data"):
            raise OptionError(
                "Lightning never tells a DataLoader's dataset the epoch or a restored position, so "
                "it would repeat samples. Give it shardstream.Loader(dataset) in place of "
                "the DataLoader."
            )
        loader = find_enclosing_data_loader()
        if not (yields_samples and loader):
            return
        if loader.worker_count > 1 and loader.batch_size > 1 and self.is_evaluating():
            raise OptionError(
                "Each worker of this DataLoader ends with a short batch, so it gives more than "
                "its len(), and Lightning would drop the rest. Use one worker, or let the "
                "ShardDataset make the batches."
            )

    def check_resume(self, epoch: int) -> None:
        loop = _find_fit_loop()
        # A user's loop inside a hook does not go through `combined_loader`.
        is_training = loop and _find_call().module.endswith("combined_loader")
        if not (is_training and loop.is_resuming):
            return
        # Lightning restores the position of a loader that has a state.
        if any(hasattr(loader, "state_dict") for loader in loop._combined_loader.flattened):
            return
        epochs = loop.epoch_progress.current
        batches = loop.epoch_loop.batch_progress
        is_mid_epoch = loop.epoch_loop.restarting and batches.current.ready > 0
        is_mid_epoch &= epochs.started > epochs.processed and not batches.is_last_batch
        if is_mid_epoch or epoch < epochs.processed:
            raise StateError(
                f"Lightning resumes in epoch {epochs.processed}, but its checkpoint has no "
                "position for a dataset that is wrapped in another, so samples would repeat. Give "
                "it shardstream.Loader(dataset, transform=...) in place of the wrapper."
            )

    def reopen_epoch(self, count_steps: Callable[[], int]) -> None:
        # If `max_steps` or `should_stop` ends `fit`, Lightning counts that epoch as processed.
        loop = _find_fit_loop("setup_data")
        if not loop or not loop._combined_loader_states_to_load:
            return
        epochs = loop.epoch_progress
        batches = loop.epoch_loop.batch_progress
        if epochs.current.processed < epochs.current.ready or not batches.current.ready:
            return
        step_limit = loop.trainer.limit_train_batches
        # A float is a fraction of the epoch, and an int is a number of batches.
        if isinstance(step_limit, float) and step_limit < 1:
            step_limit = int(step_limit * count_steps())
        is_at_limit = isinstance(step_limit, int) and batches.current.ready >= step_limit
        saved_epochs = [state.get("epoch") for state in loop._combined_loader_states_to_load]
        if batches.is_last_batch or is_at_limit or epochs.current.processed - 1 not in saved_epochs:
            # Under `max_steps` it would keep this count, and end the next epoch after one batch.
            batches.reset_on_run()
            return
        # Rewind the counters, so that Lightning resumes inside the interrupted epoch.
        for progress in (epochs.current, epochs.total):
            progress.processed -= 1
            progress.completed = progress.processed
        loop.restarting = True

    def get_data_parallel_rank(self) -> RankInfo | None:
        # Fabric is on no call stack, but it names its process groups.
        groups = get_mesh_groups()
        members = groups.get("data_parallel", ())
        # A dimension that spans all ranks reuses the default group, which has no such name. So
        # tensor parallelism over all ranks shows only as a data-parallel group of one rank.
        if len(members) == 1 or (members and "tensor_parallel" in groups):
            return RankInfo(members.index(dist.get_rank()), len(members), members)
        trainer = _find_call("trainer.trainer").instance
        strategy = getattr(trainer, "strategy", None)
        sampler_options = getattr(strategy, "distributed_sampler_kwargs", None)
        if not sampler_options or sampler_options["num_replicas"] >= dist.get_world_size():
            return None
        all_ranks = tuple(range(dist.get_world_size()))
        return RankInfo(sampler_options["rank"], sampler_options["num_replicas"], all_ranks)

    def is_evaluating(self) -> bool:
        return _find_loop_call().module.endswith(_EVALUATION_MODULE)

    def is_setting_epoch(self) -> bool:
        return _find_call().function == "_set_sampler_epoch"

    def get_upcoming_epoch(self) -> int | None:
        # `setup_data` starts the first iteration before the loop sets the epoch.
        if not _find_call().module.endswith("combined_loader"):
            return None
        loop = _find_fit_loop("setup_data")
        if not loop:
            return None
        return int(loop.epoch_progress.current.processed)

    def align_progress(self, done_steps: int) -> None:
        loop = _find_fit_loop("on_advance_start")
        if not loop:
            return
        # Lightning ends an epoch when this count is `len`, and the count that it restores is too
        # high or too low on another number of ranks.
        progress = loop.epoch_loop.batch_progress.current
        shift = done_steps - progress.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, getattr(progress, name) + shift)

    def configure_accumulation(self, steps: int) -> int | None:
        # A user's loop inside a hook goes through neither of these modules.
        caller = _find_call().module.rpartition(".")[2]
        loop = _find_fit_loop()
        if not loop or caller not in ("data", "combined_loader"):
            return None
        trainer = loop.trainer
        # Under manual optimization, Lightning neither accumulates nor divides the loss.
        if not trainer.lightning_module.automatic_optimization:
            return 1
        if trainer.accumulate_grad_batches not in (1, steps):
            raise OptionError(
                f"global_batches gives each rank {steps} batch(es) an update, and Lightning has "
                f"accumulate_grad_batches={trainer.accumulate_grad_batches}. Leave that out."
            )
        trainer.accumulate_grad_batches = steps
        return steps

    def get_prefetch_buffer(self) -> list[Any] | None:
        return getattr(_find_call("loops.fetchers").instance, "batches", None)


_check_private_names()
FRAMEWORK = _Lightning()
