"""What a checkpoint's config promises: the MoE tensors that it must have, and its GGUF keys.

Both are read off the model that transformers builds from the config, on the meta device. A key
that transformers ignores is therefore ignored here too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from moe_cpu.errors import ModelError
from moe_cpu.integrations.pack.checkpoint import DOWNLOAD_AGAIN, Checkpoint, Stored
from moe_cpu.integrations.pack.names import USE_CONVERTER, Part, Renamer, Weight, block_of
from moe_cpu.integrations.transformers import stock
from moe_cpu.models.architectures import ARCHITECTURES

# transformers' model types, less any "_text", and their GGUF architectures.
MODEL_TYPES = frozendict(
    deepseek_v2="deepseek2",
    deepseek_v3="deepseek2",
    deepseek_v32="deepseek32",
    glm4_moe="glm4moe",
    glm4_moe_lite="deepseek2",
    glm_moe_dsa="glm-dsa",
    gpt_oss="gpt-oss",
    granitemoe="granitemoe",
    granitemoehybrid="granitehybrid",
    granitemoeshared="granitemoe",
    lfm2_moe="lfm2moe",
    llama4="llama4",
    minimax_m2="minimax-m2",
    mixtral="llama",
    olmoe="olmoe",
    qwen2_moe="qwen2moe",
    qwen3_5_moe="qwen35moe",
    qwen3_moe="qwen3moe",
    qwen3_next="qwen3next",
    qwen4_exp="qwen4exp",
)


class Blueprint:
    """Raises ModelError for a config that cannot be packed, before any weights are fetched."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config.get_text_config()
        self._model_type = self._config.model_type.removesuffix("_text")
        if self._model_type not in MODEL_TYPES:
            known = ", ".join(MODEL_TYPES)
            raise self._refusal(f"the model type {self._model_type!r} is not one of {known}")
        self.architecture = MODEL_TYPES[self._model_type]
        method = stock.quantization_method(checkpoint.config)
        if method is not None and (method, self._model_type) != ("mxfp4", "gpt_oss"):
            raise self._refusal(f"its quantization_config, {method}, is not implemented")

        model = self._empty_model()
        self._blocks = stock.moe_blocks(model)
        if not self._blocks:
            raise self._refusal("its config has no layer with experts")
        self._block = next(iter(self._blocks.values()))
        self._count: int = stock.router_of(self._block).num_experts
        self.expected = self._renamed(
            {
                key: Stored(Path(), key, tuple(values.shape), "F32")
                for key, values in model.state_dict().items()
                if self._is_wanted(key)
            }
        )
        self._check_activation()
        self.metadata = self._keys()

    def weights(self) -> dict[str, Weight]:
        """Fetches the tensors. Those that transformers would leave unused are left out."""
        found = self._renamed(self._checkpoint.tensors(self._is_wanted))
        for name, expected in self.expected.items():
            if name not in found:
                cause = f"{expected.parts[0].key} is missing"
            elif found[name].shape != expected.shape:
                cause = (
                    f"{found[name].parts[0].key} gives {name} the shape {found[name].shape}, "
                    f"and the config {expected.shape}"
                )
            else:
                continue
            raise ModelError(self._checkpoint.name, cause, DOWNLOAD_AGAIN)
        weights = {name: found[name] for name in self.expected}
        if ARCHITECTURES[self.architecture].selection_bias == "required":
            zeros = Weight((self._count,), [Part("", lambda: np.zeros(self._count, np.float32))])
            for index in self._blocks:
                weights.setdefault(f"blk.{index}.exp_probs_b.bias", zeros)
        return weights

    def _refusal(self, cause: str) -> ModelError:
        return ModelError(self._checkpoint.name, cause, USE_CONVERTER)

    def _empty_model(self) -> Any:
        try:
            with torch.device("meta"):
                return transformers.AutoModelForCausalLM.from_config(
                    self._config, trust_remote_code=False
                )
        except Exception as error:  # a model class raises whatever it trips on
            raise self._refusal(f"transformers cannot build its model: {error!r}") from error

    def _is_wanted(self, key: str) -> bool:
        return block_of(key) in self._blocks

    def _renamed(self, tensors: dict[str, Stored]) -> dict[str, Weight]:
        """Without a shared expert of no width, which is how some configs say that it is absent."""
        weights = Renamer(self._checkpoint.name, self._model_type, tensors).weights(self._count)
        is_empty = any(0 in weight.shape for name, weight in weights.items() if "_shexp" in name)
        return {name: w for name, w in weights.items() if not (is_empty and "_shexp" in name)}

    def _check_activation(self) -> None:
        experts = self._block.experts
        if self._model_type == "gpt_oss":
            if (experts.alpha, experts.limit) != (1.702, 7):
                raise self._refusal(
                    "gpt-oss files cannot have another swiglu_alpha or swiglu_limit"
                )
            return
        inputs = torch.linspace(-8, 8, 33, device="cpu")
        if not torch.allclose(experts.act_fn(inputs), torch.nn.functional.silu(inputs)):
            name = self._config.hidden_act
            raise self._refusal(f"{self.architecture} files cannot have the activation {name}")

    def _keys(self) -> dict[str, Any]:
        """The keys that make the file's layers compute what transformers' blocks do."""
        row, router = ARCHITECTURES[self.architecture], stock.router_of(self._block)
        settings = stock.routing_settings(router)
        is_v2 = self._model_type == "deepseek_v2"
        normalize = settings.get("normalize", row.normalize)
        scale = settings.get("scale", 1.0)
        if not 0 < abs(scale) < np.inf:
            raise self._refusal(f"a GGUF cannot have the routed_scaling_factor {scale}")
        _, hidden, width = next(w.shape for n, w in self.expected.items() if "down_exps.w" in n)
        keys: dict[str, Any] = {
            "block_count": self._config.num_hidden_layers,
            "embedding_length": hidden,
            "expert_count": self._count,
            "expert_feed_forward_length": width,
            "expert_used_count": settings["top_k"],
        }
        if not any("_shexp" in name for name in self.expected):
            keys["expert_shared_count"] = 0
        elif row.reads:
            keys["expert_shared_count"] = self._config.n_shared_experts
        if row.reads:
            keys["expert_gating_func"] = 1 if is_v2 else 2
            keys["expert_weights_norm"] = normalize
            keys["expert_weights_scale"] = scale
        groups, used = settings.get("groups", 1), settings.get("groups_used", 1)
        if groups > 1:
            if is_v2:
                raise self._refusal("a GGUF cannot rank expert groups by their best expert alone")
            keys["expert_group_count"], keys["expert_group_used_count"] = groups, used
        if not 1 <= settings["top_k"] <= self._count // groups * used:
            raise self._refusal(f"a token cannot use num_experts_per_tok={settings['top_k']}")
        metadata = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        if "normalize" not in row.reads and normalize != row.normalize:
            metadata["moe_cpu.expert_weights_norm"] = normalize
        if "scale" not in row.reads and scale != 1:
            metadata["moe_cpu.expert_weights_scale"] = scale
        return metadata
