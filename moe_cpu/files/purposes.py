"""What a GGUF file is for, going by its header. Repositories keep other files beside a model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from moe_cpu.files.header import Header

# The router's and the experts' tensors, without "blk.N.".
OF_MOE = re.compile(
    r"ffn_gate_inp\.|exp_probs_b|ffn_(?!norm)\w+_(exps|chexps|shexp)\.|ffn_(gate|up|down)\.\d+\."
    r"|ffn_(latent|routed)_(down|up|in|out|norm)\.|ffn_(pre|post)_exp_norm\."
)
_IN_BLOCK = re.compile(r"blk\.([0-9]{1,18})\.(.*)", re.DOTALL)
_GIVE_THE_MODEL = "Give the GGUF of the model itself"


class Companion(NamedTuple):
    what: str
    remedy: str = _GIVE_THE_MODEL
    has_layers: bool = False  # that can run, if the file is asked for by name


_ADAPTER = Companion(
    "a LoRA adapter",
    "Merge it into its base model with llama.cpp's `llama-export-lora`, and give the result",
)
_IMPORTANCE = Companion("an importance matrix, for quantising a model")
_PROJECTOR = Companion("a multimodal projector")
_DRAFT = Companion("a draft model, for speculative decoding", has_layers=True)
_PREDICTION = Companion("the multi-token prediction blocks of a model", has_layers=True)
_BY_TYPE = frozendict(
    {"adapter": _ADAPTER, "imatrix": _IMPORTANCE, "mmproj": _PROJECTOR, "projector": _PROJECTOR}
)
_BY_ARCHITECTURE = frozendict(
    {"clip": _PROJECTOR, "controlvector": Companion("a control vector")}
    | dict.fromkeys(("eagle3", "dflash", "dflash-draft", "gemma4-assistant", "gemma4_mtp"), _DRAFT)
)
# For files from before general.type.
_BY_TENSOR_SUFFIX = frozendict({"lora_a": _ADAPTER, "in_sum2": _IMPORTANCE})


def _block_tensors(headers: Sequence[Header]) -> list[re.Match[str]]:
    names = (tensor.name for header in headers for tensor in header.tensors)
    return [match for name in names if (match := _IN_BLOCK.fullmatch(name))]


def has_experts(headers: Sequence[Header]) -> bool:
    keys = headers[0].metadata
    declared = keys.get(f"{keys.get('general.architecture')}.expert_count")
    return bool(declared) or any(OF_MOE.match(match[2]) for match in _block_tensors(headers))


def companion_kind(headers: Sequence[Header]) -> Companion | None:
    """What the file with these shards is, or None if it is a model."""
    keys = headers[0].metadata
    architecture = str(keys.get("general.architecture"))
    if kind := _BY_TYPE.get(str(keys.get("general.type"))) or _BY_ARCHITECTURE.get(architecture):
        return kind
    for tensor in headers[0].tensors:
        if kind := _BY_TENSOR_SUFFIX.get(tensor.name.rpartition(".")[2]):
            return kind
    if f"{architecture}.target_layers" in keys:
        return _DRAFT
    if len(headers) < keys.get("split.count", 0):  # the absent shards may hold anything
        return None
    if not any(header.tensors for header in headers):
        return Companion("a header or a vocabulary without weights")
    tensors = _block_tensors(headers)
    blocks = {int(match[1]) for match in tensors}
    predicting = {int(match[1]) for match in tensors if match[2].startswith("nextn.")}
    count, extra = (
        keys.get(f"{architecture}.{k}") for k in ("block_count", "nextn_predict_layers")
    )
    if isinstance(count, int) and isinstance(extra, int) and extra:
        predicting |= {index for index in blocks if index >= count - extra}
    return _PREDICTION if blocks and blocks == predicting else None
