"""Run a model's expert layers and report their speed and error, or run your own activations."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu import synthetic
from moe_cpu.arrays import Floats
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

# The arguments of a layer's call by keyword, or of its experts' where only those can run.
type Inputs = dict[str, NDArray[Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file, shard or folder (default: synthetic)"
    )
    parser.add_argument("--tokens", type=positive, default=512, help="in the prompt (default: 512)")
    parser.add_argument("--layer", type=int, help="run only this block")
    parser.add_argument("--input", type=Path, help="a .npy file of activations, (..., hidden)")
    parser.add_argument("--router-input", type=Path, help="a .npy file of what the router reads")
    parser.add_argument("--token-ids", type=Path, help="a .npy file of the tokens' ids")
    parser.add_argument("--output", type=Path, help="where to save the layer's output, as .npy")
    add_architecture(parser)


def _random_inputs(rng: np.random.Generator, model: Model, index: int, tokens: int) -> Inputs:
    layer, shape = model.layers[index], layer_shape(model, index)
    x, ids, weights = synthetic.random_routing(rng, tokens, shape._replace(hidden=layer.hidden))
    if layer.router is None:
        return {"x": x, "ids": ids, "weights": weights}
    inputs: Inputs = {"x": x}
    if "router_input" in layer.needs:
        inputs["router_input"] = rng.standard_normal(x.shape, np.float32)
    if "token_ids" in layer.needs:
        inputs["token_ids"] = rng.integers(0, layer.router.vocabulary, tokens)
    return inputs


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
            call: Callable[..., Floats] = layer if layer.router else layer.experts
            inputs = _random_inputs(rng, model, index, tokens)
            start = time.perf_counter()
            call(**inputs)
            seconds += time.perf_counter() - start
        passes.append(seconds)
    stats, seconds = pool.stats(), statistics.median(passes[1:])
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "gb_per_second": stats["bytes_read"] / len(passes[1:]) / seconds / 1e9,
        "rows_by_kernel_path": stats["rows"],
    }


def _error(layer: MoeLayer, inputs: Inputs) -> float | None:
    x = inputs["x"]
    if layer.router:
        y, (ids, weights) = layer(**inputs), layer.route(**inputs)
    else:
        ids, weights = inputs["ids"], inputs["weights"]
        y = layer.experts(x, ids, weights)
    exact = reference.run_layer(layer, x, ids, weights, inputs.get("router_input"))
    return finite(reference.relative_error(y, exact))


def _open_array(source: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(source, "r")
    except ValueError as error:
        raise ValueError(f"{source} is not a .npy array of numbers: {error}") from None


def _run_input(
    model: Model,
    indices: list[int],
    pool: ExpertPool,
    sources: dict[str, Path],
    target: Path | None,
) -> Report:
    if len(indices) > 1:
        raise ValueError("--input needs --layer, to say which layer gets the activations")
    inputs = [*sources.values(), *model.paths]
    if target is not None:
        check_target(target, True, inputs)
    arrays = {keyword: _open_array(source) for keyword, source in sources.items()}
    layer = model.layers[indices[0]]
    for keyword, what in layer.router.needs.items() if layer.router else ():
        if keyword not in arrays:
            option = keyword.replace("_", "-")
            raise ValueError(f"block {indices[0]} needs --{option}, as its router reads {what}")
    start = time.perf_counter()
    y = layer(**arrays)
    seconds, stats = time.perf_counter() - start, pool.stats()
    if target is not None:
        with whole_file(target, True, inputs) as unfinished, unfinished.open("wb") as file:
            np.save(file, y)
    sample = {
        keyword: array.reshape(-1, *array.shape[y.ndim - 1 :])[:CHECKED_TOKENS]
        for keyword, array in arrays.items()
    }
    return {
        "input": {
            "tokens": stats["tokens"],
            "tokens_per_second": stats["tokens"] / seconds,
            "gb_per_second": stats["bytes_read"] / seconds / 1e9,
            "rows_by_kernel_path": stats["rows"],
        },
        "output": target and str(target),
        "relative_error": _error(layer, sample),
    }


def execute(arguments: argparse.Namespace) -> Report:
    for option in ("output", "router_input", "token_ids"):
        if getattr(arguments, option) and not arguments.input:
            raise ValueError(f"--{option.replace('_', '-')} needs --input")
    given = {
        "x": arguments.input,
        "router_input": arguments.router_input,
        "token_ids": arguments.token_ids,
    }
    sources = {keyword: source for keyword, source in given.items() if source}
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
            return report | _run_input(model, indices, pool, sources, arguments.output)
        prompt = _speed(model, indices, pool, arguments.tokens)  # first, as it pages the weights in
        sample = _random_inputs(np.random.default_rng(1), model, indices[0], CHECKED_TOKENS)
        return report | {
            "decode": _speed(model, indices, pool, 1),
            "prompt": prompt,
            "relative_error": _error(first, sample),
        }


def lines(report: Report) -> Iterator[str]:
    if report["synthetic"]:
        yield "No model was given, so this is a small Q2_0 model with synthetic weights."
    else:
        yield f"Model: {report['model']}"
    yield f"MoE layers run: {len(report['layers'])}; the first is {report['first_layer']}"
    if report["random_routing"]:
        yield "This model's router cannot be run, so its experts are chosen at random."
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
