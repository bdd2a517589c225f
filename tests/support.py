"""Builders for tests. The GGUF bytes here come from the format's description, not our writer."""

import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import moe_cpu
from moe_cpu.synthetic import Shape, random_tensor
from moe_cpu.weights.formats import FORMATS

ROOT = Path(__file__).parent.parent
SMALL = Shape(hidden=128, width=64, experts=8, top_k=2)
FLOAT_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
QUANTIZED_TYPES = [name for name in moe_cpu.supported_types() if name not in FLOAT_TYPES]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def expert_tensors(types="Q2_0", shape=SMALL):
    hidden, width, count, _ = shape
    shapes = [(count, width, hidden), (count, width, hidden), (count, hidden, width)]
    types = [types] * 3 if isinstance(types, str) else types
    return [random_tensor(*kind, seed) for seed, kind in enumerate(zip(types, shapes, strict=True))]


def block(index=0, types="Q2_0", shape=SMALL):
    stems = ["gate_inp", "gate_exps", "up_exps", "down_exps"]
    tensors = [
        random_tensor("F32", (shape.experts, shape.hidden), 9),
        *expert_tensors(types, shape),
    ]
    return {f"blk.{index}.ffn_{stem}.weight": t for stem, t in zip(stems, tensors, strict=True)}


def shared_expert(index=0, types="Q8_0", hidden=SMALL.hidden, width=96):
    tensors = expert_tensors(types, Shape(hidden, width, 1, 1))
    stems = ["gate", "up", "down"]
    return {f"blk.{index}.ffn_{s}_shexp.weight": t[0] for s, t in zip(stems, tensors, strict=True)}


def keys(architecture="qwen3moe", **values):
    values = {"block_count": 2, "expert_used_count": SMALL.top_k} | values
    return {"general.architecture": architecture} | {
        f"{architecture}.{k}": v for k, v in values.items()
    }


def text(value):
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def _typed(value):
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str | bytes):
        return 8, text(value)
    kind, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return kind, struct.pack("<" + code, value)


def gguf_header(metadata, infos, version=3, alignment=32):
    """`infos` are (name, shape, type id, offset)."""
    if alignment != 32:
        metadata = metadata | {"general.alignment": alignment}
    parts = [b"GGUF", struct.pack("<IQQ", version, len(infos), len(metadata))]
    for key, value in metadata.items():
        kind, data = _typed(value)
        parts += [text(key), struct.pack("<I", kind), data]
    for name, shape, type_id, offset in infos:
        parts += [
            text(name),
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset),
        ]
    header = b"".join(parts)
    return header + bytes(-len(header) % alignment)


def gguf_bytes(metadata, tensors, version=3, alignment=32, type_ids=None):
    infos, data = [], b""
    for name, tensor in tensors.items():
        type_id = (type_ids or {}).get(tensor.type, FORMATS[tensor.type].type_id)
        infos.append((name, tensor.shape, type_id, len(data)))
        data += tensor.packed.tobytes() + bytes(-tensor.nbytes % alignment)
    return gguf_header(metadata, infos, version, alignment) + data


def write(path, metadata=None, tensors=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        gguf_bytes(metadata or keys(), block() if tensors is None else tensors, **options)
    )
    return path


def write_shards(folder, metadata, groups):
    total = sum(map(len, groups))
    return [
        write(
            folder / f"model-{number + 1:05}-of-{len(groups):05}.gguf",
            ({} if number else metadata)
            | {"split.no": number, "split.count": len(groups), "split.tensors.count": total},
            tensors,
        )
        for number, tensors in enumerate(groups)
    ]


def tokens(count=5, hidden=SMALL.hidden, seed=0):
    return np.random.default_rng(seed).standard_normal((count, hidden), np.float32)


def memory_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def python(*arguments, timeout=300, **options):
    """Runs from the repository's root, so that tests.support can be imported."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=ROOT, **options
    )


def script(source, *arguments, **options):
    """Runs `source` in a process of its own, which must end well. Returns that process."""
    prelude = (
        "import os, sys, time, numpy as np, moe_cpu\n"
        "from moe_cpu.synthetic import *\n"
        "from tests.support import *\n"
        "rng = np.random.default_rng(0)\n"
    )
    process = python("-c", prelude + textwrap.dedent(source), *arguments, **options)
    assert process.returncode == 0, process.stderr
    return process
