"""Saving the position of a trainer's `Loader` in its checkpoints, and resuming from it."""

import json
import math
from pathlib import Path
from typing import Any

from transformers import Trainer

from shardstream.errors import StateError
from shardstream.loader.loader import Loader

_STATE_FILE = "shardstream_state.json"


class ResumeMixin(Trainer):  # type: ignore[misc]
    """The part of `ShardTrainerMixin` that resumes on any number of ranks."""

    _loader: Loader
    _checkpoint: str | None = None
    _resumed_step: int | None = None  # the global step, if the checkpoint gave a position

    def _restore_position(self) -> None:
        """Move `_loader` to the position of the checkpoint that training resumes from, if any."""
        self._resumed_step = None
        if not self._checkpoint or self.args.ignore_data_skip:
            return
        state_file = Path(self._checkpoint, _STATE_FILE)
        remedy = "Trainer's ignore_data_skip=True starts the epoch afresh."
        if not state_file.exists():
            raise StateError(f"{state_file} is missing, so the position is unknown. {remedy}")
        saved = json.loads(state_file.read_text())
        try:
            self._loader.load_state_dict(saved["loader"])
        except StateError as error:
            raise StateError(f"{state_file}: {error} {remedy}") from None
        # A checkpoint at the end of an epoch resumes at the start of the next.
        if not self._loader.steps_left():
            self._loader.set_epoch(self._loader.epoch + 1)
        self._resumed_step = saved["global_step"]

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        # The loader already has the restored position, so no batch is skipped.
        return dataloader

    # Trainer derives its position from the global step and len(loader), which is wrong once the
    # number of ranks has changed. These four methods substitute the loader's position.

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._checkpoint = keywords.get("resume_from_checkpoint")
        return super()._inner_training_loop(*arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> tuple[Any, ...]:
        values = super().set_initial_training_values(args, dataloader)
        epoch_count, updates_per_epoch, *other_values, max_steps = values
        if self._resumed_step is not None:
            # Trainer's steps are optimizer steps, and the loader's are batches.
            remaining_updates = math.ceil(
                dataloader.steps_left() / args.gradient_accumulation_steps
            )
            step_at_epoch_end = self._resumed_step + remaining_updates
            next_epoch = dataloader.epoch + 1
            if args.max_steps > 0:
                later_epochs = math.ceil((max_steps - step_at_epoch_end) / updates_per_epoch)
                epoch_count = next_epoch + max(0, later_epochs)
            else:
                max_steps += step_at_epoch_end - next_epoch * updates_per_epoch
        return epoch_count, updates_per_epoch, *other_values, max_steps

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        epoch, step_count = super()._init_training_state(*arguments, **keywords)
        if self._resumed_step is None:
            return epoch, step_count
        steps_per_update = self.args.gradient_accumulation_steps
        completed_steps = max(0, len(self._loader) - self._loader.steps_left())
        # Trainer ends an update at multiples of this count, so it must resume at one.
        return self._loader.epoch, math.ceil(completed_steps / steps_per_update) * steps_per_update

    def _run_epoch(self, **keywords: Any) -> Any:
        if self._resumed_step is not None and keywords["epoch"] == keywords["epochs_trained"]:
            step_count = keywords["steps_trained_in_current_epoch"] + self._loader.steps_left()
            update_count = math.ceil(step_count / self.args.gradient_accumulation_steps)
            keywords.update(steps_in_epoch=step_count, num_update_steps_per_epoch=update_count)
        return super()._run_epoch(**keywords)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        # This is the first step of saving a checkpoint. The `on_save` callback would be too late:
        # Trainer has then uploaded the checkpoint, and deleted the previous ones.
        directory = Path(output_dir or "")
        step = self.state.global_step
        if self.is_in_train and self.args.should_save and directory.name == f"checkpoint-{step}":
            directory.mkdir(parents=True, exist_ok=True)
            saved = {"global_step": step, "loader": self._loader.state_dict()}
            (directory / _STATE_FILE).write_text(json.dumps(saved))
        super().save_model(output_dir, *arguments, **keywords)
