"""Other names for the same block, as llama.cpp, Ollama and ik_llama.cpp write them.

The rest of this package knows only llama.cpp's current names. A new spelling is one row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spelling:
    """How files of the architectures in `of` differ from the usual; of all, if `of` is empty."""

    of: tuple[str, ...] = ()
    # The row of ARCHITECTURES that computes their blocks, where it has another name.
    means: str = ""
    # A tensor's name in the file, without "blk.N.", and its usual name.
    tensors: Mapping[str, str] = frozendict()
    # A key's name in the file, without the architecture, and its usual name. The first is
    # preferred where a file has both.
    keys: Mapping[str, str] = frozendict()
    # Values of keys that the file leaves out, or leaves at 0.
    defaults: Mapping[str, Any] = frozendict()
    # A fused tensor's rows are gate, up, gate, up, and not all the gate rows first.
    alternates: bool = False
    # Limits the row to files with one of these numbers of blocks and this size of vocabulary.
    block_counts: tuple[int, ...] = ()
    vocabulary: int = 0


_SIGMOID = 2
# A setting with this prefix applies even where the architecture fixes it.
OVERRIDE = "moe_cpu."

SPELLINGS = (
    # llama.cpp
    Spelling(tensors={"exp_probs_b": "exp_probs_b.bias"}),
    Spelling(
        ("granite_swa",),
        tensors={
            f"ffn_up_shexp.{part}": f"ffn_gate_up_shexp.{part}"
            for part in ("weight", "bias", "scale")
        },
    ),
    Spelling(  # Kimi's
        tensors={
            f"ffn_routed_{side}.{part}": f"ffn_latent_{side}.{part}"
            for side in ("down", "up")
            for part in ("weight", "scale")
        },
        keys={"expert_latent_length": "moe_latent_size"},
    ),
    Spelling(("nemotron_h",), "nemotron_h_moe"),
    Spelling(  # early files of GLM-4.7-Flash, which llama.cpp knows by their size
        ("deepseek2", "mistral4"),
        defaults={"expert_gating_func": _SIGMOID},
        block_counts=(47, 48),
        vocabulary=154880,
    ),
    # Ollama
    Spelling(("gptoss",), "gpt-oss", alternates=True),
    Spelling(
        ("glm4moelite",),
        "deepseek2",
        defaults={"expert_gating_func": _SIGMOID, "expert_weights_norm": True},
    ),
    Spelling(("deepseekocr",), "deepseek2-ocr"),
    Spelling(("nemotron_h_omni",), "nemotron_h_moe"),
    Spelling(
        ("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"),
        tensors={
            "ffn_latent_in.weight": "ffn_latent_down.weight",
            "ffn_latent_out.weight": "ffn_latent_up.weight",
        },
    ),
    Spelling(("gemma4",), tensors={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}),
    Spelling(
        ("lfm2moe", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vlmoe"),
        keys={"norm_top_k_prob": f"{OVERRIDE}expert_weights_norm"},
    ),
    # ik_llama.cpp
    Spelling(tensors={"exp_probs_b.weight": "exp_probs_b.bias"}),
    Spelling(("cohere2_moe",), "cohere2moe"),
    Spelling(
        ("step35", "step5"),
        keys={"swiglu_limits": "swiglu_clamp_exp", "swiglu_limits_shared": "swiglu_clamp_shexp"},
    ),
)
ALIASES = frozendict({name: row.means for row in SPELLINGS if row.means for name in row.of})


class Dialect:
    """All the spellings that apply to one file.

    `names` are the architectures whose spellings count: the file's, and the one it is loaded as.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str, *names: str) -> None:
        self._metadata, self._architecture = metadata, architecture
        rows = [
            row
            for row in SPELLINGS
            if (not row.of or {architecture, *names} & set(row.of)) and self._has_sizes_of(row)
        ]
        self.alternates = any(row.alternates for row in rows)
        self._tensors = {name: usual for row in rows for name, usual in row.tensors.items()}
        self._keys = {usual: name for row in rows for name, usual in row.keys.items()}
        self._defaults = {key: value for row in rows for key, value in row.defaults.items()}

    def usual_names[T](self, block: Mapping[str, T]) -> dict[str, T]:
        """A tensor that is also there under its usual name keeps its own, and stays unexplained."""
        renamed: dict[str, T] = {}
        for name, tensor in block.items():
            usual = self._tensors.get(name, name)
            renamed[name if usual in block or usual in renamed else usual] = tensor
        return renamed

    def lookup(self, key: str) -> tuple[str, Any]:
        """The full name and the value of the key with this usual name. None if it is absent."""
        name = key if key.startswith(OVERRIDE) else f"{self._architecture}.{key}"
        if key in self._keys and (other := self._own(self._keys[key])) is not None:
            return f"{self._architecture}.{self._keys[key]}", other
        value = self._metadata.get(name)
        is_unset = value is None or (value == 0 and not isinstance(value, bool))
        return name, self._defaults.get(key, value) if is_unset else value

    def _own(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}", default)

    def _has_sizes_of(self, row: Spelling) -> bool:
        if not row.block_counts:
            return True
        blocks, extra = self._own("block_count"), self._own("nextn_predict_layers", 0)
        vocabulary = self._own("vocab_size", self._metadata.get("tokenizer.vocab_size"))
        return (
            isinstance(extra, int)
            and blocks in [count + extra for count in row.block_counts]
            and vocabulary == row.vocabulary
        )
