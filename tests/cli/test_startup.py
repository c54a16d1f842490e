import sys

import shardstream
from tests.processes import run_process

HEAVY_LIBRARIES = {"torch", "pyarrow", "tokenizers", "transformers", "distributed", "fsspec"}


def test_version_is_printed_without_importing_heavy_libraries():
    result = run_process(sys.executable, "-X", "importtime", "-m", "shardstream", "--version")
    assert result.stdout == f"shardstream {shardstream.__version__}\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY_LIBRARIES
