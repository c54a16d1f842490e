"""Real ranks that disagree, restart, come late, crash, or share a model."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from shardstream.stream import exchange
from tests.processes import (
    ROOT,
    TEST_ENVIRONMENT,
    get_preloaded_python,
    run_code,
    run_process,
    run_torchrun,
)


def read_results(directory, ranks):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(ranks)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_ranks_with_different_seeds_raise_even_without_a_loader(corpus, tmp_path):
    run_torchrun("tests/programs/plain_ranks.py", corpus, tmp_path)
    by_rank = read_results(tmp_path, 2)
    for first, second in zip(*(results.pop("same seed") for results in by_rank), strict=True):
        assert sorted(first + second) == list(range(503))
    assert ["seed is 4" in message for results in by_rank for message in results.values()] == [
        True
    ] * 8


@pytest.mark.parametrize("when", ["before", "during"])
def test_two_nodes_resume_after_a_restart(corpus, tmp_path, when):
    rendezvous = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{find_free_port()}",
        "--rdzv-id=a",
    ]
    script = ROOT / "tests/programs/restarted.py"
    agent = [
        get_preloaded_python(script.read_text()),
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
    ]
    command = [*agent, *rendezvous, "--local-addr=127.0.0.1", script]
    with ThreadPoolExecutor() as threads:
        list(
            threads.map(
                lambda _: run_process(*command, corpus, tmp_path, when, timeout=120), range(2)
            )
        )
    for count, first, second in zip((900, 503), *read_results(tmp_path, 2), strict=True):
        assert sorted(first + second) == list(range(count))


@pytest.mark.parametrize(
    ("case", "outputs"),
    [("late", ["506", "512"]), ("1", ["Rank 1 has crashed", ""]), ("0", ["", "store has gone"])],
)
def test_a_late_rank_finishes_and_a_crashed_one_ends_the_others(corpus, case, outputs):
    assert (
        exchange._HEARTBEAT_SECONDS * (exchange._MAX_MISSED_HEARTBEATS + 3) < 60
    )  # the program speeds it up
    script = ROOT / "tests/programs/lost_rank.py"
    command = [get_preloaded_python(script.read_text()), script, corpus, str(find_free_port())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            env = os.environ | TEST_ENVIRONMENT
            ranks.append(
                stack.enter_context(subprocess.Popen([*command, rank, case], env=env, **pipes))
            )
            stack.callback(ranks[-1].kill)
        for process, expected in zip(ranks, outputs, strict=True):
            assert expected in process.communicate("\n", timeout=90)[0]
            assert process.returncode == 0


def test_a_dataset_works_with_a_placeholder_store_as_under_mpi(corpus):
    program = f"""if True:
        import torch.distributed as dist
        import torch.testing._internal.distributed.fake_pg
        from shardstream import Loader, ShardDataset
        dist.init_process_group("fake", store=dist.Store(), rank=1, world_size=2)
        print(len(list(Loader(ShardDataset({str(corpus)!r})))))
    """
    assert run_code(program).stdout == "252\n"


def test_the_ranks_of_one_model_get_the_same_batches(corpus, tmp_path):
    run_torchrun("tests/programs/split_model.py", corpus, tmp_path, ranks=4)
    by_rank = read_results(tmp_path, 4)
    assert (by_rank[0], by_rank[2], len(by_rank[0])) == (by_rank[1], by_rank[3], 3)
    for name, by_loader in by_rank[0].items():
        for first, second in zip(by_loader, by_rank[2][name], strict=True):
            assert sorted(first + second) == list(range(503)), name
