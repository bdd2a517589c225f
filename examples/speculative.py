"""Speculative decoding in NumPy: a verify window gives the very bits of token-by-token decoding.

The language model is a toy: it sees the last two tokens, and its first layers are its draft.
"""

import numpy as np

import moe_cpu
from moe_cpu.synthetic import demo_model

VOCABULARY, DRAFT_TOKENS, NEW_TOKENS = 500, 4, 48

with demo_model() as model:
    layers = list(model.layers.values())
    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((2, VOCABULARY, layers[0].hidden), np.float32)
    head = moe_cpu.quantize(rng.standard_normal((VOCABULARY, layers[0].hidden)), "Q8_0")

    def logits(text: list[int], positions: int, depth: int = len(layers)) -> np.ndarray:
        """For the last `positions` of the text. NumPy's own matmul would depend on the batch."""
        x = embeddings[0, text[-positions - 1 : -1]] + embeddings[1, text[-positions:]]
        for layer in layers[:depth]:
            x = x + layer(x)
        return moe_cpu.matmul(head, x)

    plain, plain_logits = [1, 2], []
    while len(plain_logits) < NEW_TOKENS:
        plain_logits.append(logits(plain, 1)[0])
        plain.append(int(plain_logits[-1].argmax()))

    text = [1, 2]
    verified: list[np.ndarray] = []
    windows = 0
    while len(verified) < NEW_TOKENS:
        draft = list(text)
        for _ in range(DRAFT_TOKENS):
            draft.append(int(logits(draft, 1, depth=3).argmax()))
        windows += 1
        for row in logits(draft, DRAFT_TOKENS + 1):
            verified.append(row)
            text.append(int(row.argmax()))
            if text != draft[: len(text)]:
                break

print(f"{len(verified)} tokens in {windows} verify windows")
print("bit for bit:", np.array_equal(verified[:NEW_TOKENS], plain_logits))
