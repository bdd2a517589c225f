"""Load a GGUF and run one of its MoE layers: python examples/run_layer.py [MODEL]"""

import sys

import numpy as np

import moe_cpu
from moe_cpu.synthetic import demo_model

with moe_cpu.load(sys.argv[1]) if len(sys.argv) > 1 else demo_model() as model:
    index, layer = next(iter(model.layers.items()))
    print(f"block {index} of {len(model.layers)}: {layer}")

    x = np.random.default_rng(0).standard_normal((4, layer.hidden), np.float32)
    y = layer(x)

    # The same in two steps, which is where your own routing would go.
    ids, weights = layer.route(x)
    routed = layer.experts(x, ids, weights)
    print("the first token's experts:", ids[0], "with weights", weights[0].round(3))
    if layer.shared is None:
        print("same as layer(x):", np.array_equal(routed, y))
