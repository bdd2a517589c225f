"""Fewer and cheaper calls for each layer, where that changes nothing that a user can observe."""

from collections.abc import Mapping
from typing import Any

import torch

from moe_cpu.integrations.torch.operands import floats
from moe_cpu.integrations.transformers import stock
from moe_cpu.integrations.transformers.fusion.attention import FusedAttention, FusedNorm
from moe_cpu.integrations.transformers.fusion.base import FusedForward
from moe_cpu.integrations.transformers.fusion.moe import FusedMoeBlock
from moe_cpu.layers.layer import MoeLayer

# The model types whose attention is FusedAttention's, in a layer that is FusedDecoderLayer's.
_PLAIN_DECODERS = (
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "granitemoeshared",
    "minimax_m2",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
)


class FusedDecoderLayer(FusedForward):
    """A norm, attention, a norm and an MoE block, each added to the residual stream."""

    def __init__(self, layer: Any, block: FusedMoeBlock) -> None:
        super().__init__(layer)
        self._attention, self._block = layer.self_attn.forward, block
        self._norms = layer.input_layernorm.forward, layer.post_attention_layernorm.forward

    def fused(self, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        block = self._block.layer_to_run()
        if arguments or block is None or not self._attention.takes(x, keywords):
            return None
        multiplier = vars(self.module).get("residual_multiplier")
        residual = floats(x)
        attended, _ = self._attention.run(self._norms[0].run(residual), **keywords)
        if multiplier is not None:
            attended *= multiplier
        attended += residual
        y = block(self._norms[1].run(attended))
        if multiplier is not None:
            y *= multiplier
        y += attended
        return torch.from_numpy(y)


def fuse(model: Any, layers: Mapping[int, MoeLayer]) -> None:
    """Gives the model's modules their fused `forward`, from the inside out."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and not getattr(module, "group_size", None):
            FusedNorm(module)
    blocks = {i: FusedMoeBlock(block, layers[i]) for i, block in stock.moe_blocks(model).items()}
    if model.config.model_type in _PLAIN_DECODERS:
        for index, layer in enumerate(model.model.layers):
            FusedAttention(layer.self_attn)
            if index in blocks and getattr(layer, "shared_mlp", None) is None:
                FusedDecoderLayer(layer, blocks[index])
