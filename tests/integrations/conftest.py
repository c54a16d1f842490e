import pytest


@pytest.fixture(autouse=True)
def use_single_torch_thread(single_torch_thread):
    """Most tests of this directory train a model."""
