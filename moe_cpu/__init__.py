"""A fast CPU runtime for the expert layers of mixture-of-experts GGUF models."""

from moe_cpu.engine import ExpertPool, default_pool
from moe_cpu.errors import ModelError
from moe_cpu.files.writer import write_gguf
from moe_cpu.kernels import available_isas, supported_types
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.matmul import Matmul, matmul
from moe_cpu.layers.norm import RmsNorm
from moe_cpu.layers.parts import GroupedExperts, Latent
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import Router
from moe_cpu.models.architectures import ARCHITECTURES, Architecture
from moe_cpu.models.model import Model, load
from moe_cpu.models.pruning import prune_experts
from moe_cpu.weights.quantizers import quantize
from moe_cpu.weights.rotation import Rotation
from moe_cpu.weights.tensor import Tensor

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
