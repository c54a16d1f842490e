"""The job runner. A job runs in its library's environment, in a process with pinned cores."""

import atexit
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from tools.bench.corpus import Corpus
from tools.bench.environments import get_interpreter, install_tokenizers
from tools.bench.jobs import FIGURES_PREFIX, Figures

ROOT = Path(__file__).parents[2]
MAX_TOKENS = 4096
Job = Callable[[], Figures]
_JOB_TIMEOUT_SECONDS = 600
# Importing these peers takes longer than all their jobs, and a reused process only favors them.
_ALWAYS_WARM_LIBRARIES = {"trl"}


def _make_environment(endpoint: str | None, tokenizers: str) -> dict[str, str]:
    """Keep S3 clients on dummy credentials and the benchmark's server, and disable telemetry."""
    environment = os.environ | {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    # Without cached bytecode, a lazy import inside a timed region would compile its modules.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if endpoint:
        environment |= {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    if tokenizers:
        environment["PYTHONPATH"] = install_tokenizers(tokenizers)
    return environment


class _JobProcess:
    """A process that runs the jobs of `tools.bench.jobs.{library}_jobs`, one at a time."""

    def __init__(self, library: str, cores: int, tokenizers: str, endpoint: str | None) -> None:
        cpu_ids = sorted(os.sched_getaffinity(0))[-cores:]
        self._library = library
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [get_interpreter(library), "-m", "tools.bench.jobs", library],
            cwd=ROOT,
            env=_make_environment(endpoint, tokenizers),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cpu_ids),
        )

    def run(self, name: str, arguments: Mapping[str, Any]) -> Figures:
        if "out" in arguments:
            shutil.rmtree(arguments["out"], ignore_errors=True)
            Path(arguments["out"]).mkdir()
        print(json.dumps([name, arguments], default=str), file=self._process.stdin, flush=True)
        timer = threading.Timer(_JOB_TIMEOUT_SECONDS, self._process.kill)
        timer.start()
        output = ""
        try:
            for line in self._process.stdout:
                if line.startswith(FIGURES_PREFIX):
                    return json.loads(line.removeprefix(FIGURES_PREFIX))
                output += line
        finally:
            timer.cancel()
        self._log.seek(0)
        raise RuntimeError(
            f"{self._library} {name} exited with status {self._process.wait()}:\n"
            f"{output[-2000:]}{self._log.read()}"
        )

    def close(self) -> None:
        self._process.communicate(timeout=_JOB_TIMEOUT_SECONDS)
        self._log.close()


@cache
def _get_warm_process(
    library: str, cores: int, tokenizers: str, endpoint: str | None
) -> _JobProcess:
    process = _JobProcess(library, cores, tokenizers, endpoint)
    atexit.register(process.close)
    return process


def run_job(
    library: str, name: str, cores: int = 1, tokenizers: str = "", **arguments: Any
) -> Figures:
    """Run a job in a new process, as figures of memory, start-up and tokenizing require."""
    if library in _ALWAYS_WARM_LIBRARIES:
        return run_warm_job(library, name, cores, tokenizers, **arguments)
    process = _JobProcess(library, cores, tokenizers, arguments.get("endpoint"))
    try:
        return process.run(name, arguments)
    finally:
        process.close()


def run_warm_job(
    library: str, name: str, cores: int = 1, tokenizers: str = "", **arguments: Any
) -> Figures:
    """Run a job in the library's long-lived process, which keeps its modules and kernels."""
    process = _get_warm_process(library, cores, tokenizers, arguments.get("endpoint"))
    return process.run(name, arguments)


def make_job(library: str, name: str, **arguments: Any) -> Job:
    return partial(run_job, library, name, **arguments)


def make_warm_job(library: str, name: str, **arguments: Any) -> Job:
    return partial(run_warm_job, library, name, **arguments)


@dataclass(frozen=True)
class Bench:
    directory: Path
    pairs: int
    rounds: int
    chart: Path | None = None

    def save(self, name: str, corpus: Corpus) -> Path:
        path = self.directory / f"{name}.npz"
        corpus.save(path)
        return path

    def measure_medians(self, jobs: Mapping[str, Job]) -> dict[str, Figures]:
        """Return each job's median figures. Interleaving the rounds spreads noise evenly.

        A job with a `rate` also gets `min_rate` and `max_rate`.
        """
        rounds = [{name: call() for name, call in jobs.items()} for _ in range(self.rounds)]
        results = {}
        for name in jobs:
            values = {key: [figures[name][key] for figures in rounds] for key in rounds[0][name]}
            results[name] = {key: statistics.median(values[key]) for key in values}
            if "rate" in values and self.rounds > 1:
                results[name]["min_rate"] = min(values["rate"])
                results[name]["max_rate"] = max(values["rate"])
        return results

    def measure_warm_medians(self, jobs: Mapping[str, Job]) -> dict[str, Figures]:
        """Return `measure_medians` after an untimed round, which runs the jobs' lazy imports."""
        for call in jobs.values():
            call()
        return self.measure_medians(jobs)


def report(label: str, figure: str) -> None:
    print(f"| {label} | {figure} |", flush=True)


def report_speed(label: str, figures: Figures, peer: str, peer_figures: Figures) -> None:
    """Report the rate in `figures` as a multiple of that in `peer_figures`, with its range."""
    rates = (figures["rate"], peer_figures["rate"])
    if peer_figures["rate"] < 1e4:
        formatted_rates = [f"{rate:,.0f}" for rate in rates]
    else:
        formatted_rates = [f"{rate / 1e3:,.0f}k" for rate in rates]
    details = f"{' against '.join(formatted_rates)} a second"
    if "min_rate" in figures and "min_rate" in peer_figures:
        min_ratio = figures["min_rate"] / peer_figures["max_rate"]
        max_ratio = figures["max_rate"] / peer_figures["min_rate"]
        details += f"; {min_ratio:.2f}x to {max_ratio:.2f}x over the rounds"
    report(label, f"{figures['rate'] / peer_figures['rate']:.2f}x {peer} ({details})")
