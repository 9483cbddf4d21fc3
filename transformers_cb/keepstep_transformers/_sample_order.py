"""Finds where one of accelerate's loaders takes the order of its samples from."""

from accelerate import PartialState, data_loader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from keepstep._session import SampleOrder


def sample_order(loader: object) -> SampleOrder | None:
    """None unless the order is the same for any batch size and any number of ranks."""
    base = getattr(loader, "base_dataloader", None)
    if base is None:
        return None
    if isinstance(base.dataset, IterableDataset):
        return _order_of_stream(loader, base)
    return _order_of_sampler(base.batch_sampler)


def _order_of_stream(loader: object, base: DataLoader[object]) -> SampleOrder | None:
    if base.num_workers > 1:
        # Workers take turns batch by batch, so the order depends on the batch size.
        return None
    if isinstance(base.dataset, data_loader.IterableDatasetShard):
        return SampleOrder(base.dataset, "dataset")
    has_one_reader = type(loader) is data_loader.DataLoaderDispatcher or PartialState().num_processes == 1
    if has_one_reader:
        return SampleOrder(base, "dataset")
    return None


def _order_of_sampler(batch_sampler: object) -> SampleOrder | None:
    if type(batch_sampler) is data_loader.BatchSamplerShard:
        batch_sampler = getattr(batch_sampler, "batch_sampler", None)
    if getattr(type(batch_sampler), "__iter__", None) is not BatchSampler.__iter__:
        return None
    sampler = getattr(batch_sampler, "sampler", None)
    if type(sampler) in (data_loader.SeedableRandomSampler, SequentialSampler):
        return SampleOrder(batch_sampler, "sampler")
    return None
