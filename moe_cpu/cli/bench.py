"""Time each ISA and kernel path against the memory roof and llama.cpp, and suggest settings."""

import argparse
import contextlib
import itertools
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from moe_cpu import synthetic
from moe_cpu.arrays import Floats, Ids
from moe_cpu.bench import cold, ggml
from moe_cpu.bench.plot import plot_times
from moe_cpu.bench.race import PEERS, UNCACHED_BYTES, Runner, in_turn, peers, race, roof
from moe_cpu.cli import bench_llama
from moe_cpu.cli.common import (
    Report,
    add_architecture,
    layer_shape,
    moe_model,
    positive,
    require_extra,
    table,
)
from moe_cpu.cli.info import machine
from moe_cpu.engine import ExpertPool
from moe_cpu.engine.settings import MAX_NT_GUARD
from moe_cpu.files.contents import Contents
from moe_cpu.files.target import check_target
from moe_cpu.kernels import available_isas
from moe_cpu.layers.experts import Experts
from moe_cpu.models.model import Model
from moe_cpu.threads.cores import default_threads

TOKENS_PER_EXPERT = (1, 2, 3, 4, 8, 32)
COLD_TOKENS = (1, 8, 512)
CLOSE = 0.97  # of the best speed
Times = dict[str, dict[int, float]]  # seconds by runner and tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file, shard or folder (default: synthetic Q2_0)"
    )
    parser.add_argument(
        "--rounds", type=positive, default=5, help="turns for each runner (default: 5)"
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("moe-cpu-bench.png"),
        metavar="FILE",
        help="save a plot",
    )
    parser.add_argument(
        "--cold", action="store_true", help="time experts that are not in RAM, beside the disk"
    )
    add_architecture(parser)
    bench_llama.add_arguments(parser)


def _alike_layers(model: Model) -> list[Experts]:
    """As many as it takes to stay out of the cache, read into RAM."""
    first = model.layers[min(model.layers)].experts
    alike = [index for index, layer in model.layers.items() if repr(layer.experts) == repr(first)]
    chosen = alike[: math.ceil(UNCACHED_BYTES / first.nbytes)]
    model.prefetch(chosen)
    return [model.layers[index].experts for index in chosen]


def _on_pool(layers: Sequence[Experts], pool: ExpertPool, stack: contextlib.ExitStack) -> Runner:
    stack.enter_context(pool)
    return in_turn([experts.with_pool(pool) for experts in layers])


def _window(
    rng: np.random.Generator, shape: synthetic.Shape, tokens: int
) -> tuple[Floats, Ids, Floats]:
    """All the tokens use the same experts."""
    x, ids, weights = synthetic.random_routing(rng, tokens, shape)
    return x, np.repeat(ids[:1], tokens, axis=0), weights


def _time_paths(
    layers: Sequence[Experts], window: Callable[[int], Sequence[object]], rounds: int
) -> Times:
    with contextlib.ExitStack() as stack:
        registers, others = {}, {}
        for isa in available_isas():
            registers[f"{isa} registers"] = _on_pool(
                layers, ExpertPool(isa=isa, nt_guard=MAX_NT_GUARD), stack
            )
            others[f"{isa} tile"] = _on_pool(layers, ExpertPool(isa=isa, nt_guard=0), stack)
        others["roof"] = in_turn([roof(experts) for experts in layers])
        if layers[0].gate:
            tensors = [[p.weight for p in experts.projections] for experts in layers]
            others |= stack.enter_context(peers(ggml.GgmlExperts, tensors, layers[0].pool.threads))
        times: Times = defaultdict(dict)
        for tokens in tqdm(TOKENS_PER_EXPERT, desc="bench", leave=False):
            runners = registers | others if tokens <= MAX_NT_GUARD else others
            for name, seconds in race(runners, partial(window, tokens), rounds).items():
                times[name][tokens] = seconds
        return times


