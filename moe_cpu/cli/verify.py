"""Check that every ISA, kernel path and thread count gives the same, accurate bits."""

import argparse
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from moe_cpu.cli.common import (
    Report,
    chosen_layers,
    figure,
    finite,
    layer_shape,
    moe_model,
    positive,
    table,
)
from moe_cpu.engine import ExpertPool
from moe_cpu.kernels import available_isas
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.windows import Floats, Ids
from moe_cpu.models.model import Model, load
from moe_cpu.testing import reference

MOST_NMSE = 2e-3  # int8 activations give about 1e-4; a wrong weight or expert gives far more
ROUTING_TOLERANCE = 1e-4, 3e-2  # of scores, for float routers and for quantised ones


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, a shard or a folder")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--layer", type=int, help="check only this block")
    choice.add_argument(
        "--all", action="store_true", help="check every layer, not one of each kind"
    )
    parser.add_argument("--tokens", type=positive, default=8, help="for each layer (default: 8)")


def _one_of_each_kind(model: Model) -> list[int]:
    """The first and last layers, and the first with each mix of types and shapes."""
    kinds = {
        tuple((t.type, t.shape) for t in model.moe_tensors(index)): index
        for index in reversed(list(model.layers))
    }
    return sorted({*kinds.values(), max(model.layers)})


def _inputs(model: Model, index: int, tokens: int) -> tuple[Floats, Ids, Floats]:
    """From a hash, so that every machine and NumPy version has the same bits."""
    hidden, _, count, slots = layer_shape(model, index)
    stream = hashlib.shake_128(f"moe_cpu {index}".encode()).digest(2 * tokens * (hidden + slots))
    numbers = np.frombuffer(stream, "<i2").reshape(tokens, -1)
    ids = numbers[:, :slots].astype(np.int64) % count
    return numbers[:, slots:] / np.float32(16384), ids, np.full(ids.shape, 1 / slots, np.float32)


def _run(layer: MoeLayer, x: Floats, ids: Ids, weights: Floats) -> tuple[Floats, Ids, Floats]:
    """The batch, then its first token once, twice and five times over, for each kernel path."""
    order = [list(range(len(x))), [0], [0] * 2, [0] * 5]
    if layer.router is None:
        return (
            np.concatenate([layer.experts(x[o], ids[o], weights[o]) for o in order]),
            ids,
            weights,
        )
    return np.concatenate([layer(x[tokens]) for tokens in order]), *layer.route(x)


def _routing_mismatches(layer: MoeLayer, x: Floats, ids: Ids, weights: Floats) -> tuple[int, int]:
    """Tokens routed otherwise than in float64: those that a near tie explains, and the others."""
    if layer.router is None:
        return 0, 0
    tolerance = ROUTING_TOLERANCE[layer.router.logits.weight.type not in ("F32", "F16", "BF16")]
    logits = reference.project(layer.router.logits, x.astype(np.float64))

    def agrees(nudge: reference.Doubles | float) -> np.ndarray:
        assert layer.router
        their_ids, their_weights = reference.select(layer.router, logits + nudge)
        close = np.isclose(np.sort(weights), np.sort(their_weights), 10 * tolerance, tolerance)
        return np.asarray((np.sort(ids) == np.sort(their_ids)).all(axis=1) & close.all(axis=1))

    favour_ours = np.zeros_like(logits)
    np.put_along_axis(favour_ours, ids, tolerance * logits.std(axis=1, keepdims=True), axis=1)
    exact, near = agrees(0), agrees(favour_ours)
    return int((~exact & near).sum()), int((~exact & ~near).sum())


def execute(arguments: argparse.Namespace) -> Report:
    with (
        ExpertPool() as default,
        moe_model(arguments.model, default) as model,
        np.errstate(all="ignore"),
    ):
        indices = chosen_layers(model, arguments.layer)
        if arguments.layer is None and not arguments.all:
            indices = _one_of_each_kind(model)
        inputs = {index: _inputs(model, index, arguments.tokens) for index in indices}
        threads = sorted({1, default.threads, default.threads + 1})
        settings = list(itertools.product(available_isas(), (2, 0), threads))
        runs: list[Report] = []
        layers: list[Report] = []
        results: dict[int, tuple[Floats, Ids, Floats]] = {}
        with tqdm(total=(len(settings) + 1) * len(indices), desc="verify", leave=False) as bar:
            for isa, guard, count in settings:
                digest, batch_free = hashlib.sha256(), True
                with ExpertPool(count, isa, guard) as pool, load(model.path, pool=pool) as copy:
                    for index in indices:
                        y, ids, weights = _run(copy.layers[index], *inputs[index])
                        results.setdefault(index, (y[: arguments.tokens], ids, weights))
                        batch_free &= y[arguments.tokens :].tobytes() == y[0].tobytes() * 8
                        digest.update(y.tobytes() + ids.tobytes() + weights.tobytes())
                        bar.update()
                    paths = [path for path, rows in pool.stats()["rows"].items() if rows]
                run = {"isa": isa, "nt_guard": guard, "threads": count, "kernel_paths": paths}
                runs.append(run | {"sha256": digest.hexdigest(), "same_in_any_batch": batch_free})
            for index, (y, ids, weights) in results.items():
                layer, x = model.layers[index], inputs[index][0]
                nmse = reference.relative_error(y, reference.run_layer(layer, x, ids, weights)) ** 2
                ties, mismatches = _routing_mismatches(layer, x, ids, weights)
                checked = {
                    "nmse": finite(nmse),
                    "routing_mismatches": mismatches,
                    "near_ties": ties,
                }
                layers.append(
                    {"index": index, **checked, "passed": nmse <= MOST_NMSE and not mismatches}
                )
                bar.update()
    identical = all(run["sha256"] == runs[0]["sha256"] and run["same_in_any_batch"] for run in runs)
    return {
        "model": arguments.model,
        "sha256": runs[0]["sha256"],
        "identical": identical,
        "runs": runs,
        "layers": layers,
        "passed": identical and all(layer["passed"] for layer in layers),
    }


def lines(report: Report) -> Iterator[str]:
    runs = [("ISA", "nt_guard", "threads", "kernel paths", "SHA-256", "in any batch")]
    for run in report["runs"]:
        batch = "same" if run["same_in_any_batch"] else "DIFFERS"
        runs.append(
            (
                run["isa"],
                run["nt_guard"],
                run["threads"],
                " ".join(run["kernel_paths"]),
                run["sha256"][:16],
                batch,
            )
        )
    yield from table(runs)
    yield ""
    layers = [("layer", "NMSE against float64", "routing mismatches", "near ties", "")]
    for layer in report["layers"]:
        verdict = "ok" if layer["passed"] else "FAILED"
        layers.append(
            (
                layer["index"],
                figure(layer["nmse"], ".2e"),
                layer["routing_mismatches"],
                layer["near_ties"],
                verdict,
            )
        )
    yield from table(layers)
    yield ""
    yield (
        f"SHA-256: {report['sha256']}"
        if report["identical"]
        else "The outputs differ between runs."
    )
    yield "Passed." if report["passed"] else "FAILED."
