"""`from_pretrained(checkpoint, experts=...)` on tiny models, against the stock model."""

import copy

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import safetensors.torch
import torch
import transformers

import moe_cpu
from moe_cpu import ModelError
from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.transformers import from_pretrained
from tests.peers.tiny_models import (
    PROMPTS,
    error_of,
    moe_model_types,
    randomize,
    rewrite,
    save_mxfp4,
    save_tiny,
    tiny_model,
    with_vision,
)

# The model types whose experts are not plain SwiGLU: their GGUF architecture and its keys.
ARCHITECTURES = {
    "deepseek_v4": ("deepseek4", {"swiglu_clamp_exp": 1.0}),
    "gemma4": ("gemma4", {}),
    "gpt_oss": ("gpt-oss", {}),
    "hy_v4": ("hy_v4", {"swiglu_clamp_exp": 10.0}),
    "inkling2": ("inkling2", {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0}),
    "minimax_m3_vl": ("minimax-m3", {}),
    "nemotron_h": ("nemotron_h_moe", {}),
}
ARCHITECTURES["inkling2_loop"] = ARCHITECTURES["inkling2"]
REFUSED = {
    "dbrx": "DbrxForCausalLM is not implemented",
    "ergo": "ErgoExperts is not implemented",
    "jetmoe": "JetMoeMoA is not implemented",
    "llama4": "Llama4TextExperts is not implemented",
}


def write_experts(path, model, model_type):
    """The experts alone, laid out as llama.cpp's converter does."""
    tensors = {}
    for index, layer in enumerate(model.get_decoder().layers):
        experts = next((m for n, m in layer.named_modules() if n.split(".")[-1] == "experts"), None)
        for name, values in experts.state_dict().items() if experts else ():
            stem, _, bias = name.partition("_proj")
            if experts.is_transposed and not bias:
                values = values.mT
            parts = {stem: values}
            if stem == "gate_up":
                halves = values.chunk(2, 1)
                if not experts.is_concatenated:
                    halves = values[:, ::2], values[:, 1::2]
                parts = dict(zip(("gate", "up"), halves, strict=True))
            for part, half in parts.items():
                tensors[f"blk.{index}.ffn_{part}_exps.{'bias' if bias else 'weight'}"] = half
        if model_type == "gemma4":
            tensors[f"blk.{index}.ffn_down_exps.scale"] = layer.router.per_expert_scale
    architecture, keys = ARCHITECTURES.get(model_type, ("qwen3moe", {}))
    moe_cpu.write_gguf(
        path,
        architecture,
        {f"{architecture}.{key}": value for key, value in keys.items()},
        {name: moe_cpu.quantize(values.numpy(), "F32") for name, values in tensors.items()},
    )
    return path


def logits(model):
    return model(PROMPTS[:1], use_cache=False).logits


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """The stock model, its folder and its packed experts."""
    folder = tmp_path_factory.mktemp("mixtral")
    stock = tiny_model("mixtral")
    stock.save_pretrained(folder)
    pack(folder, folder / "experts.gguf", "F32")
    return stock, folder, folder / "experts.gguf"


@pytest.mark.parametrize("model_type", moe_model_types())
def test_every_moe_type_agrees_or_is_refused_by_name(tmp_path, mixtral, model_type):
    stock = tiny_model(model_type)
    stock.save_pretrained(tmp_path)
    if model_type in REFUSED:
        experts = mixtral[2]
        if model_type == "ergo":
            experts = write_experts(tmp_path / "e.gguf", tiny_model("deepseek_v3"), "deepseek_v3")
        with pytest.raises(ModelError, match=REFUSED[model_type]):
            from_pretrained(tmp_path, experts=experts)
        return
    experts = write_experts(tmp_path / "experts.gguf", stock, model_type)
    assert error_of(logits(from_pretrained(tmp_path, experts=experts)), logits(stock)) < 1e-4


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


def test_another_top_k_is_refused_unless_the_caller_chooses(tmp_path, mixtral):
    stock, folder, experts = mixtral
    other = save_tiny(tmp_path, "mixtral", num_experts_per_tok=2)
    for keywords in ({}, {"config": other.config}):
        with pytest.raises(ModelError, match=r"uses 3 experts .* the checkpoint 2"):
            from_pretrained(tmp_path, experts=experts, **keywords)
    for checkpoint, keywords, expected in (
        (tmp_path, {"num_experts_per_tok": 3}, stock),
        (folder, {"num_experts_per_tok": 2}, other),
        (folder, {"config": other.config}, other),
    ):
        model = from_pretrained(checkpoint, experts=experts, **keywords)
        assert error_of(logits(model), logits(expected)) < 1e-5


def test_gpt_oss_in_its_published_mxfp4_form(tmp_path):
    stock = save_mxfp4(tmp_path)
    pack(tmp_path, tmp_path / "exact.gguf", "F32")
    model = from_pretrained(tmp_path, experts=tmp_path / "exact.gguf")
    assert error_of(logits(model), logits(stock)) < 1e-5


def test_the_quantisation_of_a_multimodal_checkpoint_is_applied_or_refused(tmp_path):
    pytest.importorskip("accelerate")
    config = with_vision("qwen3_5_moe")
    torch.manual_seed(0)
    stock = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    stock.save_pretrained(tmp_path)
    experts = tmp_path / "experts.gguf"
    pack(tmp_path, experts, "F32")
    assert error_of(logits(from_pretrained(tmp_path, experts=experts)), logits(stock)) < 1e-5

    stored = {key: values.clone() for key, values in stock.state_dict().items()}
    name = "model.language_model.layers.1.self_attn.o_proj.weight"
    stored[name] = (100 * stored[name]).to(torch.float8_e4m3fn)
    stored[f"{name}_scale_inv"] = torch.full((1, 1), 0.01)
    stock.get_parameter(name).copy_(stored[name].float() / 100)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"o_proj\.weight_scale_inv belongs to a quantisation"):
        from_pretrained(tmp_path, experts=experts)

    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, experts=experts, dtype=torch.float32)
    assert error_of(logits(model), logits(stock)) < 1e-5
    for method in ("gptq", "mxfp4", "made-up"):
        config.quantization_config = {"quant_method": method}
        config.save_pretrained(tmp_path)
        with pytest.raises(ModelError, match=f"quantization_config, {method}"):
            from_pretrained(tmp_path, experts=experts)


def test_a_weight_that_the_checkpoint_lacks_is_not_made_up(tmp_path, mixtral):
    stock, _, experts = mixtral
    stock.save_pretrained(tmp_path)
    rewrite(tmp_path, r"1\.self_attn\.o_proj", None)
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn\.o_proj\.weight is missing"):
        from_pretrained(tmp_path, experts=experts)


def test_save_pretrained_writes_no_checkpoint_that_lacks_weights(tmp_path, mixtral):
    model = from_pretrained(mixtral[1], experts=mixtral[2])
    for saved in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match="without them"):
            saved.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
