"""One write to an object store, as if from a separate machine. It records success in a file."""

import json
import tempfile

import pyarrow as pa

from shardstream import Retries, ShardstreamError, Writer


def write(url, options, mode, content, should_abort, directory):
    tempfile.tempdir = str(directory)  # the directory of this machine's writer locks
    storage = {"storage_options": options, "retries": Retries(pause_seconds=0.001)}
    try:
        with Writer(url, mode=mode, eos_id=0, block_samples=1, shard_bytes=1, **storage) as writer:
            # A sample this long ends a task, so its shard is stored before the write ends.
            writer.write_table(pa.table({"src": [[content] * 2**19, [content, 1]]}))
            if should_abort:
                writer.abort()
                return
    except ShardstreamError as error:
        if "Another writer" in str(error) or "already holds" in str(error):
            return
        raise
    (directory / "success").write_text(json.dumps(writer.manifest.generation))
