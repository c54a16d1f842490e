import json
import re
import shutil
import sys
from collections import Counter

import numpy as np
import pytest

from shardstream import Seq2Seq, ShardDataset
from tests.processes import ROOT, run_cli, run_process
from tests.read.test_balance import compute_utilization, measure_work
from tests.read.test_mix import sentences
from tests.servers import serve
from tests.support import make_pairs, simulate_workers, write_samples

COMMANDS = ["write", "vocab", "info", "head", "plan", "report", "verify", "export"]


def test_info_prints_length_histograms_without_reading_shards(corpus, pairs, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy", ignore=shutil.ignore_patterns("*.zst"))
    reported = json.loads(run_cli("info", copy, "--json").stdout)["lengths"]
    for title, measure in (("longest of src, tgt", max), ("length of src + tgt", sum)):
        lengths = np.array([measure(map(len, pair.values())) for pair in pairs])
        stats = reported[title]
        assert (stats["least"], stats["median"], stats["most"]) == tuple(
            np.percentile(lengths, [0, 50, 100])
        )
        assert [n for _, _, n in stats["bins"]] == [
            ((lengths >= low) & (lengths <= high)).sum() for low, high, _ in stats["bins"]
        ]
        assert sum(n for _, _, n in stats["bins"]) == 503
    assert run_cli("info", copy).stdout.count("█" * 40) >= 2
    assert "#" * 40 in run_cli("info", copy, env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("layout", ["seq2seq", "packed"])
def test_plan_matches_a_real_epoch(tmp_path, layout):
    write_samples(tmp_path, make_pairs(4000), block_samples=20, shard_bytes=50_000)
    options = {"max_tokens": 600, "max_length": 75, "window_bytes": 60_000, "layout": layout}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--world-size=3", "--workers=2"]
    reported = json.loads(run_cli("plan", tmp_path, *flags, "--json").stdout)
    batches = []
    ranges = []
    with serve(tmp_path) as (url, requests):
        for rank in range(3):
            dataset = ShardDataset(url, rank=rank, world_size=3, **options)
            requests.clear()
            batches += simulate_workers(dataset, 2)
            ranges += [byte_range for path, byte_range, _ in requests if "shard" in path]
    sizes = [1 - int(a) + int(b) for a, b in (r.removeprefix("bytes=").split("-") for r in ranges)]
    assert (reported["steps"], reported["samples"], reported["truncated"]) == (
        len(dataset),
        4000,
        dataset.num_truncated,
    )
    assert (reported["rank_bytes"], reported["rank_requests"]) == (
        sum(sizes) // 3,
        round(len(sizes) / 3),
    )
    keys = ["input_ids", "labels"][: 1 + (layout == "seq2seq")]
    counts = Counter(bool(x) for b in batches for k in keys for x in (b[k] > 0).flatten().tolist())
    assert reported["padding"] == pytest.approx(counts[False] / counts.total(), abs=0.02)
    assert reported["batch_samples"]["median"] == pytest.approx(
        np.median([len(b.indices) for b in batches]), abs=2
    )
    assert f"steps           {len(dataset)} an epoch" in run_cli("plan", tmp_path, *flags).stdout


@pytest.mark.parametrize(
    "option", [{}, {"balance": True}, {"global_batches": 16}, {"global_batches": 4}]
)
def test_plan_predicts_the_busy_fraction_and_suggests_a_flag(tmp_path, option):
    sentences(tmp_path, 40_000, 0, block_samples=200)
    flags = [f"--{k.replace('_', '-')}" + f"={v}" * (v is not True) for k, v in option.items()]
    flags += ["--batch-size=32", "--world-size=4", f"--window-bytes={2**21}"]
    reported = json.loads(run_cli("plan", tmp_path, *flags, "--json").stdout)
    expected = compute_utilization(measure_work(tmp_path, 4, batch_size=32, **option)[0])
    assert reported["busy_share"] == pytest.approx(expected, abs=0.03)
    advice = re.search(r"busy share .*%.*", run_cli("plan", tmp_path, *flags).stdout)[0]
    assert ("--global-batches" in advice and "16" in advice) == (expected < 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 200},
        {"max_tokens": 200, "balance": True, "layout": "bi_encoder"},
        {
            "batch_size": 3,
            "layout": Seq2Seq("tgt", "src", pad_to_multiple_of=8),
            "global_batches": 5,
        },
        {"batch_size": 1, "layout": "packed", "max_length": 128},
        {"max_tokens": 300, "layout": "pair", "max_length": 30, "too_long": "drop"},
    ],
)
def test_head_shows_the_samples_of_a_states_step_on_all_ranks(corpus, pairs, tmp_path, options):
    options = {**options, "seed": 3, "window_bytes": 9000, "world_size": 2}
    by_rank = [simulate_workers(ShardDataset(corpus, rank=r, **options), 2) for r in range(2)]
    file = tmp_path / "state.json"
    file.write_text(json.dumps(by_rank[1][8].state))
    reported = map(
        json.loads, run_cli("head", corpus, "--state", file, "--json").stdout.splitlines()
    )
    assert [(s["step"], s["rank"], s["index"], s["sample"]) for s in reported] == [
        (step, rank, index, pairs[index])
        for step in range(6 if "global_batches" in options else 8, 9)
        for rank in range(2)
        for index in by_rank[rank][step].indices
    ]


