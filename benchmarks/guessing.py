"""How well a layer's input foretells the next layer's experts, and what a cache makes of them.

Run it from the repository's root, as python -m benchmarks.guessing. It uses Granite's real hidden
states, which transformers computes once.
"""

import time

import numpy as np

import moe_cpu
from moe_cpu.arrays import Floats
from tests.real import granite

STATES = granite.CACHE / "granite-moe-inputs.npy"
CACHED_SHARES = (0.35, 0.7)
WARM_UP_TOKENS, TOKENS = 20, 60


def moe_inputs() -> Floats:
    """As (layers, tokens, hidden)."""
    if not STATES.exists():
        import torch
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(granite.NAME, dtype="bfloat16")
        tokenizer, seen = transformers.AutoTokenizer.from_pretrained(granite.NAME), []
        for layer in model.model.layers:
            layer.block_sparse_moe.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
        with torch.no_grad():
            model(tokenizer(granite.TEXT, return_tensors="pt").input_ids)
        np.save(STATES, torch.stack(seen).float().numpy())
    return np.load(STATES)


def main() -> None:
    states, path = moe_inputs(), granite.gguf_path("Q4_K_M")
    with moe_cpu.load(path) as model:
        layers, right = list(model.layers.values()), []
        for layer, before, x in zip(layers[1:], states, states[1:], strict=False):
            guessed, chosen = layer.route(before)[0], layer.route(x)[0]
            right.append((guessed[:, :, None] == chosen[:, None]).any(-1).mean())
        expert_bytes = sum(layer.experts.nbytes for layer in layers)
    print(f"Guesses right: {np.mean(right):.0%}; by layer {min(right):.0%} to {max(right):.0%}\n")
    print("| Cache | Hits | Misses read ahead | Bytes read over bytes missed | Tokens/s |")
    print("|---" * 5 + "|")
    for share in CACHED_SHARES:
        with (
            moe_cpu.ExpertPool() as pool,
            moe_cpu.load(path, pool=pool, memory=share * expert_bytes) as model,
        ):
            for token in range(TOKENS):
                if token == WARM_UP_TOKENS:
                    pool.stats(reset=True)
                    start = time.perf_counter()
                for layer, x in zip(model.layers.values(), states[:, token], strict=True):
                    layer(x)
            rate = (TOKENS - WARM_UP_TOKENS) / (time.perf_counter() - start)
            counts = pool.stats()["layers"].values()
        hits, misses, ahead, read = (
            sum(layer[key] for layer in counts)
            for key in ("hits", "misses", "read_ahead", "bytes_read")
        )
        matrix_bytes = expert_bytes / (3 * len(layers) * layers[0].experts.count)
        cells = hits / (hits + misses), ahead / misses, read / (misses * matrix_bytes)
        print("| {:.0%} | {:.0%} | {:.0%} | {:.2f} | {:.0f} |".format(share, *cells, rate))


if __name__ == "__main__":
    main()
