import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.processes import run_cli, run_process
from tests.support import read_samples


@pytest.fixture
def write_ids(tmp_path):
    def write_ids(src, tgt, *flags, **options):
        for name, text in (("a.ids", src), ("b.ids", tgt)):
            if text is not None:
                (tmp_path / name).write_text(text)
        files = ["--src", "a.ids", "--tgt", "b.ids"]
        return run_cli("write", "out", *files, "--ids", *flags, cwd=tmp_path, **options)

    return write_ids


def test_write_ends_with_a_summary_that_info_repeats(write_ids, tmp_path):
    result = write_ids("5 6\n\n70000\n", "7\n8\n9 9\n", "--pad-id", "1")
    assert read_samples(tmp_path / "out") == [
        {"src": [5, 6], "tgt": [7]},
        {"src": [70000], "tgt": [9, 9]},
    ]
    assert (result.stdout, result.stderr) == (
        run_cli("info", tmp_path / "out").stdout.split("\n\n")[0] + "\n",
        "",
    )
    assert "1 empty" in result.stdout
    info = json.loads(run_cli("info", tmp_path / "out", "--json").stdout)
    assert (info["samples"], info["filtered"]) == (2, {"empty": 1})
    assert info["fields"]["src"] == {"kind": "tokens", "pad_id": 1, "tokens": 3}


@pytest.mark.parametrize(
    ("src", "tgt", "message"),
    [
        ("1\n2\n", "1\n", "a.ids has 2 lines but b.ids has 1 lines"),
        ("1\n2\n", "1\nx\n", "b.ids, line 2: 'x'"),
        ("1\n-2\n", "1\n2\n", "a.ids, line 2: '-2'"),
        ("", "", "a.ids and b.ids is empty"),
        ("\n", "1\n", "All 1 samples were left out"),
        ("1\n", None, "Cannot read b.ids"),
    ],
)
def test_bad_input_prints_one_error_and_writes_nothing(write_ids, tmp_path, src, tgt, message):
    result = write_ids(src, tgt, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_write_replaces_a_dataset_only_with_overwrite(write_ids, tmp_path):
    write_ids("1\n", "2\n")
    assert "--overwrite" in write_ids("3\n", "4\n", check=False).stderr
    assert read_samples(tmp_path / "out") == [{"src": [1], "tgt": [2]}]
    write_ids("3\n", "4\n", "--overwrite")
    assert read_samples(tmp_path / "out") == [{"src": [3], "tgt": [4]}]


def test_append_adds_to_a_dataset(write_ids, tmp_path):
    write_ids("1\n", "2\n", "--pad-id", "9")
    write_ids("3\n", "4\n", "--append")
    assert read_samples(tmp_path / "out") == [{"src": [1], "tgt": [2]}, {"src": [3], "tgt": [4]}]


def test_write_shows_progress_on_a_terminal(tmp_path):
    file = tmp_path / "a"
    file.write_text("1\n" * 1234)
    controller_fd, terminal_fd = pty.openpty()
    command = ["write", tmp_path / "out", "--src", file, "--tgt", file, "--ids"]
    env = {**os.environ, "TERM": "xterm"}
    process = subprocess.Popen(
        [sys.executable, "-m", "shardstream", *command], stderr=terminal_fd, env=env
    )
    os.close(terminal_fd)
    output = b""
    # Read while the command runs: it blocks once the terminal's buffer is full.
    with open(controller_fd, "rb", buffering=0) as terminal, suppress(OSError):
        while data := terminal.read(4096):
            output += data
    assert process.wait() == 0
    assert b"1,234 records" in output


def test_head_prints_the_first_samples_across_blocks(corpus, pairs):
    lines = run_cli("head", corpus, "-n", "40", "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == pairs[:40]


def test_head_prints_no_error_on_a_broken_pipe(corpus):
    result = run_process(
        "sh", "-c", f"{sys.executable} -m shardstream head {corpus} -n 999 | head -1"
    )
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
