"""Time each ISA and kernel path against the memory roof and llama.cpp, and suggest settings."""

import argparse
import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from moe_cpu import synthetic
from moe_cpu.bench import ggml
from moe_cpu.bench.plot import plot_lines
from moe_cpu.bench.race import UNCACHED_BYTES, Runner, best_peer, in_turn, peers, race, roof
from moe_cpu.cli.common import Report, figure, moe_model, positive, require_extra, table, top_k
from moe_cpu.cli.info import machine
from moe_cpu.experts import Experts
from moe_cpu.files.writer import check_target
from moe_cpu.model import Model
from moe_cpu.pool import ExpertPool
from moe_cpu.pool.cores import default_threads
from moe_cpu.pool.settings import MAX_NT_GUARD
from moe_cpu.windows import Floats, Ids

TOKENS_PER_EXPERT = (1, 2, 3, 4, 8, 32)
WORTHWHILE = 0.97  # a setting must beat the one before by this ratio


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


def _alike_layers(model: Model) -> list[Experts]:
    first, *others = (layer.experts for layer in model.layers.values())
    alike = [first, *(experts for experts in others if repr(experts) == repr(first))]
    return alike[: math.ceil(UNCACHED_BYTES / first.nbytes)]


def _on_pool(layers: Sequence[Experts], pool: ExpertPool) -> Runner:
    return in_turn([experts.with_pool(pool) for experts in layers])


def _window(
    rng: np.random.Generator, shape: synthetic.Shape, tokens: int
) -> tuple[Floats, Ids, Floats]:
    """All the tokens use the same experts."""
    x, ids, weights = synthetic.random_routing(rng, tokens, shape)
    return x, np.repeat(ids[:1], tokens, axis=0), weights


def _best_guard(isa: str, rows: list[Report]) -> int:
    wins = itertools.takewhile(
        lambda row: (
            row["tokens_per_expert"] <= MAX_NT_GUARD
            and row["seconds"][f"{isa} registers"] < row["seconds"][f"{isa} tile"]
        ),
        rows,
    )
    return max((row["tokens_per_expert"] for row in wins), default=0)


def _best_threads(seconds: dict[str, float]) -> int:
    """The fewest that come close to the fastest."""
    return min(int(n) for n, time in seconds.items() if time * WORTHWHILE <= min(seconds.values()))


def execute(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        require_extra("plot", "matplotlib")
        check_target(arguments.plot, overwrite=True)
    with contextlib.ExitStack() as stack:
        default = stack.enter_context(ExpertPool())
        report = machine(default)
        model = stack.enter_context(
            moe_model(arguments.model, default, synthetic.SHAPES["flash-next"], 1)
        )
        layers = _alike_layers(model)
        first = layers[0]
        model.prefetch([index for index, layer in model.layers.items() if layer.experts in layers])
        shape = synthetic.Shape(
            first.hidden, first.width, first.count, top_k(model, min(model.layers))
        )
        window = partial(_window, np.random.default_rng(0), shape)

        runners = {
            f"{isa} {path}": _on_pool(
                layers, stack.enter_context(ExpertPool(isa=isa, nt_guard=guard))
            )
            for isa in report["isas"]
            for path, guard in (("registers", MAX_NT_GUARD), ("tile", 0))
        }
        runners["roof"] = in_turn([roof(experts) for experts in layers])
        if first.gate:
            tensors = [
                [projection.weight for projection in experts.projections] for experts in layers
            ]
            runners |= stack.enter_context(peers(ggml.GgmlExperts, tensors, default.threads))
        cores = default_threads()
        counts = sorted(
            {1, *(max(1, cores * n // 4) for n in range(1, 5)), min(2 * cores, os.cpu_count() or 1)}
        )
        by_threads = {str(n): _on_pool(layers, stack.enter_context(ExpertPool(n))) for n in counts}

        rows: list[Report] = []
        with tqdm(total=len(TOKENS_PER_EXPERT) + 1, desc="bench", leave=False) as bar:
            for tokens in TOKENS_PER_EXPERT:
                entrants = {
                    n: run
                    for n, run in runners.items()
                    if tokens <= MAX_NT_GUARD or "registers" not in n
                }
                seconds = race(entrants, partial(window, tokens), arguments.rounds)
                rows.append({"tokens_per_expert": tokens, "seconds": seconds})
                bar.update()
            thread_seconds = race(by_threads, partial(window, 1), arguments.rounds)
    report |= {
        "model": arguments.model,
        "experts": repr(first),
        "top_k": shape.top_k,
        "by_tokens_per_expert": rows,
        "one_token_seconds_by_threads": thread_seconds,
        "best": {
            "MOE_CPU_NT_GUARD": _best_guard(default.isa, rows),
            "MOE_CPU_THREADS": _best_threads(thread_seconds),
        },
    }
    if arguments.plot:
        series = {
            name: {
                row["tokens_per_expert"]: 1e3 * row["seconds"][name]
                for row in rows
                if name in row["seconds"]
            }
            for name in runners
        }
        plot_lines(
            arguments.plot,
            series,
            "tokens per expert",
            f"{report['cpu']}, {default.threads} threads",
        )
    return report


def lines(report: Report) -> Iterator[str]:
    rows, isa = report["by_tokens_per_expert"], report["isa"]
    yield f"{report['cpu']}, {report['threads']} threads"
    yield f"{report['model'] or 'Synthetic weights'}: {report['experts']}, top {report['top_k']}"
    yield ""
    yield "Milliseconds per layer, by tokens per expert:"
    times = [row["seconds"] for row in rows]
    ours = [
        min(time for name, time in seconds.items() if name.startswith(f"{isa} "))
        for seconds in times
    ]
    body = [["", *(row["tokens_per_expert"] for row in rows)]]
    body += [
        [name, *(figure(1e3 * s[name] if name in s else None, ".3f") for s in times)]
        for name in times[0]
    ]
    body.append(
        [
            "share of the roof",
            *(f"{s['roof'] / time:.0%}" for s, time in zip(times, ours, strict=True)),
        ]
    )
    if best_peer(times[0]):
        body.append(
            [
                "times llama.cpp",
                *(f"{(best_peer(s) or 0) / t:.2f}" for s, t in zip(times, ours, strict=True)),
            ]
        )
    yield from table(body)
    if not ggml.is_installed():
        yield "Install the `peer` extra to race llama.cpp too."
    yield ""
    by_threads = report["one_token_seconds_by_threads"]
    yield "One token, by threads: " + ", ".join(
        f"{n}: {1e3 * t:.3f} ms" for n, t in by_threads.items()
    )
    yield ""
    yield "Best on this machine: " + " ".join(
        f"{name}={value}" for name, value in report["best"].items()
    )
