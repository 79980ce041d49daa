import pytest
import torch

from ctr_models.kernels.cpu.gather import gather_rows


@pytest.mark.parametrize("width", [0, 1, 8, 21, 43])
@pytest.mark.parametrize("row_count", [0, 1, 100])
def test_rows_equal_indexing(row_count, width):
    torch.manual_seed(0)
    table, row_indices = torch.randn(50, 43), torch.randint(50, [row_count])
    assert torch.equal(gather_rows(table, row_indices, width), table[row_indices, :width])


@pytest.mark.parametrize("row_index", [-1, 50])
def test_index_outside_the_table_is_rejected(row_index):
    with pytest.raises(IndexError):
        gather_rows(torch.zeros(50, 8), torch.tensor([0, row_index]))
