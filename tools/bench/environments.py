"""The peers' environments, which are installed on first use and shared by all checkouts."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock

CACHE_DIRECTORY = Path(
    os.environ.get("XDG_CACHE_HOME", "~/.cache"), "shardstream-bench"
).expanduser()
# Peers get the release that shardstream runs on, so that tensor creation costs the same.
_TORCH = f"torch=={metadata.version('torch').partition('+')[0]}"
PEERS = {
    "datasets": [
        _TORCH,
        "datasets==5.3.*",
        "transformers==5.27.*",
        "webdataset",
        "sentencepiece",
    ],
    "datatrove": ["datatrove==0.10.*", "orjson", "regex", "tokenizers", "xxhash<4"],
    "fast_tokenizers": ["gigatoken==0.10.*", "fastokens==0.3.*", "numpy"],
    "lance": [_TORCH, "pylance==15.*", "numpy"],
    "lancedb": [_TORCH, "lancedb==0.42.*"],
    "lhotse": [_TORCH, "lhotse==2.0.*", "urllib3"],
    "litdata": [_TORCH, "litdata==0.2.78", "pyarrow"],
    "trl": [_TORCH, "trl==1.21.*", "transformers==5.27.*"],
    "webdataset": [_TORCH, "webdataset==1.0.2", "msgpack"],
    "zephon": [_TORCH, "zephon==0.2.*", "pyarrow"],
}
# datatrove reads JSON with orjson, which has no build for Python 3.15.
_PEER_INTERPRETERS = {"datatrove": "3.14"}


@contextmanager
def lock_cache_entry(name: str) -> Iterator[Path]:
    """Yield the path of `name` in the cache, while other benchmark processes wait for it."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE_DIRECTORY / f"{name}.lock"):
        yield CACHE_DIRECTORY / name


def _run_uv(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@cache
def get_interpreter(library: str) -> str:
    """Return the interpreter that has `library`, installing a peer on first use."""
    if library not in PEERS:
        return sys.executable
    with lock_cache_entry(library) as environment:
        python = environment / "bin/python"
        stamp = environment / "installed"
        requirements = " ".join(PEERS[library])
        if not stamp.exists() or stamp.read_text() != requirements:
            print(f"Installing {requirements}", file=sys.stderr)
            shutil.rmtree(environment, ignore_errors=True)
            base_python = _PEER_INTERPRETERS.get(library, sys.executable)
            _run_uv("venv", "--no-project", "--python", base_python, environment)
            _run_uv("pip", "install", "--python", python, *PEERS[library])
            stamp.write_text(requirements)
    return str(python)


@cache
def install_tokenizers(version: str) -> str:
    """Return a directory with `version` of tokenizers, for the PYTHONPATH of any environment."""
    with lock_cache_entry(f"tokenizers-{version}") as directory:
        if not (directory / "tokenizers").exists():
            options = ["--no-deps", "--python", sys.executable, "--target", directory]
            _run_uv("pip", "install", *options, f"tokenizers=={version}")
    return str(directory)
