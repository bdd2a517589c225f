"""The MoE weights of a Hugging Face checkpoint, one matrix at a time, under their GGUF names."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import safetensors
import transformers

from moe_cpu.errors import ModelError
from moe_cpu.kernels import codebooks
from moe_cpu.layers.windows import Floats
from moe_cpu.models.architectures import ARCHITECTURES

# transformers' model types, less any "_text", and their GGUF architectures.
MODEL_TYPES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "lfm2_moe": "lfm2moe",
    "llama4": "llama4",
    "minimax_m2": "minimax-m2",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen4_exp": "qwen4exp",
}
_BLOCK = re.compile(
    r"(?:model\.|language_model\.)*layers\.(\d+)\."
    r"(?:mlp\.|block_sparse_moe\.|feed_forward\.|(?=shared_mlp))(.*)"
)
_PARTS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
_ONE_EXPERT = re.compile(rf"experts\.(\d+)\.({'|'.join(_PARTS)})\.weight")
# "gate_up" stands for a tensor that is split in two.
_NAMES = {
    r"(gate|router|router\.layer)\.weight": "ffn_gate_inp.weight",
    r"(gate|router)\.bias": "ffn_gate_inp.bias",
    r"(gate\.)?(e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
    r"experts\.gate_up_proj(_blocks)?|input_linear\.weight": "ffn_gate_up_exps.weight",
    r"experts\.down_proj(_blocks)?|output_linear\.weight": "ffn_down_exps.weight",
    r"experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
    r"shared_(?:experts?|mlp)\.(gate|up|down)_proj\.weight": r"ffn_\1_shexp.weight",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight",
    r"shared_expert_gate\.weight": "ffn_gate_inp_shexp.weight",
}


class Weight(NamedTuple):
    """`parts` read one expert each, or the whole of a tensor that has no experts."""

    shape: tuple[int, ...]
    parts: list[Callable[[], Floats]]


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    return next((v for name in names if (v := getattr(config, name, None)) is not None), default)


class Checkpoint:
    """`name` is a folder or a model on the hub. Only safetensors are read."""

    def __init__(self, name: str) -> None:
        self.name = name
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.config: Any = whole.get_text_config()
        self.model_type = self.config.model_type.removesuffix("_text")
        if self.model_type not in MODEL_TYPES:
            raise self._error(
                f"the model type {self.model_type!r} is not one of {', '.join(MODEL_TYPES)}"
            )
        self.architecture = MODEL_TYPES[self.model_type]
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for path in self._weight_files():
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self._files[key], self._shapes[key] = (
                            path,
                            tuple(file.get_slice(key).get_shape()),
                        )
            except safetensors.SafetensorError as error:
                raise ModelError(path, f"it cannot be read: {error}", "Download it again") from None

    def _error(self, cause: str) -> ModelError:
        return ModelError(self.name, cause, "Convert it with llama.cpp's convert_hf_to_gguf.py")

    def _weight_files(self) -> list[Path]:
        folder = Path(self.name)
        if not folder.is_dir():
            wanted = ["model*.safetensors", "model.safetensors.index.json"]
            folder = Path(huggingface_hub.snapshot_download(self.name, allow_patterns=wanted))
        index = folder / "model.safetensors.index.json"
        if index.exists() and not (folder / "model.safetensors").exists():
            return [
                folder / name
                for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
        return [folder / "model.safetensors"]

    def metadata(self, weights: dict[str, Weight]) -> dict[str, Any]:
        """The keys that make the file's layers compute what transformers' blocks do."""
        config, row = self.config, ARCHITECTURES[self.architecture]
        count, hidden, width = next(w.shape for name, w in weights.items() if "down_exps.w" in name)
        if _setting(config, "hidden_act", default="silu") not in ("silu", "swish"):
            raise self._error(
                f"{self.architecture} files cannot have the activation {config.hidden_act}"
            )
        if row.activation == "swiglu_oai" and (
            _setting(config, "swiglu_alpha", default=1.702),
            _setting(config, "swiglu_limit", default=7),
        ) != (1.702, 7):
            raise self._error("gpt-oss files cannot have another swiglu_alpha or swiglu_limit")
        normalize = bool(_setting(config, "norm_topk_prob", default=row.normalize))
        keys = {
            "block_count": config.num_hidden_layers,
            "embedding_length": hidden,
            "expert_count": count,
            "expert_feed_forward_length": width,
            "expert_used_count": config.num_experts_per_tok,
        }
        is_v2 = self.model_type == "deepseek_v2"
        normalize = normalize and not is_v2  # transformers' V2 router never normalises
        scale = float(_setting(config, "routed_scaling_factor", default=1))
        if row.reads:
            keys["expert_gating_func"] = 1 if is_v2 else 2
            keys["expert_weights_norm"] = normalize
            keys["expert_weights_scale"] = scale
            keys["expert_shared_count"] = _setting(config, "n_shared_experts", default=0)
        if _setting(config, "n_group", default=1) > 1 and not (
            is_v2 and config.topk_method == "greedy"
        ):
            if is_v2:
                raise self._error("a GGUF cannot rank expert groups by their best expert alone")
            keys["expert_group_count"], keys["expert_group_used_count"] = (
                config.n_group,
                config.topk_group,
            )
        metadata = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        if "normalize" not in row.reads and normalize != row.normalize:
            metadata["moe_cpu.expert_weights_norm"] = normalize
        if "scale" not in row.reads and scale != 1:
            metadata["moe_cpu.expert_weights_scale"] = scale
        return metadata

    def weights(self) -> dict[str, Weight]:
        blocks: dict[int, dict[str, str]] = defaultdict(dict)
        for key in self._files:
            match = _BLOCK.fullmatch(key)
            if match and int(match[1]) < self.config.num_hidden_layers:
                blocks[int(match[1])][match[2]] = key
        weights = {
            f"blk.{index}.{name}": weight
            for index, keys in sorted(blocks.items())
            if any(name.startswith(("experts.", "input_linear.")) for name in keys)
            for name, weight in self._block_weights(keys)
        }
        if not any("down_exps.weight" in name for name in weights):
            raise self._error("no expert weights were found in it")
        return weights

    def _block_weights(self, keys: dict[str, str]) -> Iterator[tuple[str, Weight]]:
        separate: dict[str, dict[int, str]] = defaultdict(dict)
        for name, key in keys.items():
            matches = (
                m.expand(new) for old, new in _NAMES.items() if (m := re.fullmatch(old, name))
            )
            if match := _ONE_EXPERT.fullmatch(name):
                separate[_PARTS[match[2]]][int(match[1])] = key
            elif renamed := next(matches, None):
                yield from self._converted(renamed, key)
            elif not name.endswith("_proj_scales"):
                raise self._error(f"the part that {key} plays is not implemented")
        for part, by_expert in separate.items():
            if sorted(by_expert) != list(range(len(by_expert))):
                raise ModelError(
                    self.name,
                    f"some experts beside {by_expert.popitem()[1]} are missing",
                    "Download it again",
                )
            parts: list[Callable[[], Floats]] = [
                partial(self._read, key) for _, key in sorted(by_expert.items())
            ]
            yield (
                f"ffn_{part}_exps.weight",
                Weight((len(parts), *self._shapes[by_expert[0]]), parts),
            )

    def _converted(self, name: str, key: str) -> Iterator[tuple[str, Weight]]:
        """Rows are outputs, and gate and up come apart."""
        shape, is_stack = self._shapes[key], "_exps" in name
        transposed = key.endswith("_proj") and self.model_type in ("gpt_oss", "llama4")
        if key.endswith("_blocks"):
            shape = (*shape[:2], 32 * shape[2])
        elif transposed:
            shape = (shape[0], shape[2], shape[1])
        rows = shape[is_stack]
        halves = {name: slice(None)}
        if "gate_up" in name:
            interleaved = self.model_type == "gpt_oss"
            halves = {
                name.replace("gate_up", "gate"): slice(0, None, 2)
                if interleaved
                else slice(rows // 2),
                name.replace("gate_up", "up"): slice(1, None, 2)
                if interleaved
                else slice(rows // 2, None),
            }

        def read(expert: int | None, chosen: slice) -> Floats:
            values = self._read(key, expert)
            return (values.T if transposed else values)[chosen]

        for half, chosen in halves.items():
            half_shape = (*shape[:is_stack], rows // len(halves), *shape[is_stack + 1 :])
            experts = range(shape[0]) if is_stack else [None]
            yield half, Weight(half_shape, [partial(read, expert, chosen) for expert in experts])

    def _read(self, key: str, expert: int | None = None) -> Floats:
        # Opened anew each time, so that the pages read so far leave this process.
        with safetensors.safe_open(self._files[key], "pt") as file:
            stored = file.get_tensor(key) if expert is None else file.get_slice(key)[expert]
        if not key.endswith("_blocks"):
            return np.asarray(stored.float().numpy())
        nibbles = np.stack([stored.numpy() & 15, stored.numpy() >> 4], axis=-1).reshape(
            len(stored), -1, 32
        )
        exponents = self._read(key.replace("_blocks", "_scales"), expert).astype(np.int32)
        values = np.array(codebooks.values("MXFP4"), np.float32)[nibbles]
        return np.asarray(np.ldexp(values, exponents[..., None] - 128).reshape(len(stored), -1))
