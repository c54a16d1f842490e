"""torchdata's StatefulDataLoader resumes a stream in the saved epoch."""

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import Stream

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("worker_count", "step_count"), [(0, None), (0, 12), (2, None)])
def test_resume_continues_the_saved_epoch(worker_count, step_count):
    def make_loader():
        stream = Stream(range(21)).shuffle(8)
        if step_count:
            stream = stream.endless(step_count)
        return StatefulDataLoader(
            stream,
            batch_size=None,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,
        )

    loader = make_loader()
    first_epoch = list(loader)
    items = []
    for item in loader:
        items.append(item)
        if len(items) == 5:
            state = loader.state_dict()
    assert items != first_epoch
    resumed = make_loader()
    resumed.load_state_dict(state)
    assert list(resumed) == items[5:]
    assert list(resumed) == list(loader)


def test_checkpoint_of_an_earlier_release_skips_its_steps():
    loader = StatefulDataLoader(Stream(range(21)), batch_size=None)
    iterator = iter(loader)
    assert [next(iterator) for _ in range(5)] == list(range(5))
    state = loader.state_dict()
    state["fetcher_state"]["dataset_iter_state"] = None
    resumed = StatefulDataLoader(Stream(range(21)), batch_size=None)
    resumed.load_state_dict(state)
    assert list(resumed) == list(range(5, 21))
