"""torchdata's StatefulDataLoader: `torchrun examples/with_torchdata.py DATASET OUT`.

Run it again, with the same numbers of ranks and workers, to resume.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_model import tiny_t5
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import Seq2Seq, ShardDataset
from shardstream.integrations.transformers import prepare_model

if __name__ == "__main__":
    source, out = sys.argv[1:]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(tiny_t5())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    layout = Seq2Seq(padding_free=True)  # one shape, for torch.compile
    dataset = ShardDataset(source, layout=layout, max_tokens=1024)
    prepare_model(model, dataset)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    Path(out).mkdir(exist_ok=True)
    checkpoint = Path(out, f"rank-{dist.get_rank()}.pt")
    first_epoch = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=False)
        first_epoch = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(first_epoch, 2):
        dataset.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            tokens = torch.tensor(batch.num_tokens)
            dist.all_reduce(tokens)
            weight = batch.num_tokens * dist.get_world_size() / tokens.clamp(min=1)  # 0 in a filler
            (model(**batch).loss * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 5 == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"epoch": epoch, **states}, checkpoint)
    dist.destroy_process_group()
