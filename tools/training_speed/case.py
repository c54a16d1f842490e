"""Runs one case in this process. Its only argument is the case, as JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tools.training_speed import peers
from tools.training_speed.settings import Settings
from tools.training_speed.timing import SEGMENT_COUNT, SegmentTimer, time_loop, time_train

# A peer's process does not import shardstream.
lazy from tools.training_speed import ours

# These sort 50 batches at a time, so a segment needs as many steps to be a fair sample.
_SORTING_PEERS = ("group_by_length", "trl_dpo")
# A peer needs this many steps to record a CUDA graph for nearly all of its shapes.
_RECORDING_STEPS = 300


def run_case(case: dict[str, Any], output_directory: Path) -> dict[str, Any]:
    system = case["system"]
    is_static = system == "padding_free"
    warmup_steps = 10
    if case["mode"] == "graphs" and not is_static:
        warmup_steps = _RECORDING_STEPS
    segment_steps = 20
    if system in _SORTING_PEERS or case["mode"] == "graphs":
        segment_steps = 50
    settings = Settings(
        workload=case["workload"],
        mode=case["mode"],
        max_tokens=case["max_tokens"],
        step_count=warmup_steps + SEGMENT_COUNT * segment_steps,
        is_tiny=case["is_tiny"],
        data_directory=Path(case["data_directory"]),
        output_directory=output_directory,
    )
    has_one_width = is_static or system.startswith("trl_packing")
    if not has_one_width:
        # Otherwise the first shape is compiled as a static one, and the second one again.
        os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "true"

    if system in peers.PEERS:
        trainer = peers.PEERS[system](settings, case["batch_size"])
        count_tokens = peers.count_real_tokens
    else:
        trainer = ours.build_trainer(settings, padding_free=is_static)

        def count_tokens(batch: Any) -> int:
            return int(settings.token_counts[batch.indices].sum())

    start_time = time.perf_counter()
    result = {}

    def wait_for_turn() -> None:
        """Wait for a line of input, so that cases can compile together and be timed alone."""
        result["warmup_seconds"] = time.perf_counter() - start_time
        print("READY", flush=True)
        sys.stdin.readline()

    train_timer = SegmentTimer(warmup_steps, segment_steps, count_tokens, wait_for_turn)
    time_train(trainer, train_timer)
    loop_timer = SegmentTimer(2, segment_steps, count_tokens)
    time_loop(trainer, loop_timer)
    for name, timer in (("trainer", train_timer), ("loop", loop_timer)):
        result[name] = timer.get_median_rate()
        result[f"{name}_segments"] = [round(rate) for rate in timer.rates]
    result["graph_count"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print("FIGURES", json.dumps(run_case(json.loads(sys.argv[1]), Path(directory))), flush=True)
