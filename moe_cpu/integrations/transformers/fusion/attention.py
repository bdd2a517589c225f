"""Norms and attention with rotary embeddings, on NumPy arrays and in few steps."""

import sys
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moe_cpu.arrays import Floats
from moe_cpu.integrations.torch.operands import floats
from moe_cpu.integrations.transformers.fusion import cache as growing
from moe_cpu.integrations.transformers.fusion._vectors import rms_norm, split_heads
from moe_cpu.integrations.transformers.fusion.base import FusedForward, is_stock


def _biased(linear: Any, product: Floats) -> Floats:
    if (bias := linear._parameters["bias"]) is not None:
        product += floats(bias)
    return product


class FusedNorm(FusedForward):
    """An RMS norm. Those that call their epsilon `eps` store their weights less one."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._epsilon, self._offset = (
            ("eps", 1) if hasattr(module, "eps") else ("variance_epsilon", 0)
        )

    def fused(self, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if x.dtype is not torch.float32 or x.shape[-1:] != self.module._parameters["weight"].shape:
            return None
        return torch.from_numpy(self.run(floats(x)))

    def run(self, x: Floats) -> Floats:
        module, out = self.module, np.empty(x.shape, np.float32)
        weight, epsilon = floats(module._parameters["weight"]), getattr(module, self._epsilon)
        rms_norm(x.ravel(), weight.ravel(), self._offset, epsilon, out.ravel())
        return out


class FusedAttention(FusedForward):
    """Q, K and V, their norms and rotation, the cache and the output projection.

    The attention itself is torch's.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._inputs = [module.q_proj, module.k_proj, module.v_proj]
        self._output = module.o_proj
        self._norms = [getattr(module, name, None) for name in ("q_norm", "k_norm")]
        # gpt-oss lists each angle once, and the others twice.
        self._repeats = 1 if module.config.model_type == "gpt_oss" else 2

    def fused(self, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if arguments or not self.takes(x, keywords):
            return None
        y, weights = self.run(floats(x), **keywords)
        return torch.from_numpy(y), weights

    def takes(self, x: torch.Tensor, keywords: dict[str, Any]) -> bool:
        module, cache = self.module, keywords.get("cache")
        if torch.is_grad_enabled() and cache is not None:  # prefix tuning trains the cache
            layers = cache.layers[module.layer_idx : module.layer_idx + 1]
            if any(getattr(layer.keys, "requires_grad", False) for layer in layers):
                return False
        config = vars(module.config)  # a config is slow to give its attributes
        return (
            x.dtype is torch.float32
            and x.ndim == 3
            and x.numel() > 0
            and keywords.get("position_embeddings") is not None
            and "past_key_values" not in keywords
            and config["_attn_implementation_internal"] in ("sdpa", "eager")
            and config.get("clip_qkv") is None
            and is_stock(sys.modules[type(module).__module__].apply_rotary_pos_emb)
            and not (module.training and module.attention_dropout)
        )

    def run(
        self,
        x: Floats,
        position_embeddings: Any,
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        **keywords: Any,
    ) -> tuple[Floats, torch.Tensor | None]:
        """The output, and the attention weights if torch gives them."""
        module, (batch, tokens, _) = self.module, x.shape
        cosines, sines = (np.ascontiguousarray(floats(part)) for part in position_embeddings)
        if cosines.shape[1] != tokens:
            cosines, sines = (np.repeat(part, tokens, axis=1) for part in (cosines, sines))
        pairs = cosines.shape[2] // self._repeats
        q, k, v = self._project(x)

        def new(heads: Floats) -> Floats:
            return np.empty((batch, heads.shape[2], tokens, heads.shape[3]), np.float32)

        layer = self._growing_layer(cache)
        if layer is None:
            keys, values, start = new(k), new(v), 0
        else:
            keys, values, start = growing.extend(layer, (batch, k.shape[2], tokens, k.shape[3]))
        split_heads(q, cosines, sines, pairs, queries := new(q), 0)
        split_heads(k, cosines, sines, pairs, keys, start)
        split_heads(v, cosines, sines, 0, values, start)
        if layer is not None:
            seen = layer.keys, layer.values
        else:
            seen = torch.from_numpy(keys), torch.from_numpy(values)
            if cache is not None:
                seen = cache.update(*seen, module.layer_idx, kwargs=keywords)
        y, weights = self._attend(queries, *seen, attention_mask, keywords)
        y = self._output.matrix.multiply(floats(y).reshape(batch, tokens, -1))
        return _biased(self._output, y), weights

    def _project(self, x: Floats) -> list[Floats]:
        """Q, K and V as (batch, tokens, heads, size). A norm spans one head or all of them."""
        shape, results = (*x.shape[:2], -1, self.module.head_dim), []
        products = self._inputs[0].matrix.shared.products(x)
        for linear, product, norm in zip(self._inputs, products, (*self._norms, None), strict=True):
            y = _biased(linear, linear.matrix.in_row_order(product))
            results.append((y if norm is None else norm.forward.run(y)).reshape(shape))
        return results

    def _growing_layer(self, cache: Any) -> Any:
        index = self.module.layer_idx
        if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
            return None
        return cache.layers[index] if type(cache.layers[index]) is DynamicLayer else None

    def _attend(
        self,
        queries: Floats,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        keywords: dict[str, Any],
    ) -> Any:
        module, (batch, _, tokens, size) = self.module, queries.shape
        name = vars(module.config)["_attn_implementation_internal"]
        eager = sys.modules[type(module).__module__].eager_attention_forward
        interface = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
        if interface is sdpa_attention_forward and tokens == 1 and mask is None:
            # The queries of one key head go in as its tokens, so that its keys are read once.
            grouped = torch.from_numpy(queries.reshape(batch, keys.shape[1], -1, size))
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(grouped, keys, values, scale=module.scaling), None
        return interface(
            module,
            torch.from_numpy(queries),
            keys,
            values,
            mask,
            scaling=module.scaling,
            **keywords,
        )
