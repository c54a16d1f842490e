import numpy as np
import pytest

from shardstream.storage.spool import Spool, concatenate_chunks

PARTS = [np.arange(50, dtype=np.uint8), np.arange(300, dtype=np.uint16), np.ones(1, np.uint8)]


@pytest.fixture(autouse=True)
def spool_small_arrays(monkeypatch):
    monkeypatch.setattr("shardstream.storage.spool.MIN_SPOOLED_BYTES", 40)


def test_a_wider_part_widens_the_mapped_file():
    values = concatenate_chunks({"ids": part} for part in PARTS)["ids"]
    assert values.tolist() == np.concatenate(PARTS).tolist()
    assert not values.flags.writeable


def test_a_full_disk_keeps_the_parts_in_memory(monkeypatch):
    spool = Spool()
    spool.append(PARTS[0])
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    for part in PARTS[1:]:
        spool.append(part)
    assert spool.finish().tolist() == np.concatenate(PARTS).tolist()
