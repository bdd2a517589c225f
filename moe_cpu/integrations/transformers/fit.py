"""Puts a file's routed experts into a transformers model, if they compute the same."""

import re
from typing import Any

import numpy as np
import torch

from moe_cpu.errors import ModelError
from moe_cpu.integrations.torch import MoeModule
from moe_cpu.integrations.transformers import stock
from moe_cpu.layers.experts import Experts
from moe_cpu.models.model import Model
from moe_cpu.testing import reference

_KNOWN_WEIGHTS = re.compile(r"(gate_up|up|down)_proj(_bias)?")
_MATCHING_FILE = "Use a GGUF of this very model; `moe-cpu pack` makes one"


def misfit(file: Model, cause: str) -> ModelError:
    return ModelError(file.path, f"the GGUF does not fit the model: {cause}", _MATCHING_FILE)


def _not_implemented(file: Model, module: torch.nn.Module, cause: str) -> ModelError:
    cause = f"the experts module {type(module).__name__} is not implemented: {cause}"
    return ModelError(file.path, cause, "Call the file's layers from your own loop")


def _same_activation(module: Any, experts: Experts) -> bool:
    """By trying it, as a class may override its activation in any way."""
    gate, up = (
        np.random.default_rng(0).standard_normal((2, 256, 1)) * np.geomspace(0.1, 300, 256)[:, None]
    )
    ours = reference.activate(experts.activation, gate, up if module.has_gate else np.ones_like(up))
    gate, up = (np.repeat(values, experts.width, axis=1) for values in (gate, up))
    with torch.device("cpu"):
        if module.has_gate:
            pairs = np.stack([gate, up], axis=1 if module.is_concatenated else 2)
            theirs = module._apply_gate(torch.from_numpy(pairs.reshape(len(gate), -1)))
        else:
            theirs = module.act_fn(torch.from_numpy(gate))
    return np.allclose(theirs.numpy()[:, [0, -1]], ours, 2e-3, 2e-3)


def _check_fit(file: Model, name: str, module: Any, experts: Experts) -> None:
    weights = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    if not hasattr(module, "is_concatenated"):
        raise _not_implemented(file, module, "it does not use transformers' experts interface")
    if module.has_post_expert_norm:
        raise _not_implemented(file, module, "it normalises each expert's output")
    if experts.output_norm:
        raise misfit(file, f"the file normalises each expert's output, and {name} does not")
    if others := [key for key in weights if not _KNOWN_WEIGHTS.fullmatch(key)]:
        raise _not_implemented(file, module, f"it also holds {', '.join(others)}")
    count, *matrix = weights["down_proj"]
    theirs = (count, *(matrix[::-1] if module.is_transposed else matrix))
    ours = (experts.count, experts.hidden, experts.width)
    if theirs != ours:
        raise misfit(file, f"{name} has (experts, hidden, width) {theirs}, and the file {ours}")
    if module.has_gate != (experts.gate is not None) or experts.weights_input:
        raise misfit(file, f"{name} is not gated or weighted as {file.architecture} experts are")
    if module.has_bias != any(projection.bias is not None for projection in experts.projections):
        raise misfit(file, f"only one of {name} and the file has biases")
    if not _same_activation(module, experts):
        cause = (
            f"{name} ({type(module).__name__}) does not have the activation {experts.activation}"
        )
        raise misfit(file, cause)


def replace_experts(model: torch.nn.Module, file: Model) -> None:
    found = stock.named_moe_blocks(model)
    if not found:
        raise _not_implemented(file, model, "no layer of it has a module named experts")
    indices = [index for index, _, _ in found]
    # Blocks past the model's last predict further tokens, and transformers leaves them out.
    predicting = file.metadata.get(f"{file.architecture}.nextn_predict_layers", 0)
    if indices not in (list(file.layers), list(file.layers)[: len(file.layers) - predicting]):
        raise misfit(file, f"its MoE layers are {indices}, and the file's {list(file.layers)}")
    for index, name, block in found:
        experts = file.layers[index].experts
        _check_fit(file, f"{name}.experts", block.experts, experts)
        block.experts = MoeModule(experts)
