"""A transformers model whose routed experts run from a GGUF file."""

import os
import re
from typing import Any

import numpy as np
import torch
import transformers

from moe_cpu.engine import ExpertPool
from moe_cpu.errors import ModelError
from moe_cpu.integrations.torch import MoeModule
from moe_cpu.layers.experts import Experts
from moe_cpu.models.model import Model, load
from moe_cpu.testing import reference

_EXPERTS_MODULE = re.compile(r"(?:.*\.)?layers\.(\d+)\.(?:\w+\.)?experts")
_KNOWN_WEIGHTS = re.compile(r"(gate_up|up|down)_proj(_bias)?")
_MATCHING_FILE = "Use a GGUF of this very model; `moe-cpu pack` makes one"
# Routers of one model differ by their quantisation or fine-tuning, and unrelated ones by 1.4.
_MOST_ROUTER_DIFFERENCE = 0.7


def _misfit(file: Model, cause: str) -> ModelError:
    return ModelError(file.path, f"the GGUF does not fit the model: {cause}", _MATCHING_FILE)


def _not_implemented(file: Model, module: torch.nn.Module, cause: str) -> ModelError:
    cause = f"the experts module {type(module).__name__} is not implemented: {cause}"
    return ModelError(file.path, cause, "Call the file's layers from your own loop")


def _same_activation(module: Any, experts: Experts) -> bool:
    """By trying it, as a class may override its activation in any way."""
    gate, up = (
        np.random.default_rng(0).standard_normal((2, 256, 1)) * np.geomspace(0.1, 300, 256)[:, None]
    )
    gate, up = (np.repeat(values, experts.width, axis=1) for values in (gate, up))
    with torch.device("cpu"):
        if module.has_gate:
            pairs = np.stack([gate, up], axis=1 if module.is_concatenated else 2)
            theirs = module._apply_gate(torch.from_numpy(pairs.reshape(len(gate), -1)))
        else:
            theirs, up = module.act_fn(torch.from_numpy(gate)), np.ones_like(up)
    return np.allclose(theirs, reference.activate(experts.activation, gate, up), 2e-3, 2e-3)


def _check_fit(file: Model, name: str, module: Any, experts: Experts) -> None:
    weights = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    if not hasattr(module, "is_concatenated"):
        raise _not_implemented(file, module, "it does not use transformers' experts interface")
    if module.has_post_expert_norm:
        raise _not_implemented(file, module, "it normalises each expert's output")
    if others := [key for key in weights if not _KNOWN_WEIGHTS.fullmatch(key)]:
        raise _not_implemented(file, module, f"it also holds {', '.join(others)}")
    count, *matrix = weights["down_proj"]
    theirs = (count, *(matrix[::-1] if module.is_transposed else matrix))
    ours = (experts.count, experts.hidden, experts.width)
    if theirs != ours:
        raise _misfit(file, f"{name} has (experts, hidden, width) {theirs}, and the file {ours}")
    if module.has_gate != (experts.gate is not None) or experts.weights_input:
        raise _misfit(file, f"{name} is not gated or weighted as {file.architecture} experts are")
    if module.has_bias != any(projection.bias is not None for projection in experts.projections):
        raise _misfit(file, f"only one of {name} and the file has biases")
    if not _same_activation(module, experts):
        cause = (
            f"{name} ({type(module).__name__}) does not have the activation {experts.activation}"
        )
        raise _misfit(file, cause)


def _replace_experts(model: torch.nn.Module, file: Model) -> None:
    found = [
        (m, module) for n, module in model.named_modules() if (m := _EXPERTS_MODULE.fullmatch(n))
    ]
    if not found:
        raise _not_implemented(file, model, "no layer of it has a module named experts")
    blocks = [int(match[1]) for match, _ in found]
    # Blocks past the model's last predict further tokens, and transformers leaves them out.
    predicting = file.metadata.get(f"{file.architecture}.nextn_predict_layers", 0)
    if blocks not in (list(file.layers), list(file.layers)[: len(file.layers) - predicting]):
        raise _misfit(file, f"its MoE layers are {blocks}, and the file's {list(file.layers)}")
    for block, (match, module) in zip(blocks, found, strict=True):
        experts = file.layers[block].experts
        _check_fit(file, match[0], module, experts)
        model.set_submodule(match[0], MoeModule(experts))


def _check_routers(model: torch.nn.Module, file: Model) -> None:
    """Shapes cannot tell two models of one family apart, but their routers can."""
    for name, _ in model.named_modules():
        match = _EXPERTS_MODULE.fullmatch(name)
        router = file.layers[int(match[1])].router if match else None
        if router is None:
            continue
        ours = router.logits.weight.dequantize()
        differences = [
            reference.relative_error(ours, weight.float().numpy(force=True))
            for key, weight in model.get_submodule(name.rpartition(".")[0]).named_parameters()
            if re.fullmatch(r"(gate|router)\.weight", key)
            and weight.shape == ours.shape
            and not weight.is_meta
        ]
        if min(differences, default=0) > _MOST_ROUTER_DIFFERENCE:
            raise _misfit(
                file, f"the router beside {name} has other weights, so it is another model"
            )


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    experts: str | os.PathLike[str] | Model,
    pool: ExpertPool | None = None,
    **kwargs: Any,
) -> Any:
    """AutoModelForCausalLM.from_pretrained, with the routed experts taken from a GGUF.

    The checkpoint's own expert weights are never read. The model is for inference only.
    """
    file = experts if isinstance(experts, Model) else load(experts, pool=pool)
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        hub_keys = ("cache_dir", "revision", "subfolder", "token", "local_files_only")
        hub = {key: kwargs[key] for key in hub_keys if key in kwargs}
        dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **kwargs
        )
        kwargs |= hub | dtypes
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _misfit(file, f"{config.model_type} is not a causal language model of transformers")
    stock: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if stock.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    if dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        del config.quantization_config  # only the experts are quantised

    # transformers builds the model without memory and then loads what it has, so the experts go
    # in between. It finds its weight renamings by class name and module, hence both are kept.
    def build_without_experts(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(self, *arguments, **keywords)
        self.__class__ = stock
        _replace_experts(self, file)
        ignored = self._keys_to_ignore_on_load_unexpected or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, r"\.experts\."}

    members = {"__init__": build_without_experts, "__module__": stock.__module__}
    loader: Any = type(stock.__name__, (stock,), members)
    loaded = loader.from_pretrained(name, config=config, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    _check_routers(model, file)
    model.requires_grad_(False)
    return loaded
