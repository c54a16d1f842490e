"""How long Transformer-base waits for `Loader` on a GPU: `python -m tools.gpu_wait`."""

import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from shardstream import Loader, ShardDataset, Writer
from tools.bench.corpus import VOCABULARY_SIZE, generate_corpus
from tools.transformer import Transformer

_STEPS = 400  # more than a window holds at 25,000 tokens


def train(model: Transformer, optimizer: Any, batches: Iterable[Any]) -> tuple[float, float]:
    """Return the seconds of all steps, and those spent waiting for a batch, after the first."""
    batches = iter(batches)
    next(batches)
    torch.cuda.synchronize()
    wait_seconds = 0.0
    start = time.perf_counter()
    for _ in range(_STEPS):
        request_time = time.perf_counter()
        batch = next(batches)
        wait_seconds += time.perf_counter() - request_time
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - start, wait_seconds


def main() -> None:
    # cuDNN attention builds a plan for each new shape, which would swamp the step time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = Transformer(VOCABULARY_SIZE).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as directory:
        with Writer(directory) as writer:
            writer.write_table(generate_corpus(2_000_000).to_table())
        for max_tokens in (25_000, 4096):
            dataset = ShardDataset(directory, max_tokens=max_tokens)
            resident = [batch.to("cuda") for batch in islice(dataset, _STEPS + 1)]
            train(model, optimizer, resident)  # warms up
            baseline_seconds, _ = train(model, optimizer, resident)
            for workers in (0, 2):
                dataset.set_epoch(0)
                loader = Loader(dataset, num_workers=workers, device="cuda")
                seconds, wait_seconds = train(model, optimizer, loader)
                print(
                    f"{max_tokens:,} tokens, {workers} workers: {seconds / _STEPS * 1e3:.1f} ms a "
                    f"step, {wait_seconds / seconds:.2%} waiting, "
                    f"{seconds / baseline_seconds:.3f}x the time with "
                    "batches already on the GPU",
                    flush=True,
                )


if __name__ == "__main__":
    main()
