"""Four ranks, two to a model, under each framework: `split_model.py CORPUS OUT`."""

import json
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shardstream import Loader, ShardDataset, Stream


def make_loaders(corpus):
    return [Loader(ShardDataset(corpus, batch_size=20)), Loader(Stream(range(503)).batch(9))]


def get_indices(item):
    return [] if item.is_filler else list(map(int, getattr(item, "indices", item)))


def read_indices(loader):
    return [index for item in loader for index in get_indices(item)]


def assert_weights_count_each_model_once(corpus):
    [update] = Loader(ShardDataset(corpus, batch_size=300, global_batches=2)).updates()
    [full_batch] = ShardDataset(corpus, batch_size=503, world_size=1)
    assert update.num_tokens == full_batch.num_tokens
    assert update[0].loss_weight == 2 * update[0].num_tokens / full_batch.num_tokens


def assert_one_model_over_all_ranks_gets_the_same_batches(corpus):
    strategy = ModelParallelStrategy(lambda model, _: model, 1, 4)
    lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy).launch()
    for loader in make_loaders(corpus):
        by_rank = [None] * 4
        dist.all_gather_object(by_rank, list(map(get_indices, loader)))
        assert by_rank[1:] == by_rank[:-1]
        assert sorted(index for batch in by_rank[0] for index in batch) == list(range(503))


def assert_fsdp2_input_cast_keeps_attributes(corpus):
    class Identity(torch.nn.Linear):
        def forward(self, batch):
            return batch

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(Identity(4, 4), mesh=init_device_mesh("cpu", (4,)), mp_policy=policy)
    batch = next(iter(ShardDataset(corpus, batch_size=20, world_size=1)))
    batch["scores"] = torch.ones(20)
    received = model(batch)
    assert received["scores"].dtype is torch.bfloat16
    assert (received.num_tokens, received.state) == (batch.num_tokens, batch.state)
    assert get_indices(received) == get_indices(batch)


class PairedRanksStrategy(DDPStrategy):
    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 2, "rank": self.global_rank // 2}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen += get_indices(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    corpus, output_directory = sys.argv[1:]
    results, live_trainers = {"trainer": []}, []
    for loader in make_loaders(corpus):
        options = {"accelerator": "cpu", "devices": 4, "barebones": True, "max_epochs": 1}
        live_trainers.append(
            trainer := lightning.Trainer(strategy=PairedRanksStrategy(), **options)
        )
        trainer.fit(model := Recorder(), loader)
        results["trainer"].append(model.seen)
    ParallelismConfig._validate_accelerator = lambda *_: None  # it requires GPUs
    Accelerator(cpu=True, parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2))
    results["accelerate"] = list(map(read_indices, make_loaders(corpus)))
    assert_weights_count_each_model_once(corpus)
    AcceleratorState._reset_state()
    strategy = ModelParallelStrategy(lambda model, _: model, 2, 2)
    lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy).launch()
    results["fabric"] = list(map(read_indices, make_loaders(corpus)))
    assert_weights_count_each_model_once(corpus)
    assert_one_model_over_all_ranks_gets_the_same_batches(corpus)
    assert_fsdp2_input_cast_keeps_attributes(corpus)
    Path(output_directory, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
