"""Bounding the resident memory of a scan over an array that is mapped from a file."""

import mmap
from typing import Any

import numpy as np

from shardstream.ragged import Array

_CAN_RELEASE_PAGES = hasattr(mmap, "MADV_DONTNEED")


def release_pages(values: Array) -> None:
    """If `values` views a read-only mapped file, unmap its pages until they are read again."""
    base: Any = values
    while isinstance(base, np.ndarray):
        base = base.base
    mapping = getattr(base, "obj", base)
    # A copy-on-write mapping would lose its changes.
    if isinstance(mapping, mmap.mmap) and memoryview(mapping).readonly and _CAN_RELEASE_PAGES:
        mapping.madvise(mmap.MADV_DONTNEED)
