"""Decides which samples are duplicates. Only the writer's process sees all samples in order."""

import numpy as np

from shardstream.encode.duplicates import DuplicateKeys, DuplicateStatus, SeenHashes
from shardstream.encode.encoder import Encoder
from shardstream.ragged import Array
from shardstream.storage.shards import Snapshot
from shardstream.storage.threads import check_stop
from shardstream.write.near_duplicates import NearDuplicateIndex


class Deduplicator:
    """Remembers the samples so far, starting with those of `base`, the dataset appended to."""

    def __init__(self, encoder: Encoder, base: Snapshot | None) -> None:
        self._encoder = encoder
        self._unread_base = base
        self._seen_hashes = SeenHashes()
        self._near_index = None
        threshold = encoder.config.filters.near_duplicates
        if threshold:
            self._near_index = NearDuplicateIndex(threshold)

    def classify(self, keys: DuplicateKeys) -> Array:
        """Add the next samples, and return the `DuplicateStatus` of each."""
        self._add_base()
        statuses = np.full(keys.sample_count, DuplicateStatus.NEW, np.uint8)
        if keys.hashes is not None:
            statuses[~self._seen_hashes.add(keys.hashes)] = DuplicateStatus.EXACT
        if self._near_index and keys.signatures is not None:
            rows = np.flatnonzero(statuses == DuplicateStatus.NEW)
            statuses[rows[self._near_index.add(keys.signatures[rows])]] = DuplicateStatus.NEAR
        return statuses

    def close(self) -> None:
        """Delete the temporary files."""
        if self._near_index:
            self._near_index.close()

    def _add_base(self) -> None:
        base = self._unread_base
        self._unread_base = None
        if not base:
            return
        for samples in base.read_blocks(np.arange(len(base.blocks))):
            check_stop()
            keys = self._encoder.compute_stored_keys(samples)
            if keys.hashes is not None:
                self._seen_hashes.add(keys.hashes)
            if self._near_index and keys.signatures is not None:
                self._near_index.add(keys.signatures, keeps_all=True)
