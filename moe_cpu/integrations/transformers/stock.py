"""What transformers' own MoE models have in common: where their parts lie, and their settings."""

import re
from typing import Any

import torch

_LAYER = re.compile(r"(?:.*\.)?layers\.(\d+)(?:\.\w+)?")
# Attributes of transformers' routers, and the fields of our Router that mean the same.
_ROUTER_SETTINGS = (
    ("top_k", "top_k", int),
    ("norm_topk_prob", "normalize", bool),
    ("routed_scaling_factor", "scale", float),
    ("num_group", "groups", int),
    ("topk_group", "groups_used", int),
)
_ROUTER_ATTRIBUTES = ("topk_method", *(name for name, _, _ in _ROUTER_SETTINGS))


def named_moe_blocks(model: torch.nn.Module) -> list[tuple[int, str, Any]]:
    """The modules that hold a module named `experts`, with their layer's index and their name."""
    return [
        (int(match[1]), name, module)
        for name, module in model.named_modules()
        if isinstance(getattr(module, "experts", None), torch.nn.Module)
        and (match := _LAYER.fullmatch(name))
    ]


def moe_blocks(model: torch.nn.Module) -> dict[int, Any]:
    return {index: block for index, _, block in named_moe_blocks(model)}


def router_of(block: Any) -> Any:
    return getattr(block, "gate", None) or getattr(block, "router", None)


def router_attributes(router: Any) -> list[Any]:
    """All that `routing_settings` depends on, cheaply enough to compare on every call."""
    return list(map(vars(router).get, _ROUTER_ATTRIBUTES))


def routing_settings(router: Any) -> dict[str, Any]:
    """The settings that this router obeys, as keywords for our Router."""
    attributes = vars(router)
    settings = {
        field: kind(attributes[name] or 0)
        for name, field, kind in _ROUTER_SETTINGS
        if name in attributes
    }
    if settings.get("groups", 1) <= 1 or attributes.get("topk_method") == "greedy":
        settings |= {"groups": 1, "groups_used": 1}
    return settings


def quantization_method(config: Any) -> str | None:
    """A multimodal config may state it for the whole model, or for the text model alone."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            method = dict(settings).get("quant_method", "of an unnamed method")
            return str(getattr(method, "value", method))
    return None
