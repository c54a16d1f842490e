"""Time training with and without shardstream, and print a Markdown table.

It needs the real corpora that SHARDSTREAM_TEST_DATA names, and the `dev` environment.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tools.bench import real
from tools.training_speed.data import write_workload
from tools.training_speed.ours import open_dataset
from tools.training_speed.settings import COMPILE_MODES
from tools.training_speed.workloads import WORKLOADS, get_workload


def list_cases(name: str, directory: Path, scale: int, is_tiny: bool) -> Iterator[dict[str, Any]]:
    """Yield the cases of a workload whose data is in `directory`."""
    workload = get_workload(name, is_tiny)
    max_tokens = workload.max_tokens * scale
    # A peer's step has as many samples as a padding-free one has on average.
    dataset = open_dataset(name, directory, max_tokens, workload.max_length, padding_free=True)
    batch_size = round(dataset.num_samples / len(dataset))
    for system in (*workload.peers, "padded", "padding_free"):
        for mode in COMPILE_MODES:
            # Our padded batches have hundreds of shapes, and each would need its own CUDA graph.
            if (system, mode) == ("padded", "graphs"):
                continue
            needs_gpu = mode == "graphs" or system == "trl_packing_flash"
            if needs_gpu and not torch.cuda.is_available():
                continue
            yield {
                "workload": name,
                "system": system,
                "mode": mode,
                "max_tokens": max_tokens,
                "batch_size": batch_size,
                "is_tiny": is_tiny,
                "data_directory": str(directory),
            }


def measure_case(case: dict[str, Any]) -> str:
    """Run a case in a new process, and return its cells of the table."""
    command = [sys.executable, "-m", "tools.training_speed.case", json.dumps(case)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr[-2000:], file=sys.stderr)
        return f"exit status {process.returncode} | | "
    figures = json.loads(process.stdout.rpartition("FIGURES")[2].splitlines()[0])
    return f"{figures['trainer']:,.0f} | {figures['loop']:,.0f} | {figures['warmup_seconds']:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.training_speed", description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--mode", action="append", choices=COMPILE_MODES, help="default: all")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the tokens of a step")
    parser.add_argument("--tiny", action="store_true", help="tiny models and batches, for a CPU")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    data_directory = real.get_data_directory()
    if not data_directory:
        parser.error("Set SHARDSTREAM_TEST_DATA to the directory of the real corpora.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}. Real tokens a second:\n")
    print("| Workload | Batches | Mode | Trainer | Plain loop | Warm-up, s |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.workload or WORKLOADS:
            write_workload(name, data_directory, Path(directory, name), arguments.tiny)
            for case in list_cases(name, Path(directory, name), arguments.scale, arguments.tiny):
                if case["mode"] in (arguments.mode or COMPILE_MODES):
                    cells = measure_case(case)
                    print(f"| {name} | {case['system']} | {case['mode']} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
