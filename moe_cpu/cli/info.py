"""Show the CPU and the pool's settings, and a model's layers."""

import argparse
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from moe_cpu.cli.common import Report, ranges, table
from moe_cpu.engine import ExpertPool
from moe_cpu.errors import ModelError
from moe_cpu.kernels import available_isas
from moe_cpu.models.model import Model, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a GGUF file, a shard or a folder")


def machine(pool: ExpertPool) -> Report:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "isas": available_isas(),
        "isa": pool.isa,
        "threads": pool.threads,
        "nt_guard": pool.nt_guard,
        "spin_us": pool.spin_us,
    }


def _layer(model: Model, index: int) -> Report:
    try:
        layer = model.layers[index]
        summary = repr(layer)
        runs = f"experts only: {layer.refusal.cause}" if layer.refusal else "whole"
    except ModelError as error:
        summary, runs = "", f"no: {error.cause}"
    tensors = {
        tensor.name.split(".", 2)[2]: {
            "type": tensor.type,
            "shape": tensor.shape,
            "bytes": tensor.nbytes,
        }
        for tensor in model.moe_tensors(index)
    }
    return {"index": index, "runs": runs, "summary": summary, "tensors": tensors}


def execute(arguments: argparse.Namespace) -> Report:
    with ExpertPool() as pool:
        report = machine(pool)
        if arguments.model is not None:
            with load(arguments.model, pool=pool) as model:
                sizes: Counter[str] = Counter()
                for tensor in model.tensors.values():
                    sizes[tensor.type] += tensor.nbytes
                report["model"] = {
                    "files": [str(path) for path in model.paths],
                    "missing_shards": [str(path) for path in model.missing_shards],
                    "architecture": model.architecture,
                    "tensors": len(model.tensors),
                    "bytes": sum(sizes.values()),
                    "bytes_by_type": dict(sizes.most_common()),
                    "layers": [_layer(model, index) for index in model.layers],
                }
        return report


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def lines(report: Report) -> Iterator[str]:
    yield f"CPU: {report['cpu']}"
    yield f"ISAs: {', '.join(report['isas'])} (using {report['isa']})"
    yield "Pool: {threads} threads, nt_guard {nt_guard}, spin_us {spin_us}".format(**report)
    if not (model := report.get("model")):
        return
    yield ""
    yield from (f"File: {path}" for path in model["files"])
    yield from (f"Missing: {path}" for path in model["missing_shards"])
    yield f"Architecture: {model['architecture']}"
    types = ", ".join(f"{name} {_size(size)}" for name, size in model["bytes_by_type"].items())
    yield f"Tensors: {model['tensors']}, {_size(model['bytes'])} ({types})"
    yield f"MoE layers: {len(model['layers'])}"
    alike = defaultdict(list)
    for layer in model["layers"]:
        rows = [
            (f"  {n}", t["type"], tuple(t["shape"]), _size(t["bytes"]))
            for n, t in layer["tensors"].items()
        ]
        runs = re.sub(r"block \d+ ", "the block ", layer["runs"])
        alike[layer["summary"], runs, tuple(sorted(rows))].append(layer["index"])
    for (summary, runs, tensors), indices in alike.items():
        yield ""
        yield f"Layers {ranges(indices)}: {summary}"
        if runs != "whole":
            yield f"  Runs: {runs}"
        yield from table(tensors)
