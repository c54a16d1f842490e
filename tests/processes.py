"""Runs programs, ranks and commands for tests, without paying for imports each time."""

import atexit
import io
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zlib
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from unittest import mock

from filelock import FileLock

ROOT = Path(__file__).parents[1]
TEST_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
SESSION_VARIABLE = "SHARDSTREAM_TEST_SESSION"
FORK_SERVERS = []  # a Popen that is freed while its process runs emits a ResourceWarning
PACKAGE_MODULES = (
    "shardstream.batch.kernel",
    "shardstream.ingest.corpus",
    "shardstream.loader.loader",
    "shardstream.plan.fill_kernel",
    "shardstream.read.dataset",
    "shardstream.read.random_access",
    "shardstream.stream.stream",
    "shardstream.write.writer",
)
TORCH_MODULES = (
    "numpy",
    "torch",
    "torch.distributed.run",
    "torch._dynamo",
    "pandas",
    "pyarrow",
    *PACKAGE_MODULES,
)
# What the children of a test process import, with the test module that holds their arguments.
CHILD_MODULES = (
    "pandas",  # pyarrow imports it on its first conversion of a list
    "pyarrow.parquet",
    "pytest",
    "s3fs",
    *PACKAGE_MODULES,
    "torchdata.stateful_dataloader",
)
FRAMEWORK_MODULES = (
    *TORCH_MODULES,
    "adlfs",  # Lightning imports this and gcsfs to classify a checkpoint's file system
    "gcsfs",
    "lightning",
    "sentence_transformers",
    "shardstream.cli.app",
    "transformers.models.t5.modeling_t5",
    "transformers.trainer_seq2seq",
    "trl.trainer.dpo_trainer",
    "trl.trainer.sft_trainer",
    "typer._adapters",  # each command imports this, and pydantic with it
)
FRAMEWORK_IMPORT = re.compile(r"(from|import) \S*(accelerate|lightning|transformers|trl)")


def run_process(*command, timeout=200, check=True, stdin=None, env=None, cwd=None):
    """Run a program, and on a timeout end it with all that it started."""
    env = {**os.environ, **TEST_ENVIRONMENT, **(env or {})}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = list(map(str, command))
    with subprocess.Popen(command, text=True, env=env, cwd=cwd, process_group=0, **pipes) as child:
        try:
            stdout, stderr = child.communicate(stdin, timeout=timeout)
        finally:
            if child.poll() is None:
                child.terminate()  # torchrun passes this on to its ranks
                with suppress(subprocess.TimeoutExpired):
                    child.wait(10)
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    assert not check or child.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


@cache
def open_session_directory():
    """Return the directory of the fork servers that all processes of a test session share.

    The first process to call this owns the directory, and the servers exit when it does: it holds
    the only writable descriptor of the FIFO that is their standard input.
    """
    if SESSION_VARIABLE not in os.environ:
        directory = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, directory)
        os.mkfifo(f"{directory}/stdin")
        os.open(f"{directory}/stdin", os.O_RDWR)
        os.environ[SESSION_VARIABLE] = directory
    return Path(os.environ[SESSION_VARIABLE])


@cache
def start_fork_server(module_names, **environment):
    """Return an executable that acts as `python` with `module_names` already imported.

    `environment` holds variables that the modules read when they are imported.
    """
    session_directory = open_session_directory()
    checksum = zlib.crc32(repr((module_names, environment)).encode())
    directory = session_directory / f"{checksum:08x}"
    directory.mkdir(exist_ok=True)
    executable = directory / "python"
    script = ROOT / "tests/fork_server.py"
    socket_path = directory / "socket"
    with FileLock(directory / "lock"):
        if executable.exists():
            return executable
        with (session_directory / "stdin").open() as stdin:
            server = subprocess.Popen(
                [sys.executable, "-u", script, "serve", socket_path, *module_names],
                stdin=stdin,
                stdout=subprocess.PIPE,
                env={**os.environ, **TEST_ENVIRONMENT, **environment},
            )
        FORK_SERVERS.append(server)
        assert server.stdout.readline() == b"ready\n"
        client = shlex.join(map(str, [sys.executable, "-IS", script, "run", socket_path]))
        executable.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        executable.chmod(0o755)
    return executable


def get_preloaded_python(source):
    """Return a `python` for a program: it has imported the frameworks only if `source` does."""
    if FRAMEWORK_IMPORT.search(source):
        return start_fork_server(FRAMEWORK_MODULES)
    return start_fork_server(TORCH_MODULES)


def run_code(source, *arguments, **options):
    """Run `python -c source` in a preloaded process."""
    return run_process(get_preloaded_python(source), "-c", source, *arguments, **options)


def run_script(script, *arguments, **options):
    """Run `python script` in a preloaded process."""
    python = get_preloaded_python((ROOT / script).read_text())
    return run_process(python, ROOT / script, *arguments, **options)


def run_torchrun(script, *arguments, ranks=2, env=None, **options):
    """Run a script under the real torchrun, with the agent and the ranks preloaded."""
    python = get_preloaded_python((ROOT / script).read_text())
    env = {"PYTHON_EXEC": str(python), **(env or {})}
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [python, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]
    return run_process(*launcher, ROOT / script, *arguments, env=env, **options)


def run_cli_process(*arguments, **options):
    """Run a `shardstream` command in a new interpreter."""
    return run_process(sys.executable, "-m", "shardstream", *arguments, **options)


def run_cli(*arguments, check=True, cwd=None, **process_options):
    """Run a `shardstream` command, in this process unless it needs `env` or `stdin`."""
    from shardstream.cli.app import main

    if process_options:
        return run_cli_process(*arguments, check=check, cwd=cwd, **process_options)
    argv = ["shardstream", *map(str, arguments)]
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    stderr = io.StringIO()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    exit_code = 0
    try:
        with (
            chdir(cwd or "."),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            mock.patch.multiple(sys, argv=argv, path=sys.path.copy()),
        ):
            main()
    except SystemExit as error:
        exit_code = error.code or 0
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
    output = stdout.buffer.getvalue().decode()
    assert not check or exit_code == 0, output + stderr.getvalue()
    return subprocess.CompletedProcess(argv, exit_code, output, stderr.getvalue())


def run_command(*arguments):
    """Run a `shardstream` command in this process, and return what it prints. Errors propagate."""
    from shardstream.cli.app import app
    from shardstream.errors import ShardstreamError, render_flags

    with redirect_stdout(output := io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)):
        try:
            app(list(map(str, arguments)), standalone_mode=False)
        except ShardstreamError as error:
            error.args = (render_flags(error.message),)  # as `main` would print it
            raise
    return output.buffer.getvalue().decode()


def start_forked(function, *arguments):
    """Run a function in a new process, which does not spend a second on imports."""
    context = multiprocessing.get_context("forkserver")
    (process := context.Process(target=function, args=arguments)).start()
    return process


def wait_for_exit(process):
    process.join(120)
    process.kill()
    return process.exitcode
