"""Races layers that have further parts against the same work without them, from DRAM."""

import argparse
import copy
import math
from functools import partial

import numpy as np

import moe_cpu
from moe_cpu import Experts, Latent, MoeLayer, RmsNorm, Rotation, Router, Tensor, synthetic
from moe_cpu.bench.race import UNCACHED_BYTES, Runner, in_turn, race
from moe_cpu.synthetic import random_tensor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=synthetic.SHAPES, default="qwen3-30b")
parser.add_argument("--type", choices=moe_cpu.supported_types(), default="Q4_K")
parser.add_argument("--tokens", nargs="+", type=int, default=[1, 512])
parser.add_argument("--rounds", type=int, default=9)
arguments = parser.parse_args()
hidden, width, count, top_k = synthetic.SHAPES[arguments.shape]
rng = np.random.default_rng(0)


def plain_layer(seed: int) -> MoeLayer:
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    experts = Experts(*(random_tensor(arguments.type, shape, seed) for shape in shapes))
    return MoeLayer(experts, Router(random_tensor("F32", (count, hidden), seed), top_k))


def rotated(layer: MoeLayer) -> MoeLayer:
    block = math.gcd(hidden, width)
    rotations = {size: Rotation(block, rng.choice([-1, 1], size)) for size in (hidden, width)}
    stored = [projection.weight for projection in layer.experts.projections]
    folded = (Tensor(t.packed, t.type, t.shape, rotation=rotations[t.shape[-1]]) for t in stored)
    return copy.replace(layer, experts=Experts(*folded))


def normalized(layer: MoeLayer) -> MoeLayer:
    norm = RmsNorm(np.ones(hidden), weight_first=True)
    return copy.replace(layer, experts=copy.replace(layer.experts, output_norm=norm))


def with_latent(layer: MoeLayer) -> MoeLayer:
    """Square projections, so that the router and the experts stay the same."""
    down, up = (random_tensor(arguments.type, (hidden, hidden), seed) for seed in (0, 1))
    return copy.replace(layer, latent=Latent(down, up, output_norm=RmsNorm(np.ones(hidden))))


def in_three_calls(layer: MoeLayer) -> Runner:
    """The products of a latent layer, without its norm."""
    latent = with_latent(layer).latent
    assert latent
    return lambda x: moe_cpu.matmul(latent.up, layer(moe_cpu.matmul(latent.down, x)))


def random_tokens(tokens: int) -> list[np.ndarray]:
    return [rng.standard_normal((tokens, hidden), np.float32)]


layers = [plain_layer(0)]
layers += map(plain_layer, range(1, math.ceil(UNCACHED_BYTES / layers[0].experts.nbytes)))
variants = {
    "Plain": lambda layer: layer,
    "Hadamard-folded gate, up and down": rotated,
    "A norm on each expert's output": normalized,
    "Latent projections, and a norm": with_latent,
    "Plain, between two `matmul` calls with those projections": in_three_calls,
}
runners = {name: in_turn([make(layer) for layer in layers]) for name, make in variants.items()}
times = [
    race(runners, partial(random_tokens, tokens), arguments.rounds) for tokens in arguments.tokens
]
print(f"{moe_cpu.default_pool()}: milliseconds / times the plain layer's, by tokens\n")
print("| Layer |", " | ".join(map(str, arguments.tokens)), "|")
print("|---" * (1 + len(times)) + "|")
for name in runners:
    cells = (f"{1e3 * t[name]:.2f} / {t[name] / t['Plain']:.2f}" for t in times)
    print(f"| {name} |", " | ".join(cells), "|")
