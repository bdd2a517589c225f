"""A transformers model from a GGUF file alone."""

from typing import Any

import torch
import transformers

from moe_cpu.errors import ModelError
from moe_cpu.integrations.transformers import stock
from moe_cpu.integrations.transformers.config import (
    CONVERT_AGAIN,
    Description,
    UnknownSettingError,
    read_config,
    read_generation_config,
)
from moe_cpu.integrations.transformers.fusion import fuse
from moe_cpu.integrations.transformers.saving import guard_saving
from moe_cpu.integrations.transformers.weights import WeightLoader
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models.model import Model

_SAME_IN_EVERY_LAYER = ("top_k", "gating", "normalize", "scale", "groups", "groups_used")


def _dtype(given: Any) -> torch.dtype:
    """Our kernels take float32, so any other dtype only adds conversions."""
    dtype = torch.float32 if given in (None, "auto") else given
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {given}")
    return dtype


def _routes_alike(block: Any, layer: MoeLayer) -> bool:
    """By trying it, since a file may ask for routing that the model's router has no setting for."""
    module = stock.router_of(block)
    x = torch.randn(
        16, layer.hidden, generator=torch.Generator().manual_seed(0), dtype=torch.float32
    )
    weights = {name: value.float() for name, value in module.state_dict().items()}
    _, theirs, their_ids = torch.func.functional_call(
        module, weights, (x, *block.buffers(recurse=False))
    )
    ids, ours = map(torch.from_numpy, layer.route(x.numpy()))
    theirs, ours = theirs.gather(1, their_ids.argsort()), ours.gather(1, ids.argsort())
    return bool(((theirs - ours).norm(dim=1) <= 1e-3 * ours.norm(dim=1)).float().median())


def _check_routing(description: Description, model: Any) -> None:
    for index, block in stock.moe_blocks(model).items():
        layer: Any = description.layers[index]
        router, first = layer.router, description.first.router
        owners = (block, stock.router_of(block))
        is_biased = any(hasattr(owner, "e_score_correction_bias") for owner in owners)
        fused = block.forward.layer()
        if (
            any(getattr(router, name) != getattr(first, name) for name in _SAME_IN_EVERY_LAYER)
            or (router.selection_bias is not None and not is_biased)
            or (router.logits.bias is not None and not hasattr(owners[1], "bias"))
            or (fused and not _routes_alike(block, fused))
        ):
            name = type(owners[1]).__name__
            raise description.refusal(f"block {index} does not choose its experts as {name} does")


def _select_every_token(indexer: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    indexer.token_budget = keywords["attention_mask"].shape[-1]


def _bound_dense_indexers(model: Any) -> None:
    """Qwen3.8's indexer pads to its budget, which is the whole context if attention is dense."""
    for module in model.modules():
        is_indexer = getattr(module, "compress_ratio", None) == 1
        if is_indexer and module.token_budget >= model.config.max_position_embeddings:
            module.register_forward_pre_hook(_select_every_token, with_kwargs=True)


def _empty_model(
    file: Model, overrides: dict[str, Any], dtype: torch.dtype
) -> tuple[Description, Any]:
    try:
        description = Description(file)
        config = read_config(description, overrides)
        generation_config = read_generation_config(description)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    except ModelError, UnknownSettingError:
        raise
    except Exception as error:  # whatever a config or a model class trips on
        cause = f"its keys do not describe a {file.architecture} model: {error!r}"
        raise ModelError(file.path, cause, CONVERT_AGAIN) from error
    model.generation_config = generation_config
    return description, model


def from_gguf(file: Model, keywords: dict[str, Any]) -> Any:
    overrides = dict(keywords)
    dtype = _dtype(overrides.pop("dtype", overrides.pop("torch_dtype", None)))
    if str(device := overrides.pop("device_map", None)) not in ("None", "cpu", "auto"):
        raise ValueError(f"packed weights run on the CPU, so device_map cannot be {device!r}")
    for idle in ("trust_remote_code", "low_cpu_mem_usage"):  # they have nothing to act on
        overrides.pop(idle, None)
    attention = overrides.pop("attn_implementation", None)
    description, model = _empty_model(file, overrides, dtype)
    if attention is not None:
        model.set_attn_implementation(attention)
    WeightLoader(model, description, dtype).load()
    # A tied head and embedding read one tensor of the file, so tie_weights has nothing to do.
    model._tied_weights_keys, model.all_tied_weights_keys = {}, {}
    model.eval().requires_grad_(False)
    fuse(model, description.layers)
    _check_routing(description, model)
    _bound_dense_indexers(model)
    guard_saving(model)
    return model
