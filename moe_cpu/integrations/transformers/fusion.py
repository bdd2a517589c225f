"""Runs a module and all that is inside it as one call, for as long as nobody could tell.

A fused module keeps its class, its children and its parameters. It takes transformers' own path
whenever a child has a hook or has been replaced, or a gradient or a compiled graph is wanted.
"""

import copy
from typing import Any

import numpy as np
import torch

from moe_cpu.integrations.torch.operands import floats, like
from moe_cpu.integrations.transformers import stock
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.projection import Projection
from moe_cpu.weights.tensor import Tensor

_FLOAT_TYPES = frozendict({torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"})


class FusedForward:
    """Stands in for the `forward` of one module. A subclass gives the one call, `fused`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._inside = list(module.modules())[1:]
        self._classes = [type(part) for part in module.modules()]
        self._forwards = [kind.forward for kind in self._classes]
        # torch has no public way to ask for a module's hooks, or for its children this quickly.
        self._hooks = [h for m in self._inside for h in (m._forward_hooks, m._forward_pre_hooks)]
        self._children = [part._modules for part in module.modules()]
        self._original_children = [dict(children) for children in self._children]
        self._parameters = [part._parameters for part in module.modules() if part._parameters]
        self._overrides = self._current_overrides()
        module.forward = self

    def __call__(self, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and self._can_fuse(hidden_states):
            result = self.fused(hidden_states, *arguments, **keywords)
            if result is not None:
                return result
        return type(self.module).forward(self.module, hidden_states, *arguments, **keywords)

    def fused(self, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        """The module's result, or None to leave the call to transformers."""
        raise NotImplementedError

    def _current_overrides(self) -> list[Any]:
        return [part.__dict__.get("forward") for part in self._inside]

    def _can_fuse(self, x: torch.Tensor) -> bool:
        everywhere = torch.nn.modules.module
        if (
            any(self._hooks)
            or everywhere._global_forward_hooks
            or everywhere._global_forward_pre_hooks
        ):
            return False
        if torch.is_grad_enabled() and (x.requires_grad or self._is_trained()):
            return False
        return (
            x.is_cpu
            and self._children == self._original_children
            and self._current_overrides() == self._overrides
            and [kind.forward for kind in self._classes] == self._forwards
        )

    def _is_trained(self) -> bool:
        return any(p is not None and p.requires_grad for d in self._parameters for p in d.values())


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
        layer = self.layer()
        if layer is None or (self.module.training and getattr(self.module, "jitter_noise", None)):
            return None
        values = floats(x)
        if not self._returns_weights:
            return like(x, layer(values))
        ids, weights = layer.route(values)
        return like(x, layer(values, ids, weights)), like(x, weights).flatten(end_dim=-2)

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
