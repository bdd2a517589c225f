"""A Hugging Face checkpoint whose routed experts run from a GGUF file."""

import copy
import os
import re
from typing import Any

import numpy as np
import torch
import transformers

from moe_cpu.errors import ModelError
from moe_cpu.integrations.torch import MoeModule
from moe_cpu.integrations.transformers import stock
from moe_cpu.integrations.transformers.fit import misfit, replace_experts
from moe_cpu.integrations.transformers.hub import HUB_KEYS
from moe_cpu.integrations.transformers.saving import guard_saving
from moe_cpu.models.model import Model
from moe_cpu.testing import reference

_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
# The converter multiplies these formats' own scale for each expert into Gemma 4's.
_SCALED_FORMATS = ("NVFP4", "F8_E4M3")
# Routers of one model differ by their quantisation or fine-tuning, and unrelated ones by 1.4.
_MOST_ROUTER_DIFFERENCE = 0.7


def _count_expert_scales_once(model: torch.nn.Module) -> None:
    """Gemma 4 scales each expert: transformers does so in the router, and a GGUF in `down`."""
    for block in stock.moe_blocks(model).values():
        in_router = getattr(stock.router_of(block), "per_expert_scale", None)
        experts = block.experts.layer
        if in_router is None or experts.down.scale is None:
            continue
        rest = None
        if experts.down.weight.type in _SCALED_FORMATS:
            divisor = in_router.float().numpy(force=True)
            rest = np.ravel(experts.down.scale) / np.where(divisor, divisor, 1)
        down = copy.replace(experts.down, scale=rest)
        block.experts = MoeModule(copy.replace(experts, down=down))


def _check_routers(model: torch.nn.Module, file: Model) -> None:
    """Shapes cannot tell two models of one family apart, but their routers can."""
    for index, name, block in stock.named_moe_blocks(model):
        tensor = file.tensors.get(f"blk.{index}.ffn_gate_inp.weight")
        if tensor is None:
            continue
        differences = [
            reference.relative_error(tensor.dequantize(), weight.float().numpy(force=True))
            for key, weight in block.named_parameters()
            if re.fullmatch(r"(gate|router)(\.\w+)?\.weight", key)
            and weight.shape == tensor.shape
            and not weight.is_meta
        ]
        if min(differences, default=0) > _MOST_ROUTER_DIFFERENCE:
            raise misfit(file, f"the router of {name} has other weights, so it is another model")


def _top_k(config: Any) -> tuple[str, Any]:
    text = config.get_text_config()
    return next(((key, k) for key in _TOP_K_KEYS if (k := getattr(text, key, None))), ("", None))


def _check_top_k(file: Model, config: Any, saved: Any, overrides: set[str]) -> None:
    """The routers stay in torch, so the file's top k would be ignored. The caller's may be."""
    key, top_k = _top_k(config)
    stated = file.metadata.get(f"{file.architecture}.expert_used_count")
    if top_k is None or stated is None or key in overrides or top_k != _top_k(saved)[1]:
        return
    if set(np.ravel(stated)) - {0} != set(np.ravel(top_k)) - {0}:
        cause = f"the file uses {stated} experts for a token (top k), and the checkpoint {top_k}"
        raise ModelError(file.path, cause, f"Pass {key}= to say which you want")


def _settle_quantization(name: str, config: Any) -> None:
    """Leaves the text config with the quantisation of the weights that transformers will load."""
    method, text = stock.quantization_method(config), config.get_text_config()
    if method is None:
        return
    settings = dict(getattr(config, "quantization_config", None) or text.quantization_config)
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    if method == "fp8":  # transformers would otherwise put its own experts modules over ours
        config.quantization_config = text.quantization_config = settings | {"dequantize": True}
    elif (method, text.model_type) != ("mxfp4", "gpt_oss"):  # there, only the experts are quantised
        cause = f"its quantization_config, {method}, is not implemented"
        raise ModelError(name, cause, "Use the unquantised checkpoint, or the GGUF file alone")


def _check_loaded(name: str, model: torch.nn.Module, report: dict[str, Any]) -> None:
    """transformers only warns when it fills a weight at random, or drops a weight's scale."""
    if missing := sorted(report["missing_keys"]):
        raise ModelError(name, f"{missing[0]} is missing", "Download the checkpoint again")
    modules = dict(model.named_modules())
    for key in sorted(report["unexpected_keys"]):
        owner, _, leaf = key.rpartition(".")
        if owner in modules and re.fullmatch(r"weight_scale\w*|scales?|SCB", leaf):
            cause = f"{key} belongs to a quantisation that its config does not state"
            raise ModelError(name, cause, "Use the unquantised checkpoint, or the GGUF file alone")


def _configs(name: str, keywords: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The config to use, the checkpoint's own, and the keywords that are not the config's."""
    hub = {key: keywords[key] for key in HUB_KEYS if key in keywords}
    given = keywords.get("config")
    rest = {key: value for key, value in keywords.items() if key != "config"}
    if isinstance(given, transformers.PreTrainedConfig):
        try:
            saved = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        except OSError, ValueError:
            saved = given
        return copy.deepcopy(given), saved, rest
    kept = ("dtype", "torch_dtype", "quantization_config")
    for_model = {key: rest.pop(key) for key in kept if key in rest}
    config, rest = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **rest
    )
    # A multimodal config does not hand keywords on to its text model.
    text = config.get_text_config()
    for key in [key for key in rest if text is not config and key in text.to_dict()]:
        setattr(text, key, rest.pop(key))
    return config, config, rest | hub | for_model


def from_checkpoint(
    name: str | os.PathLike[str], file: Model, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' loading report. The checkpoint's experts are never read."""
    name, overrides = os.fspath(name), set(keywords)
    config, saved, keywords = _configs(name, keywords)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise misfit(file, f"{config.model_type} is not a causal language model of transformers")
    _check_top_k(file, config, saved, overrides)
    _settle_quantization(name, config)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()

    # transformers builds the model without memory and then loads what it has, so the experts go
    # in between. It finds its weight renamings by class name and module, hence both are kept.
    def build_without_experts(self: Any, *arguments: Any, **keywords: Any) -> None:
        model_class.__init__(self, *arguments, **keywords)
        self.__class__ = model_class
        replace_experts(self, file)
        ignored = self._keys_to_ignore_on_load_unexpected or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, r"\.experts\."}

    members = {"__init__": build_without_experts, "__module__": model_class.__module__}
    loader: Any = type(model_class.__name__, (model_class,), members)
    model, report = loader.from_pretrained(
        name, config=config, output_loading_info=True, **keywords
    )
    _check_loaded(name, model, report)
    for _, block_name, block in stock.named_moe_blocks(model):
        if not isinstance(block.experts, MoeModule):
            cause = f"a quantization_config replaced the experts of {block_name}"
            raise ModelError(name, cause, "Leave it out")
    _check_routers(model, file)
    _count_expert_scales_once(model)
    model.requires_grad_(False)
    guard_saving(model)
    return model, report
