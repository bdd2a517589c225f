"""Races matmul against llama.cpp's mul_mat, with the weights coming from DRAM."""

import argparse
import math
from functools import partial

import numpy as np

import moe_cpu
from moe_cpu.bench import ggml
from moe_cpu.bench.race import UNCACHED_BYTES, best_peer, in_turn, peers, race
from moe_cpu.synthetic import random_tensor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", nargs=2, type=int, default=[4096, 14336], metavar=("ROWS", "WIDTH"))
parser.add_argument("--types", nargs="+", default=["Q6_K", "Q4_K", "Q1_0", "Q2_0"])
parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 3, 4, 5, 8, 512])
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
rng, pool = np.random.default_rng(0), moe_cpu.default_pool()


def fresh_tokens(count: int) -> list[np.ndarray]:
    return [rng.standard_normal((count, arguments.shape[1]), np.float32)]


print(f"{pool}, {arguments.shape}: milliseconds / times llama.cpp, by tokens\n")
print("| Type |", " | ".join(map(str, arguments.tokens)), "|")
print("|---" * (1 + len(arguments.tokens)) + "|")
for type_name in arguments.types:
    first = random_tensor(type_name, arguments.shape)
    count = min(64, math.ceil(UNCACHED_BYTES / first.nbytes))
    # Not NumPy's memory, which gets huge pages where neither a mapped file nor ggml does.
    tensors = [moe_cpu.Tensor(first.packed.tobytes(), type_name, first.shape) for _ in range(count)]
    with peers(ggml.GgmlMatmul, [[tensor] for tensor in tensors], pool.threads) as runners:
        runners["moe_cpu"] = in_turn([partial(moe_cpu.matmul, tensor) for tensor in tensors])
        cells = []
        for tokens in arguments.tokens:
            seconds = race(
                runners, partial(fresh_tokens, tokens), arguments.rounds * (3 if tokens <= 8 else 1)
            )
            ours, peer = seconds["moe_cpu"], best_peer(seconds)
            cells.append(f"{1e3 * ours:.2f} / " + (f"{peer / ours:.2f}x" if peer else "-"))
    print(f"| {type_name} |", " | ".join(cells), "|", flush=True)