def test_head_shows_text_by_index_and_by_a_trainers_state(corpus, tmp_path):
    golden = ROOT / "tests/golden/v1/text"
    lines = run_cli("head", golden).stdout.splitlines()
    assert run_cli("head", golden, "--index", 1).stdout.splitlines() == lines[2:4]
    state = next(iter(ShardDataset(golden, batch_size=9))).state
    file = tmp_path / "state.json"
    file.write_text(json.dumps({"global_step": 1, "loader": state}))
    title, *output = run_cli("head", golden, "--state", file).stdout.splitlines()
    assert (title.partition(":")[0], sorted(output)) == ("epoch 0, step 0, rank 0", sorted(lines))
    assert "data is" in run_cli("head", corpus, "--state", file, check=False).stderr
    assert "counts from 0" in run_cli("head", corpus, "--index", 503, check=False).stderr


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_and_imports_nothing_heavy(command):
    result = run_process(
        sys.executable, "-X", "importtime", "-m", "shardstream", *command.split(), "--help"
    )
    assert f"Example: shardstream {command}" in result.stdout
    assert ("--json" in result.stdout) == bool(command)
    assert not {"numpy", "pyarrow", "torch", "fsspec"} & set(result.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "nowhere"], "no dataset at nowhere"),
        (["plan", "CORPUS"], "--max-tokens or --batch-size"),
        (["plan", "CORPUS", "--max-tokens=9"], "cannot hold"),
        (["plan", "CORPUS", "--batch-size=9", "--layout=bert"], "layout must be"),
        (["export", "CORPUS", "out.csv"], "Cannot infer a format"),
        (["export", "CORPUS", "out.jsonl", "--decode"], "no tokenizer"),
        (["export", "CORPUS", "out.jsonl", "--field=de"], "no field 'de'"),
        (["export", "CORPUS", "/dev/null/out.jsonl"], "Cannot write /dev/null/out.jsonl"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(corpus, tmp_path, arguments, message):
    result = run_cli(
        *(corpus if a == "CORPUS" else a for a in arguments), cwd=tmp_path, check=False
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command", ["info {}", "plan {} --max-tokens 99", "export {} -", "verify {}"]
)
def test_commands_print_no_error_on_a_broken_pipe(corpus, command):
    result = run_process(
        "sh", "-c", f"{sys.executable} -m shardstream {command.format(corpus)} | true"
    )
    assert result.stderr == ""


def test_control_characters_are_escaped(tmp_path):
    text = "[bold]\x1b[31m\x9b\r\u202e"
    write_samples(tmp_path, [{text: [5], "note": text}])
    for command in ("info", "head"):
        output = run_cli(command, tmp_path).stdout
        assert r"[bold]\x1b[31m\x9b\r\u202e" in output
        assert not set(output) & set(text[6:]) - set("[31m")
