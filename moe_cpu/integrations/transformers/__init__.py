"""transformers models whose large weights stay packed in a GGUF file."""

import os
from typing import Any

from moe_cpu.engine import ExpertPool
from moe_cpu.integrations.transformers.checkpoint import from_checkpoint
from moe_cpu.integrations.transformers.hub import HUB_KEYS, find_gguf
from moe_cpu.integrations.transformers.study import count_experts, mask_experts, steer_experts
from moe_cpu.integrations.transformers.tokenizer import read_tokenizer
from moe_cpu.integrations.transformers.whole_model import from_gguf
from moe_cpu.models.model import Model, load

__all__ = ["count_experts", "from_pretrained", "load_tokenizer", "mask_experts", "steer_experts"]

type Source = str | os.PathLike[str] | Model


def _open(
    name: Source, gguf_file: str | None, hub: dict[str, Any], pool: ExpertPool | None
) -> Model:
    return name if isinstance(name, Model) else load(find_gguf(name, gguf_file, hub), pool=pool)


def from_pretrained(
    name: Source,
    *,
    gguf_file: str | None = None,
    experts: Source | None = None,
    pool: ExpertPool | None = None,
    output_loading_info: bool = False,
    **kwargs: Any,
) -> Any:
    """A causal language model of transformers, with frozen parameters.

    `name` is a GGUF file, or a repository on the hub with `gguf_file` in it. With `experts`, it is
    a checkpoint instead, and only the routed experts come from that GGUF.
    """
    if experts is None:
        hub = {key: kwargs.pop(key) for key in HUB_KEYS if key in kwargs}
        model = from_gguf(_open(name, gguf_file, hub, pool), kwargs)
        report = {key: set[str]() for key in ("missing_keys", "unexpected_keys", "mismatched_keys")}
    elif gguf_file is not None or isinstance(name, Model):
        raise TypeError("experts= goes with a checkpoint, and a whole GGUF needs none")
    else:
        file = experts if isinstance(experts, Model) else load(experts, pool=pool)
        model, report = from_checkpoint(name, file, kwargs)
    return (model, report) if output_loading_info else model


def load_tokenizer(name: Source, *, gguf_file: str | None = None, **hub: Any) -> Any:
    """The tokenizer and chat template of a GGUF file. The arguments are `from_pretrained`'s."""
    if unknown := sorted(set(hub) - set(HUB_KEYS)):
        raise TypeError(f"load_tokenizer has no keyword {unknown[0]!r}")
    return read_tokenizer(_open(name, gguf_file, hub, None))
