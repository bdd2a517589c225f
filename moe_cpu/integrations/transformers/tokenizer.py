"""A transformers tokenizer from a GGUF file's keys."""

from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    get_merges,
)

from moe_cpu.errors import ModelError
from moe_cpu.models.model import Model

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# How text is cut before merging, for the values of tokenizer.ggml.pre that transformers does not
# know. Each pattern cuts the pieces that the one before it left.
SPLITS = frozendict(
    {
        **dict.fromkeys(("gpt-2", "mpt", "olmo"), (_GPT2,)),
        **dict.fromkeys(("refact", "smollm", "starcoder"), (r"\p{N}", _GPT2)),
        **dict.fromkeys(("chatglm-bpe", "glm4", "glm5"), (GGUF_PRE_TOKENIZER_SPLITS["llama3"],)),
        "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
        "deepseek-llm": (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        ),
        "deepseek-v3": (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    }
)
# A piece that is a token stays one token, whatever the merges would make of it.
_TAKES_WHOLE_WORDS = ("glm4", "glm5", "llama3", "llama-bpe", "llama-v3", "pixtral", "tekken")
# The original tokenizers compose accents first, and a GGUF has no key for that.
_COMPOSES = ("minimax-m2", "mpt", "olmo", "qwen2", "qwen35")
_SPECIAL_TOKENS = frozendict(bos="bos", eos="eos", unk="unknown", pad="padding")
_ENDS_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|return|>", "<|call|>", "[e~[")
_OWN_TOKENIZER = "Load the original model's with transformers.AutoTokenizer"


def end_of_turn_ids(metadata: Mapping[str, Any]) -> list[int]:
    """A file has one id for the end of a text, and chat models stop at these tokens as well."""
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    return [tokens.index(token) for token in _ENDS_OF_TURN if token in tokens]


def _byte_level(parts: dict[str, Any]) -> tokenizers.Tokenizer:
    """transformers' builder adds GPT-2's end token, and drops DeepSeek's, which are not ASCII."""
    tokens, name = parts["tokens"], parts["pre_tokenizer_type"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {token: id for id, token in enumerate(tokens)},
            get_merges(parts),
            ignore_merges=name in _TAKES_WHOLE_WORDS,
        )
    )
    patterns = SPLITS.get(name) or [GGUF_PRE_TOKENIZER_SPLITS[name]]
    steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    if name in _COMPOSES:
        backend.normalizer = normalizers.NFC()
    backend.add_tokens(
        [
            tokenizers.AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(tokens, parts.get("token_type", ()), strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return backend


def _backend(architecture: str, parts: dict[str, Any]) -> Any:
    if parts.get("tokenizer_type") == "gpt2":
        return _byte_level(parts)
    backend, _ = convert_gguf_tokenizer(architecture, parts)
    if parts["tokenizer_type"] == "llama" and not parts.get("add_prefix_space", True):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("\u2581", " "), decoders.ByteFallback()]
        )
    return backend


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): metadata[name] for name in metadata if f"{key}." in name}
    default = metadata.get(key)
    return named | ({"default": default} if default else {}) if named else default


def read_tokenizer(file: Model) -> Any:
    metadata = file.metadata
    parts = {
        theirs: metadata[f"tokenizer.{ours}"]
        for ours, theirs in GGUF_TOKENIZER_MAPPING["tokenizer"].items()
        if f"tokenizer.{ours}" in metadata
    }
    kind, splitting = parts.get("tokenizer_type"), parts.get("pre_tokenizer_type", "")
    if "tokens" not in parts:
        raise ModelError(file.path, "the file has no tokenizer", _OWN_TOKENIZER)
    if kind == "gpt2" and splitting not in {*SPLITS, *GGUF_PRE_TOKENIZER_SPLITS}:
        cause = f"the way it splits text, tokenizer.ggml.pre={splitting!r}, is not implemented"
        raise ModelError(file.path, cause, _OWN_TOKENIZER)
    try:
        backend = _backend(file.architecture, parts)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = f"its tokenizer cannot be built: {error}"
        raise ModelError(file.path, cause, _OWN_TOKENIZER) from error
    ids = {
        f"{theirs}_token": metadata.get(f"tokenizer.ggml.{ours}_token_id", -1)
        for theirs, ours in _SPECIAL_TOKENS.items()
    }
    tokens = parts["tokens"]
    length = metadata.get(f"{file.architecture}.context_length")
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        chat_template=_chat_templates(metadata),
        add_bos_token=metadata.get("tokenizer.ggml.add_bos_token", kind == "llama"),
        add_eos_token=metadata.get("tokenizer.ggml.add_eos_token", False),
        model_max_length=length and int(length),
        **{name: str(tokens[i]) for name, i in ids.items() if 0 <= i < len(tokens)},
    )
