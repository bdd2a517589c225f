"""How evenly one token of Flash-Next would keep many workers busy. Analysis, not measurement.

One thread times each step. The pool's own rule then hands that step's work to equal workers,
with no cost for claims, barriers or shared memory bandwidth.
"""

import math

import numpy as np

import moe_cpu
from moe_cpu.synthetic import SHAPES, demo_model
from moe_cpu.threads.team import share_count

SHAPE, CALLS = SHAPES["flash-next"], 200
# The smallest parts that a step's work has: blocks of 16 or 32 rows.
BLOCKS = {
    "project": SHAPE.experts // 16,
    "gate_up": SHAPE.top_k * SHAPE.width // 32,
    "down": SHAPE.top_k * SHAPE.hidden // 32,
    "sum": SHAPE.hidden // 32,
}


def longest_share(step: str, units: int, least_claim: int, workers: int) -> float:
    """Of a step's work, if nobody helps."""
    if step not in BLOCKS:
        return 1
    return math.ceil(BLOCKS[step] / share_count(units, least_claim, workers)) / BLOCKS[step]


inputs = np.random.default_rng(0).standard_normal((CALLS, SHAPE.hidden), np.float32)
with moe_cpu.ExpertPool(1) as pool, demo_model("Q2_0", SHAPE, 1, pool) as model:
    model.prefetch()
    model.layers[0](inputs)  # the first use of an expert costs more
    pool.stats(reset=True)
    for x in inputs:
        model.layers[0](x.copy())  # cached, as the operation before would leave it
    seconds = {step: total / CALLS for step, total in pool.stats()["seconds"].items() if total}

    print("| Workers |", " | ".join(seconds), "| window | serial | busy |")
    print("|---" * (4 + len(seconds)) + "|")
    times = (f"{1e6 * time:.1f} µs" for time in (*seconds.values(), sum(seconds.values())))
    print("| 1, measured |", " | ".join(times), "| | 100% |")
    for workers in (2, 16, 64):
        with moe_cpu.ExpertPool(workers) as wide, moe_cpu.load(model.path, pool=wide) as copy:
            copy.layers[0](inputs[0])
            ranges = wide.latest_ranges()
        shares = {step: longest_share(step, *ranges[step], workers) for step in seconds}
        window = sum(seconds[step] * share for step, share in shares.items())
        serial = sum(seconds[step] for step, share in shares.items() if share == 1) / window
        cells = [
            f"serial, {seconds[step] / window:.1%}"
            if share == 1
            else f"{1 / (share * workers):.0%} busy"
            for step, share in shares.items()
        ]
        cells += [f"{1e6 * window:.0f} µs", f"{serial:.1%}"]
        busy = sum(seconds.values()) / workers / window
        print(f"| {workers} |", " | ".join(cells), f"| {busy:.0%} |")
