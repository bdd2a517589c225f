"""A fast CPU runtime for the expert layers of mixture-of-experts GGUF models."""

lazy from moe_cpu.engine import ExpertPool, default_pool
lazy from moe_cpu.errors import ModelError
lazy from moe_cpu.files.writer import write_gguf
lazy from moe_cpu.kernels import available_isas, supported_types
lazy from moe_cpu.layers.experts import Activation, Experts
lazy from moe_cpu.layers.layer import MoeLayer
lazy from moe_cpu.layers.matmul import Matmul, matmul
lazy from moe_cpu.layers.norm import RmsNorm
lazy from moe_cpu.layers.parts import GroupedExperts, Latent
lazy from moe_cpu.layers.projection import Projection
lazy from moe_cpu.layers.routing import Router
lazy from moe_cpu.models.architectures import ARCHITECTURES, Architecture
lazy from moe_cpu.models.model import Model, load
lazy from moe_cpu.models.pruning import prune_experts
lazy from moe_cpu.weights.quantizers import quantize
lazy from moe_cpu.weights.rotation import Rotation
lazy from moe_cpu.weights.tensor import Tensor

__version__ = "0.2.0"
__all__ = [
    "ARCHITECTURES",
    "Activation",
    "Architecture",
    "ExpertPool",
    "Experts",
    "GroupedExperts",
    "Latent",
    "Matmul",
    "Model",
    "ModelError",
    "MoeLayer",
    "Projection",
    "RmsNorm",
    "Rotation",
    "Router",
    "Tensor",
    "available_isas",
    "default_pool",
    "load",
    "matmul",
    "prune_experts",
    "quantize",
    "supported_types",
    "write_gguf",
]
