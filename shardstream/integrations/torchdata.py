"""torchdata, whose StatefulDataLoader does not tell an iterator that a checkpoint lacks a state."""

from shardstream.integrations import iterate_callers

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"


def is_loading_without_iterator_state() -> bool:
    """Return whether a StatefulDataLoader is loading a checkpoint that has only a step count."""
    for module, frame in iterate_callers():
        if module == _MODULE and frame.f_code.co_name == "load_state_dict":
            fetcher_state = frame.f_locals["state_dict"].get("fetcher_state")
            return bool(fetcher_state) and fetcher_state["dataset_iter_state"] is None
    return False
