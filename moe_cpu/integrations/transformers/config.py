"""A transformers config and generation settings from a GGUF file's keys and tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import get_gguf_config

from moe_cpu.errors import ModelError
from moe_cpu.integrations.parts import refuse_unknown_parts
from moe_cpu.integrations.transformers.tokenizer import end_of_turn_ids
from moe_cpu.layers.layer import MoeLayer
from moe_cpu.models.model import Model

type Settings = dict[str, Any]

CONVERT_AGAIN = "Download or convert the model again"
USE_CHECKPOINT = "Use from_pretrained(checkpoint, experts=this file)"
_REQUIRED = object()
# Keys that change what a model computes and that no config here can hold, with their neutral value.
_NOT_IMPLEMENTED = frozendict(
    {
        "attention.causal": True,
        "attention.rope_pattern": True,
        "rope.scaling.attn_factor": 1,
        "rope.scaling.yarn_ext_factor": 1,
    }
)
_ROTATE_A_PART = ("glm4_moe", "minimax_m2", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text")
_YARN_KEYS = frozendict(
    original_context_length="original_max_position_embeddings",
    yarn_attn_factor="attention_factor",
    yarn_beta_fast="beta_fast",
    yarn_beta_slow="beta_slow",
    yarn_truncate="truncate",
)
_SAMPLING_KEYS = frozendict(
    temp="temperature",
    top_k="top_k",
    top_p="top_p",
    min_p="min_p",
    penalty_repeat="repetition_penalty",
)


def plain(value: Any) -> Any:
    """A key's value in Python's own types, with 1e-6 for the float32 that is nearest to it."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(str(np.float32(value)))
    return value if isinstance(value, bool | str | None) else int(value)


class Description:
    """A file's keys, without the architecture in front, and its decoder's MoE layers."""

    def __init__(self, file: Model) -> None:
        self.file = file
        if "token_embd.weight" not in file.tensors and not file.missing_shards:
            raise self.refusal("it has no token_embd.weight, so it is not a whole model")
        if file.architecture not in _ARCHITECTURES:
            raise self.refusal(
                f"the architecture {file.architecture!r} cannot become a transformers model by "
                f"itself; {', '.join(_ARCHITECTURES)} can"
            )
        # Blocks past these predict further tokens, and transformers leaves them out.
        self.depth: int = self.key("block_count") - self.key("nextn_predict_layers", 0)
        for index in range(self.depth):  # raises for a damaged count, or for a missing shard
            if index not in file.layers:
                self.shape(f"blk.{index}.ffn_down.weight")
        self.layers: dict[int, MoeLayer] = {
            i: file.layers[i] for i in file.layers if i < self.depth
        }
        if not self.layers:
            remedy = "Load a dense model with transformers' own gguf_file="
            raise ModelError(file.path, f"this {file.architecture} model has no MoE layers", remedy)
        for layer in self.layers.values():
            if layer.refusal:
                raise ModelError(*layer.refusal.args)
            try:
                refuse_unknown_parts(layer, "a transformers model")
            except NotImplementedError as error:
                raise self.refusal(str(error)) from None
        self.first: Any = next(iter(self.layers.values()))

    def refusal(self, cause: str) -> ModelError:
        return ModelError(self.file.path, cause, USE_CHECKPOINT)

    def key(self, name: str, default: Any = _REQUIRED) -> Any:
        full_name = f"{self.file.architecture}.{name}"
        if full_name in self.file.metadata:
            value = plain(self.file.metadata[full_name])
            if isinstance(value, str) != name.endswith(".type"):
                raise ModelError(self.file.path, f"{full_name} is {value!r}", CONVERT_AGAIN)
            return value
        if default is _REQUIRED:
            raise ModelError(self.file.path, f"the key {full_name} is missing", CONVERT_AGAIN)
        return default

    def shape(self, tensor: str) -> tuple[int, ...]:
        try:
            return self.file.tensors[tensor].shape
        except KeyError:
            raise ModelError(self.file.path, f"{tensor} is missing", CONVERT_AGAIN) from None

    def in_any_block(self, *names: str) -> bool:
        return any(f"blk.{i}.{n}" in self.file.tensors for i in range(self.depth) for n in names)

    def token_id(self, kind: str) -> int | None:
        """None too for an id outside the vocabulary, which llama.cpp ignores."""
        value = self.file.metadata.get(f"tokenizer.ggml.{kind}_token_id")
        is_valid = isinstance(value, int) and 0 <= value < self.shape("token_embd.weight")[0]
        return int(value) if is_valid else None  # type: ignore[arg-type]


