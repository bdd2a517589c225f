"""From one block's tensors and keys to a MoeLayer. What is not understood is refused."""

import math
from collections import defaultdict
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from moe_cpu.arrays import Floats
from moe_cpu.arrays.float_mode import in_default_mode
from moe_cpu.engine import ExpertPool
from moe_cpu.errors import ModelError
from moe_cpu.files.contents import Contents
from moe_cpu.files.shards import missing_shard
from moe_cpu.files.tensors import UnusableTensor, stack
from moe_cpu.layers.experts import Activation, Experts
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.layers.norm import RmsNorm
from moe_cpu.layers.parts import GroupedExperts, Latent
from moe_cpu.layers.projection import Projection
from moe_cpu.layers.routing import GATINGS, Router
from moe_cpu.models import roles
from moe_cpu.models.architectures import Architecture
from moe_cpu.models.spellings import OVERRIDE, Dialect
from moe_cpu.weights.tensor import Tensor

CONVERT_AGAIN = "Download or convert the model again"
USE_EXPERTS = "Call layer.experts(x, ids, weights) with your own routing"
DECLARE_OUTSIDE = (
    "If it is no part of the experts, say so with "
    "load(path, architecture=moe_cpu.Architecture(..., outside=({!r},)))"
)

# How the names of some experts' tensors end: routed, shared, grouped, or a dense network's.
type Kind = Literal["_exps", "_shexp", "_chexps", ""]


def _alternate_rows(fused: Projection) -> tuple[Projection, Projection]:
    """The even rows and the odd rows, as views."""
    weight = fused.weight
    if len(weight.shape) != 3 or weight.shape[1] % 2:
        raise ValueError(f"the rows of {weight.name} {weight.shape} are not pairs")
    bias = None if fused.bias is None else np.reshape(fused.bias, weight.shape[:2])
    even, odd = (
        Projection(weight[:, first::2], None if bias is None else bias[:, first::2], fused.scale)
        for first in (0, 1)
    )
    return even, odd


