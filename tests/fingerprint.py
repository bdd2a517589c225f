"""Hashes of results, which every CPU, ISA, compiler and commit must reproduce.

    python -m tests.fingerprint [PREFIX ...]

prints the lines of `fingerprint.txt` whose names start with a prefix. The inputs come from SHAKE
and exact float operations, so no release of NumPy changes them.
"""

import copy
import functools
import hashlib
import math
import sys
from pathlib import Path

import numpy as np

import moe_cpu
from moe_cpu import (
    Activation,
    Experts,
    GroupedExperts,
    Latent,
    MoeLayer,
    Projection,
    RmsNorm,
    Rotation,
    Router,
    Tensor,
)
from moe_cpu.weights.formats import FORMATS

GATINGS = ("softmax", "sigmoid", "softmax_of_chosen", "sqrt_softplus")
ACTIVATION_LIMITS = dict.fromkeys(["swiglu", "swiglu_oai", "geglu", "reglu", "relu2"]) | {
    "swiglu_clamp_before": 2,
    "swiglu_clamp_after": 2,
    "situ": 3,
}
PARTS = ("router_input", "token_ids", "latent", "output_norm", "grouped", "rotation", "scale")
EXPERTS, HIDDEN, WIDTH = 16, 512, 256
LONG_WINDOW = 512  # tokens: too many to keep each expert's output, on one or two threads


def random_bytes(label, count):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count), np.uint8)


def floats(label, *shape):
    """Multiples of 2**-19 from -2 to 2."""
    integers = random_bytes(label, 4 * math.prod(shape)).view("<i4") >> 11
    return integers.astype(np.float32).reshape(shape) / np.float32(2**19)


@functools.cache
def ordinary_blocks(type_name):
    """Random blocks whose largest weight is between 0.001 and 0.5."""
    format = FORMATS[type_name]
    blocks = random_bytes(type_name, 4096 * format.block_bytes).reshape(4096, -1)
    values = Tensor(blocks, type_name, (len(blocks), format.block_weights)).dequantize()
    peaks = (values.view(np.int32) & 0x7FFFFFFF).max(axis=1)
    return blocks[(peaks > np.float32(1e-3).view(np.int32)) & (peaks < 0x3F000000)]


def scaled_rows(label, type_name, *shape):
    """Random blocks, behind row scales that keep the weights below 1. Rows repeat after 251."""
    format, count = FORMATS[type_name], math.prod(shape[:-1])
    header, size = format.row_header_bytes, format.row_bytes(shape[-1])
    rows = random_bytes(label, 251 * size).reshape(251, size).copy()
    scales = floats(label, 251, 1) * np.float32(2 ** (-8 - 2 * header))
    rows[:, :header] = scales.astype(f"<f{header}").view(np.uint8)
    return Tensor(np.resize(rows, (count, size)), type_name, shape)


def weights(label, type_name, *shape):
    if FORMATS[type_name].row_header_bytes:
        return scaled_rows(label, type_name, *shape)
    blocks = ordinary_blocks(type_name)
    count = math.prod(shape) // FORMATS[type_name].block_weights
    picks = random_bytes(label, 2 * min(count, 65521)).view("<u2") % len(blocks)
    return Tensor(blocks[np.resize(picks, count)], type_name, shape)


def tokens(count, width):
    x = floats("x", count, width)
    x[0, 0], x[1], x[2] = np.inf, 2, x[2] * np.float32(2**-70)
    return x


def matmul_results(type_name, pool):
    width = 768 + 5 * (type_name in ("F16", "F8_E4M3"))
    tensor, x = weights("matrix", type_name, 67, width), tokens(70, width)
    products = [
        moe_cpu.matmul(tensor[:rows], x[-count:], pool=pool)
        for rows in (3, 67)
        for count in (1, 2, 3, 4, 5, 6, 13, 70)
    ]
    return [tensor.dequantize(), *products]


