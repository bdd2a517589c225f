"""Gives a transformers model on the meta device the weights of a GGUF file.

Matrices become packed modules, which read the mapped file. Vectors and routers become parameters.
"""

import copy
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from moe_cpu.errors import ModelError
from moe_cpu.integrations.torch import PackedEmbedding, PackedLinear
from moe_cpu.integrations.torch.matrix import PackedMatrix, dequantize, sharing_input
from moe_cpu.integrations.transformers.config import CONVERT_AGAIN, Description
from moe_cpu.integrations.transformers.fit import replace_experts
from moe_cpu.integrations.transformers.latent import KeysAndValues
from moe_cpu.integrations.transformers.layout import FUSED, Layout
from moe_cpu.layers.projection import Projection
from moe_cpu.weights.tensor import Tensor

# Linear layers of one module that read the same input.
_SHARING_INPUT = (
    ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("key_proj", "value_proj"),
)
_SHARED_EXPERT = re.compile(
    r"model\.layers\.(\d+)\.(?:mlp\.shared_experts?|shared_mlp)(\.\w+|_gate)"
)
_SHARED_PARTS = frozendict(
    {
        ".gate_proj": ("gate",),
        ".up_proj": ("up",),
        ".down_proj": ("down",),
        ".input_linear": ("gate", "up"),
        ".output_linear": ("down",),
    }
)
_ROUTER = re.compile(
    r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\."
    r"(?:(?:gate|router)\.)?(weight|bias|e_score_correction_bias)"
)
_NGRAM_KEYS = frozendict(
    layer_multipliers="ple.layer_multipliers",
    ngram_heads_offsets="ple.head_offsets",
    ngram_heads_vocab_sizes="ple.head_vocab_sizes",
)
# Scales for hosts that quantise activations or their cache to FP8.
_NOT_NEEDED = re.compile(r".*\.(input|k|v)_scale")


