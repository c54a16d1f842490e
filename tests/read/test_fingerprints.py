"""A state identifies what the user chose, and not how this version's classes are written."""

import json
import subprocess
import sys
from dataclasses import dataclass
from shutil import copytree

import pytest

from shardstream import Mix, Seq2Seq, ShardDataset, Source, StateError, Stream
from shardstream.read.fingerprints import format_value
from tests.processes import ROOT
from tools.golden_cases import CHATS, PAIRS

CHECK_STATES = """
import json, sys
from shardstream.format.schema import Field
from shardstream.plan.options import BatchingConfig
from shardstream import Causal, Seq2Seq
from tools.golden_cases import list_cases

for value_class in (Causal, Seq2Seq, Field):
    assert "new_keyword" in value_class.__dataclass_fields__
    value_class.__name__ = value_class.__qualname__ = "Renamed"
assert BatchingConfig().new_keyword == 0
cases = list_cases()
for saved in json.loads(sys.argv[1]):
    cases[saved["name"]].open().load_state_dict(saved["state"])
"""


def test_renamed_classes_and_new_keywords_break_no_state(tmp_path):
    package = copytree(ROOT / "shardstream", tmp_path / "shardstream")
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    for file, declaration in {
        "batch/layout.py": "    pad_to_multiple_of: int = 1\n",
        "plan/options.py": "    pad_to_multiple_of: int = 1\n",
        "format/schema.py": "    unk_id: int | None = None\n",
    }.items():
        text = (package / file).read_text()
        (package / file).write_text(
            text.replace(declaration, f"{declaration}    new_keyword: int = 0\n")
        )
    lines = (ROOT / "tests/golden/v2/saved_states.jsonl").read_text().splitlines()
    names = {"causal, chats", "stream: seq2seq", "stream: packed", "stream: corpus, filters"}
    states = [saved for saved in map(json.loads, lines) if saved["name"] in names]
    assert len(states) == len(names)
    command = [sys.executable, "-c", CHECK_STATES, json.dumps(states)]
    subprocess.run(command, cwd=tmp_path, check=True)


@dataclass(frozen=True)
class Weighted(Seq2Seq):
    weight: float = 1.0


class Named(Seq2Seq):
    def __repr__(self):
        return "named"


def test_user_layout_is_recorded_with_its_class_name_and_keywords():
    assert format_value(Weighted(lengths=True)) == (
        "Weighted(padding='longest', padding_side='right', pad_to_multiple_of=1, shapes=(), "
        "rows_multiple_of=1, source='src', target='tgt', decoder_start_id=None, lengths=True, "
        "keep=(), max_source_length=None, max_target_length=None, weight=1.0)"
    )
    assert format_value(Named()) == "named"


TAGGED = {
    "source": lambda tag: ShardDataset(Source(PAIRS, tags={"src": tag}), batch_size=4),
    "mix": lambda tag: ShardDataset(Mix({"a": PAIRS}, tags={"a": {"tgt": tag}}), batch_size=4),
    "split samples": lambda tag: ShardDataset(
        Source(CHATS, tags={"input_ids": tag}),
        layout="causal",
        batch_size=4,
        max_length=6,
        too_long="split",
    ),
    "stream": lambda tag: Stream(ShardDataset(Source(PAIRS, tags={"src": tag}))).bucket(64),
}


@pytest.mark.parametrize("name", TAGGED)
def test_state_does_not_load_under_other_tags(name):
    state = next(iter(TAGGED[name](8))).state
    TAGGED[name]([8]).load_state_dict(state)
    with pytest.raises(StateError, match=r"tags is|stream is"):
        TAGGED[name](9).load_state_dict(state)
