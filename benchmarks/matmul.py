"""Races matmul against a peer's mul_mat and the memory roof, with weights from DRAM."""

import argparse
import math
from functools import partial

import numpy as np

import moe_cpu
from moe_cpu.bench import ggml
from moe_cpu.bench.race import (
    UNCACHED_BYTES,
    Runner,
    add_peer_argument,
    cell,
    in_turn,
    legend,
    peers,
    race,
    roof,
)
from moe_cpu.synthetic import random_tensor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", nargs=2, type=int, default=[4096, 14336], metavar=("ROWS", "WIDTH"))
parser.add_argument("--types", nargs="+", default=["Q6_K", "Q4_K", "Q1_0", "Q2_0"])
parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 3, 4, 5, 8, 512])
parser.add_argument("--rounds", type=int, default=5)
add_peer_argument(parser)
arguments = parser.parse_args()
rng, pool = np.random.default_rng(0), moe_cpu.default_pool()


def fresh_tokens(count: int) -> list[np.ndarray]:
    return [rng.standard_normal((count, arguments.shape[1]), np.float32)]


def read_bytes(tensor: moe_cpu.Tensor) -> Runner:
    """The roof reads experts, so the tensor's two halves pose as one."""
    columns = tensor.nbytes // 2 // 4 // 1024
    halves = tensor.packed.reshape(-1)[: 2 * 4 * 1024 * columns].reshape(2, -1)
    up = moe_cpu.Tensor(halves[0], "F32", (1024, columns))
    down = moe_cpu.Tensor(halves[1], "F32", (columns, 1024))
    return partial(roof(moe_cpu.Experts(None, up, down)), ids=np.zeros((1, 1), int), weights=None)


print(f"{pool}, {arguments.shape}: {legend(arguments.peer)}, by tokens\n")
print("| Type |", " | ".join(map(str, arguments.tokens)), "|")
print("|---" * (1 + len(arguments.tokens)) + "|")
for type_name in arguments.types:
    first = random_tensor(type_name, arguments.shape)
    count = min(64, math.ceil(UNCACHED_BYTES / first.nbytes))
    # Not NumPy's memory, which gets huge pages where neither a mapped file nor ggml does.
    tensors = [moe_cpu.Tensor(first.packed.tobytes(), type_name, first.shape) for _ in range(count)]
    with peers(
        ggml.GgmlMatmul, [[tensor] for tensor in tensors], pool.threads, arguments.peer
    ) as runners:
        runners["moe_cpu"] = in_turn([partial(moe_cpu.matmul, tensor) for tensor in tensors])
        runners["roof"] = in_turn([read_bytes(tensor) for tensor in tensors])
        cells = []
        for tokens in arguments.tokens:
            seconds = race(
                runners, partial(fresh_tokens, tokens), arguments.rounds * (3 if tokens <= 8 else 1)
            )
            cells.append(cell(seconds))
    print(f"| {type_name} |", " | ".join(cells), "|", flush=True)
