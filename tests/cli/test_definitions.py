"""Commands on `MODULE:NAME`, and `head --search`."""

import json
import shutil
import sys

import pytest

from shardstream import ShardDataset
from tests.processes import run_cli
from tests.support import read_samples, write_samples

MODULE = """
import argparse
from shardstream import Mix, ShardDataset, Source

argparse.ArgumentParser().parse_args()
print("This must not corrupt the JSON output.")
source = Source(CORPUS, where="length(src) > 20")
mix = Mix({"long": source, "reversed": Source(CORPUS, fields={"src": "tgt", "tgt": "src"})})

def shorten(sample, rng):
    return {**sample, "src": sample["src"][: rng.integers(1, 4)]}

def make_dataset(rank=0):
    options = {"max_tokens": 200, "seed": 4, "step_multiple": 7, "augment": shorten}
    return ShardDataset(mix, rank=rank, world_size=2, **options)
"""


@pytest.fixture
def module(corpus, tmp_path, monkeypatch):
    """The module `my_run`, in the working directory."""
    (tmp_path / "my_run.py").write_text(MODULE.replace("CORPUS", repr(str(corpus))))
    monkeypatch.chdir(tmp_path)
    # The first command imports the module.
    run_cli("plan", "my_run:source", "--batch-size=8", "--json")
    yield sys.modules["my_run"]
    del sys.modules["my_run"]


def run_json_lines(*arguments):
    return list(map(json.loads, run_cli(*arguments, "--json").stdout.splitlines()))


def test_plan_takes_the_options_of_a_dataset_unless_a_flag_overrides_them(module):
    del sys.modules["my_run"]
    forecast = json.loads(run_cli("plan", "my_run.py:make_dataset", "--json").stdout)
    assert forecast["steps"] == len(module.make_dataset())
    flags = ["--max-tokens=400", "--world-size=1", "--step-multiple=1", "--json"]
    forecast = json.loads(run_cli("plan", "my_run:make_dataset", *flags).stdout)
    expected = ShardDataset(module.mix, max_tokens=400, seed=4, augment=module.shorten)
    assert forecast["steps"] == len(expected)


def test_head_and_export_show_the_samples_of_a_source(module, pairs):
    selected = {index: pair for index, pair in enumerate(pairs) if len(pair["src"]) > 20}
    assert run_json_lines("head", "my_run:source", "-n", 600) == list(selected.values())
    assert run_json_lines("export", "my_run:source", "-") == list(selected.values())
    last_index = max(selected)
    assert run_json_lines("head", "my_run:source", "--index", last_index) == [pairs[last_index]]
    unselected_index = min(set(range(503)) - selected.keys())
    result = run_cli("head", "my_run:source", "--index", unselected_index, check=False)
    assert f"No sample has the index {unselected_index}" in result.stderr


@pytest.mark.parametrize("name", ["mix", "make_dataset"])
def test_head_and_export_show_each_source_of_a_mix(module, name):
    samples = {key: read_samples(source) for key, source in module.mix.sources.items()}
    records = run_json_lines("head", f"my_run:{name}", "-n", 1)
    assert {record["source"]: record["sample"] for record in records} == {
        key: values[0] for key, values in samples.items()
    }
    assert run_json_lines("export", f"my_run:{name}", "-") == samples["long"] + samples["reversed"]


def test_state_of_an_augmented_mix_is_replayed(module, tmp_path):
    batches = [list(module.make_dataset(rank))[5] for rank in range(2)]
    (tmp_path / "state.json").write_text(json.dumps(batches[0].state))
    records = run_json_lines("head", "my_run:make_dataset", "--state=state.json", "--ids")
    expected = []
    for rank, batch in enumerate(batches):
        rows = zip(batch.sources.tolist(), batch.indices.tolist(), batch["input_ids"], strict=True)
        for source, index, ids in rows:
            expected.append((rank, ["long", "reversed"][source], index, ids[ids > 0].tolist()))
    assert [(r["rank"], r["source"], r["index"], r["sample"]["src"]) for r in records] == expected
    assert "MODULE:NAME" in run_cli("head", "my_run:mix", "--state=state.json", check=False).stderr


@pytest.mark.parametrize("name", ["source", "mix"])
def test_state_gives_the_options_of_a_source(module, tmp_path, pairs, name):
    batch = list(ShardDataset(getattr(module, name), max_tokens=300, seed=9))[3]
    (tmp_path / "state.json").write_text(json.dumps(batch.state))
    records = run_json_lines("head", f"my_run:{name}", "--state=state.json")
    assert [record["index"] for record in records] == batch.indices.tolist()
    expected = [ids[ids > 0].tolist() for ids in batch["input_ids"]]
    assert [record["sample"]["src"] for record in records] == expected


@pytest.mark.parametrize(
    "argument", ["run:first", "./run:first", "file:run:first", "file://{}/run:first"]
)
def test_location_with_a_colon_is_not_imported(corpus, pairs, tmp_path, argument):
    shutil.copytree(corpus, tmp_path / "run:first")
    result = run_cli("head", argument.format(tmp_path), "-n", 1, "--json", cwd=tmp_path)
    assert json.loads(result.stdout) == pairs[0]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("absent.run:dataset", "no module 'absent.run'"),
        ("absent.py:dataset", "no module 'absent'"),
        ("my_run:absent", "my_run has no 'absent'"),
        ("my_run:argparse", "got module"),
    ],
)
def test_invalid_reference_prints_one_error(module, argument, message):
    result = run_cli("head", argument, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_search_finds_text_in_any_field_and_case(corpus, tmp_path):
    samples = [
        {"src": f"sentence {index}", "tgt": f"Straße {index % 7}!", "note": f"note-{index}."}
        for index in range(60)
    ]
    path = write_samples(tmp_path, samples, tokenizer="openai-community/gpt2", block_samples=2)
    assert run_json_lines("head", path, "--search=STRASSE 3", "-n", 99) == samples[3::7]
    assert run_cli("head", path, "--search=note-58.").stdout.startswith("58  ")
    assert "No sample contains" in run_cli("head", path, "--search=absent", check=False).stderr
    assert "no text to search" in run_cli("head", corpus, "--search=a", check=False).stderr
