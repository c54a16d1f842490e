"""A library that lacks a private name is reported at import."""

import re
import runpy
from importlib import import_module
from importlib.metadata import version

import numpy as np
import pytest

from shardstream.integrations.private_names import check_private_names


@pytest.mark.parametrize(
    ("owner", "existing", "missing", "expected"),
    [
        (np, "ndarray.shape", "ndarray._removed", "numpy.ndarray._removed"),
        (np.ndarray, "shape", "_removed", "ndarray._removed"),
        (np.zeros(1), "shape", "_removed", "ndarray._removed"),
    ],
)
def test_error_names_library_version_and_attribute(owner, existing, missing, expected):
    check_private_names("numpy", owner, existing)
    with pytest.raises(ImportError, match=re.escape(f"numpy {np.__version__} has no {expected},")):
        check_private_names("numpy", owner, existing, missing)


def test_instance_attributes_are_detected_on_their_class():
    class Counter:
        def __init__(self):
            self._count = 0

    check_private_names("numpy", Counter, "_count")
    with pytest.raises(ImportError, match=r"Counter\._total"):
        check_private_names("numpy", Counter, "_total")


@pytest.mark.parametrize(
    ("module", "library", "target"),
    [
        ("torch", "torch", "torch.utils.data._utils.worker._generate_state"),
        ("lightning", "lightning", "lightning.pytorch.loops.fit_loop._FitLoop.setup_data"),
        ("trainer", "transformers", "transformers.Trainer._run_epoch"),
        ("trl", "trl", "trl.DPOTrainer._prepare_dataset"),
    ],
)
def test_integration_checks_private_names_at_import(monkeypatch, module, library, target):
    path = import_module(f"shardstream.integrations.{module}").__file__
    monkeypatch.delattr(target)
    name = target.rpartition(".")[2]
    with pytest.raises(ImportError, match=rf"{library} {re.escape(version(library))} .*{name},"):
        runpy.run_path(path)
