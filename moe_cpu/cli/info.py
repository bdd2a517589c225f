"""Show the CPU and the pool's settings, and a model's layers and size."""

import argparse
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from moe_cpu.bench.bandwidth import disk_bandwidth, ram_bandwidth
from moe_cpu.cli.common import Report, add_architecture, ranges, size, table
from moe_cpu.engine import ExpertPool
from moe_cpu.errors import ModelError
from moe_cpu.files.contents import Contents
from moe_cpu.kernels import available_isas
from moe_cpu.models.budget import cache_size, container_memory, memory_limit, physical_memory
from moe_cpu.models.footprint import Footprint, footprint
from moe_cpu.models.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file, a shard or a folder; it may still be downloading"
    )
    add_architecture(parser)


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
        summary, runs = "", f"no: {error.cause}. {error.remedy}"
    tensors = {
        tensor.name.split(".", 2)[2]: {
            "type": tensor.type,
            "shape": tensor.shape,
            "bytes": tensor.nbytes,
        }
        for tensor in model.moe_tensors(index)
    }
    return {"index": index, "runs": runs, "summary": summary, "tensors": tensors}


def _memory() -> Report:
    physical, container = physical_memory(), container_memory()
    if container is not None and container < physical:
        return {"memory_bytes": container, "memory_of": "container"}
    return {"memory_bytes": physical, "memory_of": "machine"}


def _speed(needs: Footprint, path: Path, pool: ExpertPool) -> Report:
    """Decoding takes as long as its reads. Every expert is taken to be as likely as another."""
    cache = cache_size(memory_limit(None), needs.routed, needs.total - needs.routed)
    ram, disk = ram_bandwidth(pool.threads), disk_bandwidth(path) if cache else None
    from_disk = round(needs.read_of_routed * (1 - cache / needs.routed)) if cache else 0
    seconds = (needs.read_by_moe_layers + needs.read_by_the_rest - from_disk) / ram
    seconds += from_disk / disk if disk else 0
    return {
        "cache_bytes": cache,
        "disk_bytes_per_token": from_disk,
        "ram_bytes_per_second": ram,
        "disk_bytes_per_second": disk,
        "tokens_per_second": 1 / seconds if seconds and (disk or not cache) else None,
    }


def _model(contents: Contents, model: Model, memory: int, pool: ExpertPool) -> Report:
    sizes: Counter[str] = Counter()
    for tensor in model.tensors.values():
        sizes[tensor.type] += tensor.nbytes
    kind = contents.companion
    needs = footprint(contents) if kind is None or kind.has_layers else None
    return {
        "files": [str(path) for path in model.paths],
        "missing_shards": [str(path) for path in model.missing_shards],
        "missing_bytes": contents.missing_bytes,
        "architecture": model.architecture,
        "not_a_model": kind and f"This is {kind.what}. {kind.remedy}.",
        "tensors": len(model.tensors),
        "bytes": sum(sizes.values()),
        "bytes_by_type": dict(sizes.most_common()),
        "memory_needed": needs and needs.total,
        "fits": needs and needs.total <= memory,
        "moe_bytes_per_token": needs and needs.read_by_moe_layers,
        "other_bytes_per_token": needs and needs.read_by_the_rest,
        "speed": needs and _speed(needs, model.path, pool),
        "layers": [_layer(model, index) for index in model.layers],
    }


def execute(arguments: argparse.Namespace) -> Report:
    if arguments.model is None and arguments.architecture is not None:
        raise ValueError("--architecture needs a model")
    with ExpertPool() as pool:
        report = machine(pool) | _memory()
        if arguments.model is not None:
            contents = Contents(arguments.model, unfinished=True)
            with Model(contents, arguments.architecture, pool) as model:
                report["model"] = _model(contents, model, report["memory_bytes"], pool)
        return report


def _needs(report: Report) -> Iterator[str]:
    model = report["model"]
    if model["memory_needed"] is None:
        return
    about = "about " if model["missing_shards"] else ""
    moe, other = model["moe_bytes_per_token"], model["other_bytes_per_token"]
    yield (
        f"A token reads: {about}{size(moe + other)} "
        f"({size(moe)} in MoE layers, {size(other)} in attention and the rest)"
    )
    needed = f"{about}{size(model['memory_needed'])} of weights"
    there = f"this {report['memory_of']}'s {size(report['memory_bytes'])}"
    if model["fits"]:
        spare = size(report["memory_bytes"] - model["memory_needed"])
        yield f"Fits in memory: yes, {needed} leave {spare} of {there} for everything else"
    else:
        yield f"Fits in memory: no, {needed} exceed {there}, so it runs at the speed of the disk"
    yield from _expectation(model["speed"])


def _expectation(speed: Report) -> Iterator[str]:
    rate, ram = speed["tokens_per_second"], f"RAM at {size(speed['ram_bytes_per_second'])}/s"
    if speed["cache_bytes"] is None:
        if rate:
            yield f"Expect: up to {rate:,.1f} tokens/s, from {ram}"
        return
    yield (
        f"Streams: through a cache of {size(speed['cache_bytes'])}, "
        f"so a token reads about {size(speed['disk_bytes_per_token'])} from disk"
    )
    if rate:
        disk = f"disk at {size(speed['disk_bytes_per_second'])}/s"
        yield f"Expect: about {rate:,.1f} tokens/s, from {disk} and {ram}"


def lines(report: Report) -> Iterator[str]:
    yield f"CPU: {report['cpu']}"
    yield f"ISAs: {', '.join(report['isas'])} (using {report['isa']})"
    yield "Pool: {threads} threads, nt_guard {nt_guard}, spin_us {spin_us}".format(**report)
    yield f"Memory: {size(report['memory_bytes'])} in this {report['memory_of']}"
    if not (model := report.get("model")):
        return
    yield ""
    yield from (f"File: {path}" for path in model["files"])
    yield from (f"Missing: {path}" for path in model["missing_shards"])
    if model["missing_bytes"]:
        yield f"Unfinished: the file is truncated, and lacks {size(model['missing_bytes'])}"
    if model["not_a_model"]:
        yield model["not_a_model"]
    yield f"Architecture: {model['architecture']}"
    types = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in model["bytes_by_type"].items())
    yield f"Tensors: {model['tensors']}, {size(model['bytes'])} ({types})"
    yield from _needs(report)
    yield f"MoE layers: {len(model['layers'])}"
    alike = defaultdict(list)
    for layer in model["layers"]:
        rows = [
            (f"  {n}", t["type"], tuple(t["shape"]), size(t["bytes"]))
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
