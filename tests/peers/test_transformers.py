"""Tiny transformers models: packed, compared block by block, and run with our experts."""

import json
import re

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import safetensors.torch
import torch
import transformers

import moe_cpu
from moe_cpu import ModelError
from moe_cpu.cli import main
from moe_cpu.integrations.checkpoints import MODEL_TYPES
from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.transformers import from_pretrained
from moe_cpu.testing import reference
from tests.support import ROOT, tokens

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
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPS = {"n_group": 4, "topk_group": 2}
CHANGES = {
    **dict.fromkeys(
        ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), GROUPS
    ),
    "granitemoeshared": {"shared_intermediate_size": 192},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2, "routed_scaling_factor": 1.0},
    "qwen3_moe": {"norm_topk_prob": True},
}
PROMPTS = torch.tensor([[5, 9, 33, 7, 61, 2], [0, 0, 8, 71, 4, 90]])


def save_tiny(folder, model_type, seed=0, original_format=True, **changes):
    text_type = f"{model_type}_text"
    config_class = transformers.CONFIG_MAPPING[
        text_type if text_type in transformers.CONFIG_MAPPING else model_type
    ]
    defaults = config_class()
    settings = {key: value for key, value in SETTINGS.items() if hasattr(defaults, key)}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config_class(**settings | CHANGES.get(model_type, {}) | changes)
    )
    for name, values in model.state_dict().items():
        if re.search(r"\.(mlp|block_sparse_moe|feed_forward|shared_mlp)\.", name):
            values.normal_(std=0.1)
    model.save_pretrained(folder, save_original_format=original_format, max_shard_size="1MB")
    return model.eval().requires_grad_(False)


def block_output(decoder_layer, x):
    block = next(
        m
        for n in ("mlp", "block_sparse_moe", "feed_forward")
        if (m := getattr(decoder_layer, n, None))
    )
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    shared = getattr(decoder_layer, "shared_mlp", None)
    return (y + shared(x) if shared else y).reshape(x.shape)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in MODEL_TYPES),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen2_moe", {"norm_topk_prob": True, "original_format": False}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}),
    ],
    ids=str,
)
def test_packed_layers_give_the_output_of_transformers_blocks(tmp_path, model_type, options):
    theirs = save_tiny(tmp_path, model_type, **options)
    pack(tmp_path, tmp_path / "experts.gguf", "F32")
    model, x = moe_cpu.load(tmp_path / "experts.gguf"), 3 * tokens(20)[None]
    assert 1 in model.layers
    for index, layer in model.layers.items():
        expected = block_output(theirs.model.layers[index], torch.from_numpy(x))
        assert reference.relative_error(layer(x), expected) < 1e-5


def test_models_md_claims_just_these():
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*\|[^|]*transformers[^|]*\|$", (ROOT / "models.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(set(MODEL_TYPES.values()))


@pytest.mark.parametrize(
    "model_type", ["qwen3_moe", "gpt_oss", "granitemoe", "deepseek_v3", "mixtral"]
)
def test_a_model_with_our_experts_matches_the_stock_one(tmp_path, model_type):
    stock = save_tiny(tmp_path, model_type)
    for type_name, bound in (("Q8_0", 0.05), ("F32", 1e-5)):
        pack(tmp_path, tmp_path / f"{type_name}.gguf", type_name)
        model, info = from_pretrained(
            tmp_path, experts=tmp_path / f"{type_name}.gguf", output_loading_info=True
        )
        errors = (model(PROMPTS).logits - stock(PROMPTS).logits).norm(dim=-1) / stock(
            PROMPTS
        ).logits.norm(dim=-1)
        assert errors[PROMPTS != 0].median() < bound
    assert type(model) is type(stock)
    assert not any(info.values())
    assert not any(".experts." in name for name in model.state_dict())
    greedy = {"max_new_tokens": 8, "do_sample": False}
    batch = {"attention_mask": PROMPTS != 0, **greedy}
    assert torch.equal(model.generate(PROMPTS, **batch), stock.generate(PROMPTS, **batch))
    assisted = model.generate(PROMPTS[:1], assistant_model=stock, **greedy)
    assert torch.equal(assisted, stock.generate(PROMPTS[:1], **greedy))


