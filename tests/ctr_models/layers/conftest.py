import pytest
import torch


@pytest.fixture
def fields():
    """Random embeddings [B, F, D] = [3, 5, 4]. Also seeds the layer that the test then builds."""
    torch.manual_seed(0)
    return torch.randn(3, 5, 4)
