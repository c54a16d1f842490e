import json

import pytest

from shardstream import Corpus
from tests.support import read_corpus_rows


@pytest.fixture
def save_file(tmp_path):
    """Write text, bytes, or a list of records as JSON Lines, and return the file."""

    def save_file(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    return save_file


@pytest.fixture
def read_records(save_file):
    """Save a file, and return the rows that `Corpus.records` reads from it."""

    def read_records(name, content, *fields, **options):
        return read_corpus_rows(Corpus.records(save_file(name, content), *fields, **options))

    return read_records
