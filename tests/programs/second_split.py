"""Every way to pass a ShardDataset to Accelerate on two ranks."""

import sys
import tempfile

import torch
import transformers
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from shardstream import Loader, OptionError, ShardDataset


def iter_attempts(corpus, device):
    for dispatch in (True, False):
        for options in ({}, {"max_tokens": 99}):
            loader = DataLoader(ShardDataset(corpus, **options))
            loader = prepare_data_loader(
                loader, device, put_on_device=True, dispatch_batches=dispatch
            )
            yield iter(loader).__next__
    with tempfile.TemporaryDirectory() as output_directory:
        args = transformers.TrainingArguments(output_directory, use_cpu=True)
        yield transformers.Trainer(torch.nn.Linear(1, 1), args, None, ShardDataset(corpus)).train


def check_prepared_scheduler(corpus):
    accelerator = Accelerator(cpu=True)
    loader = Loader(ShardDataset(corpus, max_tokens=99))
    next(iter(loader))
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    accelerator.prepare(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))
    try:
        next(iter(loader))
    except OptionError as error:
        print(error)


if __name__ == "__main__":
    error_count = 0
    for attempt in iter_attempts(sys.argv[1], Accelerator(cpu=True).device):
        try:
            attempt()
        except OptionError as error:
            error_count += "shardstream.Loader" in str(error)
    check_prepared_scheduler(sys.argv[1])
    print(f"rejected {error_count}")
    torch.distributed.destroy_process_group()