class BlockReader:
    """Takes tensors out of `unread` as it uses them. Tensors and keys go by their usual names."""

    def __init__(self, contents: Contents, row: Architecture, dialect: Dialect, index: int) -> None:
        self.path, self.architecture = contents.paths[0], contents.architecture
        self.row, self.dialect, self.index = row, dialect, index
        self.missing = contents.missing_shards
        self.in_any_block = dialect.usual_names(dict.fromkeys(contents.names_in_blocks))
        self.block = dialect.usual_names(contents.blocks.get(index, {}))
        self.unread = {
            name: tensor
            for name, tensor in self.block.items()
            if not (name in row.outside or roles.OUTSIDE_LAYER.fullmatch(name))
            and not (row.dense == "outside" and roles.DENSE.fullmatch(name))
        }

    def layer(self, pool: ExpertPool) -> MoeLayer:
        """Raises ModelError if even the routed experts cannot run."""
        try:
            self.stack_separate_experts()
            experts = self.experts("_exps", pool)
            for name, tensor in self.unread.items():
                if not roles.OUTSIDE_EXPERTS.fullmatch(name):
                    raise self.unexplained(tensor, DECLARE_OUTSIDE.format(name))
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
        latent = self.latent()
        entry = latent.down.weight if latent else experts.up.weight
        declared = {"embedding_length": (entry, entry.shape[-1])}
        if self.row.same_count_in_every_layer:
            declared["expert_count"] = experts.up.weight, experts.count
        for key, (tensor, size) in declared.items():
            if self.number(key, size) != size:
                raise ValueError(f"{key} is {self.number(key)}, but {tensor} has {size}")
        router = self.router()
        shared = self.shared_expert(experts.pool)
        grouped = self.grouped_experts(experts, router) if self.row.has_grouped_experts else None
        gate = None
        if shared and self.row.shared == "gated":
            vector = self.tensor("ffn_gate_inp_shexp.weight")
            gate = Projection(vector[None] if len(vector.shape) == 1 else vector)
        for tensor in self.unread.values():
            raise self.unexplained(tensor, USE_EXPERTS)
        scale = self.row.scale_with_shared if shared else 1.0
        return MoeLayer(experts, router, shared, gate, latent=latent, grouped=grouped, scale=scale)

    def error(self, cause: str, remedy: str = CONVERT_AGAIN) -> ModelError:
        return ModelError(self.path, f"block {self.index} ({self.architecture}) {cause}", remedy)

    def unexplained(self, tensor: Tensor, remedy: str) -> ModelError:
        return self.error(f"has {tensor.name}, whose part in it is not implemented", remedy)

    def stack_separate_experts(self) -> None:
        """Where each expert has tensors of its own, makes the usual stacks of them."""
        counts: dict[tuple[str, str], int] = defaultdict(int)
        for match in filter(None, map(roles.OF_ONE_EXPERT.fullmatch, self.unread)):
            counts[match[1], match[3]] += 1
        for (part, suffix), found in counts.items():
            name = f"ffn_{part}_exps.{suffix}"
            if name not in self.unread:
                ids = range(max(found, self.count("expert_count", 0)))
                tensors = [self.tensor(f"ffn_{part}.{expert}.{suffix}") for expert in ids]
                self.unread[name] = stack(tensors, f"blk.{self.index}.ffn_{part}.*.{suffix}")

    def number(self, key: str, default: float | None = None) -> Any:
        """The key's value, or this block's entry where it is a list."""
        name, value = self.dialect.lookup(key)
        value = default if value is None else value
        if value is None:
            raise self.error(f"needs the key {name}, which is missing")
        if isinstance(value, list) and self.index < len(value):
            value = value[self.index]
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise self.error(f"needs a number in {name}, not {value!r}")
        return value

    def setting(self, name: str, key: str, default: float) -> Any:
        """Where the architecture fixes it, only an override, as `moe-cpu pack` writes, counts."""
        return self.number(key if name in self.row.reads else OVERRIDE + key, default)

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

    def gate_and_up(self, kind: Kind) -> tuple[Projection | None, Projection]:
        if not self.row.has_gate:
            return None, self.projection(f"ffn_up{kind}")
        if f"ffn_gate_up{kind}.weight" not in self.unread:
            return self.projection(f"ffn_gate{kind}"), self.projection(f"ffn_up{kind}")
        fused = self.projection(f"ffn_gate_up{kind}")
        return _alternate_rows(fused) if self.dialect.alternates else fused.halves()

    def activation(self, kind: Kind) -> Activation:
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
        if kind in ("_shexp", ""):
            inherited = limit if name == "swiglu_clamp_before" else 0
            limit = self.number("swiglu_clamp_shexp", inherited) if self.row.clamps_shared else 0
        return Activation(name, limit) if limit > 1e-6 else Activation()

    def experts(self, kind: Kind, pool: ExpertPool) -> Experts:
        norm = None
        if self.row.normalizes_outputs and kind == "_exps":
            weight = self.floats("ffn_post_exp_norm.weight", required=True)
            norm = RmsNorm(weight, self.number("post_norm_epsilon"), weight_first=True)
        return Experts(
            *self.gate_and_up(kind),
            self.projection(f"ffn_down{kind}"),
            activation=self.activation(kind),
            weights_input=self.row.weights_input and kind == "_exps",
            output_norm=norm,
            pool=pool,
        )

    def norm(self, weight: Floats | None) -> RmsNorm:
        return RmsNorm(weight, self.number("attention.layer_norm_rms_epsilon"))

    def latent(self) -> Latent | None:
        stems = "ffn_latent_down", "ffn_latent_up"
        if self.row.latent == "none" or not (
            self.row.latent == "required"
            or self.count("moe_latent_size", 0)
            or any(self.expects(f"{stem}.weight") for stem in stems)
        ):
            return None
        down, up = map(self.projection, stems)
        weights = (  # a model that normalises its experts' outputs also normalises their input
            self.floats("ffn_pre_exp_norm.weight", required=self.row.normalizes_outputs),
            self.floats("ffn_routed_norm.weight"),
        )
        return Latent(down, up, *(None if w is None else self.norm(w) for w in weights))

    def grouped_experts(self, routed: Experts, router: Router) -> GroupedExperts:
        if router.groups > 1:
            cause = "has both expert_group_count and grouped experts, which is not implemented"
            raise self.error(cause, USE_EXPERTS)
        experts, size = self.experts("_chexps", routed.pool), self.count("experts_per_group")
        if size * experts.count != routed.count:
            raise ValueError(f"experts_per_group is {size}, but {experts} follow {routed}")
        return GroupedExperts(experts, self.number("expert_group_scale"))

    def shared_expert(self, pool: ExpertPool) -> Experts | None:
        if self.row.dense == "shared" and self.expects("ffn_down.weight"):
            return self.experts("", pool)
        return self.experts("_shexp", pool) if self.has_shared_expert() else None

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
            return default
        if not 1 <= code <= len(GATINGS):
            raise self.error(f"needs an expert_gating_func from 1 to 4, not {code or 'none'}")
        return GATINGS[code - 1]

    def groups(self) -> tuple[int, int]:
        """How many groups the experts form, and how many of them a token uses."""
        count = self.count("expert_group_count", 1) if self.row.uses_groups else 1
        return count, self.count("expert_group_used_count", 0)

    def token_table(self) -> NDArray[np.int32] | None:
        name = "ffn_gate_tid2eid.weight"
        if not self.row.has_token_table:
            return None
        if self.index >= self.count("hash_layer_count", (self.index + 1) * self.expects(name)):
            return None
        table = self.tensor(name)
        if not isinstance(table, UnusableTensor) or table.type != "I32" or table.stored is None:
            raise self.error(f"needs I32 in {table.name}, not {table.type}")
        # As a tensor of four-byte values, so that its size and its file are checked.
        return Tensor(table.stored, "F32", table.shape).packed.view("<i4")

    def router_norm(self, hidden: int) -> RmsNorm | None:
        if self.row.router_norm != "scaled":
            return self.norm(None) if self.row.router_norm == "plain" else None
        scale = self.tensor("ffn_gate_inp.scale").dequantize()
        return self.norm(in_default_mode(lambda: scale / np.sqrt(np.float32(hidden))))

    def router(self) -> Router:
        row, table = self.row, self.token_table()
        selection_bias = None
        if row.selection_bias != "none":
            selects = table is None
            required = selects and row.selection_bias == "required"
            if selects or "exp_probs_b.bias" in self.unread:
                selection_bias = self.floats("exp_probs_b.bias", required, likely=True)
        weight, top_k = self.tensor("ffn_gate_inp.weight"), self.count("expert_used_count")
        normalize = bool(self.setting("normalize", "expert_weights_norm", row.normalize))
        return Router(
            Projection(weight, self.floats("ffn_gate_inp.bias", row.has_biases)),
            top_k,
            self.gating(),
            normalize and (top_k > 1 or row.normalizes_top_1),
            self.setting("scale", "expert_weights_scale", 1.0) or 1.0,
            selection_bias,
            row.selects_on_logits,
            *self.groups(),
            row.least_sum,
            separate_input=row.router_input,
            input_norm=self.router_norm(weight.shape[-1]),
            token_table=table,
            media_bias=self.floats("exp_probs_b_vl.bias") if row.has_media_bias else None,
        )
