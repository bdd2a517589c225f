"""Check a model's weights for damage, and that every way of running it gives the same bits."""

import argparse
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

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
    ranges,
    size,
    table,
)
from moe_cpu.engine import ExpertPool
from moe_cpu.files.tensors import UnusableTensor
from moe_cpu.kernels import available_isas
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models.model import Model, load
from moe_cpu.models.roles import FOR_EACH_EXPERT, OF_ONE_EXPERT
from moe_cpu.testing import damage, reference
from moe_cpu.weights.tensor import Tensor

MOST_NMSE = 2e-3  # int8 activations give about 1e-4; a wrong weight or expert gives far more
ROUTING_TOLERANCE = 1e-4, 3e-2  # of scores, for float routers and for quantised ones

# The arguments of a layer's call by keyword, or of its experts' where only those can run.
type Inputs = dict[str, NDArray[Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, a shard or a folder")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--layer", type=int, help="check only this block")
    choice.add_argument(
        "--all", action="store_true", help="check every layer, not one of each kind"
    )
    parser.add_argument("--tokens", type=positive, default=8, help="for each layer (default: 8)")
    add_architecture(parser)


def _where(name: str, rows: NDArray[np.bool]) -> Report:
    """Which experts these rows of a tensor belong to."""
    experts = []
    if match := OF_ONE_EXPERT.search(name):
        experts = [int(match[2])]
    elif FOR_EACH_EXPERT.search(name) and rows.ndim:
        experts = np.flatnonzero(rows.reshape(len(rows), -1).any(axis=1)).tolist()
    return {"tensor": name, "experts": experts, "rows": int(rows.sum())}


def _scan(model: Model, layer: int | None, pool: ExpertPool) -> Report:
    """Of every tensor, or of one block's."""
    prefix = "" if layer is None else f"blk.{layer}."
    tensors = [tensor for name, tensor in model.tensors.items() if name.startswith(prefix)]
    readable = [tensor for tensor in tensors if not isinstance(tensor, UnusableTensor)]
    total, damaged, zero = sum(tensor.nbytes for tensor in readable), [], []
    with tqdm(total=total, desc="scan", unit="B", unit_scale=True, leave=False) as bar:
        for tensor in readable:
            if len(tensor.shape) == 1 and FOR_EACH_EXPERT.search(tensor.name):
                with contextlib.suppress(ValueError):  # as a column, to tell the experts apart
                    tensor = Tensor(tensor.packed, tensor.type, (*tensor.shape, 1), tensor.name)
            found = damage.scan(tensor, pool, bar.update)
            if found.not_finite.any():
                damaged.append(_where(tensor.name, found.not_finite))
            if len(tensor.shape) == 3 and (empty := found.zero.all(axis=1)).any():
                zero.append(_where(tensor.name, found.zero & empty[:, None]))
    return {
        "scanned_bytes": total,
        "damaged": damaged,
        "all_zero": [place for place in zero if place["experts"]],
        "not_scanned": [t.name for t in tensors if isinstance(t, UnusableTensor)]
        + [str(path) for path in model.missing_shards],
    }


def _one_of_each_kind(model: Model) -> list[int]:
    """The first and last layers, and the first with each mix of types and shapes."""
    kinds = {
        (model.layers[index].needs, *((t.type, t.shape) for t in model.moe_tensors(index))): index
        for index in reversed(list(model.layers))
    }
    return sorted({*kinds.values(), max(model.layers)})


def _inputs(model: Model, index: int, tokens: int) -> Inputs:
    """From a hash, so that every machine and NumPy version has the same bits."""
    layer, (_, _, count, slots) = model.layers[index], layer_shape(model, index)
    size = 2 * tokens * (layer.hidden + slots)
    stream = hashlib.shake_128(f"moe_cpu {index}".encode()).digest(size)
    numbers = np.frombuffer(stream, "<i2").reshape(tokens, -1)
    inputs: Inputs = {"x": numbers[:, slots:] / np.float32(16384)}
    if layer.router is None:
        ids = numbers[:, :slots].astype(np.int64) % count
        return inputs | {"ids": ids, "weights": np.full(ids.shape, 1 / slots, np.float32)}
    if "router_input" in layer.needs:
        inputs["router_input"] = inputs["x"][:, ::-1]
    if "token_ids" in layer.needs or layer.router.media_bias is not None:
        inputs["token_ids"] = numbers[:, 0].astype(np.int64) % layer.router.vocabulary
        inputs["token_ids"][3::4] = -1
    return inputs


def _run(layer: MoeLayer, inputs: Inputs) -> tuple[Floats, Ids, Floats]:
    """The batch, then its first token once, twice and five times over, for each kernel path."""
    call: Callable[..., Floats] = layer if layer.router else layer.experts
    batches = slice(None), [0], [0] * 2, [0] * 5
    y = np.concatenate([call(**{k: v[tokens] for k, v in inputs.items()}) for tokens in batches])
    ids, weights = layer.route(**inputs) if layer.router else (inputs["ids"], inputs["weights"])
    return y, ids, weights


def _routing_mismatches(
    layer: MoeLayer, inputs: Inputs, ids: Ids, weights: Floats
) -> tuple[int, int]:
    """Tokens routed otherwise than in float64: those that a near tie explains, and the others."""
    if layer.router is None:
        return 0, 0
    tolerance = ROUTING_TOLERANCE[layer.router.logits.weight.type not in ("F32", "F16", "BF16")]
    logits = reference.router_logits(layer.router, inputs.get("router_input", inputs["x"]))

    def agrees(nudge: reference.Doubles | float) -> np.ndarray:
        assert layer.router
        their_ids, their_weights = reference.select(
            layer.router, logits + nudge, inputs.get("token_ids")
        )
        close = np.isclose(np.sort(weights), np.sort(their_weights), 10 * tolerance, tolerance)
        return np.asarray((np.sort(ids) == np.sort(their_ids)).all(axis=1) & close.all(axis=1))

    favour_ours = np.zeros_like(logits)
    np.put_along_axis(favour_ours, ids, tolerance * logits.std(axis=1, keepdims=True), axis=1)
    exact, near = agrees(0), agrees(favour_ours)
    return int((~exact & near).sum()), int((~exact & ~near).sum())


def _settings(default_threads: int) -> list[Report]:
    """Each ISA and choice of kernel, on several thread counts and with both ways of prefetching."""
    threads = sorted({1, default_threads, default_threads + 1})
    return [
        {"isa": isa, "nt_guard": guard, "threads": count, "linear_prefetch": bool(turn % 2)}
        for isa, guard, (turn, count) in itertools.product(
            available_isas(), (2, 0), enumerate(threads)
        )
    ]


def _accuracy(layer: MoeLayer, inputs: Inputs, y: Floats, ids: Ids, weights: Floats) -> Report:
    exact = reference.run_layer(layer, inputs["x"], ids, weights, inputs.get("router_input"))
    nmse = reference.relative_error(y, exact) ** 2
    ties, mismatches = _routing_mismatches(layer, inputs, ids, weights)
    return {
        "nmse": finite(nmse),
        "routing_mismatches": mismatches,
        "near_ties": ties,
        "passed": nmse <= MOST_NMSE and not mismatches,
    }


def _compare(
    model: Model, indices: list[int], settings: list[Report], tokens: int, architecture: str | None
) -> Report:
    inputs = {index: _inputs(model, index, tokens) for index in indices}
    runs: list[Report] = []
    layers: list[Report] = []
    results: dict[int, tuple[Floats, Ids, Floats]] = {}
    with tqdm(total=(len(settings) + 1) * len(indices), desc="verify", leave=False) as bar:
        for setting in settings:
            digest, batch_free = hashlib.sha256(), True
            with (
                ExpertPool(**setting) as pool,
                load(model.path, pool=pool, architecture=architecture) as copy,
            ):
                for index in indices:
                    y, ids, weights = _run(copy.layers[index], inputs[index])
                    results.setdefault(index, (y[:tokens], ids, weights))
                    batch_free &= y[tokens:].tobytes() == y[0].tobytes() * 8
                    digest.update(y.tobytes() + ids.tobytes() + weights.tobytes())
                    bar.update()
                paths = [path for path, rows in pool.stats()["rows"].items() if rows]
            outcome = {"sha256": digest.hexdigest(), "same_in_any_batch": batch_free}
            runs.append(setting | {"kernel_paths": paths} | outcome)
        for index, result in results.items():
            layers.append({"index": index} | _accuracy(model.layers[index], inputs[index], *result))
            bar.update()
    identical = all(run["sha256"] == runs[0]["sha256"] and run["same_in_any_batch"] for run in runs)
    return {
        "sha256": runs[0]["sha256"],
        "identical": identical,
        "runs": runs,
        "layers": layers,
        "passed": identical and all(layer["passed"] for layer in layers),
    }


def execute(arguments: argparse.Namespace) -> Report:
    with (
        ExpertPool() as pool,
        moe_model(arguments.model, pool, architecture=arguments.architecture) as model,
        np.errstate(all="ignore"),
    ):
        indices = chosen_layers(model, arguments.layer)
        report = {"model": arguments.model} | _scan(model, arguments.layer, pool)
        if report["damaged"]:
            return report | {"runs": [], "layers": [], "passed": False}
        for index in indices:  # raises for one that cannot run, even if it is not of its own kind
            model.layers[index]
        if arguments.layer is None and not arguments.all:
            indices = _one_of_each_kind(model)
        settings = _settings(pool.threads)
        return report | _compare(model, indices, settings, arguments.tokens, arguments.architecture)


def _place(found: Report) -> str:
    name, experts = found["tensor"], found["experts"]
    return f"{name}, expert{'s' * (len(experts) > 1)} {ranges(experts)}" if experts else f"{name}"


def _scan_lines(report: Report) -> Iterator[str]:
    verdict = "The file is damaged" if report["damaged"] else "Every weight is finite"
    yield f"Scanned {size(report['scanned_bytes'])}. {verdict}."
    for found in report["damaged"]:
        yield f"NaN or infinite weights: {_place(found)} (rows: {found['rows']})"
    for found in report["all_zero"]:
        yield f"Only zeros, as in an unfinished download: {_place(found)}"
    if skipped := report["not_scanned"]:
        names = ", ".join(skipped[:5]) + ", ..." * (len(skipped) > 5)
        yield f"Not scanned, as they cannot be read ({len(skipped)}): {names}"


def lines(report: Report) -> Iterator[str]:
    yield from _scan_lines(report)
    yield ""
    if report["damaged"]:
        yield "FAILED. Download the file again; if that changes nothing, the upload is at fault."
        return
    runs = [
        ["ISA", "nt_guard", "threads", "linear_prefetch", "kernel paths", "SHA-256", "in a batch"]
    ]
    for run in report["runs"]:
        setting = [run[key] for key in ("isa", "nt_guard", "threads", "linear_prefetch")]
        batch = "same" if run["same_in_any_batch"] else "DIFFERS"
        runs.append([*setting, " ".join(run["kernel_paths"]), run["sha256"][:16], batch])
    yield from table(runs)
    yield ""
    layers = [["layer", "NMSE against float64", "routing mismatches", "near ties", ""]]
    for layer in report["layers"]:
        routing = layer["routing_mismatches"], layer["near_ties"]
        verdict = "ok" if layer["passed"] else "FAILED"
        layers.append([layer["index"], figure(layer["nmse"], ".2e"), *routing, verdict])
    yield from table(layers)
    yield ""
    yield (
        f"SHA-256: {report['sha256']}"
        if report["identical"]
        else "The outputs differ between runs."
    )
    yield "Passed." if report["passed"] else "FAILED."
