"""Prints hashes that every CPU, ISA and compiler must reproduce: python -m tests.fingerprint ISA

ISA is the one expected to be the best here, or "emulated:NAME" to force an emulated build.
No float arithmetic of NumPy's goes into the inputs.
"""

import hashlib
import sys

import numpy as np

import moe_cpu
from moe_cpu import Activation, Experts, MoeLayer, Projection, Router, Tensor, kernels
from moe_cpu.formats import FORMATS
from moe_cpu.routing import GATINGS

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.integers(-(2**20), 2**20, shape).astype(np.float32) / np.float32(2**19)


def weights(type_name, *shape):
    format = FORMATS[type_name]
    blocks = rng.integers(0, 256, (4096, format.block_bytes), np.uint8)
    values = Tensor(blocks, type_name, (len(blocks), format.block_weights)).dequantize()
    sizes = np.abs(values.view(np.int32) & 0x7FFFFFFF).max(axis=1)
    usable = blocks[
        (sizes > np.float32(1e-3).view(np.int32)) & (sizes < np.float32(0.5).view(np.int32))
    ]
    return Tensor(
        usable[rng.integers(0, len(usable), np.prod(shape) // format.block_weights)],
        type_name,
        shape,
    )


def show(name, arrays):
    assert all(np.isfinite(array[1:]).all() for array in arrays)
    print(name, hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())


def main(isa):
    if isa.startswith("emulated:"):
        kernels._AVAILABLE.insert(0, isa.removeprefix("emulated:"))
    assert moe_cpu.default_pool().isa == isa.removeprefix("emulated:"), moe_cpu.available_isas()
    for type_name in moe_cpu.supported_types():
        width = 768 + 5 * (type_name == "F16")
        tensor, x = weights(type_name, 67, width), floats(13, width)
        x[0, 0], x[1], x[2] = np.inf, 2, x[2] * np.float32(2**-70)
        products = [
            moe_cpu.matmul(tensor[:rows], x[-n:])
            for rows in (3, 67)
            for n in (1, 2, 3, 4, 5, 6, 13)
        ]
        show(type_name, [tensor.dequantize(), *products])
    limits = {"swiglu_clamp_before": 2, "swiglu_clamp_after": 2, "situ": 3}
    for index, name in enumerate(["swiglu", "swiglu_oai", "geglu", "reglu", "relu2", *limits]):
        parts = [
            weights("Q2_0", 12, 96, 256),
            weights("Q4_K", 12, 96, 256),
            weights("Q8_0", 12, 256, 96),
        ]
        experts = Experts(
            *(Projection(t, floats(*t.shape[:2])) for t in parts),
            activation=Activation(name, limits.get(name)),
        )
        router = Router(
            Projection(weights("BF16", 12, 256)), 3, GATINGS[index % 4], groups=3, groups_used=2
        )
        shared = Experts(*(tensor[0] for tensor in parts))
        layer, x = (
            MoeLayer(experts, router, shared, Projection(weights("F32", 1, 256))),
            floats(9, 256),
        )
        x[0, 0] = np.nan
        show(name, [layer(x), *layer.route(x)])


if __name__ == "__main__":
    main(sys.argv[1])
