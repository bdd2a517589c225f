"""What each GGUF architecture's MoE block computes. A new architecture is one row."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, get_args

from moe_cpu.engine.builder import ACTIVATION_KINDS
from moe_cpu.layers.routing import GATINGS

type Presence = Literal["none", "optional", "required"]
type Shared = Literal["none", "optional", "required", "gated"]
type RouterNorm = Literal["none", "plain", "scaled"]
type Dense = Literal["none", "shared", "outside"]
_ALL = ("gating", "normalize", "scale")


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Mixtral and Qwen3-MoE.

    `reads` names the settings that the file's keys decide, out of "gating", "normalize" and
    "scale". The field of that name is then the default, and a `gating` of None makes the key
    required. Keys of other settings are ignored, as llama.cpp ignores them.
    """

    gating: str | None = "softmax"
    normalize: bool = True
    reads: tuple[str, ...] = ()
    selection_bias: Presence = "none"
    selects_on_logits: bool = False
    uses_groups: bool = True
    least_sum: float = 2.0**-14
    # The clamped forms take their limits from the file, and are plain SwiGLU without any.
    activation: str = "swiglu"
    has_gate: bool = True
    has_biases: bool = False
    weights_input: bool = False
    shared: Shared = "none"
    clamps_shared: bool = True
    same_count_in_every_layer: bool = True
    # Why `layer(x)` cannot be computed from x, where only `layer.experts` can run.
    experts_only: str = ""
    # Tensors of a block, named without "blk.N.", that are no part of its MoE computation. Those
    # of the known architectures need not be listed.
    outside: tuple[str, ...] = ()
    # What the caller passes as `router_input`, where the router does not read x.
    router_input: str = ""
    # An RMS norm of the router's input. "scaled" weighs it by ffn_gate_inp.scale / sqrt(hidden).
    router_norm: RouterNorm = "none"
    normalizes_top_1: bool = True  # whether `normalize` applies to a token that uses one expert
    has_token_table: bool = False  # in the first hash_layer_count blocks
    has_media_bias: bool = False
    # Projections around the routed experts, with whichever norms the file has for them.
    latent: Presence = "none"
    normalizes_outputs: bool = False  # of each expert
    has_grouped_experts: bool = False
    # A dense network in an MoE block is a shared expert, or has an input of its own.
    dense: Dense = "none"
    scale_with_shared: float = 1.0  # of the output, in a block that has a shared expert

    def __post_init__(self) -> None:
        if isinstance(self.outside, str):
            raise TypeError(f"outside is a tuple of names, such as ({self.outside!r},)")
        choices: list[tuple[object, Collection[object]]] = [
            (self.gating, (*GATINGS, None)),
            (self.activation, tuple(ACTIVATION_KINDS)),
            (self.selection_bias, get_args(Presence.__value__)),
            (self.latent, get_args(Presence.__value__)),
            (self.router_norm, get_args(RouterNorm.__value__)),
            (self.dense, get_args(Dense.__value__)),
            (self.shared, get_args(Shared.__value__)),
            *((setting, _ALL) for setting in self.reads),
        ]
        for value, allowed in choices:
            if value not in allowed:
                raise ValueError(f"{value!r} is not one of {allowed}")


_MIXTRAL = Architecture()
_UNNORMALIZED = Architecture(normalize=False)
_QWEN_NEXT = Architecture(shared="gated")
_GRANITE = Architecture(shared="optional")
_DEEPSEEK = Architecture(None, False, _ALL, selection_bias="optional", shared="required")
_DEEPSEEK2 = replace(_DEEPSEEK, gating="softmax")
_GLM = replace(_DEEPSEEK, gating="sigmoid")
_BIASED = replace(_DEEPSEEK, selection_bias="required")
_BIASED_GLM = replace(_GLM, selection_bias="required")
_MINIMAX = Architecture(None, reads=("gating",), selection_bias="required")
_KIMI_K3 = replace(_BIASED, activation="situ", shared="optional", latent="optional")
_DEEPSEEK4 = replace(_BIASED, activation="swiglu_clamp_before", has_media_bias=True)
_INKLING = Architecture("sigmoid", True, ("scale",), "optional", least_sum=1e-20, activation="situ")
_STEP = replace(_GLM, activation="swiglu_clamp_after", shared="optional")

