"""Adapters for torch, transformers and torch.distributed. Each imports its library."""
