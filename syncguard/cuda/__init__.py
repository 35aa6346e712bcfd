"""Holds everything that talks to CUDA below the level of tensors."""
