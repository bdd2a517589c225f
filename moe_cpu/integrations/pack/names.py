"""The MoE weights of a checkpoint under their GGUF names, to be read one matrix at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from moe_cpu.arrays import Floats
from moe_cpu.errors import ModelError
from moe_cpu.integrations.pack.checkpoint import DOWNLOAD_AGAIN, Stored
from moe_cpu.kernels import codebooks

USE_CONVERTER = "Convert it with llama.cpp's convert_hf_to_gguf.py"
_BLOCK = re.compile(
    r"(?:model\.|language_model\.)*layers\.(\d+)\."
    r"(?:mlp\.|block_sparse_moe\.|feed_forward\.|(?=shared_mlp))(.*)"
)
_PARTS = frozendict(gate_proj="gate", up_proj="up", down_proj="down", w1="gate", w3="up", w2="down")
_ONE_EXPERT = re.compile(rf"experts\.(\d+)\.({'|'.join(_PARTS)})\.weight")
# "gate_up" stands for a tensor that is split in two.
_NAMES = frozendict(
    {
        r"(gate|router|router\.layer)\.weight": "ffn_gate_inp.weight",
        r"(gate|router)\.bias": "ffn_gate_inp.bias",
        r"(gate\.)?(e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
        r"experts\.gate_up_proj(_blocks)?|input_linear\.weight": "ffn_gate_up_exps.weight",
        r"experts\.down_proj(_blocks)?|output_linear\.weight": "ffn_down_exps.weight",
        r"experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
        r"shared_(?:experts?|mlp)\.(gate|up|down)_proj\.weight": r"ffn_\1_shexp.weight",
        r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
        r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight",
        r"shared_expert_gate\.weight": "ffn_gate_inp_shexp.weight",
    }
)
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")


class Part(NamedTuple):
    """One expert's matrix, or the whole of a tensor that has no experts."""

    key: str
    read: Callable[[], Floats]


class Weight(NamedTuple):
    shape: tuple[int, ...]
    parts: list[Part]


def block_of(key: str) -> int | None:
    """The decoder layer whose feed-forward block has this tensor."""
    match = _BLOCK.fullmatch(key)
    return int(match[1]) if match else None


