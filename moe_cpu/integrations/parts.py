"""The parts of a layer that the integrations take apart themselves, and refusing any other."""

import dataclasses
from collections.abc import Collection
from typing import Any

from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import Router

_ROUTER_FIELDS = (
    "logits top_k gating normalize scale selection_bias selects_on_logits groups groups_used "
    "least_sum"
)
_KNOWN_FIELDS = frozendict(
    {
        MoeLayer: ("experts", "router", "refusal", "shared", "shared_gate"),
        Experts: ("gate", "up", "down", "activation", "weights_input", "pool"),
        Router: tuple(_ROUTER_FIELDS.split()),
        Projection: ("weight", "bias", "scale"),
        Activation: ("name", "limit", "up_limit"),
    }
)


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and value == default)


def refuse_unknown_parts(part: Any, purpose: str, also: Collection[str] = ()) -> None:
    """Raises if `part`, or a part within it, sets a field that is not listed above or in `also`."""
    owner = type(part).__name__
    if type(part) not in _KNOWN_FIELDS:
        raise NotImplementedError(f"{purpose} is not implemented for a {owner}")
    for field in dataclasses.fields(part):
        if not field.init or f"{owner}.{field.name}" in also:
            continue
        value = getattr(part, field.name)
        if field.name in _KNOWN_FIELDS[type(part)]:
            if isinstance(value, tuple(_KNOWN_FIELDS)):
                refuse_unknown_parts(value, purpose, also)
        elif not _is_default(value, field.default):
            raise NotImplementedError(f"{purpose} is not implemented for {owner}.{field.name}")
