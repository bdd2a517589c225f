"""Granite in transformers, with and without our experts, and in llama.cpp.

Run it from the repository's root, as python -m benchmarks.whole_model. Each engine has a process
of its own, for its peak memory, and the engines take turns.
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import moe_cpu
from tests.real import granite
from tests.support import memory_bytes

PROMPT, NEW_TOKENS, ROUNDS = list(range(1000, 1256)), 24, 3
generate: Callable[[int], object]


def start_transformers(experts: Path | None) -> float:
    """Returns the perplexity."""
    import torch
    import transformers

    from moe_cpu.integrations.transformers import from_pretrained

    global generate
    if experts:
        model = from_pretrained(granite.NAME, experts=experts, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(granite.NAME, dtype=torch.float32)

    def generate(count: int) -> object:
        return model.generate(
            torch.tensor([PROMPT]),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            streamer=Clock(),
        )

    return granite.perplexity(model)


def start_llama_cpp(path: Path) -> None:
    import llama_cpp

    global generate
    threads = moe_cpu.default_pool().threads
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate(count: int) -> object:
        model.reset()
        clock = Clock()
        clock.put(PROMPT)
        return [
            clock.put(token)
            for _, token in zip(range(count), model.generate(PROMPT, temp=0), strict=False)
        ]


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    times: list[float]

    def __init__(self) -> None:
        Clock.times = []

    def put(self, _: object) -> None:
        Clock.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def turn() -> tuple[float, float, float]:
    """Prompt and decode tokens per second, and peak gigabytes."""
    generate(1 + NEW_TOKENS)
    start, first, *_, last = Clock.times
    return len(PROMPT) / (first - start), NEW_TOKENS / (last - first), memory_bytes("VmHWM") / 1e9


def main() -> None:
    from moe_cpu.integrations.pack import pack

    with contextlib.ExitStack() as stack:
        folder, q4_k_m = (
            stack.enter_context(tempfile.TemporaryDirectory()),
            granite.gguf_path("Q4_K_M"),
        )
        engines = {
            "transformers, float32": (start_transformers, None),
            "with llama.cpp's Q4_K_M experts": (start_transformers, q4_k_m),
            "llama.cpp, Q4_K_M": (start_llama_cpp, q4_k_m),
            "with llama.cpp's Q2_0 experts": (start_transformers, granite.gguf_path("Q2_0")),
        }
        for type_name in ("Q8_0", "Q2_0"):
            start, path = time.perf_counter(), Path(folder, type_name)
            error = pack(granite.NAME, path, type_name).relative_error
            print(
                f"pack {type_name}: {time.perf_counter() - start:.0f} s, weight error {error:.4f}"
            )
            engines[f"with our {type_name} experts"] = (start_transformers, path)
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in engines}
        perplexities = {
            name: processes[name].submit(*start).result() for name, start in engines.items()
        }
        rounds = [
            {name: p.submit(turn).result() for name, p in processes.items()} for _ in range(ROUNDS)
        ]
    print("\n| Engine | Perplexity | Prompt tokens/s | Decode tokens/s | Peak GB |")
    print("|---" * 5 + "|")
    for name, perplexity in perplexities.items():
        prompt, decode, peak = map(statistics.median, zip(*(r[name] for r in rounds), strict=True))
        shown = f"{perplexity:.2f}" if perplexity else "-"
        print(f"| {name} | {shown} | {prompt:.0f} | {decode:.1f} | {peak:.1f} |")


if __name__ == "__main__":
    main()
