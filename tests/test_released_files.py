"""Files that version 0.1.0 wrote with `pack` and `write_gguf` give the results that it gave."""

import hashlib

import numpy as np
import pytest

from moe_cpu import load
from tests.support import ROOT

FOLDER = ROOT / "tests" / "released"
# Of each file's layer 0, as version 0.1.0 computed it. The weights are random.
SHA256 = {
    "pack-qwen3moe.gguf": "3864a0da8bf38c289fcebc7582eda439a0c6a5cf18ccdf7f99dc89d120a12cd2",
    "pack-gpt-oss.gguf": "d5ede171b58c2ca3600e08c96198123cd301f448dfb4f999b5578f8f315763fa",
    "write_gguf.gguf": "38deccde3df213fcfb6b211fc614a69b4fc4ce133c6d271e717428541f2e6bfe",
}


@pytest.mark.parametrize("name", SHA256)
def test_the_output_has_the_same_bits(name):
    layer = load(FOLDER / name).layers[0]
    x = (np.arange(6 * layer.hidden) * 37 % 101 - 50).reshape(6, -1).astype(np.float32) / 32
    assert hashlib.sha256(layer(x).tobytes()).hexdigest() == SHA256[name]


def test_the_keys_have_the_same_values():
    metadata = load(FOLDER / "write_gguf.gguf").metadata
    names = "deepseek2.list", "deepseek2.negative", "tokenizer.vocab_size", "tokenizer.ggml.tokens"
    assert [metadata[name] for name in names] == [[1, 2], -1, 2, ["a", "b"]]
