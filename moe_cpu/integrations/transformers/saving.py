"""Keeps `save_pretrained` from writing a checkpoint without the weights that lie in the GGUF."""

from functools import partial
from typing import Any

import torch
import transformers


def _save_adapter_only(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """With an adapter from `add_adapter` or `load_adapter`, transformers saves just that."""
    try:
        model.active_adapters()
    except ValueError, ImportError:
        raise RuntimeError(
            "this model's packed weights lie in its GGUF file, and save_pretrained would write "
            "a checkpoint without them. Keep the GGUF, and save a peft adapter or "
            "torch.save(model.state_dict(), ...) for the weights that you changed"
        ) from None
    return type(model).save_pretrained(model, *arguments, **keywords)


def guard_saving(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.save_pretrained = partial(_save_adapter_only, module)