class WeightLoader:
    """Every weight of the model comes from the file, and every tensor of the file is used."""

    def __init__(self, model: Any, description: Description, dtype: torch.dtype) -> None:
        self._model, self._description, self._dtype = model, description, dtype
        self._file, self._layers = description.file, description.layers
        self._pool = description.first.experts.pool
        self._layout = Layout(self._file.architecture, model.config)
        self._tensors = dict(self._file.tensors)
        self._used = {t.name for index in self._layers for t in self._file.moe_tensors(index)}

    def load(self) -> None:
        model = self._model
        replace_experts(model, self._file)
        linears = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
        self._separate_fused({self._layout.stem(n): m.out_features for n, m in linears.items()})
        for name, linear in linears.items():
            packed = self._linear(name, linear)
            packed.bias = linear.bias
            model.set_submodule(name, packed)
        for name, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Embedding):
                model.set_submodule(name, self._embedding(name, module))
        self._share_inputs()
        small = {key: self._small(key, empty) for key, empty in model.state_dict().items()}
        model.load_state_dict(small, assign=True)
        self._check_all_used()
        # Its frequencies are computed and not stored.
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(self._file.path, cause, CONVERT_AGAIN)

    def _check_shape(self, name: str, shape: tuple[int, ...], expected: Any) -> None:
        if shape != tuple(expected):
            cause = f"{name} gives the shape {shape}, and the config needs {tuple(expected)}"
            raise self._damaged(cause)

    def _take(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._description.shape(name)  # raises, and names a missing shard
        self._used.add(name)
        return self._tensors[name]

    def _projection(self, stem: str) -> Projection:
        weight, scale = self._take(f"{stem}.weight"), None
        if f"{stem}.scale" in self._tensors:
            scale = self._take(f"{stem}.scale").dequantize().ravel()
            if scale.size != 1:
                raise self._description.refusal(f"{stem}.scale is not one scale for the matrix")
        return Projection(weight, scale=scale)

    def _separate_fused(self, heights: dict[str | None, int]) -> None:
        """Adds views of each fused tensor's rows, under the names that they have when apart."""
        for name, tensor in list(self._tensors.items()):
            match = re.fullmatch(r"(blk\.\d+\.)(\w+)\.(weight|bias|scale)", name)
            stems = [match[1] + part for part in FUSED.get(match[2], ())] if match else []
            if not match or not stems or not all(stem in heights for stem in stems):
                continue
            self._used.add(name)
            if match[3] == "scale":
                self._tensors |= {f"{stem}.scale": tensor for stem in stems}
                continue
            ends = np.cumsum([heights[stem] for stem in stems]).tolist()
            self._check_shape(name, tensor.shape[:1], ends[-1:])
            for stem, end in zip(stems, ends, strict=True):
                start = end - heights[stem]
                if len(tensor.shape) == 1:
                    part = Tensor(tensor.dequantize()[start:end], "F32", (end - start,), name)
                else:
                    part = tensor[start:end]
                self._tensors[f"{stem}.{match[3]}"] = part

    def _linear(self, name: str, linear: torch.nn.Linear) -> PackedLinear:
        layout, count = self._layout, linear.out_features
        stem, split = layout.stem(name), layout.split_stems(name)
        row_order = layout.rows
        if match := _SHARED_EXPERT.fullmatch(name):
            parts = self._shared_expert(int(match[1]), match[2])
        elif split and f"{split[0]}.weight" in self._tensors:
            parts = [self._projection(part) for part in split]
            row_order = layout.rows_of_split
            if name.endswith("kv_b_proj"):
                return self._keys_and_values(*parts)
        elif name == "lm_head" and self._model.config.tie_word_embeddings:
            parts = [self._projection("token_embd")]
        else:
            parts = [self._projection(stem or (split or [name])[0])]
        for part in parts:
            self._check_shape(part.weight.name, part.weight.shape[1:], linear.weight.shape[1:])
        shape = sum(part.weight.shape[0] for part in parts), linear.in_features
        self._check_shape(parts[0].weight.name, shape, linear.weight.shape)
        matrix = PackedMatrix(parts, row_order(name, count), layout.columns(name), self._pool)
        return PackedLinear(matrix, dtype=self._dtype)

    def _shared_expert(self, index: int, suffix: str) -> list[Projection]:
        layer: Any = self._layers[index]
        if layer.shared is None:
            raise self._description.refusal(f"block {index} has no shared expert")
        if suffix == "_gate":
            return [layer.shared_gate]
        return [getattr(layer.shared, part) for part in _SHARED_PARTS[suffix]]

    def _keys_and_values(self, keys: Projection, values: Projection) -> PackedLinear:
        config = self._model.config
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        shapes = (heads, rank, config.qk_nope_head_dim), (heads, config.v_head_dim, rank)
        for part, shape in zip((keys, values), shapes, strict=True):
            self._check_shape(part.weight.name, part.weight.shape, shape)
        return PackedLinear(KeysAndValues(keys, values), dtype=self._dtype)

    def _embedding(self, name: str, empty: torch.nn.Embedding) -> PackedEmbedding:
        table = self._projection(self._layout.stem(name) or name)
        self._check_shape(table.weight.name, table.weight.shape, empty.weight.shape)
        return PackedEmbedding(table, dtype=self._dtype, padding_idx=empty.padding_idx)

    def _share_inputs(self) -> None:
        groups: dict[tuple[str, int], list[Any]] = defaultdict(list)
        for name, module in self._model.named_modules():
            parent, _, leaf = name.rpartition(".")
            for number, leaves in enumerate(_SHARING_INPUT):
                if leaf in leaves and isinstance(module, PackedLinear):
                    groups[parent, number].append(module)
        for group in groups.values():
            for module, matrix in zip(group, sharing_input([m.matrix for m in group]), strict=True):
                module.matrix = matrix

    def _small(self, key: str, empty: torch.Tensor) -> torch.Tensor:
        owner, _, leaf = key.rpartition(".")
        if match := _ROUTER.fullmatch(key):
            source, values = f"the router of block {match[1]}", self._router_part(*match.groups())
        elif leaf in _NGRAM_KEYS:
            source = _NGRAM_KEYS[leaf]
            values = np.array(self._description.key(source), np.int64)
        else:
            source = self._source_of(key, owner, leaf)
            values = self._take(source).dequantize()
        self._check_shape(source, values.squeeze().shape, empty.squeeze().shape)
        values = self._layout.restored(key, values.reshape(empty.shape))
        return torch.tensor(values, dtype=empty.dtype, device="cpu")

    def _source_of(self, key: str, owner: str, leaf: str) -> str:
        if leaf in ("weight", "bias"):
            return f"{self._layout.stem(owner) or owner}.{leaf}"
        stem = self._layout.stem(key) or key
        return next((n for s in (".weight", ".bias") if (n := stem + s) in self._tensors), stem)

    def _router_part(self, index: str, part: str) -> Any:
        router: Any = self._layers[int(index)].router
        if part == "weight":
            return dequantize(copy.replace(router.logits, bias=None))
        values = router.logits.bias if part == "bias" else router.selection_bias
        return np.zeros(router.logits.weight.shape[0]) if values is None else np.asarray(values)

    def _check_all_used(self) -> None:
        for name in self._file.tensors:
            block = re.match(r"blk\.(\d+)\.", name)
            is_past_decoder = block and int(block[1]) >= self._description.depth
            if not (name in self._used or is_past_decoder or _NOT_NEEDED.fullmatch(name)):
                model_class = type(self._model).__name__
                raise self._description.refusal(f"{model_class} has no place for the tensor {name}")
