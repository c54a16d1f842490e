"""Times one trainer, first through its own `train`, and then in a plain loop."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain, islice, repeat
from typing import Any

import torch
from transformers import TrainerCallback

SEGMENT_COUNT = 3


class SegmentTimer(TrainerCallback):
    """Measures the token rate of `SEGMENT_COUNT` runs of steps, after `warmup_steps`.

    Args:
        warmup_steps: The steps before the first segment. They include all compilation.
        segment_steps: The steps of a segment.
        count_tokens: Returns the real tokens of a batch. It is called outside the timed steps.
        on_warm: Called before the first segment.
    """

    def __init__(
        self,
        warmup_steps: int,
        segment_steps: int,
        count_tokens: Callable[[Any], int],
        on_warm: Callable[[], None] | None = None,
    ) -> None:
        self.step_count = warmup_steps + SEGMENT_COUNT * segment_steps
        self.batches: list[Any] = []
        self.rates: list[float] = []
        self._warmup_steps = warmup_steps
        self._segment_steps = segment_steps
        self._count_tokens = count_tokens
        self._on_warm = on_warm
        self._step = 0
        self._start_time = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step += 1
        timed_steps = self._step - self._warmup_steps
        if timed_steps < 0 or timed_steps % self._segment_steps:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._start_time
        if timed_steps:
            self.rates.append(sum(map(self._count_tokens, self.batches)) / seconds)
        elif self._on_warm:
            self._on_warm()
        self.batches.clear()
        self._start_time = time.perf_counter()

    def get_median_rate(self) -> float:
        return statistics.median(self.rates)


def time_train(trainer: Any, timer: SegmentTimer) -> None:
    training_step = trainer.training_step

    def record_batch(model: Any, inputs: Any, *arguments: Any) -> Any:
        timer.batches.append(inputs)
        return training_step(model, inputs, *arguments)

    trainer.training_step = record_batch
    trainer.add_callback(timer)
    trainer.train()


def time_loop(trainer: Any, timer: SegmentTimer) -> None:
    """Train on with the trainer's batches, loss and optimizer, but none of its bookkeeping."""
    loader = trainer.callback_handler.train_dataloader
    optimizer = trainer.optimizer.optimizer
    for batch in islice(chain.from_iterable(repeat(loader)), timer.step_count):
        timer.batches.append(batch)
        with _enter_step(trainer, batch) as inputs:
            trainer.compute_loss(trainer.model_wrapped, trainer._prepare_inputs(inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()
        timer.on_step_end()


def _enter_step(trainer: Any, batch: Any) -> Any:
    """Return a context for the inputs of `compute_loss`, which shardstream's trainers adapt."""
    if hasattr(trainer, "_enter_step"):
        return trainer._enter_step(trainer.model_wrapped, batch)
    return nullcontext(batch)
