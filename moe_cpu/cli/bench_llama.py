"""`bench --llama`: a whole model in llama.cpp, with and without our backend."""

import argparse
import importlib.util
import shutil
from collections.abc import Iterator

from moe_cpu.bench import llama
from moe_cpu.cli.common import Report, table
from moe_cpu.cli.info import machine
from moe_cpu.engine import ExpertPool
from moe_cpu.models.budget import available_memory
from moe_cpu.models.model import load

MAX_DEPTH = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model in llama.cpp")
    group.add_argument(
        "--llama", action="store_true", help="race llama.cpp with and without moe_cpu on MODEL"
    )
    group.add_argument(
        "--depth", type=int, default=0, metavar="N", help="tokens already in the context"
    )
    group.add_argument(
        "--program",
        metavar="LLAMA_BENCH",
        help="your llama-bench (default: llama-cpp-python if installed, else the one on the PATH)",
    )


def execute(arguments: argparse.Namespace) -> Report:
    if arguments.model is None:
        raise ValueError("--llama needs a model: moe-cpu bench --llama model.gguf")
    if not 0 <= arguments.depth <= MAX_DEPTH:
        raise ValueError(f"--depth is {arguments.depth}; use 0 to {MAX_DEPTH}")
    with load(arguments.model) as model:
        path, size = model.path, sum(path.stat().st_size for path in model.paths)
    with ExpertPool() as pool:
        report = machine(pool)
    settings = path, pool.threads, arguments.depth, arguments.rounds
    if arguments.program is None and importlib.util.find_spec("llama_cpp"):
        program = "llama-cpp-python"
        both_fit = 3 * size < available_memory()  # stock repacks a copy
        speeds = llama.race_in_python(*settings, together=both_fit)
    elif program := shutil.which(arguments.program or "llama-bench") or "":
        speeds = llama.race_in_program(program, *settings)
    else:
        raise FileNotFoundError(
            f"{arguments.program or 'llama-bench'} was not found; "
            "give its path in --program, or install the `llama` extra"
        )
    about = {"model": str(path), "program": program, "depth": arguments.depth}
    return report | about | {"tokens_per_second": speeds}


def lines(report: Report) -> Iterator[str]:
    yield f"{report['cpu']}, {report['threads']} threads, {report['program']}"
    yield f"{report['model']}, after {report['depth']} tokens of context"
    yield ""
    stock, ours = (report["tokens_per_second"][name] for name in (llama.STOCK, llama.OURS))
    rows: list[list[object]] = [["Tokens per second", llama.STOCK, llama.OURS, "speed-up"]]
    rows += [
        [case, f"{speed:.1f}", f"{ours[case]:.1f}", f"{ours[case] / speed:.2f}x"]
        for case, speed in stock.items()
    ]
    yield from table(rows)
