"""Races layer.experts against a peer and the memory roof, with the weights coming from DRAM."""

import argparse
import contextlib
import math
from functools import partial
from pathlib import Path

import numpy as np

import moe_cpu
from moe_cpu import synthetic
from moe_cpu.bench import ggml
from moe_cpu.bench.plot import plot_times
from moe_cpu.bench.race import (
    UNCACHED_BYTES,
    add_peer_argument,
    cell,
    in_turn,
    legend,
    peers,
    race,
    roof,
)
from moe_cpu.weights.formats import FORMATS

MOST_BYTES = 3e9  # a larger layer keeps its matrices' shapes, and has fewer experts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shapes", nargs="+", choices=synthetic.SHAPES, default=["flash-next"])
parser.add_argument(
    "--types", nargs="+", choices=[*moe_cpu.supported_types(), "all"], default=["Q2_0"]
)
parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 3, 4, 8, 32, 512, 2048])
parser.add_argument("--skewed", action="store_true", help="the n-th expert is 1 / n as popular")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--plot", type=Path, help="of the last row")
add_peer_argument(parser)
arguments = parser.parse_args()


def row(shape: synthetic.Shape, type_name: str) -> dict[int, dict[str, float]]:
    expert_bytes = 3 * FORMATS[type_name].nbytes((shape.width, shape.hidden))
    shape = shape._replace(experts=min(shape.experts, max(8, int(MOST_BYTES / expert_bytes))))
    count = math.ceil(UNCACHED_BYTES / (shape.experts * expert_bytes))
    rng = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(synthetic.demo_model(type_name, shape, count))
        model.prefetch()
        layers = [layer.experts for layer in model.layers.values()]
        runners = {"moe_cpu": in_turn(layers), "roof": in_turn([roof(layer) for layer in layers])}
        tensors = [[projection.weight for projection in layer.projections] for layer in layers]
        runners |= stack.enter_context(
            peers(ggml.GgmlExperts, tensors, layers[0].pool.threads, arguments.peer)
        )
        return {
            tokens: race(
                runners,
                partial(synthetic.random_routing, rng, tokens, shape, arguments.skewed),
                arguments.rounds * (3 if tokens <= 8 else 1),
            )
            for tokens in arguments.tokens
        }


print(f"{moe_cpu.default_pool()}: {legend(arguments.peer)}, by tokens\n")
print("| Shape | Type |", " | ".join(map(str, arguments.tokens)), "|")
print("|---" * (2 + len(arguments.tokens)) + "|")
for name in arguments.shapes:
    for type_name in moe_cpu.supported_types() if "all" in arguments.types else arguments.types:
        shape = synthetic.SHAPES[name]
        if math.gcd(shape.hidden, shape.width) % FORMATS[type_name].block_weights == 0:
            times = row(shape, type_name)
            print(
                f"| {name} | {type_name} |", " | ".join(map(cell, times.values())), "|", flush=True
            )
if arguments.plot:
    series = {n: {t: s[n] for t, s in times.items()} for n in times[arguments.tokens[0]]}
    plot_times(arguments.plot, series, "tokens", f"{type_name} at the shape of {name}")
