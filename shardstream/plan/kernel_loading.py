"""Imports a module of kernels on first use, so that a program that needs none never loads Numba."""

import importlib
import os
import threading
from functools import cache
from types import ModuleType

# A fork waits for a thread that is loading kernels, or the child would inherit Numba's locks.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def load_kernels(module_name: str) -> ModuleType:
    """Import `module_name`. Unlike a lazy import, this is safe while another thread forks."""
    with _lock:
        return importlib.import_module(module_name)
