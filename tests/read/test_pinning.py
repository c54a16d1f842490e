"""Pinning and non-blocking copies follow `torch.accelerator`, which is simulated here."""

from collections import UserDict
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch

from shardstream import Loader, ShardDataset


@dataclass(frozen=True)
class FakeTensor:
    """Records how it was pinned and copied."""

    pinned_on: int | None = None
    non_blocking: bool | None = None

    def pin_memory(self):
        return replace(self, pinned_on=torch.accelerator.current_device_index())

    def to(self, device, non_blocking):
        return replace(self, non_blocking=non_blocking)


def simulate_accelerator(monkeypatch, device_type):
    indices = [2]

    @contextmanager
    def select_device(index):
        indices.append(index)
        yield
        indices.pop()

    accelerator = torch.accelerator
    monkeypatch.setattr(accelerator, "current_accelerator", lambda **_: torch.device(device_type))
    monkeypatch.setattr(accelerator, "current_device_index", lambda: indices[-1])
    monkeypatch.setattr(accelerator, "device_index", select_device)


@pytest.mark.parametrize(
    ("accelerator", "options", "expected"),
    [
        ("xpu", {"device": "xpu"}, FakeTensor(2, True)),
        ("xpu", {"device": "xpu:1"}, FakeTensor(1, True)),
        ("xpu", {"device": "xpu", "pin_memory": False}, FakeTensor(None, True)),
        ("xpu", {"device": "cpu"}, FakeTensor(None, False)),
        ("xpu", {"pin_memory": True}, FakeTensor(2, None)),
        ("cuda", {"device": "cuda:1"}, FakeTensor(1, True)),
        ("mps", {"device": "mps", "pin_memory": True}, FakeTensor(None, False)),
    ],
)
def test_loader_pins_and_copies_for_the_current_accelerator(
    corpus, monkeypatch, accelerator, options, expected
):
    simulate_accelerator(monkeypatch, accelerator)
    dataset = ShardDataset(corpus, batch_size=503)
    [batch] = Loader(dataset, transform=lambda _: {"nested": [(FakeTensor(), "text")]}, **options)
    assert batch == {"nested": [(expected, "text")]}
    assert sorted(batch.indices) == list(range(503))


def test_mappings_that_are_not_dicts_are_pinned(corpus, monkeypatch):
    simulate_accelerator(monkeypatch, "xpu")
    dataset = ShardDataset(corpus, batch_size=503)
    [item] = Loader(dataset, transform=lambda _: UserDict(ids=FakeTensor()), pin_memory=True)
    assert (type(item), item["ids"]) == (UserDict, FakeTensor(2))
