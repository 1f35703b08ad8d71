"""The back end for PyTorch modules."""
