"""Packed tensors, their formats, and quantisers."""