_ROWS = {
    "afmoe": replace(_BIASED_GLM, shared="optional"),
    "arctic": Architecture(dense="outside"),
    "bailingmoe": Architecture(normalize=False, reads=("normalize", "scale"), shared="required"),
    "bailingmoe2": _DEEPSEEK,
    "bailingmoe3": replace(_BIASED, activation="swiglu_clamp_after"),
    "beam": replace(_BIASED_GLM, shared="none"),
    "clover_moe": _QWEN_NEXT,
    "cohere2moe": Architecture("sigmoid", False, _ALL, shared="optional", scale_with_shared=0.5),
    "dbrx": _MIXTRAL,
    "deepseek": Architecture(normalize=False, reads=("scale",), shared="required"),
    "deepseek2": _DEEPSEEK2,
    "deepseek2-ocr": _DEEPSEEK2,
    "deepseek32": _DEEPSEEK,
    "deepseek4": replace(_DEEPSEEK4, has_token_table=True),
    "deepseek41": replace(_DEEPSEEK4, least_sum=1e-20, normalizes_top_1=False),
    "dflash": replace(_BIASED, activation="swiglu_clamp_before"),
    "dots1": _DEEPSEEK,
    "dots3note": _BIASED,
    "ernie4_5-moe": Architecture(selection_bias="optional", shared="optional"),
    "exaone-moe": _DEEPSEEK,
    "flint": _DEEPSEEK,
    "gemma4": Architecture(
        activation="geglu",
        router_input="the residual stream after attention, before any norm",
        router_norm="scaled",
        dense="outside",
    ),
    "glm-dsa": _GLM,
    "glm4moe": _BIASED_GLM,
    "glm5-next": replace(_BIASED_GLM, activation="swiglu_clamp_before"),
    "gpt-oss": Architecture("softmax_of_chosen", False, activation="swiglu_oai", has_biases=True),
    "granite": _GRANITE,
    "granite_swa": _GRANITE,
    "granitehybrid": _GRANITE,
    "granitemoe": _GRANITE,
    "grok": Architecture(activation="geglu", dense="shared", scale_with_shared=0.5**0.5),
    "grovemoe": Architecture(selects_on_logits=True, has_grouped_experts=True),
    "hunyuan-moe": Architecture(shared="required"),
    "hy_v3": _GLM,
    "hy_v4": replace(_DEEPSEEK, activation="swiglu_clamp_before", clamps_shared=False),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "jamba": _UNNORMALIZED,
    "k2-horizon": replace(_GLM, shared="optional"),
    "kimi-k3": _KIMI_K3,
    "kimi-k31": _KIMI_K3,
    "kimi-linear": replace(_BIASED, normalize=True, reads=("gating", "scale")),
    "kolibri1": replace(
        _BIASED, reads=("gating", "normalize"), selects_on_logits=True, uses_groups=False
    ),
    "laguna": _BIASED_GLM,
    "lfm2moe": _MINIMAX,
    "llada-moe": _UNNORMALIZED,
    "llama": _MIXTRAL,
    "llama-embed": _MIXTRAL,
    "llama4": Architecture(
        "sigmoid", False, selects_on_logits=True, weights_input=True, shared="required"
    ),
    "maion-coder": Architecture(latent="required"),
    "maple": Architecture(activation="swiglu_clamp_before"),
    "mellum": Architecture(reads=("gating", "normalize")),
    "metis16": Architecture(experts_only="its router also reads the state of earlier layers"),
    "mimo2": Architecture("sigmoid", selection_bias="optional"),
    "minicpm": _MIXTRAL,
    "minimax-01": _MIXTRAL,
    "minimax-m2": _MINIMAX,
    "minimax-m3": replace(_BIASED, activation="swiglu_oai"),
    "mistral-large4": replace(_DEEPSEEK, selection_bias="none"),
    "mistral3": _MIXTRAL,
    "mistral4": _DEEPSEEK2,
    "muse-spark": replace(_BIASED, shared="none", latent="required", normalizes_outputs=True),
    "nemotron_h_moe": replace(
        _BIASED_GLM,
        reads=("normalize", "scale"),
        activation="relu2",
        has_gate=False,
        same_count_in_every_layer=False,
        latent="optional",
    ),
    "nomic-bert-moe": Architecture(normalize=False, activation="geglu", has_gate=False),
    "olmoe": _UNNORMALIZED,
    "openpangu": _GLM,
    "phimoe": _MIXTRAL,
    "qwen2moe": Architecture(normalize=False, shared="gated"),
    "qwen35moe": _QWEN_NEXT,
    "qwen3moe": _MIXTRAL,
    "qwen3next": _QWEN_NEXT,
    "qwen3vlmoe": _MIXTRAL,
    "qwen4exp": _QWEN_NEXT,
    "rnd1": _MIXTRAL,
    "smallthinker": Architecture(
        None,
        reads=("gating",),
        activation="reglu",
        router_input="the residual stream before attention, before any norm",
    ),
    "step35": _STEP,
    "step5": _STEP,
    "xing4_0": _DEEPSEEK2,
    "zaya1": Architecture(experts_only="its router also reads the state of the layer before"),
    "zonos3": Architecture(
        "softmax_of_chosen",
        False,
        selection_bias="required",
        router_norm="plain",
        latent="required",
    ),
}
ARCHITECTURES: frozendict[str, Architecture] = frozendict(_ROWS)
