"""Which loaders can be entered at a sample."""

from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from keepstep_transformers._sample_order import sample_order


def test_a_prepared_loader_is_entered_at_a_sample():
    loader = prepare_data_loader(DataLoader(range(40), 8), num_processes=1, process_index=0)
    with sample_order(loader).starting_at(12):
        assert [int(row) for batch in loader for row in batch] == list(range(12, 40))


def test_the_order_of_a_loader_that_is_not_prepared_is_unknown():
    assert sample_order(DataLoader(range(40), 8)) is None
