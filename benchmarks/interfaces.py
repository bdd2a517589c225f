"""What each way of calling costs beside layer.experts, and the runtime's other fixed costs."""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import moe_cpu
from moe_cpu import Experts, MoeLayer, Projection, Router
from moe_cpu.bench.race import in_turn, race
from moe_cpu.synthetic import SHAPES, Shape, demo_model, random_routing, random_tensor

rng = np.random.default_rng(0)


def whole_block() -> None:
    """One token of a Flash-Next layer: a BF16 router and a shared expert of mixed types."""
    shape = hidden, width, count, top_k = SHAPES["flash-next"]
    with demo_model("Q2_0", shape, 1) as model:
        model.prefetch()
        experts, layers = model.layers[0].experts, []
        for seed in range(48):  # as many as the model has, so that none stays in the cache
            kinds = (
                ("IQ4_XS", (width, hidden)),
                ("Q3_K", (width, hidden)),
                ("Q5_0", (hidden, width)),
            )
            router = Router(Projection(random_tensor("BF16", (count, hidden), seed)), top_k)
            shared = Experts(*(random_tensor(*kind) for kind in kinds))
            layers.append(
                MoeLayer(experts, router, shared, Projection(random_tensor("F32", (1, hidden))))
            )
        whole = in_turn(layers)
        runners = {"layer(x)": lambda x, *_: whole(x), "layer.experts": experts}
        window, rates = partial(random_routing, rng, 1, shape), {}
        for name, seconds in race(runners, window, 30).items():
            experts.pool.stats(reset=True)
            runners[name](*window())
            rates[name] = experts.pool.stats()["bytes_read"] / seconds / 1e9
    print(
        ", ".join(f"{name} {rate:.1f} GB/s" for name, rate in rates.items()),
        f"({rates['layer(x)'] / rates['layer.experts']:.0%})",
    )


def fixed_cost() -> None:
    """Microseconds for one token of a tiny layer."""
    shape = Shape(64, 64, 4, 2)
    with demo_model("Q2_0", shape, 1) as model:
        layer, inputs = model.layers[0], random_routing(rng, 1, shape)
        calls = {
            "layer.experts": partial(layer.experts, *inputs),
            "layer(x)": partial(layer, inputs[0]),
            "matmul": partial(moe_cpu.matmul, layer.experts.up.weight[0], inputs[0]),
            "submit": lambda: layer.experts.submit(*inputs).result(),
        }
        for name, call in calls.items():
            print(
                f"{name}: {1e3 * statistics.median(timeit.repeat(call, number=1000, repeat=9)):.1f}"
            )


def crowding() -> None:
    """Four times as many threads as cores, and ten times the tokens."""
    shape, default = SHAPES["granite"], moe_cpu.default_pool()
    with demo_model("Q4_K", shape, 16) as model, moe_cpu.ExpertPool(4 * default.threads) as crowded:
        layers = [layer.experts for layer in model.layers.values()]
        runners = {
            "default": in_turn(layers),
            "crowded": in_turn([e.with_pool(crowded) for e in layers]),
        }
        for tokens in (1, 512):
            seconds = race(runners, partial(random_routing, rng, tokens, shape), 15)
            ratio = seconds["crowded"] / seconds["default"]
            print(f"{tokens} tokens on {crowded.threads} threads: {ratio:.2f}x the time")
        runners = {
            "short": lambda *inputs: layers[0](*(a[:2048] for a in inputs)),
            "long": layers[0],
        }
        seconds = race(runners, partial(random_routing, rng, 20480, shape), 3)
        print(f"20,480 tokens: {seconds['long'] / seconds['short']:.1f}x the time of 2,048")


def opening() -> None:
    """A file with a vocabulary and merges of 248,000 entries each."""
    words = [f"token{number}" for number in range(248_000)]
    with tempfile.TemporaryDirectory() as folder:
        keys = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.merges": words}
        tensors = {f"blk.{number}.norm": random_tensor("F32", (8,)) for number in range(1000)}
        moe_cpu.write_gguf(Path(folder, "model.gguf"), "qwen3moe", keys, tensors)
        print(f"{1e3 * timeit.timeit(lambda: moe_cpu.load(folder).close(), number=1):.0f} ms")


def ways_of_calling() -> None:
    """Time relative to layer.experts, for Q2_0."""
    import torch

    from moe_cpu.integrations.torch import MoeModule

    for name, count in (("flash-next", 1), ("granite", 24)):
        with demo_model("Q2_0", SHAPES[name], count) as model:
            model.prefetch()
            layers = list(model.layers.values())
            whole, module = in_turn(layers), in_turn([MoeModule(layer.experts) for layer in layers])
            submit = in_turn([layer.experts.submit for layer in layers])
            runners = {
                "layer.experts": in_turn([layer.experts for layer in layers]),
                "layer(x)": lambda x, *_, whole=whole: whole(x),
                "submit": lambda *inputs, submit=submit: submit(*inputs).result(),
                "torch module": lambda *inputs, module=module: module(
                    *map(torch.from_numpy, inputs)
                ),
            }
            for tokens in (1, 8, 512):
                seconds = race(runners, partial(random_routing, rng, tokens, SHAPES[name]), 10)
                base = seconds.pop("layer.experts")
                print(
                    f"{name}, {tokens} tokens:",
                    ", ".join(f"{n} {s / base:.2f}" for n, s in seconds.items()),
                )


def beside_torch() -> None:
    """Time when interleaved with torch matmuls, relative to the time alone."""
    import torch

    def medians(*calls: Callable[[], object]) -> np.ndarray:
        time.sleep(0.05)
        return np.median(
            [[timeit.timeit(call, number=1) for call in calls] for _ in range(40)], axis=0
        )

    with demo_model("Q2_0", SHAPES["flash-next"], 1) as model:
        model.prefetch()
        dense = torch.ones(100, 1024, 1024)  # from DRAM, like a model's other weights
        for tokens in (1, 8):
            inputs = rng.standard_normal((64, tokens, 2560), np.float32)
            ours = in_turn([partial(model.layers[0], x) for x in inputs])
            theirs = in_turn(
                [partial(torch.matmul, torch.ones(8 * tokens, 1024), w) for w in dense]
            )
            ratios = [medians(ours, theirs) / [*medians(ours), *medians(theirs)] for _ in range(9)]
            print(
                "{} tokens: the layer {:.2f}, torch {:.2f}".format(
                    tokens, *np.median(ratios, axis=0)
                )
            )


# Those that import torch come last, as calls then run on its threads.
PARTS = {
    f.__name__: f
    for f in (whole_block, fixed_cost, crowding, opening, ways_of_calling, beside_torch)
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
for part in parser.parse_args().parts:
    print(f"\n{part}: {PARTS[part].__doc__}")
    PARTS[part]()