def test_keywords_reach_transformers(tmp_path):
    save_tiny(tmp_path / "sub", "qwen3_moe")
    pack(tmp_path / "sub", tmp_path / "experts.gguf")
    options = {
        "dtype": torch.bfloat16,
        "attn_implementation": "eager",
        "use_cache": False,
        "subfolder": "sub",
    }
    model = from_pretrained(tmp_path, experts=moe_cpu.load(tmp_path / "experts.gguf"), **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model(PROMPTS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("packed", "model_type", "changes", "cause"),
    [
        (
            "qwen3_moe",
            "qwen3_moe",
            {"num_experts": 4, "num_local_experts": 4},
            r"layers\.0\.mlp\.experts has .*\(4, 128, 64\)",
        ),
        ("qwen3_moe", "qwen3_moe", {"num_hidden_layers": 1}, r"MoE layers are \[0\]"),
        ("qwen3_moe", "qwen3_moe", {"hidden_act": "gelu"}, "Qwen3MoeExperts.*activation"),
        ("qwen3_moe", "qwen3_moe", {"seed": 1}, "another model"),
        ("qwen3_moe", "gpt_oss", {}, "biases"),
        ("gpt_oss", "gpt_oss", {"swiglu_limit": 3.0}, "activation"),
        ("llama4", "llama4", {}, "Llama4TextExperts is not implemented"),
        ("qwen3_moe", "qwen3", {}, "Qwen3ForCausalLM is not implemented"),
    ],
)
def test_a_misfit_is_refused_by_name(tmp_path, packed, model_type, changes, cause):
    save_tiny(tmp_path / "packed", packed)
    pack(tmp_path / "packed", tmp_path / "experts.gguf")
    save_tiny(tmp_path / "other", model_type, **changes)
    with pytest.raises(ModelError, match=cause):
        from_pretrained(tmp_path / "other", experts=tmp_path / "experts.gguf")


def test_gpt_oss_in_its_published_mxfp4_form(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stock = save_tiny(tmp_path / "floats", "gpt_oss")
    stored = {}
    for name, values in stock.state_dict().items():
        if name.endswith("_proj"):
            shape = len(values), values.shape[2], values.shape[1] // 32
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = stored[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
            values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            stored[name] = values
    stock.config.quantization_config = {"quant_method": "mxfp4"}
    stock.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    assert pack(tmp_path, tmp_path / "experts.gguf", "MXFP4").relative_error == 0
    pack(tmp_path, tmp_path / "exact.gguf", "F32")
    model = from_pretrained(tmp_path, experts=tmp_path / "exact.gguf")
    assert reference.relative_error(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-5


def test_the_pack_command_reports_the_true_error(tmp_path, capsys):
    experts = save_tiny(tmp_path, "mixtral", num_hidden_layers=1).model.layers[0].mlp.experts
    assert (
        main(["pack", str(tmp_path), "--type", "q2_0", "-o", str(tmp_path / "q2.gguf"), "--json"])
        == 0
    )
    ours = [
        p.weight.dequantize().ravel()
        for p in moe_cpu.load(tmp_path / "q2.gguf").layers[0].experts.projections
    ]
    theirs = [w.numpy().ravel() for w in (*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)]
    error = reference.relative_error(np.concatenate(ours), np.concatenate(theirs))
    assert json.loads(capsys.readouterr().out)["relative_error"] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("qwen3", {}, "'qwen3' is not one of"),
        ("mixtral", {"intermediate_size": 96}, "96 wide"),
        ("mixtral", {"hidden_act": "gelu"}, "activation gelu"),
        ("mixtral", {}, "NaN or infinite"),
    ],
)
def test_a_failed_pack_leaves_nothing(tmp_path, model_type, changes, cause):
    model = save_tiny(tmp_path / "in", model_type, **changes)
    if "NaN" in cause:
        model.model.layers[1].mlp.experts.down_proj[-1, 0, 0] = np.nan
        model.save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match=cause):
        pack(tmp_path / "in", tmp_path / "experts.gguf", "Q2_0")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
