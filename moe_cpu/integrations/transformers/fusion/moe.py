"""A transformers MoE block as one call of our layer."""

import copy
from typing import Any

import numpy as np
import torch

from moe_cpu.integrations.torch.operands import floats, like
from moe_cpu.integrations.transformers import stock
from moe_cpu.integrations.transformers.fusion.base import FusedForward
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.projection import Projection
from moe_cpu.weights.tensor import Tensor

_FLOAT_TYPES = frozendict({torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"})


class FusedMoeBlock(FusedForward):
    """Router, experts and shared expert. Changes to the router module take effect."""

    def __init__(self, block: Any, layer: MoeLayer) -> None:
        super().__init__(block)
        self._router = stock.router_of(block)
        self._returns_weights = type(block).__name__ == "GptOssMLP"
        if layer.shared and not any(
            name.startswith("shared") for name, _ in block.named_children()
        ):
            layer = copy.replace(layer, shared=None)  # Granite's decoder layer adds it
        self._stored: Any = layer
        self._current: tuple[Any, MoeLayer, Any] = None, layer, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_current": (None, self._stored, None)}

    def fused(self, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        layer = self.layer_to_run()
        if layer is None:
            return None
        values = floats(x)
        if not self._returns_weights:
            return like(x, layer(values))
        ids, weights = layer.route(values)
        return like(x, layer(values, ids, weights)), like(x, weights).flatten(end_dim=-2)

    def layer_to_run(self) -> MoeLayer | None:
        has_noise = self.module.training and getattr(self.module, "jitter_noise", None)
        return None if has_noise else self.layer()

    def layer(self) -> MoeLayer | None:
        """The file's layer with the router module's present weights and settings.

        It reads the module's weight in place, and is built again if anything else has changed.
        """
        router = self._router
        weight, bias = router._parameters["weight"], router._parameters.get("bias")
        selection = (router._buffers or self.module._buffers).get("e_score_correction_bias")
        if not (weight.is_cpu and weight.dtype in _FLOAT_TYPES and weight.is_contiguous()):
            return None
        state = (
            weight.data_ptr(),
            stock.router_attributes(router),
            bias is None or floats(bias).tobytes(),
            selection is None or floats(selection).tobytes(),
        )
        if state != self._current[0]:
            memory = weight.detach().view(torch.uint8).numpy()
            bias, selection = (v if v is None else np.array(floats(v)) for v in (bias, selection))
            variant = copy.replace(
                self._stored.router,
                logits=Projection(Tensor(memory, _FLOAT_TYPES[weight.dtype], weight.shape), bias),
                selection_bias=selection,
                least_sum=1e-20,  # transformers' floor, where llama.cpp's is 2**-14
                **stock.routing_settings(router),
            )
            # With `memory` held, no other weight can come to have the same address.
            self._current = state, copy.replace(self._stored, router=variant), memory
        return self._current[1]
