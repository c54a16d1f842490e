"""The `write` command on a cluster, with the CPU time and I/O of its own process measured."""

import re
import socket
import time
from pathlib import Path
from typing import Any

import distributed  # noqa: F401  (imported before the counting starts, as are the next)

import shardstream.write.writer  # noqa: F401
from shardstream.cli.app import app
from tools.bench.jobs import Figures


def _get_io_bytes() -> int:
    return sum(map(int, re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())))


def write(out: str, flags: list[str]) -> Figures:
    sizes = []  # /proc/self/io excludes sockets

    def count_bytes(method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            result = method(*arguments)
            sizes.append(result if isinstance(result, int) else len(result))
            return result

        return call

    for name in ("send", "sendmsg", "recv", "recv_into"):
        setattr(socket.socket, name, count_bytes(getattr(socket.socket, name)))
    start_bytes = _get_io_bytes()
    import_seconds = time.process_time()
    app(["write", out, *flags], standalone_mode=False)
    cpu = time.process_time()
    return {
        "cpu": cpu,
        "working": cpu - import_seconds,
        "bytes": _get_io_bytes() - start_bytes + sum(sizes),
    }
