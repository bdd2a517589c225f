"""Random weights and routing, for trying the runtime and timing it without a model."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_cpu.arrays import Floats, Ids
from moe_cpu.engine import ExpertPool
from moe_cpu.files.writer import write_gguf
from moe_cpu.models.model import Model, load
from moe_cpu.weights.formats import FORMATS, Format
from moe_cpu.weights.quantizers import QUANTIZERS, quantize
from moe_cpu.weights.tensor import Tensor


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int


DEMO_SHAPE = Shape(1024, 512, 64, 8)
SHAPES = {
    "flash-next": Shape(2560, 640, 512, 10),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "gpt-oss": Shape(2880, 2880, 32, 4),
    "deepseek": Shape(7168, 2048, 256, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "granite": Shape(1024, 512, 32, 8),
}


def _picked_blocks(
    rng: np.random.Generator, format: Format, count: int, width: int, size: float
) -> NDArray[np.uint8]:
    """Rows of those random blocks whose scales happen to give weights of about this size."""
    blocks = rng.integers(0, 256, (8192, format.block_bytes), np.uint8)
    values = Tensor(blocks, format.name, (len(blocks), format.block_weights)).dequantize()
    with np.errstate(all="ignore"):
        distance = np.abs(np.log(np.abs(values).max(axis=1) / (2.5 * size)))
    best = blocks[np.argsort(distance)[:64]]
    return best[rng.integers(0, 64, (count, width // format.block_weights))]


def _scaled_rows(
    rng: np.random.Generator, format: Format, count: int, width: int, size: float
) -> NDArray[np.uint8]:
    """Rows of random blocks, each behind the scale that gives its weights this size."""
    rows = rng.integers(0, 256, (count, format.row_bytes(width)), np.uint8)
    scales = rows[:, : format.row_header_bytes].view(f"f{format.row_header_bytes}")
    scales[:] = 1
    scales[:, 0] = size / Tensor(rows, format.name, (count, width)).dequantize().std(axis=1)
    return rows


def random_tensor(type: str, shape: Sequence[int], seed: int = 0) -> Tensor:
    """Weights of about 1 / sqrt(width). A large tensor repeats a few hundred rows."""
    rng = np.random.default_rng(seed)
    width, count = shape[-1], math.prod(shape[:-1])
    distinct, size, format = min(count, 509), width**-0.5, FORMATS[type]
    if type in QUANTIZERS:
        rows = quantize(rng.standard_normal((distinct, width), np.float32) * size, type).packed
    elif format.row_header_bytes:
        rows = _scaled_rows(rng, format, distinct, width, size)
    elif format.block_bytes == 1:  # a float whose bytes ascend with its magnitude, below a sign bit
        values = rng.standard_normal((distinct, width)) * size
        magnitudes = Tensor(np.arange(126, dtype=np.uint8), type, (126,)).dequantize()
        rows = (np.searchsorted(magnitudes, np.abs(values)) + 128 * (values < 0)).astype(np.uint8)
    else:
        rows = _picked_blocks(rng, format, distinct, width, size)
    return Tensor(
        rows if count == distinct else rows[rng.integers(0, distinct, count)], type, shape
    )


def random_routing(
    rng: np.random.Generator, tokens: int, shape: Shape, skewed: bool = False
) -> tuple[Floats, Ids, Floats]:
    """x, ids and weights. When skewed, the n-th most popular expert is 1 / n as likely."""
    keys = rng.gumbel(size=(tokens, shape.experts))
    if skewed:
        keys -= np.log(1 + rng.permutation(shape.experts))
    ids = np.ascontiguousarray(np.argpartition(-keys, shape.top_k - 1)[:, : shape.top_k])
    x = rng.standard_normal((tokens, shape.hidden), np.float32)
    return x, ids, np.full(ids.shape, 1 / shape.top_k, np.float32)


def write_model(path: str | os.PathLike[str], type: str, shape: Shape, layers: int = 1) -> None:
    """The MoE blocks of a qwen3moe model."""
    hidden, width, experts, top_k = shape
    kinds = {
        "gate_inp": ("F32", (experts, hidden)),
        "gate_exps": (type, (experts, width, hidden)),
        "up_exps": (type, (experts, width, hidden)),
        "down_exps": (type, (experts, hidden, width)),
    }
    block = {name: random_tensor(*kind, seed) for seed, (name, kind) in enumerate(kinds.items())}
    keys = {
        "block_count": layers,
        "embedding_length": hidden,
        "expert_count": experts,
        "expert_used_count": top_k,
    }
    write_gguf(
        path,
        "qwen3moe",
        {f"qwen3moe.{key}": value for key, value in keys.items()},
        {f"blk.{i}.ffn_{name}.weight": block[name] for i in range(layers) for name in block},
    )


@contextlib.contextmanager
def demo_model(
    type: str = "Q2_0", shape: Shape = DEMO_SHAPE, layers: int = 4, pool: ExpertPool | None = None
) -> Iterator[Model]:
    """A synthetic model in a temporary file, which lasts as long as the `with` block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_model(Path(folder, "synthetic.gguf"), type, shape, layers)
        with load(folder, pool=pool) as model:
            yield model


def write_whole_model(path: str | os.PathLike[str], type: str, layers: int = 8) -> None:
    """Qwen3-30B-A3B with random weights: experts of this type, and the rest as in Q4_K_M.

    It has fewer than the 48 layers, and its vocabulary shrinks alike, so that each part keeps its
    share of the work.
    """
    hidden, width, experts, heads, key_heads, head = 2048, 768, 128, 32, 4, 128
    rng, vocabulary = np.random.default_rng(0), 3168 * layers

    def normal(type: str, scale: float, *shape: int) -> Tensor:
        return quantize(scale * rng.standard_normal(shape, np.float32), type)

    sizes = {"attn_norm": hidden, "ffn_norm": hidden, "attn_q_norm": head, "attn_k_norm": head}
    block = {name: quantize(np.ones(size), "F32") for name, size in sizes.items()}
    shapes = {
        "attn_q": (heads * head, hidden),
        "attn_k": (key_heads * head, hidden),
        "attn_v": (key_heads * head, hidden),
        "attn_output": (hidden, heads * head),
        "ffn_gate_exps": (experts, width, hidden),
        "ffn_up_exps": (experts, width, hidden),
        "ffn_down_exps": (experts, hidden, width),
    }
    for seed, (name, shape) in enumerate(shapes.items()):
        block[name] = random_tensor(type if name.endswith("exps") else "Q4_K", shape, seed)
    tensors = {
        "token_embd": normal("F16", 4, vocabulary, hidden),  # large, to keep the routing spread
        "output_norm": block["attn_norm"],
        "output": random_tensor("Q6_K", (vocabulary, hidden)),
    }
    for index in range(layers):
        block["ffn_gate_inp"] = normal("F32", hidden**-0.5, experts, hidden)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    keys = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": hidden,
        "feed_forward_length": 6144,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 8,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "vocab_size": vocabulary,
    }
    metadata = {f"qwen3moe.{key}": value for key, value in keys.items()}
    tensors = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    write_gguf(path, "qwen3moe", metadata | {"tokenizer.ggml.model": "none"}, tensors)
