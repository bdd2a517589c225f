"""Choose ISAs, kernel paths and threads by environment variable. The bits never change."""

import hashlib
import os
from unittest import mock

import numpy as np

import moe_cpu
from moe_cpu.synthetic import demo_model

SETTINGS = [
    {},
    {"MOE_CPU_NT_GUARD": "0"},
    {"MOE_CPU_THREADS": "1"},
    *({"MOE_CPU_ISA": isa} for isa in moe_cpu.available_isas()[1:]),
]

digests = set()
with demo_model() as model:
    layer = model.layers[0]
    x = np.random.default_rng(0).standard_normal((12, layer.hidden), np.float32)
    routing = layer.route(x)
    for variables in SETTINGS:
        # A pool reads the environment when it is made.
        with mock.patch.dict(os.environ, variables), moe_cpu.ExpertPool() as pool:
            y = layer.experts.with_pool(pool)(x, *routing)
            digest = hashlib.sha256(y.tobytes()).hexdigest()[:12]
            digests.add(digest)
            print(f"{variables or 'defaults'!s:30} {digest} {pool.isa:9} {pool.stats()['rows']}")
print(len(digests), "distinct result")