def layer_of(type_names, activation, gating, pool):
    router_type, *expert_types = type_names
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    parts = {
        part: weights(part, type_name, EXPERTS, *shape)
        for (part, shape), type_name in zip(shapes.items(), expert_types, strict=True)
    }
    experts = Experts(
        *(
            Projection(tensor, floats(part, *tensor.shape[:2]), floats("scale", EXPERTS))
            for part, tensor in parts.items()
        ),
        activation=Activation(activation, ACTIVATION_LIMITS[activation]),
        pool=pool,
    )
    logits = Projection(weights("router", router_type, EXPERTS, HIDDEN))
    bias = floats("bias", EXPERTS) / np.float32(16)
    router = Router(logits, 4, gating, scale=2.5, selection_bias=bias, groups=4, groups_used=3)
    shared = Experts(*(tensor[0] for tensor in parts.values()), pool=pool)
    return MoeLayer(experts, router, shared, Projection(weights("shared", "F32", 1, HIDDEN)))


def layer_results(kind, type_names, activation, gating, pool):
    layer = layer_of(type_names, activation, gating, pool)
    x = tokens(LONG_WINDOW if kind == "long" else 9, HIDDEN)
    if kind == "router":
        return layer.route(x)
    return [layer(x)] if kind == "long" else [layer(x), layer.experts(x[2:], *layer.route(x[2:]))]


def rotated(projection, block):
    weight = projection.weight
    signs = np.copysign(1, floats("signs", weight.shape[-1]))
    folded = Tensor(weight.packed, weight.type, weight.shape, rotation=Rotation(block, signs))
    return copy.replace(projection, weight=folded)


def with_part(layer, part):
    experts, router, norm = layer.experts, layer.router, RmsNorm(floats("norm", HIDDEN))
    match part:
        case "router_input":
            return {"router": copy.replace(router, separate_input="h", input_norm=norm)}
        case "token_ids":
            table = random_bytes("table", 256 * 4).reshape(256, 4) % EXPERTS
            media_bias = floats("media", EXPERTS)
            return {"router": copy.replace(router, token_table=table, media_bias=media_bias)}
        case "latent":
            down, up = (weights(side, "Q8_0", HIDDEN, HIDDEN) for side in ("in", "out"))
            return {"latent": Latent(down, up, norm, RmsNorm())}
        case "output_norm":
            norm = copy.replace(norm, weight_first=True)
            return {"experts": copy.replace(experts, output_norm=norm)}
        case "grouped":
            matrices = (projection.weight[::4] for projection in experts.projections)
            return {"grouped": GroupedExperts(Experts(*matrices, pool=experts.pool), 0.05)}
        case "rotation":
            up, down = rotated(experts.up, 512), rotated(experts.down, 64)
            return {"experts": copy.replace(experts, up=up, down=down)}
    return {"scale": 0.7}


def part_results(part, pool):
    plain = layer_of(["BF16", "Q2_0", "Q4_K", "Q8_0"], "swiglu", "sqrt_softplus", pool)
    layer, x = copy.replace(plain, **with_part(plain, part)), tokens(9, HIDDEN)
    token_ids = random_bytes("tokens", len(x)).astype(int)
    token_ids[2::3] = -1
    extra = {"router_input": floats("h", *x.shape), "token_ids": token_ids}
    extra = {keyword: extra[keyword] for keyword in layer.needs}
    return [layer(x, **extra), *layer.route(x, **extra), layer.experts.down.weight[3].dequantize()]


def cases():
    """Name to a function that takes a pool and returns arrays."""
    types = moe_cpu.supported_types()
    found = {f"matmul/{name}": functools.partial(matmul_results, name) for name in types}
    found |= {f"part/{name}": functools.partial(part_results, name) for name in PARTS}
    layers = {name: ([name] * 4, "swiglu", "softmax") for name in types} | {
        name: (["BF16", "Q2_0", "Q4_K", "Q8_0"], name, GATINGS[index % 4])
        for index, name in enumerate(ACTIVATION_LIMITS)
    }
    return found | {
        f"{kind}/{name}": functools.partial(layer_results, kind, *layer)
        for kind in ("router", "short", "long")
        for name, layer in layers.items()
    }


def fingerprint(arrays):
    assert all(np.isfinite(array[1:]).all() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def pinned():
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return dict(line.split() for line in lines)


if __name__ == "__main__":
    with moe_cpu.ExpertPool(threads=2) as pool:
        print("isa", pool.isa, file=sys.stderr)
        for name, results in cases().items():
            if name.startswith(tuple(sys.argv[1:]) or ""):
                print(name, fingerprint(results(pool)))