def _thread_counts() -> list[int]:
    cores = default_threads()
    counts = {max(1, cores * quarters // 4) for quarters in range(5)}
    counts.add(min(2 * cores, os.cpu_count() or 1))  # SMT siblings too
    return sorted(counts)


def _time_setting(
    layers: Sequence[Experts],
    window: Callable[[int], Sequence[object]],
    rounds: int,
    make_pool: Callable[[int], ExpertPool],
    values: Iterable[int],
) -> dict[str, float]:
    """Seconds for one token, by the setting's value."""
    with contextlib.ExitStack() as stack:
        runners = {str(value): _on_pool(layers, make_pool(value), stack) for value in values}
        return race(runners, partial(window, 1), 3 * rounds)


def _best_guard(registers: dict[int, float], tile: dict[int, float]) -> int:
    return max(itertools.takewhile(lambda n: registers[n] < tile[n], registers), default=0)


def _best_threads(seconds: dict[str, float]) -> int:
    """The fewest that come close to the fastest."""
    return min(int(n) for n, time in seconds.items() if time * CLOSE <= min(seconds.values()))


def _time_cold(arguments: argparse.Namespace) -> Report:
    if arguments.model is None or arguments.plot:
        raise ValueError("--cold needs a model, on the disk to be measured, and draws no plot")
    if sys.platform != "linux":
        raise ValueError("--cold needs Linux, to drop the model from the page cache")
    with ExpertPool() as pool:
        with Model(Contents(arguments.model), arguments.architecture, pool) as model:
            model.require_layers()
            first, shape = model.layers[min(model.layers)], layer_shape(model, min(model.layers))
            name = repr(first.experts)
            alike = [index for index, layer in model.layers.items() if repr(layer.experts) == name]
        race = cold.ColdRace(model.path, arguments.architecture, pool)
        timings = {
            tokens: race.run(alike, shape, tokens, arguments.rounds)
            for tokens in tqdm(COLD_TOKENS, desc="bench", leave=False)
        }
    by_tokens = {n: {name: t._asdict() for name, t in row.items()} for n, row in timings.items()}
    described = {"model": arguments.model, "experts": name, "top_k": shape.top_k}
    return machine(pool) | described | {"cold_by_tokens": by_tokens}


def execute(arguments: argparse.Namespace) -> Report:
    if arguments.cold:
        return _time_cold(arguments)
    if arguments.llama:
        return bench_llama.execute(arguments)
    if arguments.plot:
        require_extra("plot", "matplotlib")
    stand_in = synthetic.SHAPES["flash-next"]
    with (
        ExpertPool() as pool,
        moe_model(arguments.model, pool, stand_in, 1, arguments.architecture) as model,
    ):
        if arguments.plot:
            check_target(arguments.plot, True, model.paths)
        layers, shape = _alike_layers(model), layer_shape(model, min(model.layers))
        window = partial(_window, np.random.default_rng(0), shape)
        times = _time_paths(layers, window, arguments.rounds)
        time_setting = partial(_time_setting, layers, window, arguments.rounds)
        by_threads = time_setting(ExpertPool, _thread_counts())
        by_linear = time_setting(lambda on: ExpertPool(linear_prefetch=bool(on)), (0, 1))
    if arguments.plot:
        plot_times(arguments.plot, times, "tokens per expert", repr(layers[0]))
    guard = _best_guard(times[f"{pool.isa} registers"], times[f"{pool.isa} tile"])
    return machine(pool) | {
        "model": arguments.model,
        "experts": repr(layers[0]),
        "top_k": shape.top_k,
        "seconds_by_tokens_per_expert": times,
        "one_token_seconds_by_threads": by_threads,
        "one_token_seconds_by_linear_prefetch": by_linear,
        "best": {
            "MOE_CPU_NT_GUARD": guard,
            "MOE_CPU_THREADS": _best_threads(by_threads),
            "MOE_CPU_LINEAR_PREFETCH": int(by_linear["1"] < by_linear["0"]),
        },
    }


def _rows(times: Times, isa: str) -> Iterator[list[object]]:
    def fastest(names: Iterable[str], tokens: int) -> float:
        return min(times[name].get(tokens, math.inf) for name in names if name in times)

    yield ["", *TOKENS_PER_EXPERT]
    for name, seconds in sorted(times.items()):
        yield [
            name,
            *(f"{1e3 * seconds[n]:.3f}" if n in seconds else "-" for n in TOKENS_PER_EXPERT),
        ]
    ours = {n: fastest([f"{isa} registers", f"{isa} tile"], n) for n in TOKENS_PER_EXPERT}
    yield ["share of the roof", *(f"{times['roof'][n] / time:.0%}" for n, time in ours.items())]
    if PEERS[0] in times:
        yield ["times llama.cpp", *(f"{fastest(PEERS, n) / time:.2f}" for n, time in ours.items())]


def _cold_rows(by_tokens: dict[int, Report]) -> Iterator[list[object]]:
    yield ["", *by_tokens]
    for name in by_tokens[1]:
        cells = (row[name] for row in by_tokens.values())
        yield [name, *(f"{1e3 * c['seconds']:.1f} / {c['bytes_ratio']:.2f}x" for c in cells)]
    ratios = (
        row[cold.STREAMED]["seconds"] / max(row[name]["seconds"] for name in (cold.ROOF, cold.WARM))
        for row in by_tokens.values()
    )
    yield ["streamed / slower of disk and warm", *(f"{ratio:.2f}" for ratio in ratios)]


def lines(report: Report) -> Iterator[str]:
    if "tokens_per_second" in report:
        yield from bench_llama.lines(report)
        return
    yield f"{report['cpu']}, {report['threads']} threads"
    yield f"{report['model'] or 'Synthetic weights'}: {report['experts']}, top {report['top_k']}"
    yield ""
    if "cold_by_tokens" in report:
        yield "Milliseconds per cold layer / bytes read over bytes needed, by tokens:"
        yield from table(list(_cold_rows(report["cold_by_tokens"])))
        return
    yield "Milliseconds per layer, by tokens per expert:"
    yield from table(list(_rows(report["seconds_by_tokens_per_expert"], report["isa"])))
    if not ggml.is_installed():
        yield "Install the `peer` extra to race llama.cpp too."
    yield ""
    for setting in ("threads", "linear_prefetch"):
        seconds = report[f"one_token_seconds_by_{setting}"]
        cells = (f"{value}: {1e3 * time:.3f} ms" for value, time in seconds.items())
        yield f"One token, by {setting}: {', '.join(cells)}"
    yield ""
    yield "Best on this machine: " + " ".join(f"{k}={v}" for k, v in report["best"].items())
