"""Run a model's expert layers and report their speed and error, or run your own activations."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from moe_cpu import synthetic
from moe_cpu.arrays import Floats, Ids
from moe_cpu.cli.common import (
    Report,
    add_architecture,
    chosen_layers,
    figure,
    finite,
    layer_shape,
    moe_model,
    positive,
    table,
)
from moe_cpu.engine import ExpertPool
from moe_cpu.files.target import check_target, whole_file
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models.model import Model
from moe_cpu.testing import reference

CHECKED_TOKENS = 4
SECONDS_PER_FIGURE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file, shard or folder (default: synthetic)"
    )
    parser.add_argument("--tokens", type=positive, default=512, help="in the prompt (default: 512)")
    parser.add_argument("--layer", type=int, help="run only this block")
    parser.add_argument("--input", type=Path, help="a .npy file of activations, (..., hidden)")
    parser.add_argument("--output", type=Path, help="where to save the layer's output, as .npy")
    add_architecture(parser)


def _speed(model: Model, indices: list[int], pool: ExpertPool, tokens: int) -> Report:
    """Passes through all the layers, each on fresh tokens. The first pass is not counted."""
    rng = np.random.default_rng(0)
    passes: list[float] = []
    while len(passes) < 2 or (sum(passes[1:]) < SECONDS_PER_FIGURE and len(passes) < 500):
        if len(passes) == 1:
            pool.stats(reset=True)
        seconds = 0.0
        for index in indices:
            layer = model.layers[index]
            x, ids, weights = synthetic.random_routing(rng, tokens, layer_shape(model, index))
            call: Callable[[], Floats] = (
                partial(layer, x) if layer.router else partial(layer.experts, x, ids, weights)
            )
            start = time.perf_counter()
            call()
            seconds += time.perf_counter() - start
        passes.append(seconds)
    stats, seconds = pool.stats(), statistics.median(passes[1:])
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "gb_per_second": stats["bytes_read"] / len(passes[1:]) / seconds / 1e9,
        "rows_by_kernel_path": stats["rows"],
    }


def _error(layer: MoeLayer, x: Floats, ids: Ids, weights: Floats) -> float | None:
    y = layer.experts(x, ids, weights)
    if layer.router:
        y, (ids, weights) = layer(x), layer.route(x)
    return finite(reference.relative_error(y, reference.run_layer(layer, x, ids, weights)))


def _run_input(
    model: Model, indices: list[int], pool: ExpertPool, source: Path, target: Path | None
) -> Report:
    if len(indices) > 1:
        raise ValueError("--input needs --layer, to say which layer gets the activations")
    inputs = [source, *model.paths]
    if target is not None:
        check_target(target, True, inputs)
    try:
        x = np.lib.format.open_memmap(source, "r")
    except ValueError as error:
        raise ValueError(f"{source} is not a .npy array of numbers: {error}") from None
    layer = model.layers[indices[0]]
    start = time.perf_counter()
    y = layer(x)
    seconds, stats = time.perf_counter() - start, pool.stats()
    if target is not None:
        with whole_file(target, True, inputs) as unfinished, unfinished.open("wb") as file:
            np.save(file, y)
    sample = np.asarray(x.reshape(-1, layer.hidden)[:CHECKED_TOKENS], np.float32)
    return {
        "input": {
            "tokens": stats["tokens"],
            "tokens_per_second": stats["tokens"] / seconds,
            "gb_per_second": stats["bytes_read"] / seconds / 1e9,
            "rows_by_kernel_path": stats["rows"],
        },
        "output": target and str(target),
        "relative_error": _error(layer, sample, *layer.route(sample)),
    }


def execute(arguments: argparse.Namespace) -> Report:
    if arguments.output and not arguments.input:
        raise ValueError("--output needs --input")
    with (
        ExpertPool() as pool,
        moe_model(arguments.model, pool, architecture=arguments.architecture) as model,
        np.errstate(all="ignore"),
    ):
        indices = chosen_layers(model, arguments.layer)
        first = model.layers[indices[0]]
        report = {
            "model": arguments.model,
            "synthetic": arguments.model is None,
            "layers": indices,
            "first_layer": repr(first),
            "random_routing": any(model.layers[index].router is None for index in indices),
            "isa": pool.isa,
            "threads": pool.threads,
        }
        if arguments.input:
            return report | _run_input(model, indices, pool, arguments.input, arguments.output)
        prompt = _speed(model, indices, pool, arguments.tokens)  # first, as it pages the weights in
        shape = layer_shape(model, indices[0])
        sample = synthetic.random_routing(np.random.default_rng(1), CHECKED_TOKENS, shape)
        return report | {
            "decode": _speed(model, indices, pool, 1),
            "prompt": prompt,
            "relative_error": _error(first, *sample),
        }


def lines(report: Report) -> Iterator[str]:
    if report["synthetic"]:
        yield "No model was given, so this is a small Q2_0 model with synthetic weights."
    else:
        yield f"Model: {report['model']}"
    yield f"MoE layers run: {len(report['layers'])}; the first is {report['first_layer']}"
    if report["random_routing"]:
        yield "This model's routing needs more than x, so its experts are chosen at random."
    yield f"ISA: {report['isa']}, threads: {report['threads']}"
    yield ""
    rows = [["", "tokens", "tokens/s", "GB/s", "kernel paths (share of rows)"]]
    for name in ("decode", "prompt", "input"):
        if speed := report.get(name):
            paths = speed["rows_by_kernel_path"]
            shares = (f"{path} {n / sum(paths.values()):.0%}" for path, n in paths.items() if n)
            rates = f"{speed['tokens_per_second']:.1f}", f"{speed['gb_per_second']:.1f}"
            rows.append([name, speed["tokens"], *rates, ", ".join(shares)])
    yield from table(rows)
    yield "These speeds leave out attention and all else, so a whole model is slower."
    yield ""
    yield f"Relative error against float64, first layer: {figure(report['relative_error'], '.2e')}"
    if report.get("output"):
        yield f"Saved {report['output']}"
