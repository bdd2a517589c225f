"""Tiny transformers models with random weights, in which no scale or bias is neutral."""

import functools
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Each model type takes those of these settings that its config has.
SETTINGS = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
CHANGES = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v4": {"head_dim": 64, "o_lora_rank": 32, "index_n_heads": 2, "swiglu_limit": 1.0},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"num_attention_heads": 2, "num_key_value_heads": 2, "use_sliding_window": False},
    "ergo": {"first_dense_intermediate_size": 64, "shared_intermediate_size": 64},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    "granitemoeshared": {"shared_intermediate_size": 192},
    "hunyuan_v1_moe": {"head_dim": 64, "moe_topk": 3},
    "inkling2": {"unpadded_vocab_size": 99},
    "inkling2_loop": {"unpadded_vocab_size": 99},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 2},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2},
    "longcat_flash": {
        "expert_ffn_hidden_size": 64,
        "zero_expert_num": 4,
        "ffn_hidden_size": 64,
        "moe_topk": 3,
    },
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen3_5_moe": _HYBRID,
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": _HYBRID,
    "qwen4_exp": _HYBRID | _INDEXER | {"hc_lowrank": 32},
    "zaya": {"num_experts_per_tok": 1},
}
PROMPTS = torch.tensor([[5, 9, 33, 7, 61, 2], [0, 0, 8, 71, 4, 90]])


@functools.cache
def moe_model_types():
    """Every causal language model of transformers that has experts, less any "_text"."""
    models = Path(transformers.__file__).parent / "models"
    return sorted(
        {
            model_type.removesuffix("_text")
            for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            for source in (models / model_type_to_module_name(model_type)).glob("modeling_*.py")
            if "self.experts =" in source.read_text()
        }
    )


def tiny_config(model_type, **changes):
    text_type = f"{model_type}_text"
    config_class = transformers.CONFIG_MAPPING[
        text_type if text_type in transformers.CONFIG_MAPPING else model_type
    ]
    known = {*config_class().to_dict(), *config_class.attribute_map}
    settings = {key: value for key, value in SETTINGS.items() if key in known}
    return config_class(**settings | CHANGES.get(model_type, {}) | changes)


def with_vision(model_type, **changes):
    """The config of a multimodal model around a tiny text model."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 128}
    vision |= dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32
    )
    text = tiny_config(model_type).to_dict()
    return transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, **changes
    )


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, values in model.state_dict().items():
        # transformers resets Zaya's balancing biases when it loads a checkpoint.
        if values.is_floating_point() and "balancing_biases" not in name:
            noise = 0.1 * torch.randn(values.shape, generator=generator)
            is_scale = values.ndim < 2 and "bias" not in name
            values.copy_(values * (1 + noise) + noise if is_scale else noise)
    return model.eval().requires_grad_(False)


def tiny_model(model_type, seed=0, **changes):
    config = tiny_config(model_type, **changes)
    torch.manual_seed(seed)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def save_tiny(folder, model_type, seed=0, original_format=True, **changes):
    model = tiny_model(model_type, seed, **changes)
    model.save_pretrained(folder, save_original_format=original_format, max_shard_size="1MB")
    return model


def save_mxfp4(folder):
    """gpt-oss in its published form. Returns the same model in floats."""
    stock, stored = tiny_model("gpt_oss"), {}
    for name, values in stock.state_dict().items():
        if name.endswith("_proj"):
            shape = len(values), values.shape[2], values.shape[1] // 32
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = stored[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
            values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            stored[name] = values
    tiny_config("gpt_oss", quantization_config={"quant_method": "mxfp4"}).save_pretrained(folder)
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    return stock


def rewrite(folder, pattern, change):
    """Changes the matching tensors of an unsharded checkpoint, or drops them for None."""
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    matching = [key for key in stored if re.search(pattern, key)]
    assert matching
    for key in matching:
        values = stored.pop(key)
        if change:
            stored[key] = change(values).contiguous()
    safetensors.torch.save_file(stored, folder / "model.safetensors")


def error_of(result, expected):
    return float((result - expected).detach().norm() / expected.detach().norm())
