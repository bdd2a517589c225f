"""Times whole models in llama.cpp, with and without our backend."""

import contextlib
import ctypes
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm
lazy import llama_cpp

from moe_cpu.errors import ModelError
lazy from moe_cpu.integrations.llama_cpp import launch, register

STOCK, OURS = "llama.cpp", "with moe_cpu"
PAUSE_SECONDS = 0.05  # longer than ggml's threads spin
type Speeds = dict[str, dict[str, float]]  # tokens per second, by engine and then by case


class Case(NamedTuple):
    name: str
    tokens: int  # in a step
    steps: int  # in a turn


CASES = (Case("decode", 1, 16), Case("4 tokens", 4, 6), Case("prompt of 512", 512, 1))


class Context:
    """A model on the CPU with llama.cpp's own defaults. It uses our backend if that is registered.

    `settings` are fields of llama_context_params.
    """

    def __init__(self, path: Path, threads: int, length: int, **settings: Any) -> None:
        llama_cpp.llama_backend_init()
        on_cpu = llama_cpp.llama_model_default_params()
        on_cpu.n_gpu_layers = 0
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), on_cpu)
        if not model:
            raise ModelError(path, "llama.cpp cannot load it", "Update llama-cpp-python")
        parameters = llama_cpp.llama_context_default_params()
        settings = {"n_ctx": length, "n_threads": threads, "n_threads_batch": threads} | settings
        for name, value in settings.items():
            setattr(parameters, name, value)
        context = llama_cpp.llama_init_from_model(model, parameters)
        if not context:
            llama_cpp.llama_model_free(model)
            raise MemoryError(f"llama.cpp could not make a context of {length} tokens")
        self.model, self.context = model, context
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def step(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends the tokens, and returns a view of the last one's logits."""
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise ValueError("llama.cpp could not decode a batch")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))

    def seconds(self, tokens: int, steps: int, depth: int, seed: int) -> list[float]:
        """Of each step of random tokens, after the first `depth` of the context."""
        memory = llama_cpp.llama_get_memory(self.context)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, depth, -1):  # a recurrent model's state
            llama_cpp.llama_memory_clear(memory, True)
        rng, seconds = np.random.default_rng(seed), []
        held = llama_cpp.llama_memory_seq_pos_max(memory, 0) + 1
        for start in range(held, depth, 512):
            self.step(rng.integers(self.vocabulary, size=min(512, depth - start)).tolist())
        for batch in rng.integers(self.vocabulary, size=(steps, tokens)).tolist():
            begin = time.perf_counter()
            self.step(batch)
            seconds.append(time.perf_counter() - begin)
        return seconds

    def copy_from(self, other: Context) -> None:
        """Takes over the tokens of another context of the same model, without computing them."""
        size = llama_cpp.llama_state_seq_get_size(other.context, 0)
        state = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(other.context, state, size, 0)
        if not llama_cpp.llama_state_seq_set_data(self.context, state, size, 0):
            raise ValueError("llama.cpp could not copy a context")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)


def race_contexts(
    contexts: Mapping[str, Context], depth: int, rounds: int, cases: Iterable[Case] = CASES
) -> Speeds:
    """Medians, from turns on the same tokens. The last context fills the others to `depth`."""
    speeds: Speeds = {name: {} for name in contexts}
    *others, last = contexts.values()
    last.seconds(512, 1, depth, 0)  # which also reads the weights
    for context in others:
        context.copy_from(last)
        context.seconds(512, 1, depth, 0)
    for case in tqdm(cases, desc=" and ".join(contexts), leave=False):
        seconds: dict[str, list[float]] = {name: [] for name in contexts}
        for turn in range(1, rounds + 1):
            for name, context in contexts.items():
                time.sleep(PAUSE_SECONDS)
                seconds[name] += context.seconds(case.tokens, case.steps, depth, turn)
        for name in contexts:
            speeds[name][case.name] = case.tokens / statistics.median(seconds[name])
    return speeds


def race_in_python(path: Path, threads: int, depth: int, rounds: int, together: bool) -> Speeds:
    """Through llama-cpp-python. Unless both fit in memory `together`, one runs after the other.

    The backend must not be registered yet, and is afterwards.
    """
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, ctypes.c_void_p())
    speeds: Speeds = {}
    with contextlib.ExitStack() as stack:
        contexts = {STOCK: stack.enter_context(Context(path, threads, depth + 512))}
        if not together:
            speeds = race_contexts(contexts, depth, rounds)
            contexts.clear()
            stack.close()
        if not register():
            raise ValueError("moe_cpu cannot run inside this build of llama.cpp")
        contexts[OURS] = stack.enter_context(Context(path, threads, depth + 512))
        speeds |= race_contexts(contexts, depth, rounds)
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), ctypes.c_void_p())
    return speeds


def _run(
    program: str | Path, options: Mapping[str, object], variables: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """Its output and its log. An option whose value is None is a flag."""
    words = [str(word) for option in options.items() for word in option if word is not None]
    process = subprocess.run([program, *words], env=variables, capture_output=True, check=False)
    log = process.stderr.decode(errors="replace")
    if process.returncode:
        raise ValueError(f"{program} failed: {log.strip()[-300:]}")
    return process.stdout.decode(errors="replace"), log


def _llama_bench(
    program: str | Path, options: Mapping[str, object], variables: Mapping[str, str] | None = None
) -> tuple[dict[str, float], str]:
    """Tokens per second by case, and the log."""
    cases = {"-p": "4,512", "-n": 16, "-ngl": 0, "-o": "json"}
    output, log = _run(program, {**options, **cases}, variables)
    found = {max(1, test["n_prompt"]): test["avg_ts"] for test in json.loads(output)}
    return {case.name: found[case.tokens] for case in CASES}, log


def race_in_program(program: str, path: Path, threads: int, depth: int, rounds: int) -> Speeds:
    """Through a llama-bench."""
    options = {"-m": path, "-t": threads, "-d": depth, "-r": rounds}
    speeds: Speeds = {}
    for name, variables in tqdm({STOCK: None, OURS: launch.environment()}.items(), leave=False):
        speeds[name], log = _llama_bench(program, options, variables)
        if variables and "moe_cpu: active" not in log:
            raise ValueError(f"moe_cpu cannot run inside {program}; `moe-cpu exec` says why")
    return speeds


def time_ik(
    programs: Path, path: Path, threads: int, depths: Sequence[int], rounds: int, repack: bool
) -> dict[int, dict[str, float]]:
    """Tokens per second of ik_llama.cpp, by depth and case. Depths are multiples of 512.

    Its llama-bench cannot start at a depth. Its llama-sweep-bench can, but has no case of 4 tokens.
    """
    programs, options = programs.absolute(), {"-m": path.absolute(), "-t": threads}
    speeds = {}
    if max(depths):
        sweep = {"-c": max(depths) + 512, "-ub": 512, "-n": 32, "--output-format": "jsonl"}
        sweep |= {"--sweep-stride": math.gcd(*depths) // 512} | ({"-rtr": None} if repack else {})
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for its llama.log
            _, log = _run(programs / "llama-sweep-bench", options | sweep)
        for row in (json.loads(line) for line in log.splitlines() if line.startswith('{"n_kv')):
            speeds[row["n_kv"]] = {CASES[0].name: row["speed_tg"], CASES[-1].name: row["speed_pp"]}
    speeds[0], _ = _llama_bench(
        programs / "llama-bench", options | {"-r": rounds, "-rtr": int(repack)}
    )
    return speeds
