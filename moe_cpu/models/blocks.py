"""From one block's tensors and keys to a MoeLayer. What is not understood is refused."""

import math
import re
from typing import Any

from moe_cpu.engine import ExpertPool
from moe_cpu.errors import ModelError
from moe_cpu.files.contents import Contents
from moe_cpu.files.shards import missing_shard
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import GATINGS, Router
from moe_cpu.layers.windows import Floats
from moe_cpu.models.architectures import Architecture
from moe_cpu.weights.tensor import Tensor

CONVERT_AGAIN = "Download or convert the model again"
USE_EXPERTS = "Call layer.experts(x, ids, weights) with your own routing"
# Tensors of a block that are no part of the MoE computation, though their names say so.
_OUTSIDE = re.compile(r"ffn_(\w+_)?norm(_\w+)?\.\w+|.*\.input_scale")


class BlockReader:
    """Takes tensors out of `unread` as it uses them."""

    def __init__(self, contents: Contents, row: Architecture, index: int) -> None:
        self.path, self.metadata = contents.paths[0], contents.metadata
        self.architecture, self.row, self.index = contents.architecture, row, index
        self.missing, self.in_any_block = contents.missing_shards, contents.names_in_blocks
        self.unread = dict(contents.blocks.get(index, {}))

    def layer(self, pool: ExpertPool) -> MoeLayer:
        """Raises ModelError if even the routed experts cannot run."""
        try:
            experts = self.experts("exps", pool)
            self.refuse_unread(r"ffn_(gate|up|down|gate_up)_exps\..*", CONVERT_AGAIN)
            try:
                return self.whole_layer(experts)
            except ModelError as refusal:
                return MoeLayer(experts, ModelError(*refusal.args))
        except ModelError:
            raise
        except ValueError as error:
            raise self.error(f"has inconsistent shapes or keys: {error}") from error

    def whole_layer(self, experts: Experts) -> MoeLayer:
        if self.row.experts_only:
            raise self.error(f"cannot be run from x alone: {self.row.experts_only}", USE_EXPERTS)
        if any(name.startswith(("ffn_latent_", "ffn_routed_")) for name in self.unread):
            raise self.error("runs its experts between latent projections", USE_EXPERTS)
        declared = {"embedding_length": experts.hidden}
        if self.row.same_count_in_every_layer:
            declared["expert_count"] = experts.count
        for key, size in declared.items():
            if self.number(key, size) != size:
                raise ValueError(f"{key} is {self.number(key)}, but {experts.up.weight} has {size}")
        router = self.router()
        shared = self.experts("shexp", experts.pool) if self.has_shared_expert() else None
        gate = None
        if shared and self.row.shared == "gated":
            vector = self.tensor("ffn_gate_inp_shexp.weight")
            gate = Projection(vector[None] if len(vector.shape) == 1 else vector)
        self.refuse_unread(r"(ffn_|exp_probs_b).*", USE_EXPERTS)
        return MoeLayer(experts, router, shared, gate)

    def error(self, cause: str, remedy: str = CONVERT_AGAIN) -> ModelError:
        return ModelError(self.path, f"block {self.index} ({self.architecture}) {cause}", remedy)

    def refuse_unread(self, pattern: str, remedy: str) -> None:
        for name, tensor in self.unread.items():
            if re.fullmatch(pattern, name) and not _OUTSIDE.fullmatch(name):
                raise self.error(f"has {tensor.name}, whose part in it is not implemented", remedy)

    def number(self, key: str, default: float | None = None, owner: str = "") -> Any:
        """The key's value, or this block's entry where it is a list."""
        name = f"{owner or self.architecture}.{key}"
        value = self.metadata.get(name, default)
        if value is None:
            raise self.error(f"needs the key {name}, which is missing")
        if isinstance(value, list) and self.index < len(value):
            value = value[self.index]
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise self.error(f"needs a number in {name}, not {value!r}")
        return value

    def setting(self, name: str, key: str, default: float) -> Any:
        """Where the architecture fixes it, only a key that `moe-cpu pack` wrote can change it."""
        return self.number(key, default, "" if name in self.row.reads else "moe_cpu")

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value) or value < 0:
            raise ValueError(f"{key} is {value}")
        return int(value)

    def tensor(self, name: str) -> Tensor:
        if name in self.unread:
            return self.unread.pop(name)
        if self.missing:
            raise missing_shard(self.missing, f"blk.{self.index}.{name}")
        raise self.error(f"needs the tensor blk.{self.index}.{name}, which is missing")

    def expects(self, name: str, likely: bool = False) -> bool:
        """Whether an optional tensor is here, or could be in a missing shard."""
        return name in self.unread or (bool(self.missing) and (likely or name in self.in_any_block))

    def floats(self, name: str, required: bool = False, likely: bool = False) -> Floats | None:
        return self.tensor(name).dequantize() if required or self.expects(name, likely) else None

    def projection(self, stem: str) -> Projection:
        weight = self.tensor(f"{stem}.weight")
        return Projection(
            weight,
            self.floats(f"{stem}.bias", required=self.row.has_biases),
            self.floats(f"{stem}.scale", likely=weight.type == "NVFP4"),
        )

    def gate_and_up(self, kind: str) -> tuple[Projection | None, Projection, bool]:
        """The last item tells whether the file stores them fused."""
        if not self.row.has_gate:
            return None, self.projection(f"ffn_up_{kind}"), False
        if f"ffn_gate_up_{kind}.weight" in self.unread:
            fused = self.projection(f"ffn_gate_up_{kind}")
        elif kind == "shexp" and self.architecture == "granite_swa":
            fused = self.projection("ffn_up_shexp")
        else:
            return self.projection(f"ffn_gate_{kind}"), self.projection(f"ffn_up_{kind}"), False
        return *fused.halves(), True

    def activation(self, kind: str, fused: bool) -> Activation:
        name = self.row.activation
        if name == "situ":
            limits = (
                self.number("activation.situ_beta"),
                self.number("activation.situ_linear_beta", 0),
            )
            return Activation(name, *limits)
        if not name.startswith("swiglu_clamp"):
            return Activation(name)
        limit = self.number("swiglu_clamp_exp", 0)
        if kind == "shexp":
            inherited = limit if name == "swiglu_clamp_before" else 0
            limit = self.number("swiglu_clamp_shexp", inherited) if self.row.clamps_shared else 0
        return Activation(name, limit) if limit > 1e-6 and not fused else Activation()

    def experts(self, kind: str, pool: ExpertPool) -> Experts:
        gate, up, fused = self.gate_and_up(kind)
        return Experts(
            gate,
            up,
            self.projection(f"ffn_down_{kind}"),
            activation=self.activation(kind, fused),
            weights_input=self.row.weights_input and kind == "exps",
            pool=pool,
        )

    def has_shared_expert(self) -> bool:
        if self.row.shared == "none":
            return False
        declared = self.number("expert_shared_count", -1)
        if any("_shexp" in name for name in self.unread) or self.expects("ffn_down_shexp.weight"):
            return True
        if self.row.shared == "optional" and declared < 0:
            return bool(self.number("expert_shared_feed_forward_length", 0))
        return bool(declared)

    def gating(self) -> str:
        default = self.row.gating
        code = self.count("expert_gating_func", 0) if "gating" in self.row.reads else 0
        if code == 0 and default is not None:
            return "sigmoid" if self.is_glm_lite() else default
        if not 1 <= code <= len(GATINGS):
            raise self.error(f"needs an expert_gating_func from 1 to 4, not {code or 'none'}")
        return GATINGS[code - 1]

    def is_glm_lite(self) -> bool:
        """Early GLM-4.7-Flash files have no gating key, and llama.cpp knows them by their size."""
        return (
            self.architecture in ("deepseek2", "mistral4")
            and self.number("block_count", 0) - self.number("nextn_predict_layers", 0) in (47, 48)
            and self.number("vocab_size", self.metadata.get("tokenizer.vocab_size", 0)) == 154880
        )

    def router(self) -> Router:
        row = self.row
        selection_bias = None
        if row.selection_bias != "none":
            name = "exp_probs_b" if "exp_probs_b" in self.unread else "exp_probs_b.bias"
            selection_bias = self.floats(name, row.selection_bias == "required", likely=True)
        return Router(
            Projection(
                self.tensor("ffn_gate_inp.weight"), self.floats("ffn_gate_inp.bias", row.has_biases)
            ),
            self.count("expert_used_count"),
            self.gating(),
            bool(self.setting("normalize", "expert_weights_norm", row.normalize)),
            self.setting("scale", "expert_weights_scale", 1.0) or 1.0,
            selection_bias,
            row.selects_on_logits,
            self.count("expert_group_count", 1) if row.uses_groups else 1,
            self.count("expert_group_used_count", 0),
            row.least_sum,
        )
