"""A whole model in transformers, from its GGUF file, beside stock transformers and llama.cpp.

Run it from the repository's root, as python -m benchmarks.transformers_model. Each engine has a
process of its own, for its memory, and the engines take turns.
"""

import argparse
import contextlib
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
lazy import llama_cpp
lazy import peft
lazy import torch
lazy import transformers

import moe_cpu
from moe_cpu.synthetic import write_whole_model
from tests.real import granite
from tests.support import memory_bytes
lazy from moe_cpu.integrations.transformers import from_pretrained

PROMPT, NEW_TOKENS = list(range(1000, 1256)), 32
type Figures = dict[str, float]
engine: Any = None  # of this process


class Clock(list[float]):
    """A streamer that notes when the prompt and each token arrive."""

    def put(self, _: object = None) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass

    def speeds(self) -> Figures:
        start, first, *_, last = self
        return {"prompt": len(PROMPT) / (first - start), "decode": NEW_TOKENS / (last - first)}


class Transformers:
    """From `path` alone, or else Granite's checkpoint in float32."""

    def __init__(self, path: Path | None) -> None:
        # Neither the time nor the memory of the imports is counted.
        stock = transformers.AutoModelForCausalLM.from_pretrained
        load = from_pretrained if path else stock
        assert transformers.GraniteMoeForCausalLM
        assert peft.LoraConfig
        self.private, start = memory_bytes("RssAnon"), time.perf_counter()
        self.model = load(path or granite.NAME, dtype=torch.float32)
        self.load_seconds = time.perf_counter() - start
        self.optimizer: Any = None

    def generate(self) -> Figures:
        clock, count = Clock(), 1 + NEW_TOKENS
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        self.model.generate(torch.tensor([PROMPT]), streamer=clock, **settings)
        private = (memory_bytes("RssAnon") - self.private) / 1e6
        return clock.speeds() | {"load": self.load_seconds, "private": private}

    def logits(self, ids: list[int]) -> Any:
        return self.model(torch.tensor([ids])).logits[0].detach().numpy()

    def train(self) -> Figures:
        if self.optimizer is None:
            targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(target_modules=targets))
            self.optimizer = torch.optim.AdamW(
                p for p in self.model.parameters() if p.requires_grad
            )
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
        ids, start = torch.tensor([PROMPT]), time.perf_counter()
        self.model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"step": time.perf_counter() - start, "peak": memory_bytes("VmHWM") / 1e9}


class LlamaCpp:
    """Through its C API, with its default settings."""

    def __init__(self, path: Path) -> None:
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, None)
        llama_cpp.llama_backend_init()
        self.private, start = memory_bytes("RssAnon"), time.perf_counter()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = 512
        settings.n_threads = settings.n_threads_batch = moe_cpu.default_pool().threads
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.load_seconds = time.perf_counter() - start
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def generate(self) -> Figures:
        clock, ids, position = Clock(), PROMPT, 0
        clock.put()
        for _ in range(1 + NEW_TOKENS):
            ids, position = [int(self.logits(ids, position, 1).argmax())], position + len(ids)
            clock.put()
        private = (memory_bytes("RssAnon") - self.private) / 1e6
        return clock.speeds() | {"load": self.load_seconds, "private": private}

    def logits(self, ids: list[int], position: int = 0, last: int | None = None) -> Any:
        """Of all of `ids`, or of the `last` few."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        batch, last = llama_cpp.llama_batch_init(len(ids), 0, 1), last or len(ids)
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index] = token, position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index >= len(ids) - last
        assert llama_cpp.llama_decode(self.context, batch) == 0
        llama_cpp.llama_batch_free(batch)
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (last, self.vocabulary))


def start(kind: Callable[[Any], object], path: Path | None) -> None:
    global engine
    engine = kind(path)


def turn(method: str) -> Figures:
    time.sleep(0.1)  # for the threads of the engine before to stop spinning
    return dict(getattr(engine, method)())


def perplexity(windows: list[list[int]]) -> Figures:
    losses = []
    for ids in windows:
        logits = engine.logits(ids)[:-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[1:]])
    return {"perplexity": math.exp(np.concatenate(losses).mean())}


COLUMNS = frozendict(
    prompt=("Prompt tokens/s", ".0f"),
    decode=("Decode tokens/s", ".1f"),
    perplexity=("Perplexity", ".3f"),
    load=("Load s", ".1f"),
    private=("Private MB", ".0f"),
    step=("LoRA step s", ".2f"),
    peak=("LoRA peak GB", ".1f"),
)


def measure(path: Path, with_stock: bool, parts: list[str], rounds: int) -> dict[str, Figures]:
    engines: dict[str, Any] = {"moe_cpu": (Transformers, path)}
    if parts != ["train"]:
        engines["llama.cpp"] = LlamaCpp, path
    if with_stock:
        engines["transformers, float32"] = Transformers, None
    samples: dict[str, list[Figures]] = {name: [] for name in engines}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in engines}

        def in_turn(*call: Any, without: str = "") -> None:
            for name in sorted(processes.keys() - {without}):
                samples[name].append(processes[name].submit(*call).result())

        for name, process in processes.items():
            process.submit(start, *engines[name]).result()
        for _ in range(rounds * ("generate" in parts)):
            in_turn(turn, "generate")
        if with_stock and "perplexity" in parts:
            in_turn(perplexity, granite.windows())
        for _ in range(rounds * ("train" in parts)):
            in_turn(turn, "train", without="llama.cpp")
    return {
        name: {
            key: statistics.median(v)
            for key in COLUMNS
            if (v := [s[key] for s in found if key in s])
        }
        for name, found in samples.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--model", type=Path, help="a GGUF file (default: Granite at Q4_K_M)")
    which.add_argument("--qwen", type=int, metavar="LAYERS", help="Qwen3-30B-A3B's shape instead")
    parts = ["generate", "perplexity", "train"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, is_granite = arguments.model, not (arguments.model or arguments.qwen)
        if arguments.qwen:
            write_whole_model(path := Path(folder, "qwen.gguf"), "Q4_K", arguments.qwen)
        path = path or granite.gguf_path("Q4_K_M")
        figures = measure(path, is_granite, arguments.parts, arguments.rounds)
    columns = {key: column for key, column in COLUMNS.items() if key in figures["moe_cpu"]}
    print("| Engine |", *(f"{title} |" for title, _ in columns.values()))
    print("|---" * (1 + len(columns)) + "|")
    for name, row in figures.items():
        cells = (
            format(row[key], style) if key in row else "-" for key, (_, style) in columns.items()
        )
        print(f"| {name} |", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    main()
