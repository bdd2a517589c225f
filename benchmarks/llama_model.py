"""Whole models in llama.cpp, with and without our backend, and in ik_llama.cpp's llama-bench.

A model is a GGUF, or a type such as Q4_K for the experts of a model with Qwen3-30B-A3B's shape.
"""

import argparse
import contextlib
import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

import llama_cpp

import moe_cpu
from moe_cpu.bench.llama import CASES, OURS, STOCK, Context, race_contexts
from moe_cpu.integrations.llama_cpp import register
from moe_cpu.synthetic import write_whole_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--depths", type=int, nargs="+", default=[0])
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--layers", type=int, default=8, help="of a synthetic model")
parser.add_argument("--ik", metavar="LLAMA_BENCH", help="ik_llama.cpp's llama-bench")
arguments = parser.parse_args()
threads = moe_cpu.default_pool().threads


def ik_speeds(path: Path, depth: int) -> dict[str, float]:
    """The better of plain and repacked weights. Empty if ik cannot load the model."""
    best: dict[str, float] = {}
    for repack in (0, 1):
        options = f"-t {threads} -r {arguments.rounds} -fa 1 -rtr {repack} -p 4,512 -n 16 -o json"
        command = [arguments.ik, "-m", path, *options.split(), "-d", str(depth)]
        process = subprocess.run(command, capture_output=True, check=False)
        for test in [] if process.returncode else json.loads(process.stdout):
            name = next(case.name for case in CASES if case.tokens == max(1, test["n_prompt"]))
            best[name] = max(best.get(name, 0), test["avg_ts"])
    return best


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
        with Context(path, threads, length) as ours:
            for depth in arguments.depths:
                speeds = race_contexts({STOCK: theirs, OURS: ours}, depth, arguments.rounds)
                ik = ik_speeds(path, depth) if arguments.ik else {}
                cells = [
                    f"{speed:.1f} / {speed / speeds[STOCK][case]:.2f}x"
                    + (f" / {speed / ik[case]:.2f}x" if case in ik else "")
                    for case, speed in speeds[OURS].items()
                ]
                print(f"| {path.stem} | {depth} |", " | ".join(cells), "|", flush=True)
