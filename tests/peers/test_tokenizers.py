"""Tokenizers from GGUF files, against llama.cpp on the vocabularies that come with it."""

import functools
import itertools
import unicodedata

import pytest

pytest.importorskip("transformers")
pytest.importorskip("llama_cpp")

import llama_cpp
from transformers.convert_slow_tokenizer import bytes_to_unicode

import moe_cpu
from moe_cpu import ModelError
from moe_cpu.integrations.transformers import load_tokenizer
from moe_cpu.integrations.transformers.tokenizer import SPLITS
from tests.real.granite import TEXT, llama_cpp_source

TEXTS = [
    TEXT,
    "It's 1234567 km; they'LL pay $3.50+tax (12%)...\n\n\tdef f(x):\r\n    return x**2  \n",
    "Größe, naïve façade; привет, мир! 你好，世界。ひらがなカタカナ 한국어 ١٢٣ 🙂👍🏽 ǅ",  # noqa: RUF001
    "ends with spaces   ",
    "a <b>{c}</b> _d #e @f ~g |h `i` ^j",
]


@functools.cache
def vocabulary(name):
    return moe_cpu.load(llama_cpp_source() / f"models/ggml-vocab-{name}.gguf")


def with_keys(path, name, keys):
    model = vocabulary(name)
    metadata = {k: v for k, v in (dict(model.metadata) | keys).items() if v is not None}
    moe_cpu.write_gguf(path, model.architecture, metadata, {})
    return path


def assert_matches_llama_cpp(path):
    ours, theirs = load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert unicodedata.is_normalized("NFC", text)
        ids = ours(text, add_special_tokens=False).input_ids
        assert ids == theirs.tokenize(text.encode(), add_bos=False)
        assert ours.decode(ids) == text
    return ours


@pytest.mark.parametrize(
    "splitting", {patterns: name for name, patterns in SPLITS.items()}.values()
)
def test_text_is_split_as_llama_cpp_does(tmp_path, splitting):
    """With merges of any two neighbouring bytes of the texts, so that a wrong cut shows."""
    letters = bytes_to_unicode()
    spelled = [[letters[byte] for byte in text.encode()] for text in TEXTS]
    pairs = sorted({pair for text in spelled for pair in itertools.pairwise(text)})
    for number, order in enumerate((pairs, pairs[::-1])):
        tokens = ["<end>", *letters.values(), *map("".join, order)]
        keys = {"tokens": tokens, "token_type": [3] + [1] * (len(tokens) - 1), "pre": splitting}
        keys |= {"merges": list(map(" ".join, order)), "bos_token_id": 0, "eos_token_id": 0}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        assert_matches_llama_cpp(with_keys(tmp_path / f"{number}.gguf", "gpt-2", keys))


def test_added_tokens_keep_their_ids_in_any_script(tmp_path):
    added = ["<\uff5cUser\uff5c>", "<think>", "   "]
    tokens = [*added, *bytes_to_unicode().values(), "ab"]
    keys = {"tokens": tokens, "token_type": [3, 4, 4] + [1] * 257, "merges": ["a b"]}
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"eos_token_id": 0}).items()}
    tokenizer = load_tokenizer(with_keys(tmp_path / "model.gguf", "gpt-2", keys))
    text = "".join(added) + "ab"
    assert tokenizer(text).input_ids == [0, 1, 2, 259]
    assert tokenizer.decode([0, 1, 2, 259]) == text
    assert tokenizer.decode([0, 1], skip_special_tokens=True) == "<think>"
    assert len(tokenizer) == len(tokens)


def test_a_sentencepiece_vocabulary_like_mixtrals_starts_with_its_first_token():
    tokenizer = assert_matches_llama_cpp(vocabulary("llama-spm").path)
    assert tokenizer("Hello").input_ids == [1, 15043]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.pre": "made-up"}, "pre='made-up'"),
        ({"tokenizer.ggml.model": "rwkv"}, "rwkv"),
        ({"tokenizer.ggml.tokens": None}, "no tokenizer"),
        ({"tokenizer.ggml.merges": ["not there\x1b"]}, "cannot be built"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(tmp_path, keys, cause):
    with pytest.raises(ModelError, match=cause):
        load_tokenizer(with_keys(tmp_path / "model.gguf", "gpt-2", keys))
