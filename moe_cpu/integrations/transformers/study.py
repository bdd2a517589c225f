"""Counting, masking and steering the experts of a model from `from_pretrained`."""

import contextlib
import copy
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from moe_cpu.arrays import Floats
from moe_cpu.integrations.torch import MoeModule
from moe_cpu.integrations.torch.derivatives import routing_weights
from moe_cpu.integrations.torch.operands import floats
from moe_cpu.integrations.transformers import stock
from moe_cpu.integrations.transformers.fusion.moe import FusedMoeBlock

_NEVER = -1e30  # finite, so that no sum or difference of two of them is NaN
_ACTIVE_SHIFTS: weakref.WeakKeyDictionary[Any, list[Floats]] = weakref.WeakKeyDictionary()


def _blocks(model: torch.nn.Module) -> dict[int, Any]:
    blocks = stock.moe_blocks(model)
    if not blocks or not all(isinstance(block.experts, MoeModule) for block in blocks.values()):
        raise TypeError(f"this {type(model).__name__} does not come from our from_pretrained")
    return blocks


@contextlib.contextmanager
def count_experts(model: torch.nn.Module) -> Iterator[dict[int, torch.Tensor]]:
    """Yields, for each MoE layer, how many tokens have used each expert since the block began.

    Every token that the model computes is counted, padding included.
    """

    def count(totals: torch.Tensor, module: MoeModule, arguments: tuple[Any, ...]) -> None:
        ids = arguments[1].flatten().cpu()
        totals += ids[ids >= 0].bincount(minlength=len(totals))

    counts = {}
    with contextlib.ExitStack() as hooks:
        for index, block in _blocks(model).items():
            counts[index] = torch.zeros(block.experts.layer.count, dtype=torch.int64, device="cpu")
            hooks.enter_context(
                block.experts.register_forward_pre_hook(partial(count, counts[index]))
            )
        yield counts


def _choose_again(
    fused: FusedMoeBlock, shifts: list[Floats], module: Any, arguments: Any, output: Any
) -> Any:
    """A forward hook on a router. It reports its own logits, and routes by the shifted ones."""
    logits, weights, _ = output
    layer: Any = fused.layer()
    router, shift = layer.router, np.sum(shifts, axis=0)
    bias, selection = router.logits.bias, router.selection_bias
    # A selection bias could otherwise bring back an expert whose score is zero.
    masked = np.where(shift <= _NEVER / 2, _NEVER, 0)
    router = copy.replace(
        router,
        logits=copy.replace(router.logits, bias=shift + (0 if bias is None else bias)),
        selection_bias=masked + (0 if selection is None else selection),
    )
    x = floats(arguments[0]).reshape(-1, layer.hidden)
    ids = torch.from_numpy(copy.replace(layer, router=router).route(x)[0])
    shifted = logits.float() + torch.from_numpy(shift)
    return logits, routing_weights(router, shifted, ids).to(weights.dtype), ids


def _shift_vector(index: int, by_expert: Mapping[int, float], count: int) -> Floats:
    shift = np.zeros(count, np.float32)
    for key, amount in by_expert.items():
        expert = operator.index(key)
        if not 0 <= expert < count:
            raise ValueError(f"layer {index} has the experts 0 to {count - 1}, not {expert}")
        if not amount < -_NEVER / 4:
            raise ValueError(f"a shift must be finite, or -inf to mask an expert, not {amount}")
        shift[expert] = max(amount, _NEVER)
    return shift


@contextlib.contextmanager
def steer_experts(
    model: torch.nn.Module, shifts: Mapping[int, Mapping[int, float]]
) -> Iterator[None]:
    """Adds `shifts[layer][expert]` to the routers' logits within the block. Nested ones add."""
    blocks = _blocks(model)
    with contextlib.ExitStack() as undo:
        for index, by_expert in shifts.items():
            if index not in blocks:
                raise ValueError(f"layer {index} is not one of the MoE layers, {list(blocks)}")
            block, router = blocks[index], stock.router_of(blocks[index])
            if not isinstance(block.forward, FusedMoeBlock) or not block.forward.layer():
                raise TypeError("steering needs a CPU model that was loaded from a GGUF alone")
            active = _ACTIVE_SHIFTS.setdefault(router, [])
            active.append(_shift_vector(index, by_expert, block.experts.layer.count))
            undo.callback(active.pop)
            left = int((np.sum(active, axis=0) > _NEVER / 2).sum())
            if left < router.top_k:
                raise ValueError(f"layer {index} needs {router.top_k} experts, and {left} are left")
            if len(active) == 1:
                hook = partial(_choose_again, block.forward, active)
                undo.enter_context(router.register_forward_hook(hook))
        yield


def mask_experts(
    model: torch.nn.Module, experts: Mapping[int, Iterable[int]]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, no token uses `experts[layer]`. It takes its next best instead."""
    return steer_experts(model, {i: dict.fromkeys(ids, -np.inf) for i, ids in experts.items()})
