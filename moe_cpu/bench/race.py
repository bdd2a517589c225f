"""Times runners side by side. Absolute times drift, so only ratios within one race count."""

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_cpu.arrays import Floats, Ids
from moe_cpu.bench import ggml
from moe_cpu.engine.builder import PlanBuilder
from moe_cpu.layers.experts import Experts
from moe_cpu.weights.tensor import Tensor

type Runner = Callable[..., object]
PEERS = ("llama.cpp", "llama.cpp repacked", "ik_llama.cpp", "ik_llama.cpp repacked")
UNCACHED_BYTES = 600e6  # of weights to take turns with, so that they come from DRAM
PAUSE_SECONDS = 0.02  # longer than any runner's threads spin
TURN_SECONDS = 0.02


def race(
    runners: Mapping[str, Runner], arguments: Callable[[], Sequence[Any]], rounds: int = 5
) -> dict[str, float]:
    """Median seconds per call. The runners take turns, and every call gets fresh arguments.

    A turn is a pause, in which the last runner's threads fall asleep, and then some timed calls.
    If those are short, an untimed one wakes this runner's threads first.
    """
    calls = {}
    for name, run in runners.items():
        given = arguments()
        for _ in range(2):  # the first call of a shape may allocate
            start = time.perf_counter()
            run(*given)
            elapsed = time.perf_counter() - start
        calls[name] = min(30, int(TURN_SECONDS / elapsed))
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _, (name, run) in itertools.product(range(rounds), runners.items()):
        turn = [arguments() for _ in range(calls[name] + 1)]
        time.sleep(PAUSE_SECONDS)
        if calls[name]:
            run(*turn.pop())
        for given in turn:
            start = time.perf_counter()
            run(*given)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def roof(experts: Experts) -> Runner:
    """Reads the routed experts' bytes once on the same threads, and computes nothing."""
    plan = PlanBuilder(experts.pool.isa, 1)
    plan.read(experts, 0)

    def read(x: Floats, ids: Ids, weights: Floats) -> None:
        experts.pool.run(plan, len(ids), ids.shape[-1], [ids.astype(np.int32)])

    return read


def in_turn(runners: Sequence[Runner]) -> Runner:
    """Each call goes to the next runner, so that no runner's weights stay in the cache."""
    cycle = itertools.cycle(runners)
    return lambda *arguments: next(cycle)(*arguments)


@contextlib.contextmanager
def peers(
    kind: type[ggml.GgmlExperts | ggml.GgmlMatmul],
    layers: Sequence[Sequence[Tensor]],
    threads: int,
    build: ggml.Build = None,
) -> Iterator[dict[str, Runner]]:
    """A peer on copies of the layers, plain and repacked, as far as it can run them."""
    runners = {}
    with contextlib.ExitStack() as stack:
        if (build or ggml.is_installed()) and all(ggml.has_type(t.type, build) for t in layers[0]):
            for suffix, repack in (("", False), (" repacked", True)):
                with contextlib.suppress(NotImplementedError):
                    copies = (kind(layer, threads, repack, build) for layer in layers)
                    runners[ggml.name_of(build) + suffix] = in_turn(
                        [stack.enter_context(contextlib.closing(copy)) for copy in copies]
                    )
        yield runners


def add_peer_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer",
        type=Path,
        metavar="LIBRARY",
        help="llama.cpp's libggml-cpu or ik_llama.cpp's libggml (default: the `peer` extra)",
    )


def legend(build: ggml.Build) -> str:
    return f"milliseconds / times {ggml.name_of(build)} / share of the roof"


def cell(seconds: Mapping[str, float]) -> str:
    """A race's result as `legend` describes it, against the faster of the peer's two ways."""
    ours = seconds["moe_cpu"]
    peer = min((seconds[name] for name in PEERS if name in seconds), default=None)
    speed_up = f"{peer / ours:.2f}x" if peer else "-"
    return f"{1e3 * ours:.{2 if ours < 0.01 else 1}f} / {speed_up} / {seconds['roof'] / ours:.0%}"
