"""Whole models in llama.cpp, with and without our backend.

A model is a GGUF, or a type such as Q4_K for the experts of a model with Qwen3-30B-A3B's shape.
A cell is our tokens per second / times llama.cpp. With --ik, it goes on: / times ik_llama.cpp /
times ik_llama.cpp with repacked weights.
"""

import argparse
import contextlib
import ctypes
import tempfile
from pathlib import Path

import llama_cpp

import moe_cpu
from moe_cpu.bench.llama import CASES, OURS, STOCK, Context, race_contexts, time_ik
from moe_cpu.integrations.llama_cpp import register
from moe_cpu.synthetic import write_whole_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--depths", type=int, nargs="+", default=[0])
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--layers", type=int, default=8, help="of a synthetic model")
parser.add_argument(
    "--ik",
    type=Path,
    metavar="FOLDER",
    help="with ik_llama.cpp's llama-bench and llama-sweep-bench, which then run plain and repacked",
)
arguments = parser.parse_args()
threads = moe_cpu.default_pool().threads


def cell(ours: float, stock: float, ik: list[float | None]) -> str:
    multiples = (f"{ours / theirs:.2f}x" if theirs else "-" for theirs in (stock, *ik))
    return " / ".join([f"{ours:.1f}", *multiples])


quiet = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(quiet, ctypes.c_void_p())
with contextlib.ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    paths = [Path(model) for model in arguments.models]
    for index, model in enumerate(arguments.models):
        if model in moe_cpu.supported_types():
            paths[index] = folder / f"{model}.gguf"
            write_whole_model(paths[index], model, arguments.layers)
    length = max(arguments.depths) + 512
    stock = [stack.enter_context(Context(path, threads, length)) for path in paths]
    register()  # which leaves the contexts that exist as they are
    print("| Model | Context |", " | ".join(case.name for case in CASES), "|")
    print("|---" * (2 + len(CASES)) + "|")
    for path, theirs in zip(paths, stock, strict=True):
        ik = [
            time_ik(arguments.ik, path, threads, arguments.depths, arguments.rounds, repack)
            for repack in ((False, True) if arguments.ik else ())
        ]
        with Context(path, threads, length) as ours:
            for depth in arguments.depths:
                speeds = race_contexts({STOCK: theirs, OURS: ours}, depth, arguments.rounds)
                cells = [
                    cell(speed, speeds[STOCK][case], [run[depth].get(case) for run in ik])
                    for case, speed in speeds[OURS].items()
                ]
                print(f"| {path.stem} | {depth} |", " | ".join(cells), "|", flush=True)