class Renamer:
    """Reads both of transformers' layouts: a tensor for each expert, or one for all of them."""

    def __init__(self, checkpoint: str, model_type: str, tensors: Mapping[str, Stored]) -> None:
        self._checkpoint, self._model_type, self._tensors = checkpoint, model_type, tensors

    def weights(self, experts: int) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for name, weight in self._renamed(experts):
            if name in weights:
                keys = f"{weights[name].parts[0].key} and {weight.parts[0].key}"
                raise self._damaged(f"{keys} hold the same weights")
            weights[name] = weight
        return weights

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(self._checkpoint, cause, DOWNLOAD_AGAIN)

    def _renamed(self, experts: int) -> Iterator[tuple[str, Weight]]:
        separate: dict[tuple[str, str, str], dict[int, Stored]] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            match = _BLOCK.fullmatch(key)
            if not match or self._is_mxfp4_scale(key):
                continue
            block, name = f"blk.{match[1]}", match[2]
            names = (m.expand(new) for old, new in _NAMES.items() if (m := re.fullmatch(old, name)))
            if one := _ONE_EXPERT.fullmatch(name):
                self._check_floats(tensor)
                separate[block, key.removesuffix(name), one[2]][int(one[1])] = tensor
            elif renamed := next(names, None):
                yield from self._converted(f"{block}.{renamed}", tensor)
            else:
                cause = f"the part that {key} plays is not implemented"
                raise ModelError(self._checkpoint, cause, USE_CONVERTER)
        for (block, prefix, part), found in separate.items():
            stacked = self._stacked(found, experts, f"{prefix}experts.{{}}.{part}.weight")
            yield f"{block}.ffn_{_PARTS[part]}_exps.weight", stacked

    def _is_mxfp4_scale(self, key: str) -> bool:
        return key.endswith("_scales") and f"{key.removesuffix('_scales')}_blocks" in self._tensors

    def _check_floats(self, tensor: Stored) -> None:
        if tensor.dtype not in _FLOAT_DTYPES:
            cause = f"{tensor.key} is stored as {tensor.dtype}, and only floats can be packed"
            raise ModelError(self._checkpoint, cause, "Use the unquantised checkpoint")

    def _stacked(self, found: dict[int, Stored], experts: int, key_pattern: str) -> Weight:
        if missing := set(range(experts)) - set(found):
            raise self._damaged(f"{key_pattern.format(min(missing))} is missing")
        if len(found) > experts:
            raise self._damaged(f"it has {found[max(found)].key}, but only {experts} experts")
        first = found[0]
        for tensor in found.values():
            if tensor.shape != first.shape:
                shapes = f"{tensor.key} has shape {tensor.shape}, and {first.key} {first.shape}"
                raise self._damaged(shapes)
        parts = [Part(tensor.key, tensor.read) for _, tensor in sorted(found.items())]
        return Weight((experts, *first.shape), parts)

    def _mxfp4_scales(self, blocks: Stored) -> Stored:
        key = f"{blocks.key.removesuffix('_blocks')}_scales"
        if key not in self._tensors:
            raise self._damaged(f"{key} is missing")
        scales = self._tensors[key]
        if blocks.shape != (*scales.shape[:3], 16) or {blocks.dtype, scales.dtype} != {"U8"}:
            raise self._damaged(f"{blocks.key} and {key} are not MXFP4 blocks and their scales")
        return scales

    def _converted(self, name: str, tensor: Stored) -> Iterator[tuple[str, Weight]]:
        """Rows are outputs, and gate and up come apart."""
        shape, is_stack = tensor.shape, "_exps" in name
        read: Callable[[int | None], Floats] = tensor.read
        if tensor.key.endswith("_blocks"):
            read = partial(_decode_mxfp4, tensor, self._mxfp4_scales(tensor))
            shape = (*shape[:2], 32 * shape[2])
        else:
            self._check_floats(tensor)
        if len(shape) != is_stack + 1 + name.endswith(".weight"):
            raise self._damaged(f"{tensor.key} has the wrong number of dimensions, {shape}")
        transposed = tensor.key.endswith("_proj") and self._model_type in ("gpt_oss", "llama4")
        if transposed:
            shape = (shape[0], shape[2], shape[1])
        rows = shape[is_stack]
        halves = {name: slice(None)}
        if "gate_up" in name:
            gate, up = slice(rows // 2), slice(rows // 2, None)
            if self._model_type == "gpt_oss":
                gate, up = slice(0, None, 2), slice(1, None, 2)
            halves = {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}

        def read_rows(expert: int | None, chosen: slice) -> Floats:
            values = read(expert)
            return (values.T if transposed else values)[chosen]

        experts = range(shape[0]) if is_stack else [None]
        for half, chosen in halves.items():
            half_shape = (*shape[:is_stack], len(range(rows)[chosen]), *shape[is_stack + 1 :])
            parts = [Part(tensor.key, partial(read_rows, expert, chosen)) for expert in experts]
            yield half, Weight(half_shape, parts)


def _decode_mxfp4(blocks: Stored, scales: Stored, expert: int | None) -> Floats:
    """A checkpoint has neighbouring weights in one byte, unlike a GGUF."""
    pairs = blocks.read(expert).astype(np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1, 32)
    exponents = scales.read(expert).astype(np.int32)[..., None]
    values = np.array(codebooks.values("MXFP4"), np.float32)[codes]
    with np.errstate(over="ignore"):
        values = np.where(exponents == 255, np.nan, np.ldexp(values, exponents - 128))
    return np.asarray(values.reshape(len(pairs), -1))
