"""Finding a dataset's latest manifest without listing its directory.

`manifest.json` is the first manifest or a copy of a later one, and a delayed request may have
restored an old copy. Each later write therefore commits by creating a record that is named after
the hash of the previous manifest, and a reader follows the chain of records to its end.
"""

import json
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from shardstream.errors import DatasetNotFoundError
from shardstream.format.manifest import FILE_NAME, MANIFEST, Manifest
from shardstream.format.wire import compute_hex_hash, make_corruption_error
from shardstream.storage.directory import Directory
from shardstream.storage.threads import map_in_threads

RECORD_PREFIX = "manifest-after-"
_MAX_RECORD_BYTES = 1024


class ManifestRef(NamedTuple):
    """A committed manifest. `text` is None if the file is missing, corrupt or not yet read."""

    file: str
    hash: str
    text: bytes | None

    def parse_manifest(self, directory: Directory) -> Manifest:
        """Decode `text`, or raise `DamagedDataError` for the file in `directory`."""
        location = directory.describe(self.file)
        if self.text is None:
            raise make_corruption_error(location, "it is missing, or not what was committed")
        return Manifest.unpack(self.text, location)

    def pack_record(self) -> bytes:
        """Return the content of a commit record that points to this manifest."""
        return json.dumps({"file": self.file, "hash": self.hash}).encode()


def get_record_name(manifest_hash: str) -> str:
    """Return the name of the record that commits the successor of `manifest_hash`."""
    return f"{RECORD_PREFIX}{manifest_hash}.json"


def find_latest_manifest(directory: Directory) -> ManifestRef | None:
    """Return the end of the chain in `directory`, or None if there is no `manifest.json`."""
    text = directory.read(MANIFEST)
    if text is None:
        return None
    latest = ManifestRef(MANIFEST, compute_hex_hash(text), text)
    # Records outlive their manifests. If a manifest with the same bytes is written again, the
    # chain has a cycle.
    visited_hashes = {latest.hash}
    while True:
        chain_end = _follow_records(directory, latest, visited_hashes)
        if chain_end is latest:
            return latest
        latest = chain_end
        text = directory.read(latest.file)
        if text is not None and compute_hex_hash(text) == latest.hash:
            return latest._replace(text=text)
        # A later write may have deleted that manifest, but only after creating its own record.


def require_latest_manifest(directory: Directory) -> ManifestRef:
    """Return `find_latest_manifest(directory)`, or raise `DatasetNotFoundError`."""
    latest = find_latest_manifest(directory)
    if latest is None:
        raise DatasetNotFoundError(
            f"There is no dataset at {directory.name}: it has no {MANIFEST}. Check the path; "
            "if a write was interrupted there, run it again."
        )
    return latest


def find_chain_ends(directory: Directory, files: Iterable[str]) -> list[str]:
    """Return the hash of each manifest that a record in `files` points to, and none follows."""
    records = sorted(file for file in files if file.startswith(RECORD_PREFIX))
    targets = map_in_threads(partial(_read_record, directory), records, directory.is_local)
    hashes = {target.hash for target in targets if target}
    return sorted(value for value in hashes if get_record_name(value) not in records)


def _follow_records(
    directory: Directory, current: ManifestRef, visited_hashes: set[str]
) -> ManifestRef:
    """Return the last manifest that `current` leads to, and add the path to `visited_hashes`."""
    while True:
        successor = _read_record(directory, get_record_name(current.hash))
        if successor is None or successor.hash in visited_hashes:
            return current
        current = successor
        visited_hashes.add(current.hash)


def _read_record(directory: Directory, file: str) -> ManifestRef | None:
    # An invalid record counts as missing: some servers answer any name with a web page, and on
    # some mounts a new file is empty at first.
    try:
        record = json.loads(directory.peek(file, _MAX_RECORD_BYTES) or b"")
        is_valid = FILE_NAME.fullmatch(record["file"]) and FILE_NAME.fullmatch(record["hash"])
    except KeyError, TypeError, ValueError:
        return None
    if not is_valid:
        return None
    return ManifestRef(record["file"], record["hash"], None)
