"""Where llama.cpp's converter puts each weight of a transformers model, and what it does to it."""

import re
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from transformers.integrations.gguf.gguf_conversion_mapping import TiledToGroupedRows

type Order = NDArray[np.intp] | None

# Tensors that a file may hold as one, and the tensors whose rows they have.
FUSED = frozendict(
    attn_qkv=("attn_q", "attn_k", "attn_v"),
    attn_qkv_gate=("attn_qkv", "attn_gate"),
    ssm_beta_alpha=("ssm_beta", "ssm_alpha"),
    hc_attn_down_inject=("hc_attn_down", "hc_attn_inject"),
    hc_ffn_down_inject=("hc_ffn_down", "hc_ffn_inject"),
)
# Modules whose weight the converter cuts in two.
_SPLIT = frozendict(
    {
        "linear_attn.in_proj_qkvz": ("attn_qkv", "attn_gate"),
        "self_attn.indexer.index_qk_proj": ("indexer.q_proj", "indexer.k_proj"),
        "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    }
)
_HYPER_CONNECTION = frozendict(
    hc_norm="norm",
    input_mix_weight_down="down",
    input_mix_weight_up="up",
    block_inject_weight="inject",
)
# Names that the gguf package's map lacks, within a layer or else within the model.
_OTHER_NAMES = frozendict(
    {
        **{
            f"{module}.{theirs}": f"{stem}_{ours}"
            for module, stem in (
                ("attn_hyper_connection", "hc_attn"),
                ("mlp_hyper_connection", "hc_ffn"),
                ("model.hyper_connection_mixer", "output_hc"),
            )
            for theirs, ours in _HYPER_CONNECTION.items()
        },
        **{
            f"ple.{name}": f"ple_{name}"
            for name in ("norm_key", "norm_query", "norm_conv", "conv1d")
        },
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "self_attn.indexer.q_layernorm": "indexer.q_norm",
        "self_attn.indexer.k_layernorm": "indexer.k_norm",
        "linear_attn.dt_bias": "ssm_dt",
    }
)
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_ZERO_CENTRED_NORM = re.compile(r".*(?<!linear_attn\.)norm(_key|_query|_conv)?\.weight")


class Layout:
    """Names are those of the transformers model, such as model.layers.0.self_attn.q_proj."""

    def __init__(self, architecture: str, config: Any) -> None:
        self._architecture, self._config = architecture, config
        self._tiles_value_heads = architecture in ("qwen35moe", "qwen4exp")
        known_as = "qwen35moe" if architecture == "qwen4exp" else architecture
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == known_as)
        self._names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)

    def stem(self, name: str) -> str | None:
        """The GGUF name of a module or a bare parameter, less any ".weight"."""
        if name.endswith(".ngram_embedding"):
            return "per_layer_token_embd"
        block, rest = self._place(name)
        return block + _OTHER_NAMES[rest] if rest in _OTHER_NAMES else self._names.get_name(name)

    def split_stems(self, name: str) -> list[str]:
        block, rest = self._place(name)
        return [block + stem for stem in _SPLIT.get(rest, ())]

    def rows(self, name: str, count: int) -> Order:
        """For each of a module's or parameter's `count` rows, the file's row that holds it."""
        config, leaf = self._config, self._place(name)[1]
        rows = np.arange(count)
        is_rotated = leaf in ("self_attn.q_proj", "self_attn.k_proj")
        if is_rotated and self._architecture in ("llama", "granitemoe"):
            # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
            return rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if not self._tiles_value_heads or not leaf.startswith("linear_attn."):
            return None
        match leaf.removeprefix("linear_attn."):
            case "in_proj_qkv" | "conv1d" | "in_proj_z":
                values = self._value_heads(config.linear_value_head_dim)
                start = count - len(values)
                return np.concatenate([rows[:start], start + values])
            case "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias":
                return self._value_heads(1)
        return None

    def rows_of_split(self, name: str, count: int) -> Order:
        """As `rows`, for a weight that the file holds in two parts."""
        if not name.endswith("in_proj_qkvz"):
            return None
        # transformers has Q, K, V and Z of one key head together, and the file all Qs first.
        heads = self._config.linear_num_key_heads
        keys = heads * self._config.linear_key_head_dim
        parts = np.split(np.arange(count), [keys, 2 * keys, count // 2 + keys])
        return np.hstack([part.reshape(heads, -1) for part in parts]).ravel()

    def columns(self, name: str) -> Order:
        if self._tiles_value_heads and name.endswith("linear_attn.out_proj"):
            return self._value_heads(self._config.linear_value_head_dim)
        return None

    def restored(self, key: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """The values of a small parameter, from those in the file."""
        if self._architecture in ("qwen3next", "qwen35moe", "qwen4exp"):
            if key.endswith(".A_log"):
                values = np.log(-values)
            elif _ZERO_CENTRED_NORM.fullmatch(key):
                values = values - 1
        rows = self.rows(key.removesuffix(".weight").removesuffix(".bias"), len(values))
        return values if rows is None else values[rows]

    def _place(self, name: str) -> tuple[str, str]:
        match = _IN_LAYER.fullmatch(name)
        return (f"blk.{match[1]}.", match[2]) if match else ("", name)

    def _value_heads(self, head_size: int) -> NDArray[np.intp]:
        key_heads = self._config.linear_num_key_heads
        each = self._config.linear_num_value_heads // key_heads
        return np.asarray(TiledToGroupedRows(key_heads, each, head_size).permutation)
