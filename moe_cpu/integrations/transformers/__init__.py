"""transformers models whose large weights stay packed in a GGUF file."""

import os
from typing import Any

from moe_cpu.engine import ExpertPool
from moe_cpu.integrations.transformers.checkpoint import from_checkpoint
from moe_cpu.models.model import Model, load


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    experts: str | os.PathLike[str] | Model,
    pool: ExpertPool | None = None,
    output_loading_info: bool = False,
    **kwargs: Any,
) -> Any:
    """AutoModelForCausalLM.from_pretrained, with the routed experts taken from a GGUF."""
    file = experts if isinstance(experts, Model) else load(experts, pool=pool)
    model, report = from_checkpoint(name, file, kwargs)
    return (model, report) if output_loading_info else model