def _rope(model: Description) -> Settings:
    kind = model.key("rope.scaling.type", "linear")
    factor = model.key("rope.scaling.factor", 0) or model.key("rope.scale_linear", 0)
    rope = {"rope_type": "default", "rope_theta": model.key("rope.freq_base", 10000.0)}
    if not rope["rope_theta"] > 0:
        raise ModelError(model.file.path, "its rope.freq_base is not positive", CONVERT_AGAIN)
    if kind not in ("none", "linear", "yarn"):
        raise model.refusal(f"the rope.scaling.type {kind!r} is not implemented")
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = model.key("context_length")
        stated = {new: model.key(f"rope.scaling.{old}", None) for old, new in _YARN_KEYS.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
    return rope


def _common(model: Description) -> Settings:
    """What any of the configs may want. Each takes the settings that it knows."""
    for name, neutral in _NOT_IMPLEMENTED.items():
        if np.any(np.not_equal(model.key(name, neutral), neutral)):
            raise model.refusal(f"{name} is {model.key(name)}, which is not implemented")
    router, experts, shared = model.first.router, model.first.experts, model.first.shared
    heads = model.key("attention.head_count")
    defaults = {
        "attention.head_count_kv": heads,
        "attention.key_length": model.key("embedding_length") // heads,
        "feed_forward_length": experts.width,
        "rope.freq_base": None,
        "vocab_size": None,
    }
    settings = {
        theirs: model.key(ours, defaults.get(ours, _REQUIRED))
        for ours, theirs in GGUF_CONFIG_MAPPING["qwen3_moe"].items()
        if theirs
    }
    dense = [index for index in range(model.depth) if index not in model.layers]
    rotated = model.key("rope.dimension_count", settings["head_dim"]) / settings["head_dim"]
    return settings | {
        "num_hidden_layers": model.depth,
        "vocab_size": model.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in model.file.tensors,
        "rope_parameters": _rope(model)
        | ({"partial_rotary_factor": rotated} if rotated < 1 else {}),
        "attention_bias": model.in_any_block("attn_q.bias", "attn_qkv.bias", "attn_q_a.bias"),
        "mlp_only_layers": dense,
        "first_k_dense_replace": len(dense),
        "num_local_experts": experts.count,
        "n_routed_experts": experts.count,
        "moe_intermediate_size": experts.width,
        "shared_expert_intermediate_size": shared.width if shared else 0,
        "n_shared_experts": shared.width // experts.width if shared else 0,
        "num_experts_per_tok": router.top_k,
        "norm_topk_prob": router.normalize,
        "routed_scaling_factor": plain(float(router.scale)),
        "n_group": max(router.groups, 1),
        "topk_group": router.groups_used if router.groups > 1 else 1,
        "bos_token_id": model.token_id("bos"),
        "eos_token_id": model.token_id("eos"),
        "pad_token_id": model.token_id("padding"),
    }


def _granite(model: Description, common: Settings) -> Settings:
    if not model.key("rope.scaling.finetuned", True):
        raise model.refusal("Granite without rotary embeddings is not implemented")
    return {
        "model_type": "granitemoeshared" if model.first.shared else "granitemoe",
        "shared_intermediate_size": common["shared_expert_intermediate_size"],
        "attention_multiplier": model.key("attention.scale", 0) or common["head_dim"] ** -0.5,
        "embedding_multiplier": model.key("embedding_scale", 0) or 1.0,
        "residual_multiplier": model.key("residual_scale", 0) or 1.0,
        "logits_scaling": model.key("logit_scale"),
    }


def _gpt_oss(model: Description, common: Settings) -> Settings:
    rope = common["rope_parameters"]
    return {
        "model_type": "gpt_oss",
        "sliding_window": model.key("attention.sliding_window"),
        # Older files lack the key, and the model was trained without truncation.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _glm(model: Description, common: Settings) -> Settings:
    return {
        "model_type": "glm4_moe",
        "use_qk_norm": model.in_any_block("attn_q_norm.weight"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
    }


def _deepseek(model: Description, common: Settings) -> Settings:
    rotated, rope = model.key("rope.dimension_count"), _rope(model)
    if mscale := plain(10.0 * model.key("rope.scaling.yarn_log_multiplier", 0)):
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}  # the file has one figure for both
    key, value = (
        model.key(f"attention.{part}_length_mla", 0) or model.key(f"attention.{part}_length")
        for part in ("key", "value")
    )
    return {
        "model_type": "deepseek_v2" if model.first.router.gating == "softmax" else "deepseek_v3",
        "rope_parameters": rope,
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": model.key("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": model.key("attention.kv_lora_rank"),
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
    }


def _gated_delta_net(model: Description, common: Settings, model_type: str) -> Settings:
    """Qwen3-Next and its successors. transformers reads these keys for one of them."""
    is_tiled = model_type != "qwen3_next"  # as llama.cpp orders the value heads; Ollama has a key
    if model.key("ssm.v_head_reordered", is_tiled) != is_tiled:
        raise model.refusal("its ssm.v_head_reordered is not implemented")
    prefix = f"{model.file.architecture}."
    keys = {"full_attention_interval": 4} | {
        name.removeprefix(prefix): plain(model.file.metadata[name])
        for name in model.file.metadata
        if name.startswith(prefix)
    }
    keys["rope.dimension_sections"] = model.key("rope.dimension_sections", [])
    keys["expert_feed_forward_length"] = common["moe_intermediate_size"]
    keys["expert_shared_feed_forward_length"] = common["shared_expert_intermediate_size"]
    theirs = get_gguf_config(
        {f"qwen35moe.{name}": value for name, value in keys.items()}
        | {"general.architecture": "qwen35moe", "tokenizer.ggml.tokens": common["vocab_size"]},
        (),
    )
    rope = theirs["rope_parameters"] | common["rope_parameters"]
    if not rope["mrope_section"]:
        del rope["mrope_section"], rope["mrope_interleaved"]
    is_linear = (f"blk.{i}.ssm_conv1d.weight" in model.file.tensors for i in range(model.depth))
    return {name: value for name, value in theirs.items() if name.startswith("linear_")} | {
        "model_type": model_type,
        "rope_parameters": rope,
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
    }


def _qwen4_exp(model: Description, common: Settings) -> Settings:
    ratios = set(np.ravel(model.key("attention.compress_ratios", 0)).tolist()) - {0}
    if len(ratios) > 1:
        raise model.refusal("its attention.compress_ratios differ between layers")
    # Without a ratio, llama.cpp attends to every token.
    budget = model.key("attention.indexer.top_k" if ratios else "context_length")
    settings = _gated_delta_net(model, common, "qwen4_exp_text") | {
        "output_gate_type": "sigmoid",  # no key says so; llama.cpp computes nothing else
        "hc_count": model.key("hyper_connection.count"),
        "hc_lowrank": model.key("hyper_connection.low_rank"),
        "indexer_n_heads": model.key("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": model.key("attention.indexer.key_length"),
        "indexer_budget": budget,
        "indexer_compress_ratio": max(ratios, default=1),
    }
    if not (with_ngrams := model.key("ple.layers", [])):
        return settings
    rows, width = model.shape("per_layer_token_embd.weight")
    sizes = model.key("ple.head_vocab_sizes")
    if len(with_ngrams) > 1 or sum(sizes) > rows:
        raise model.refusal("its ple.layers do not describe one table of n-gram embeddings")
    return settings | {
        "ple_layer_ids": [with_ngrams[0] + 1],
        "ple_embed_dim": width * len(sizes),
        "ple_conv_kernel_size": model.key("ple.conv_kernel"),
        "ngram_size": model.key("ple.ngram_size"),
        "heads_per_ngram": model.key("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": rows,  # which pads the table to just these rows
        "eos_token_id": model.key("ple.eos_token_id"),  # at which the n-grams start afresh
    }


# Each GGUF architecture's model type, and its settings beyond the common ones.
_ARCHITECTURES: frozendict[str, Callable[[Description, Settings], Settings]] = frozendict(
    {
        "deepseek2": _deepseek,
        "glm4moe": _glm,
        "gpt-oss": _gpt_oss,
        "granitemoe": _granite,
        "llama": lambda model, common: {"model_type": "mixtral"},
        "minimax-m2": lambda model, common: {"model_type": "minimax_m2"},
        "olmoe": lambda model, common: {
            "model_type": "olmoe",
            "clip_qkv": model.key("attention.clamp_kqv", None),
        },
        "qwen2moe": lambda model, common: {
            "model_type": "qwen2_moe",
            "qkv_bias": common["attention_bias"],
        },
        "qwen35moe": lambda model, common: _gated_delta_net(model, common, "qwen3_5_moe_text"),
        "qwen3moe": lambda model, common: {"model_type": "qwen3_moe"},
        "qwen3next": lambda model, common: _gated_delta_net(model, common, "qwen3_next"),
        "qwen4exp": _qwen4_exp,
    }
)


def read_config(model: Description, overrides: Settings) -> Any:
    common = _common(model)
    settings = common | _ARCHITECTURES[model.file.architecture](model, common)
    model_type = settings.pop("model_type")
    if "partial_rotary_factor" in settings["rope_parameters"] and model_type not in _ROTATE_A_PART:
        raise model.refusal(f"{model_type} cannot have a rope.dimension_count below its head size")
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = {"head_dim", *(field.name for field in dataclasses.fields(config_class))}
    settings = {name: value for name, value in settings.items() if name in known}
    config = config_class(**settings)
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise UnknownSettingError(f"{config_class.__name__} has no setting {name!r}")
        setattr(config, name, value)
    config.name_or_path = model.file.path.absolute()  # peft would ask the hub for a bare name
    return config


class UnknownSettingError(TypeError):
    """A keyword of from_pretrained that is neither ours nor the config's."""


def read_generation_config(model: Description) -> Any:
    """Sampling is on if the file states how to sample."""
    metadata = model.file.metadata
    sampling = {
        theirs: plain(metadata[f"general.sampling.{ours}"])
        for ours, theirs in _SAMPLING_KEYS.items()
        if f"general.sampling.{ours}" in metadata
    }
    settings = {"repetition_penalty": sampling.pop("repetition_penalty", None)}
    if sampling and sampling.get("temperature", 1) > 0:
        settings |= sampling | {"do_sample": True}
    stated = (model.token_id(kind) for kind in ("eos", "eot", "eom"))
    ends = [end for end in dict.fromkeys([*stated, *end_of_turn_ids(metadata)]) if end is not None]
    padding = model.token_id("padding")
    return transformers.GenerationConfig(
        bos_token_id=model.token_id("bos"),
        eos_token_id=ends[0] if len(ends) == 1 else ends or None,
        pad_token_id=ends[0] if padding is None and ends else padding,
        **settings,
    )
