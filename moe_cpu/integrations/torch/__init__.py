"""Packed weights as torch modules. Gradients flow through them, and the weights stay frozen."""

from moe_cpu.integrations.torch.linear import PackedEmbedding, PackedLinear, matmul
from moe_cpu.integrations.torch.moe import MoeModule

__all__ = ["MoeModule", "PackedEmbedding", "PackedLinear", "matmul"]
