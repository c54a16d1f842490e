"""`shardstream verify`."""

import json
import sys

from shardstream.cli.arguments import AsJson, Dataset
from shardstream.cli.output import escape_control_characters, format_size, show_progress
lazy from shardstream.inspection.verify import check_files
lazy from shardstream.storage.opening import Storage
lazy from shardstream.storage.shards import Snapshot


def verify(dataset: Dataset, as_json: AsJson = False) -> None:
    """Check every block, and list the damaged files. Exits with status 1 if there are any.

    Example: shardstream verify s3://bucket/corpus
    """
    snapshot = Snapshot(Storage().open_directory(dataset))
    files = snapshot.manifest.files
    errors: dict[str, str] = {}
    with show_progress("Checking") as update_progress:
        for checked_count, (entry, error) in enumerate(check_files(snapshot), 1):
            update_progress(checked_count / len(files), "Checking")
            if error:
                errors[entry.file] = error
    if as_json:
        print(json.dumps({"files": len(files), "damaged": errors}, indent=2))
    else:
        for error in errors.values():
            print(escape_control_characters(error))
        total_size = format_size(sum(entry.bytes for entry in files))
        print(f"{len(files):,} files, {total_size}: {len(errors) or 'none'} damaged")
    sys.exit(1 if errors else 0)
