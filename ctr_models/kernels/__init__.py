"""Custom operators that replace a slower composition of PyTorch operators. `dispatch` decides when they run."""
