"""One change of a dataset in an object store, as if from a separate machine."""

import tempfile

from shardstream import Retries, ShardstreamError, add_fields, drop_fields


def make_values(name, sample_count):
    return [f"{name} {index}" for index in range(sample_count)]


def change_fields(url, options, action, name, sample_count, directory):
    """Add or drop the field `name`, and record success in a file of `directory`."""
    tempfile.tempdir = str(directory)  # the directory of this machine's writer locks
    storage = {"storage_options": options, "retries": Retries(pause_seconds=0.001)}
    try:
        if action == "add":
            add_fields(url, {name: make_values(name, sample_count)}, **storage)
        else:
            drop_fields(url, name, purge=True, **storage)
    except ShardstreamError as error:
        if "Another writer" in str(error):
            return
        raise
    (directory / "success").touch()
