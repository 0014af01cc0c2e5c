"""The PyTorch backend, for CUDA, MPS and the CPU. Only its modules import torch."""
