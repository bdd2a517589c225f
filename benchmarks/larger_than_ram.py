"""llama.cpp on a model that does not fit in RAM, alone or with our backend.

Run each side in a process of its own, in turns, since the page cache is all that llama.cpp has.
"""

import argparse
import ctypes
import os
import statistics
import time
from pathlib import Path

import llama_cpp

from moe_cpu.bench.cold import bytes_from_disk
from moe_cpu.bench.llama import Context
from moe_cpu.integrations.llama_cpp import register
from moe_cpu.threads.cores import default_threads

CASES = frozendict(decode=(1, 16), prompt=(512, 1))  # tokens in a step, and steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--alone", action="store_true", help="without our backend")
    parser.add_argument("--rounds", type=int, default=3, help="of each case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, ctypes.c_void_p())
    if not (arguments.alone or register()):
        raise SystemExit(1)
    with arguments.model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    with Context(arguments.model, default_threads(), 1024) as context:
        print(f"load: {time.perf_counter() - start:.1f} s", flush=True)
        for seed in range(arguments.rounds):
            for name in arguments.cases:
                (tokens, steps), before = CASES[name], bytes_from_disk()
                rate = tokens / statistics.median(context.seconds(tokens, steps, 0, seed))
                read = (bytes_from_disk() - before) / steps / 1e9
                print(f"{name}: {rate:.2f} tokens/s, {read:.2f} GB from disk a step", flush=True)


if __name__ == "__main__":
    main()
