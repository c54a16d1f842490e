"""Column inference, and the fields and option names of the errors that reading raises."""

import dataclasses

import pytest

from shardstream import Corpus
from shardstream.errors import InputError, render_flags
from shardstream.ingest.inference.columns import ColumnInference
from shardstream.ingest.inference.mapping import ColumnMapping
from tests.support import read_corpus_rows


def test_mapping_is_inferred_once_and_frozen():
    empty_mapping = ColumnMapping()
    inference = ColumnInference(empty_mapping)
    mapping = inference.infer_mapping(["question", "answer"], "first.csv")
    assert mapping.fields == {"src": "question", "tgt": "answer"}
    assert inference.infer_mapping(["source", "target"], "second.csv") is mapping
    assert not empty_mapping.fields
    with pytest.raises(dataclasses.FrozenInstanceError):
        mapping.fields = {}


@pytest.mark.parametrize(
    ("name", "content", "options", "keyword", "flag"),
    [
        ("a.tsv", "foo\tbar\nx\ty\n", {}, "fields={'src': 1, 'tgt': 2}", "--field src=1"),
        ("a.tsv", "src\ttgt\nx\n", {}, "skip_bad=True", "--skip-bad"),
        ("a.jsonl", [{"question": "q", "answer": "a", "label": 2}], {}, "label='label'", "--label"),
        ("a.data", "x\n", {}, "Pass format with", "Pass --format with"),
        # The marker of an undecodable byte in a column name is no option reference.
        ("a.csv", b"\xff,b\nx,y\n", {"fields": {"src": "c"}, "skip_bad": True}, "b. Ch", "b. Ch"),
    ],
)
def test_error_names_keyword_in_python_and_flag_in_cli(
    save_file, name, content, options, keyword, flag
):
    with pytest.raises(InputError) as caught:
        read_corpus_rows(Corpus.records(save_file(name, content), **options))
    assert keyword in str(caught.value)
    assert " --" not in str(caught.value)
    assert flag in render_flags(caught.value.message)


def test_skipped_record_keeps_location_with_colon_in_file_name(save_file):
    corpus = Corpus.records(save_file("news: 2020.tsv", "src\ttgt\na\tb\nc\nd\te\n"), skip_bad=True)
    assert len(read_corpus_rows(corpus)) == 2
    assert corpus.read_stats.bad_locations == ["news: 2020.tsv, line 3"]
