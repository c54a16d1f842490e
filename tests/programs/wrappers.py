"""Datasets around a ShardDataset, in a module that workers import without any framework."""

from torch.utils.data import IterableDataset


class Wrapper(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


class SizedWrapper(Wrapper):
    def __len__(self):
        return 20
