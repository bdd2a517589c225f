"""Runs a module and all that is inside it as one call, for as long as nobody could tell.

A fused module keeps its class, its children and its parameters. It takes transformers' own path
whenever a child has a hook or has been replaced, or a gradient or a compiled graph is wanted.
"""

from typing import Any

import torch


def is_stock(function: Any) -> bool:
    """False for a function that a user has patched into transformers."""
    package = getattr(function, "__module__", "").partition(".")[0]
    return package in ("transformers", "torch", "moe_cpu")


class FusedForward:
    """Stands in for the `forward` of one module. A subclass gives the one call, `fused`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._inside = list(module.modules())[1:]
        self._classes = [type(part) for part in module.modules()]
        self._forwards = [
            kind.forward if is_stock(kind.forward) else None for kind in self._classes
        ]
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
