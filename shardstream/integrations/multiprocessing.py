"""Starting child processes under forkserver or spawn, and ending them with their parent."""

import dis
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import forkserver
from types import FrameType
from typing import Any, ClassVar

from shardstream.errors import OptionError
from shardstream.integrations.private_names import check_private_names

check_private_names("python", multiprocessing.current_process(), "_config")
check_private_names(
    "python",
    forkserver,
    "_forkserver._lock",
    "_forkserver._preload_modules",
    "_forkserver._forkserver_pid",
    "_forkserver._forkserver_alive_fd",
)

_MAIN_MODULE = "__main__"
# Code that mentions one of these can tell the main process from a child that imports the script.
_GUARD_NAMES = (_MAIN_MODULE, "__mp_main__", "parent_process", "current_process")
_BOOTSTRAP_POLL_SECONDS = 0.05
_preloaded_modules: set[str] = set()


def follow_parent() -> None:
    """In a child process, ignore Ctrl-C, which the parent handles, and exit if the parent dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start_parent_watchdog()


def start_parent_watchdog() -> None:
    """In a child process, exit as soon as the parent is dead, also if a fork server is between."""
    threading.Thread(target=_exit_with_parent, name="shardstream-watchdog", daemon=True).start()


def _exit_with_parent() -> None:
    # A child unpickles its arguments before multiprocessing records its parent.
    parent = multiprocessing.parent_process()
    while parent is None:
        time.sleep(_BOOTSTRAP_POLL_SECONDS)
        parent = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def replace_environment(environment: Mapping[str, str]) -> None:
    """Make `os.environ` equal `environment`. A fork server keeps the one that it started with."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


class ChildMessage:
    """Bytes for each child that forkserver or spawn starts, whatever the child's arguments are.

    multiprocessing copies a process's configuration to its children, and this is an entry in it.
    """

    _provider: ClassVar[Callable[[], bytes]] = bytes

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    @classmethod
    def set_provider(cls, provider: Callable[[], bytes]) -> None:
        """Call `provider` at each start of a child, for the bytes that the child receives."""
        cls._provider = provider
        _get_process_config().setdefault(__name__, cls(b""))

    @staticmethod
    def get_received() -> bytes:
        """Return the bytes that the parent sent, which are empty in the main process."""
        message = _get_process_config().get(__name__)
        if message is None:
            return b""
        return message._payload

    def __reduce__(self) -> tuple[Any, ...]:
        return ChildMessage, (ChildMessage._provider(),)


def _get_process_config() -> dict[str, ChildMessage]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def preload_modules(module_names: Sequence[str]) -> None:
    """Make the fork server import these modules once, after those on the user's preload list.

    A running server that has none of them is replaced. Its children are not affected.
    """
    # multiprocessing has a setter for the preload list, but no getter and no restart.
    server: Any = forkserver._forkserver
    with server._lock:
        current_names = server._preload_modules
        is_missing = _preloaded_modules.union(current_names).isdisjoint(module_names)
        if is_missing and server._forkserver_pid is not None:
            _detach_fork_server(server)
        _preloaded_modules.update(module_names)
        server._preload_modules = list(dict.fromkeys([*current_names, *module_names]))


def _detach_fork_server(server: Any) -> None:
    """Let the running server exit after its last child, so that the next start launches another."""
    os.close(server._forkserver_alive_fd)
    # The server is a child of this process, and would remain as a zombie.
    threading.Thread(target=os.waitpid, args=(server._forkserver_pid, 0), daemon=True).start()
    server._forkserver_alive_fd = None
    server._forkserver_pid = None


def check_main_guard(alternative: str) -> None:
    """Raise `OptionError` if a child that imports the main script would run the current call again.

    The check is made in the parent, so that no part of the script runs twice. `alternative` is
    the option that avoids child processes, such as "num_workers=0".
    """
    main_module = sys.modules[_MAIN_MODULE]
    script_path = getattr(main_module, "__file__", None)
    module_name = getattr(main_module.__spec__, "name", "")
    # Children do not import a notebook, a `-c` command or a package's __main__.py.
    if script_path is None or module_name.rpartition(".")[2] == _MAIN_MODULE:
        return
    if not module_name and script_path == "<stdin>":
        raise OptionError(
            "Worker processes import the main script, and this one was read from standard input. "
            f"Run it from a file, or pass {alternative}."
        )
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not _has_passed_guard(frame):
        if frame.f_globals is vars(main_module) and frame.f_code.co_name == "<module>":
            raise OptionError(
                f"{script_path}, line {frame.f_lineno}, starts worker processes outside a main "
                "guard. Each worker imports the script, and would run that line again. Move the "
                f'script\'s top-level code under `if __name__ == "{_MAIN_MODULE}":`, or pass '
                f"{alternative}."
            )
        frame = frame.f_back


def _has_passed_guard(frame: FrameType) -> bool:
    """Return whether the frame's code, up to its current line, tests for the main process."""
    code = frame.f_code
    # This test avoids disassembling most frames.
    if not any(name in code.co_consts or name in code.co_names for name in _GUARD_NAMES):
        return False
    return any(
        instruction.argval in _GUARD_NAMES and (instruction.line_number or 0) <= frame.f_lineno
        for instruction in dis.get_instructions(code)
    )
