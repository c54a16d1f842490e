"""Accelerate, which offers no hook to a dataset."""

from accelerate import Accelerator
from accelerate.state import AcceleratorState, is_initialized

from shardstream.errors import OptionError
from shardstream.integrations import Framework, RankInfo, iterate_callers
from shardstream.integrations.private_names import check_private_names

check_private_names("accelerate", Accelerator, "_schedulers")


def _find_accelerators() -> list[Accelerator]:
    """Return the accelerators in the callers' variables, and in the attributes of their `self`."""
    accelerators = []
    for module, frame in iterate_callers():
        if module == "transformers.trainer":
            # Trainer configures its accelerator correctly.
            return []
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        values = [*frame.f_locals.values(), *frame.f_globals.values(), *attributes.values()]
        # `isinstance` would read `__class__`, which can run the code of a lazy proxy.
        accelerators += [value for value in values if issubclass(type(value), Accelerator)]
    return accelerators


class _Accelerate(Framework):
    def check_use(self) -> None:
        if any(module == "accelerate.data_loader" for module, _ in iterate_callers()):
            raise OptionError(
                "Accelerate would split, batch or rewind this dataset, which does those itself, "
                "and samples would be lost. With Accelerate, use shardstream.Loader(dataset, "
                "device=accelerator.device) in place of the DataLoader. With Hugging Face's "
                "Trainer, use ShardTrainer or ShardSeq2SeqTrainer from "
                "shardstream.integrations.transformers."
            )

    def check_loop(self, yields_updates: bool) -> None:
        for accelerator in _find_accelerators():
            steps = accelerator.gradient_accumulation_steps
            if yields_updates and steps > 1:
                raise OptionError(
                    f"With gradient_accumulation_steps={steps}, accelerator.backward divides a "
                    "loss that batch.loss_weight has already scaled. Leave that option out, and "
                    "size updates with the dataset's global_batches."
                )
            repeats_steps = accelerator.step_scheduler_with_optimizer and accelerator._schedulers
            if repeats_steps and accelerator.num_processes > 1 and not accelerator.split_batches:
                raise OptionError(
                    f"Accelerate steps a prepared scheduler {accelerator.num_processes} times for "
                    "each optimizer step, but len(loader) counts the steps of one rank. Leave the "
                    "scheduler out of prepare, and pass it to register_for_checkpointing."
                )

    def get_data_parallel_rank(self) -> RankInfo | None:
        if not is_initialized():
            return None
        # A dataset has no access to the Accelerator, but all its instances share this state.
        state = AcceleratorState()
        # Under DeepSpeed, the mesh has another name.
        mesh = getattr(state, "ds_device_mesh", state.device_mesh)
        if mesh is None:
            return None
        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
        if sizes.get("sp", 1) > 1:
            raise OptionError(
                "Under Accelerate's sequence parallelism, shardstream cannot tell which ranks need "
                "the same batches. Give the dataset the process_group of ranks that need others."
            )
        ranks_per_replica = sizes.get("tp", 1) * sizes.get("cp", 1)
        if ranks_per_replica == 1:
            return None
        # The ranks of one replica are consecutive.
        rank, rank_in_replica = divmod(state.process_index, ranks_per_replica)
        members = tuple(range(rank_in_replica, state.num_processes, ranks_per_replica))
        return RankInfo(rank, len(members), members)


FRAMEWORK = _Accelerate()
