"""How evenly one token of Flash-Next would keep many workers busy. Analysis, not measurement.

One thread times each stage. The pool's own rule then hands that stage's work to equal workers,
with no cost for claims, barriers or shared memory bandwidth.
"""

import math

import numpy as np

import moe_cpu
from moe_cpu.engine._native import STAGE_NAMES, share_count
from moe_cpu.synthetic import SHAPES, demo_model

SHAPE, CALLS = SHAPES["flash-next"], 200
PIECE_ROWS, EXPERT_ROWS = 32, {"gate_up": SHAPE.width, "down": SHAPE.hidden}


def longest_share(units: int, least_claim: int, pieces: int, workers: int) -> float:
    """Of a stage's work, if nobody helps. A piece goes with the share of its first unit."""
    return math.ceil(pieces / share_count(units, least_claim, workers)) / pieces


inputs = np.random.default_rng(0).standard_normal((CALLS, SHAPE.hidden), np.float32)
with moe_cpu.ExpertPool(1) as pool, demo_model("Q2_0", SHAPE, 1, pool) as model:
    model.prefetch()
    for x in inputs:
        model.layers[0](x.copy())  # cached, as the operation before would leave it
    seconds = {stage: total / CALLS for stage, total in pool.stats()["seconds"].items()}

    print("| Workers |", " | ".join(STAGE_NAMES), "| window | busy |")
    print("|---" * (3 + len(STAGE_NAMES)) + "|")
    times = (f"{1e6 * time:.1f} µs" for time in (*seconds.values(), sum(seconds.values())))
    print("| 1, measured |", " | ".join(times), "| 100% |")
    for workers in (2, 16, 64):
        with moe_cpu.ExpertPool(workers) as wide, moe_cpu.load(model.path, pool=wide) as copy:
            copy.layers[0](inputs[0])
            plan = wide._current().engine.counts()
        shares = {}
        for name, units, least in zip(STAGE_NAMES, plan["units"], plan["least_claim"], strict=True):
            pieces = SHAPE.top_k * EXPERT_ROWS[name] // PIECE_ROWS if name in EXPERT_ROWS else units
            shares[name] = longest_share(units, least, pieces, workers) if units else 1
        window = sum(seconds[name] * share for name, share in shares.items())
        cells = [
            f"serial, {seconds[name] / window:.1%}"
            if share == 1
            else f"{1 / (share * workers):.0%} busy"
            for name, share in shares.items()
        ]
        busy = sum(seconds.values()) / workers / window
        print(f"| {workers} |", " | ".join(cells), f"| {1e6 * window:.0f} µs | {busy:.0%} |")
