"""Keep some experts elsewhere, and run the rest on the CPU meanwhile.

NumPy stands in for the GPU here. Id -1 tells the CPU to skip a slot, so the split may change on
every call. `layer.submit` also runs the shared expert, which `layer.experts.submit` leaves out.
"""

import copy
import time

import numpy as np

from moe_cpu import Experts
from moe_cpu.synthetic import demo_model

HOT_EXPERTS = 8

with demo_model() as model:
    shared = Experts(*(projection.weight[0] for projection in model.layers[1].experts.projections))
    layer = copy.replace(model.layers[0], shared=shared)  # as in DeepSeek, GLM and Qwen3.5
    x = np.random.default_rng(0).standard_normal((256, layer.hidden), np.float32)
    ids, weights = layer.route(x)
    hot = np.bincount(ids.ravel()).argsort()[-HOT_EXPERTS:]
    elsewhere = {e: [p.weight[e].dequantize() for p in layer.experts.projections] for e in hot}

    start = time.perf_counter()
    future = layer.submit(x, np.where(np.isin(ids, hot), -1, ids), weights)
    submitted = time.perf_counter()
    y = np.zeros_like(x)
    for expert, (gate, up, down) in elsewhere.items():
        tokens, slots = np.nonzero(ids == expert)
        g = x[tokens] @ gate.T
        y[tokens] += weights[tokens, slots, None] * (
            (g / (1 + np.exp(-g)) * (x[tokens] @ up.T)) @ down.T
        )
    y += future.result()
    end = time.perf_counter()

    expected = layer(x)

print(f"submit returned after {1e3 * (submitted - start):.2f} ms")
print(f"both parts were done after {1e3 * (end - start):.1f} ms")
print("matches the unsplit layer:", np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected))
